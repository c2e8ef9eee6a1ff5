"""Event batches: the ranges of effective time whose events await scores or alerts."""

from collections.abc import Collection
from dataclasses import dataclass

import sqlalchemy as sa

from egowatch.errors import FencedError
from egowatch.snapshots.store.catalogue.tables import event_batches
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction
from egowatch.snapshots.store.repositories.cursors import ALL_SHARDS

_SELECT_BATCHES = (
    event_batches.select()
    .order_by(event_batches.c.start_time)
    .limit(sa.bindparam("limit", type_=sa.BigInteger))
)
_IS_BATCH = event_batches.c.start_time == sa.bindparam("batch_start")
_SELECT_BATCH = event_batches.select().where(_IS_BATCH)
_UPDATE_BATCH = event_batches.update().where(_IS_BATCH)
_DELETE_BATCH = event_batches.delete().where(_IS_BATCH)


@dataclass(frozen=True)
class BatchRecord:
    """Part of the open slice, or the rest of a span. Each detector scores it with one model."""

    start_time: int
    stop_time: int
    first_slice: int
    last_slice: int
    assigned: bool
    model_versions: dict[str, int]
    """By detector name, once `assigned`. A detector that has no model is absent."""
    scored_shards: dict[str, list[int]]
    """By detector name."""

    def get_pending_shards(self, detector: str, shards: Collection[int] = ALL_SHARDS) -> list[int]:
        return sorted(set(shards).difference(self.scored_shards.get(detector, ())))


def list_batches(reader: Reader, limit: int = 2**62) -> list[BatchRecord]:
    """Return the batches that the alert stage has not completed, oldest first."""
    return [BatchRecord(*row) for row in reader.fetch_rows(_SELECT_BATCHES, limit=limit)]


def is_batch_scored(batch: BatchRecord, *detectors: str) -> bool:
    return not any(map(batch.get_pending_shards, detectors))


def reload_batch(reader: Reader, batch: BatchRecord) -> BatchRecord:
    """Return the current record of `batch`. Raises `FencedError` if it has been completed."""
    if rows := reader.fetch_rows(_SELECT_BATCH, batch_start=batch.start_time):
        return BatchRecord(*rows[0])
    raise FencedError(f"another worker has completed the event batch at {batch.start_time}")


def insert_batch(commit: Transaction, start_time: int, stop_time: int, slice_width: int) -> None:
    row = {
        "start_time": start_time,
        "stop_time": stop_time,
        "first_slice": start_time // slice_width,
        "last_slice": (stop_time - 1) // slice_width,
    }
    commit.execute(event_batches.insert(), [row])


def set_batch_models(commit: Transaction, batch: BatchRecord, versions: dict[str, int]) -> None:
    changes = {"assigned": True, "model_versions": versions}
    commit.execute(_UPDATE_BATCH, [{"batch_start": batch.start_time, **changes}])


def mark_shards_scored(
    commit: Transaction, batch: BatchRecord, detector: str, shards: Collection[int]
) -> None:
    """Call it in the commit that holds the scores. A second worker gets `FencedError`."""
    scored = reload_batch(commit, batch).scored_shards
    earlier_shards = scored.get(detector, [])
    if not set(shards).isdisjoint(earlier_shards):
        raise FencedError(f"another worker has scored the event batch at {batch.start_time}")
    scored[detector] = [*earlier_shards, *shards]
    commit.execute(_UPDATE_BATCH, [{"batch_start": batch.start_time, "scored_shards": scored}])


def clear_scored_shards(commit: Transaction) -> None:
    """Make every batch pending again. Call it in the commit that deletes their scores."""
    commit.execute(event_batches.update().values(scored_shards={}))


def complete_batch(commit: Transaction, batch: BatchRecord) -> None:
    """Call it in the commit that holds the alerts. A second worker gets `FencedError`."""
    commit.execute_fenced(_DELETE_BATCH, "the event batch", batch_start=batch.start_time)
