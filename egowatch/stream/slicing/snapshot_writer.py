"""Orders buffered events: into event batches as the watermark advances, and into snapshots."""

import time
from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
import pyarrow as pa

from egowatch.config.settings import Settings
from egowatch.errors import FencedError
from egowatch.snapshots.effective_time import (
    EFFECTIVE_TIME,
    get_row_times,
    omit_implied_times,
    set_effective_times,
)
from egowatch.snapshots.events import ACTIVITY_TABLES, TABLES, TableName, concat_tables
from egowatch.snapshots.slices import MIN_SLICE, get_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.data_files import BUFFER_KIND_BY_TABLE, SCHEMAS
from egowatch.snapshots.store.repositories.cursors import rewind_cursors
from egowatch.snapshots.store.repositories.data_files import list_files_since
from egowatch.snapshots.store.repositories.event_batches import insert_batch
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.spans import delete_span, get_last_span, insert_span
from egowatch.snapshots.store.repositories.training_jobs import insert_job
from egowatch.stream.ingest.event_buffer import PendingFiles
from egowatch.stream.slicing.deduplication import Deduplicator
from egowatch.stream.slicing.edge_labels import EdgeLabelResolver
from egowatch.stream.slicing.ordering import sort_by_content
from egowatch.stream.slicing.span_planning import LISTING_ORDER, count_by_slice, plan_span
from egowatch.stream.training.schedule import ScheduleState, SegmentSchedule

_SCHEDULE_KEY = "schedule"

_Tables = dict[TableName, pa.Table]
_Deduplicators = dict[TableName, Deduplicator]


def get_open_slice(store: Store) -> int | None:
    """Return the earliest slice that is not finally closed. Late events take effect in it."""
    return _read_state(store).open_slice


def get_stream_position(reader: Store | Commit, slice_width: int) -> int:
    """Return the effective time before which every event is in a batch. No row is added there."""
    return _read_state(reader).get_position(slice_width)


