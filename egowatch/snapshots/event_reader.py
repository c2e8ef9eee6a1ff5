"""Reads events and scores by effective time, from the snapshots and from the open slice."""

import pyarrow as pa
import pyarrow.compute as pc

from egowatch.snapshots.effective_time import EFFECTIVE_TIME, select_time_range
from egowatch.snapshots.events import TABLES, Events, concat_tables
from egowatch.snapshots.slices import MIN_SLICE
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import BUFFER_KIND_BY_TABLE
from egowatch.snapshots.store.repositories.event_batches import BatchRecord
from egowatch.snapshots.store.repositories.spans import get_last_span


def read_ordered_events(store: Store, slice_width: int, start: int, stop: int) -> Events:
    """Return the rows from effective time `start` up to `stop`, sorted by that column."""
    first, last = start // slice_width, (stop - 1) // slice_width
    closed_through = _get_last_closed_slice(store)
    while True:
        tables = {}
        for name in TABLES:
            parts = []
            if first <= closed_through:
                parts.append(store.files.read_slices(name, first, min(last, closed_through)))
            if last > closed_through:
                kind = BUFFER_KIND_BY_TABLE[name]
                parts.append(store.files.read_slices(kind, first, last, since=start))
            tables[name] = select_time_range(concat_tables(parts), slice_width, start, stop)
        # A slice that closed during the read has moved its rows from the buffer to a snapshot.
        if last <= closed_through or closed_through == (current := _get_last_closed_slice(store)):
            return Events(**tables)
        closed_through = current


def read_event_scores(store: Store, detector: str, batch: BatchRecord) -> pa.Table:
    """Return the batch's scores, with the `entity` that each is about."""
    scores = read_score_range(store, detector, batch.start_time, batch.stop_time, batch.last_slice)
    return scores.append_column("entity", pc.coalesce(scores["src"], scores["id"]))


def read_score_range(
    store: Store, detector: str, start: int, stop: int, last_slice: int
) -> pa.Table:
    """Return the event scores from effective time `start` up to `stop`, by that time and key."""
    scores = store.files.read_slices(
        "event_scores", last=last_slice, detector=detector, since=start
    )
    times = scores[EFFECTIVE_TIME]
    scores = scores.filter(pc.and_(pc.greater_equal(times, start), pc.less(times, stop)))
    return scores.sort_by([(EFFECTIVE_TIME, "ascending"), ("event_key", "ascending")])


def _get_last_closed_slice(store: Store) -> int:
    span = get_last_span(store)
    return span.last_slice - span.provisional if span else MIN_SLICE
