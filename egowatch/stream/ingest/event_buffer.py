"""Durable storage, in `inbox/`, for events whose slice has not closed.

Each file is sorted by time, and its leading rows are consumed as the watermark advances. This is an
external merge sort, so unsorted input may be of any size.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.pipeline import PipelineSettings
from egowatch.snapshots.effective_time import get_row_times
from egowatch.snapshots.events import TIME_TYPE, Events, concat_tables
from egowatch.snapshots.labels import LABEL_COLUMNS
from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE, get_slice_numbers, set_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.data_files import BufferKind, DataFile
from egowatch.snapshots.store.repositories.data_files import consume_rows
from egowatch.snapshots.store.repositories.rejects import insert_rejects

REPLAYED_UNTIL = "replayed_until"
"""The metadata key of a finished replay's last event time, in microseconds."""

_STORED_REJECT_COLUMNS = ["origin", "reason", "record"]


@dataclass(frozen=True)
class StagedBatch:
    """Events that are written but not yet committed."""

    files: list[DataFile | None]
    rejects: pa.Table
    skipped_count: int
    filtered_count: int

    def add_to_commit(self, commit: Commit) -> None:
        commit.add_files(self.files)
        rejects = self.rejects.select(_STORED_REJECT_COLUMNS).to_pylist()
        insert_rejects(commit, (msgspec.json.encode(reject).decode() for reject in rejects))
        commit.increment_counters(
            rejects=len(rejects), skipped=self.skipped_count, filtered=self.filtered_count
        )


class EventBuffer:
    def __init__(self, store: Store, settings: PipelineSettings) -> None:
        self._store = store
        self._settings = settings
        self._replayed_until: int | None = store.get_metadata(REPLAYED_UNTIL)

    def stage_events(self, events: Events) -> StagedBatch:
        """The caller adds the result to the commit that records the offsets of `events`."""
        labels = self._fill_known_at(events.labels)
        is_edge_label = labels["id"].is_null()
        tables: dict[BufferKind, pa.Table] = {
            "inbox_edges": self._drop_replayed_events(events.edges),
            "inbox_nodes": self._drop_replayed_events(events.nodes),
            "inbox_labels": self._drop_replayed_labels(labels.filter(pc.invert(is_edge_label))),
            "inbox_edge_labels": labels.filter(is_edge_label),
        }
        files = [
            self._store.files.stage_table(kind, self._sort_by_time(table))
            for kind, table in tables.items()
        ]
        skipped_count = len(events) - sum(map(len, tables.values()))
        return StagedBatch(files, events.rejects, skipped_count, events.filtered_count)

    def add_events(self, events: Events) -> None:
        staged = self.stage_events(events)
        with self._store.commit() as commit:
            staged.add_to_commit(commit)

    def _sort_by_time(self, table: pa.Table) -> pa.Table:
        times = get_row_times(table)
        table = set_slice_numbers(table, times // int(self._settings.slice))
        if (np.diff(times) < 0).any():
            table = table.take(np.argsort(times, kind="stable"))
        return table.combine_chunks()

    def _fill_known_at(self, labels: pa.Table) -> pa.Table:
        """`known_at` defaults to `ts` plus --label-delay, and is never earlier than `ts`."""
        ts, known_at = (labels[name].cast(pa.int64()) for name in ("ts", "known_at"))
        known_at = pc.coalesce(known_at, pc.add(ts, int(self._settings.label_delay)))
        known_at = pc.max_element_wise(known_at, ts).cast(TIME_TYPE)
        return labels.set_column(labels.column_names.index("known_at"), "known_at", known_at)

    def _drop_replayed_events(self, events: pa.Table) -> pa.Table:
        if self._replayed_until is None:
            return events
        return events.filter(pc.greater(events["ts"], pa.scalar(self._replayed_until, TIME_TYPE)))

    def _drop_replayed_labels(self, labels: pa.Table) -> pa.Table:
        """Drop only exact duplicates: a chargeback is a new label with an old `ts`."""
        if len(labels) == len(self._drop_replayed_events(labels)):
            return labels
        # A replay has no late labels, so it stored each label in the slice of its `known_at`.
        known_slices = get_slice_numbers(self._sort_by_time(labels))
        stored = read_all_labels(self._store, int(known_slices[0]), int(known_slices[-1]))
        keys = _get_label_keys(labels).append_column("row", pa.array(np.arange(len(labels))))
        keys = keys.join(_get_label_keys(stored), LABEL_COLUMNS, join_type="left anti")
        # A stored label without an `event_id` covers every event of its node at its time.
        node_keys = _get_label_keys(stored.filter(stored["event_id"].is_null()))
        node_keys = node_keys.drop_columns("event_id")
        keys = keys.join(node_keys, node_keys.column_names, join_type="left anti")
        return labels.take(np.sort(np.asarray(keys["row"])))


class PendingFiles:
    """Buffer files of one kind, with their unconsumed rows."""

    def __init__(self, store: Store, files: list[DataFile]) -> None:
        self._tables = {file: store.files.read_file(file) for file in files}

    def find_last_time(self, stop_time: int) -> int | None:
        """Return the time of the latest row that `iterate_tables` gives for `stop_time`."""
        tables = filter(len, self.iterate_tables(MAX_SLICE, stop_time))
        return max((int(get_row_times(table).max()) for table in tables), default=None)

    def iterate_tables(self, before_slice: int, stop_time: int | None = None) -> Iterator[pa.Table]:
        for table in self._tables.values():
            yield table.slice(0, _count_rows_before(table, before_slice, stop_time))

    def consume_before(
        self, commit: Commit, before_slice: int, stop_time: int | None = None
    ) -> None:
        for file, table in self._tables.items():
            row_count = _count_rows_before(table, before_slice, stop_time)
            if row_count == len(table):
                commit.remove_files([file])
            elif row_count:
                consume_rows(commit, file, row_count, table["slice"][row_count].as_py())


def read_all_labels(store: Store, first: int = MIN_SLICE, last: int = MAX_SLICE) -> pa.Table:
    """Return the resolved labels of both the snapshots and the buffer. A label may be in both."""
    buffered = store.files.read_slices("inbox_labels", first, last, LABEL_COLUMNS)
    return concat_tables([store.files.read_slices("labels", first, last, LABEL_COLUMNS), buffered])


def _count_rows_before(table: pa.Table, before_slice: int, stop_time: int | None) -> int:
    row_count = int(np.searchsorted(get_slice_numbers(table), before_slice))
    if stop_time is None:
        return row_count
    # The files of a migrated store are sorted only by slice.
    return int(np.maximum.accumulate(get_row_times(table)[:row_count]).searchsorted(stop_time))


def _get_label_keys(labels: pa.Table) -> pa.Table:
    keys = {name: labels[name] for name in LABEL_COLUMNS}
    # Null keys never match in a join.
    return pa.table(keys | {"label": labels["label"].fill_null(-1)})
