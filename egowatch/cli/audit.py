"""`egowatch audit`."""

from typing import Annotated, get_args

import typer

from egowatch.cli.options import CatalogueOption, StoreOption
from egowatch.errors import EgowatchError


def print_audit_log(
    store: StoreOption,
    actions: Annotated[
        list[str] | None,
        typer.Option("--action", help="Print only this action. Repeatable.", metavar="NAME"),
    ] = None,
    after: Annotated[
        int,
        typer.Option(min=0, max=2**63 - 1, help="Print the entries after this seq.", metavar="N"),
    ] = 0,
    catalogue: CatalogueOption = None,
) -> None:
    """Print the audit log, oldest first, one JSON object per line."""
    import msgspec

    from egowatch.snapshots.store import Store
    from egowatch.snapshots.store.repositories.audit_log import AuditAction, iterate_entries

    choices = get_args(AuditAction)
    if unknown := [action for action in actions or () if action not in choices]:
        raise EgowatchError(f"--action must be one of {', '.join(choices)}; got {unknown[0]!r}")
    with Store(store, catalogue) as opened_store:
        for entry in iterate_entries(opened_store, after_seq=after, actions=actions or ()):
            typer.echo(msgspec.json.encode(entry))
