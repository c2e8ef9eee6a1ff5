"""The audit log. No entry may contain an entity's id, a note or search text."""

import getpass
import time
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from msgspec import Struct

from egowatch.snapshots.store.catalogue.tables import alerts, audit_log
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction

Authentication = Literal["oidc", "token", "local", "system"]
"""Only `oidc` verifies a name. `local` is a command, a Python call or a console without sign-in."""

AuditAction = Literal[
    "sign_in",
    "sign_in_failed",
    "sign_out",
    "verdict",
    "export",
    "model_promoted",
    "model_pinned",
    "model_unpinned",
    "model_rolled_back",
    "erasure_started",
    "erasure_finished",
]

_PAGE_SIZE = 10_000


class Actor(NamedTuple):
    name: str
    authentication: Authentication


SYSTEM_ACTOR = Actor("egowatch", "system")


class AuditEntry(Struct, frozen=True):
    """Field names are public JSON."""

    seq: int
    at: datetime
    actor: str
    authentication: str
    action: str
    details: dict[str, Any]


def get_local_actor() -> Actor:
    """Return the operating system's user."""
    try:
        return Actor(getpass.getuser(), "local")
    except (KeyError, OSError):  # in a container, the uid may have no passwd entry
        return Actor("", "local")


def append_entry(commit: Transaction, actor: Actor, action: AuditAction, /, **details: Any) -> None:
    row = {"created_at": time.time(), "actor": actor.name, "authentication": actor.authentication}
    commit.execute(audit_log.insert(), [row | {"action": action, "details": details}])


def iterate_entries(
    reader: Reader, *, after_seq: int = 0, actions: Collection[str] = ()
) -> Iterator[AuditEntry]:
    """Yield the entries after `after_seq` in commit order. Empty `actions` selects all."""
    for page in _iterate_pages(reader, after_seq, actions):
        for seq, created_at, *columns in page:
            yield AuditEntry(seq, datetime.fromtimestamp(created_at, UTC), *columns)


def remove_erased_ids(commit: Transaction) -> None:
    """Remove the ids of erased alerts and cases: as hashes, they would confirm a guessed entity."""
    for page in _iterate_pages(commit, 0, ("verdict", "export")):
        for key in ("alert_id", "case_id"):
            ids = {row.details[key] for row in page if key in row.details}
            query = sa.select(alerts.c[key]).where(alerts.c[key].in_(ids)).distinct()
            erased_ids = ids - set(commit.execute(query).scalars())
            for row in page:
                if row.details.get(key) in erased_ids:
                    del row.details[key]
                    commit.execute(
                        audit_log.update().filter_by(seq=row.seq).values(details=row.details)
                    )


def _iterate_pages(
    reader: Reader, after_seq: int, actions: Collection[str]
) -> Iterator[list[sa.Row[*tuple[Any, ...]]]]:
    query = audit_log.select().order_by(audit_log.c.seq).limit(_PAGE_SIZE)
    if actions:
        query = query.where(audit_log.c.action.in_(actions))
    while rows := reader.fetch_rows(query.where(audit_log.c.seq > after_seq)):
        yield rows
        after_seq = rows[-1].seq
