"""Chooses the buffered events that form the next span, and whether a training job precedes it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.snapshots.events import ACTIVITY_TABLES, TABLES, TableName
from egowatch.snapshots.slices import get_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import BUFFER_KIND_BY_TABLE
from egowatch.snapshots.store.repositories.spans import MAX_SPAN_EVENTS
from egowatch.stream.ingest.event_buffer import PendingFiles
from egowatch.stream.training.schedule import ScheduleState, SegmentSchedule

LISTING_ORDER: tuple[TableName, ...] = ("labels", *ACTIVITY_TABLES)
"""Ingestion commits between two listings. If labels were listed last, a late event's own label
could take effect before the event, and so be one of its features."""

_SAMPLES_PER_SPAN = 1000

Integers = NDArray[np.int64]


class SpanPlan(NamedTuple):
    pending: dict[TableName, PendingFiles]
    stop_slice: int
    """The span takes the rows of `pending` before this slice."""
    job_slice: int | None
    state: ScheduleState
    """The schedule's state, including the job."""


def plan_span(
    store: Store,
    schedule: SegmentSchedule,
    state: ScheduleState,
    open_slice: int,
    before_slice: int,
) -> SpanPlan:
    """The span ends before `before_slice`, the next training job, or `MAX_SPAN_EVENTS` events."""
    pending, before_slice = _load_oldest_files(store, open_slice, before_slice)
    tables = {name: list(pending[name].iterate_tables(before_slice)) for name in TABLES}
    slices, row_counts = count_by_slice(
        (table for name in TABLES for table in tables[name]), open_slice
    )
    active_slices, event_counts = count_by_slice(
        (table for name in ACTIVITY_TABLES for table in tables[name]), open_slice
    )
    job_slice = None
    needs_job = schedule.find_job_slices(state, active_slices, event_counts)
    if needs_job[:1].any() and active_slices[0] == slices[0]:
        job_slice = int(active_slices[0])
        state = schedule.add_job(state, job_slice)
        needs_job = schedule.find_job_slices(state, active_slices, event_counts)
    overflow = slices[1:][np.cumsum(row_counts)[1:] > MAX_SPAN_EVENTS]
    stop_slice = min([before_slice, *active_slices[needs_job][:1].tolist(), *overflow[:1].tolist()])
    return SpanPlan(pending, stop_slice, job_slice, state)


def count_by_slice(tables: Iterable[pa.Table], open_slice: int) -> tuple[Integers, Integers]:
    """Return the distinct slices and their row counts. Late rows count in `open_slice`."""
    slices = np.concatenate([np.empty(0, np.int64), *map(get_slice_numbers, tables)])
    return np.unique(np.maximum(slices, open_slice), return_counts=True)


def _load_oldest_files(
    store: Store, open_slice: int, before_slice: int
) -> tuple[dict[TableName, PendingFiles], int]:
    """Load about one span of buffered rows, and return them with a lowered `before_slice`.

    Planning every span over a replay's whole buffer would take quadratic time.
    """

    def find_limit(last_slices: Integers, row_counts: Integers) -> int:
        order = np.argsort(last_slices)
        overflow = last_slices[order][np.cumsum(row_counts[order]) > MAX_SPAN_EVENTS]
        if not len(overflow):
            return before_slice
        return min(before_slice, max(int(overflow[0]), open_slice) + 1)

    files_by_table = {
        name: store.files.list_files(BUFFER_KIND_BY_TABLE[name], last=before_slice - 1)
        for name in LISTING_ORDER
    }
    extents = [
        (file.last_slice, file.row_count - file.consumed_row_count)
        for files in files_by_table.values()
        for file in files
    ]
    before_slice = find_limit(*np.array(extents, np.int64).reshape(-1, 2).T)
    pending = {
        name: PendingFiles(store, [file for file in files if file.first_slice < before_slice])
        for name, files in files_by_table.items()
    }
    # With unsorted input every file extends to the last slice, so also sample each file's rows.
    stride = max(MAX_SPAN_EVENTS // _SAMPLES_PER_SPAN, 1)
    tables = (table for files in pending.values() for table in files.iterate_tables(before_slice))
    samples = [get_slice_numbers(table)[stride - 1 :: stride] for table in tables]
    sampled_slices = np.concatenate([np.empty(0, np.int64), *samples])
    return pending, find_limit(sampled_slices, np.full(len(sampled_slices), stride))