class SnapshotWriter:
    """Several may run at once: all but the first to commit a step get a `FencedError`.

    The rows of an event batch inside the open slice return to the buffer with their effective
    times, and move to a snapshot with the slice's other rows when it closes.
    """

    def __init__(
        self, store: Store, settings: Settings, segment_boundaries: Sequence[int] | None = None
    ) -> None:
        self._store = store
        self._settings = settings.pipeline
        self._slice_width = int(settings.pipeline.slice)
        self._schedule = SegmentSchedule(settings.pipeline, segment_boundaries)
        self._label_resolver = EdgeLabelResolver(store, settings)
        self._cached_deduplicators: tuple[ScheduleState, _Deduplicators] | None = None

    def close_slices(self, before_slice: int, *leases: Lease) -> bool:
        """Write the next span before `before_slice`. Return False if there is none."""
        return self._write_span(before_slice, leases, provisional=False)

    def has_events_before(self, stop_time: int) -> bool:
        """Whether an edge or node event before `stop_time` is not yet in a batch."""
        last_slice = (stop_time - 1) // self._slice_width
        return any(
            self._load_unordered(name, last_slice).find_last_time(stop_time) is not None
            for name in ACTIVITY_TABLES
        )

    def write_batch(self, watermark: int, *leases: Lease) -> bool:
        """Put the open slice's events before `watermark` in a batch. Return False if none are."""
        started_at, store, width = time.perf_counter(), self._store, self._slice_width
        old_state = _read_state(store)
        if (open_slice := old_state.open_slice) is None:
            return False
        position, slice_end = old_state.get_position(width), (open_slice + 1) * width
        limit = max(min(watermark, slice_end), position)
        self._label_resolver.resolve_labels(open_slice + 1)
        pending = {name: self._load_unordered(name, open_slice) for name in LISTING_ORDER}
        last_times = [pending[name].find_last_time(limit) for name in ACTIVITY_TABLES]
        if all(last_time is None for last_time in last_times):
            return False
        # It stops right after its last event, so that fewer of the next batch's events are late.
        stop_time = max(position, *(last for last in last_times if last is not None)) + 1
        if stop_time == slice_end:  # the position must stay inside the open slice
            return self.close_slices(open_slice + 1, *leases)
        received = {
            name: _concat_rows(name, files.iterate_tables(open_slice + 1, stop_time))
            for name, files in pending.items()
        }
        deduplicators = self._take_deduplicators(old_state)
        tables = self._order_rows(received, old_state, deduplicators)
        files = [
            store.files.stage_table(BUFFER_KIND_BY_TABLE[name], tables[name]) for name in TABLES
        ]
        state, slices = old_state, np.array([open_slice])
        if needs_job := self._schedule.find_job_slices(state, slices, np.zeros(1, np.int64))[0]:
            state = self._schedule.add_job(state, open_slice)
        state = msgspec.structs.replace(
            state.advance_to(open_slice, slices, 0),
            position=stop_time,
            open_counts=_count_exceptions(old_state, received, tables),
        )

        with store.commit(*leases) as commit:
            _replace_state(commit, old_state, state, open_slice if needs_job else None)
            for consumed in pending.values():
                consumed.consume_before(commit, open_slice + 1, stop_time)
            commit.add_files(files)
            insert_batch(commit, position, stop_time, width)
            commit.increment_counters(seconds_sealing=time.perf_counter() - started_at)
        self._cached_deduplicators = state, deduplicators
        return True

    def get_last_buffered_slice(self) -> int | None:
        """Return the slice in which the newest buffered edge or node event takes effect."""
        kinds = (BUFFER_KIND_BY_TABLE[name] for name in ACTIVITY_TABLES)
        slices = [file.last_slice for kind in kinds for file in self._store.files.list_files(kind)]
        open_slice = get_open_slice(self._store)
        return max(slices if open_slice is None else [open_slice, *slices]) if slices else None

    def flush_slices(self, *leases: Lease, last: int | None = None) -> None:
        """At the end of input, close every slice, and slice `last` provisionally.

        `last` defaults to the last buffered slice. Pass it if events may still be arriving.
        """
        last = self.get_last_buffered_slice() if last is None else last
        if last is not None:
            while self.close_slices(last, *leases):
                pass
            self.write_batch((last + 1) * self._slice_width, *leases)
            self._write_span(last + 1, leases, provisional=True)

    def _write_span(self, before_slice: int, leases: Sequence[Lease], *, provisional: bool) -> bool:
        started_at, store, width = time.perf_counter(), self._store, self._slice_width
        old_state = _read_state(store)
        open_slice = MIN_SLICE if old_state.open_slice is None else old_state.open_slice
        if before_slice <= open_slice:
            return False
        self._label_resolver.resolve_labels(before_slice)
        plan = plan_span(store, self._schedule, old_state, open_slice, before_slice)
        received, batched = {}, {}
        for name, pending in plan.pending.items():
            parts = list(pending.iterate_tables(plan.stop_slice))
            received[name] = _concat_rows(name, (part for part in parts if not _is_ordered(part)))
            batched[name] = _concat_rows(name, filter(_is_ordered, parts))
        deduplicators = self._take_deduplicators(old_state)
        new_rows = self._order_rows(received, old_state, deduplicators)
        tables = {
            name: omit_implied_times(_merge_rows(name, batched[name], new_rows[name]), width)
            for name in TABLES
        }
        files = [store.files.stage_table(name, tables[name]) for name in TABLES]
        active_slices, _ = count_by_slice((received[name] for name in ACTIVITY_TABLES), open_slice)
        # The plan also counted duplicates, which can only end a span earlier than a job requires.
        event_count = 0 if provisional else sum(len(tables[name]) for name in ACTIVITY_TABLES)
        # A provisional slice stays open, but its segment and its training job are final.
        state = plan.state.advance_to(plan.stop_slice - provisional, active_slices, event_count)
        counts: dict[str, int] = {name: len(table) for name, table in tables.items()}
        counts |= _count_exceptions(old_state, received, new_rows)
        has_new_events = any(len(new_rows[name]) for name in ACTIVITY_TABLES)

        with store.commit(*leases) as commit:
            _replace_state(commit, old_state, state, plan.job_slice)
            _delete_provisional_span(commit, plan.stop_slice)
            commit.add_files(files)
            first, last = _get_slice_range(tables, plan.stop_slice - 1)
            if any(counts.values()):
                insert_span(commit, first, last, state.segment, provisional, counts)
            # A provisional slice stays in the buffer, to be written again with later events.
            if not provisional:
                for pending in plan.pending.values():
                    pending.consume_before(commit, plan.stop_slice)
                if has_new_events:
                    start_time = max(old_state.get_position(width), first * width)
                    insert_batch(commit, start_time, (last + 1) * width, width)
            commit.increment_counters(seconds_sealing=time.perf_counter() - started_at)
        if not (provisional and has_new_events):
            self._cached_deduplicators = state, deduplicators
        return True

    def _load_unordered(self, name: TableName, last_slice: int) -> PendingFiles:
        files = self._store.files.list_files(BUFFER_KIND_BY_TABLE[name], last=last_slice)
        return PendingFiles(self._store, [file for file in files if file.last_time is None])

    def _order_rows(
        self, received: _Tables, state: ScheduleState, deduplicators: _Deduplicators
    ) -> _Tables:
        """Sort and deduplicate the rows, and add their effective times."""
        open_slice = MIN_SLICE if state.open_slice is None else state.open_slice
        tables, position = {}, state.get_position(self._slice_width)
        for name, table in received.items():
            table = sort_by_content(name, table, open_slice)
            if name in deduplicators:
                table = deduplicators[name].drop_duplicates(table)
            tables[name] = set_effective_times(table, np.maximum(get_row_times(table), position))
        return tables

    def _take_deduplicators(self, state: ScheduleState) -> _Deduplicators:
        """They are uncached until the commit, since a failed attempt leaves its events in them."""
        cached, self._cached_deduplicators = self._cached_deduplicators, None
        if cached and cached[0] == state:
            return cached[1]
        window_slices = self._settings.count_slices(self._settings.dedupe_window)
        deduplicators = {name: Deduplicator(window_slices) for name in ACTIVITY_TABLES}
        if (open_slice := state.open_slice) is not None:
            files = self._store.files
            for name, deduplicator in deduplicators.items():
                for table in files.scan_slices(name, open_slice - window_slices, open_slice - 1):
                    deduplicator.drop_duplicates(table)
                since = open_slice * self._slice_width
                kind = BUFFER_KIND_BY_TABLE[name]
                deduplicator.drop_duplicates(files.read_slices(kind, since=since))
        return deduplicators


