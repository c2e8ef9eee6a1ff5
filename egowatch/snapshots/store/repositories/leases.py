"""Fencing tokens: a commit succeeds only while the epochs of its leases are current."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from egowatch.errors import FencedError
from egowatch.snapshots.store.catalogue.tables import leases
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction

_SELECT_LEASES = leases.select().where(leases.c.name.in_(sa.bindparam("names")))


@dataclass(frozen=True)
class Lease:
    """A fencing token, valid until another worker acquires a lease with the same `name`."""

    name: str
    epoch: int


def get_lease(reader: Reader, name: str) -> Lease:
    """Return the current lease, without fencing its holders."""
    epoch = reader.fetch_scalar(sa.select(leases.c.epoch).filter_by(name=name))
    return Lease(name, epoch or 0)


def acquire_lease(commit: Transaction, name: str) -> Lease:
    lease = Lease(name, get_lease(commit, name).epoch + 1)
    commit.upsert(leases, [asdict(lease)])
    return lease


def check_leases(reader: Reader, held_leases: Sequence[Lease]) -> None:
    if held_leases:
        rows = reader.fetch_rows(_SELECT_LEASES, names=[lease.name for lease in held_leases])
        epochs = {row.name: row.epoch for row in rows}
        for lease in held_leases:
            if epochs.get(lease.name) != lease.epoch:
                raise FencedError(f"another instance has taken over {lease.name}")
