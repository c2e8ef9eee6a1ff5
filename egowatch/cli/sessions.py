"""`egowatch sessions`."""

from datetime import UTC, datetime
from typing import Annotated

import typer

from egowatch.cli.options import CatalogueOption, StoreOption
from egowatch.errors import EgowatchError


def manage_sessions(
    store: StoreOption,
    revoke: Annotated[
        str | None, typer.Option(help="Sign this user out, on every replica.", metavar="NAME")
    ] = None,
    revoke_all: Annotated[bool, typer.Option("--revoke-all", help="Sign everyone out.")] = False,
    catalogue: CatalogueOption = None,
) -> None:
    """List the console's sign-ins, one JSON object per line, or revoke them."""
    import msgspec

    from egowatch.snapshots.store import Store
    from egowatch.snapshots.store.repositories.audit_log import get_local_actor
    from egowatch.snapshots.store.repositories.sessions import list_sessions, revoke_sessions

    if revoke is not None and revoke_all:
        raise EgowatchError("pass at most one of --revoke and --revoke-all")
    with Store(store, catalogue) as opened_store:
        if revoke is None and not revoke_all:
            for session in list_sessions(opened_store):
                row = {name: getattr(session, name) for name in ("name", "role", "authentication")}
                row["expires_at"] = datetime.fromtimestamp(int(session.expires_at), UTC)
                typer.echo(msgspec.json.encode(row))
            return
        column_values = {} if revoke is None else {"name": revoke}
        with opened_store.commit() as commit:
            revoked_count = revoke_sessions(commit, get_local_actor(), "revoked", **column_values)
    if revoke is not None and not revoked_count:
        raise EgowatchError(f"no user named {revoke!r} is signed in")
    typer.echo(f"Sign-ins revoked: {revoked_count}.")