def _read_state(source: Store | Commit) -> ScheduleState:
    return msgspec.convert(source.get_metadata(_SCHEDULE_KEY) or {}, ScheduleState)


def _replace_state(
    commit: Commit, old_state: ScheduleState, state: ScheduleState, job_slice: int | None
) -> None:
    if _read_state(commit) != old_state:
        raise FencedError("another worker has ordered these events")
    commit.set_metadata(_SCHEDULE_KEY, msgspec.to_builtins(state))
    if job_slice is not None:
        insert_job(commit, job_slice, state.segment, state.segment != old_state.segment)


def _is_ordered(table: pa.Table) -> bool:
    return EFFECTIVE_TIME in table.column_names


def _concat_rows(name: TableName, tables: Iterable[pa.Table]) -> pa.Table:
    return concat_tables([SCHEMAS[name].empty_table(), *filter(len, tables)])


def _merge_rows(name: TableName, batched: pa.Table, new_rows: pa.Table) -> pa.Table:
    if not len(batched):
        return new_rows
    return sort_by_content(name, concat_tables([batched, new_rows]), MIN_SLICE)


def _get_slice_range(tables: _Tables, default: int) -> tuple[int, int]:
    """`default` applies to a span of only duplicates, which is recorded for its counts."""
    ends = [
        table["slice"][end].as_py() for table in filter(len, tables.values()) for end in (0, -1)
    ]
    return min(ends, default=default), max(ends, default=default)


def _count_exceptions(state: ScheduleState, received: _Tables, stored: _Tables) -> dict[str, int]:
    """Return the late and duplicate counts, including those of the open slice's batches."""
    open_slice = MIN_SLICE if state.open_slice is None else state.open_slice
    counts = {
        "late": sum(
            int((get_slice_numbers(rows) < open_slice).sum()) for rows in received.values()
        ),
        "duplicates": sum(map(len, received.values())) - sum(map(len, stored.values())),
    }
    return {name: count + state.open_counts.get(name, 0) for name, count in counts.items()}


def _delete_provisional_span(commit: Commit, stop_slice: int) -> None:
    """Delete a provisional span before `stop_slice`, with its snapshot and node scores."""
    span = get_last_span(commit)
    if span and span.provisional and span.first_slice < stop_slice:
        commit.remove_files(list_files_since(commit, [*TABLES, "node_scores"], span.first_slice))
        delete_span(commit, span)
        rewind_cursors(commit, span.first_slice)
