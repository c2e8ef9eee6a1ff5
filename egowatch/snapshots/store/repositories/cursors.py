"""The last slice that each stage has completed, by shard.

Each node detector is a stage, named after it, with `SHARD_COUNT` shards. `ALERT_STAGE` has one.
A detector's effective cursor is at least the alert stage's, since earlier spans raise no more
alerts. A detector that is added to a store therefore starts at the next span.
"""

from collections.abc import Collection

import sqlalchemy as sa

from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE
from egowatch.snapshots.store.catalogue.tables import cursors, spans
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction
from egowatch.snapshots.store.repositories.spans import Span, list_spans, reload_span

ALERT_STAGE = "alerts"

SHARD_COUNT = 12
"""The maximum number of workers that can share one detector's scoring."""

ALL_SHARDS = frozenset(range(SHARD_COUNT))

_SELECT_CURSORS = cursors.select().where(
    (cursors.c.stage == sa.bindparam("stage")) | (cursors.c.stage == ALERT_STAGE)
)


def _build_advance_statement() -> sa.Update:
    first_slice = sa.bindparam("span_first", type_=sa.BigInteger)
    earlier = sa.select(sa.func.max(spans.c.last_slice)).where(spans.c.last_slice < first_slice)
    previous_end = sa.func.coalesce(earlier.scalar_subquery(), MIN_SLICE)
    alert_cursor = cursors.alias()
    alerted = sa.select(alert_cursor.c.last_slice).filter_by(stage=ALERT_STAGE).scalar_subquery()
    return (
        cursors.update()
        .where(
            cursors.c.stage == sa.bindparam("stage_name"),
            cursors.c.shard.in_(sa.bindparam("shards")),
            cursors.c.last_slice < first_slice,
            # A provisional previous span may have been replaced after these shards completed it.
            (cursors.c.last_slice >= previous_end) | (alerted >= previous_end),
        )
        .values(last_slice=sa.bindparam("span_last"))
    )


_ADVANCE_CURSORS = _build_advance_statement()


def get_completed_slice(reader: Reader, *stages: str) -> int:
    """Return the last slice that every shard of every one of `stages` has completed."""
    return min(min(_get_cursors(reader, stage).values()) for stage in stages)


def has_completed(reader: Reader, stage: str, before_slice: int) -> bool:
    """Whether `stage` has completed every span that starts before `before_slice`."""
    pending = find_pending_span(reader, stage, ALL_SHARDS)
    return pending is None or pending[0].first_slice >= before_slice


def find_pending_span(
    reader: Reader, stage: str, shards: Collection[int] = (0,)
) -> tuple[Span, list[int]] | None:
    """Return the oldest span that some of `shards` have not completed, and those shards."""
    completed = _get_cursors(reader, stage)
    oldest = min((completed[shard] for shard in shards), default=MAX_SLICE)
    if pending := list_spans(reader, oldest + 1, limit=1):
        return pending[0], sorted(shard for shard in shards if completed[shard] == oldest)
    return None


def advance_cursors(
    commit: Transaction, stage: str, span: Span, shards: Collection[int] = (0,)
) -> None:
    """Complete `span` in the commit that holds its results. A second worker gets `FencedError`."""
    reload_span(commit, span)
    rows = [{"stage": stage, "shard": shard, "last_slice": MIN_SLICE} for shard in shards]
    commit.insert_missing(cursors, rows)
    commit.execute_fenced(
        _ADVANCE_CURSORS,
        f"the {stage} stage",
        len(shards),
        stage_name=stage,
        shards=list(shards),
        span_first=span.first_slice,
        span_last=span.last_slice,
    )


def rewind_cursors(commit: Transaction, slice_number: int) -> None:
    """Make every stage process `slice_number` again."""
    ahead = cursors.update().where(cursors.c.last_slice >= slice_number)
    commit.execute(ahead.values(last_slice=slice_number - 1))


def _get_cursors(reader: Reader, stage: str) -> dict[int, int]:
    rows = reader.fetch_rows(_SELECT_CURSORS, stage=stage)
    stored = {(row.stage, row.shard): row.last_slice for row in rows}
    alerted = stored.get((ALERT_STAGE, 0), MIN_SLICE)
    shards = (0,) if stage == ALERT_STAGE else ALL_SHARDS
    return {shard: max(stored.get((stage, shard), MIN_SLICE), alerted) for shard in shards}
