"""Paged reads of one entity's events, labels and scores, with bounded I/O per request."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import reduce
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.detector_names import GRAPH_DETECTOR
from egowatch.snapshots.events import (
    ACTIVITY_TABLES,
    ID_COLUMNS,
    TABLES,
    TableName,
    concat_tables,
    list_entity_columns,
)
from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE, get_slice_numbers, select_slices
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import BUFFER_KIND_BY_TABLE, SCHEMAS, DataFile
from egowatch.snapshots.store.repositories.spans import get_last_span

PAGE_SIZE = 15
# The read budget of one request. A request exceeds it only to finish a slice.
MAX_SCAN_ROWS = 2_000_000
MAX_SCAN_BYTES = 256 << 20
MAX_SCAN_FILES = 200

_MAX_CHART_POINTS = 400


@dataclass(frozen=True)
class PageCursor:
    """A page starts at `last_slice` and goes back in time, skipping its newest `offset` rows."""

    last_slice: int = MAX_SLICE
    offset: int = 0


@dataclass(frozen=True)
class EventSelection:
    """Some of `entity`'s rows in `table_name`. All bounds are inclusive."""

    entity: str
    table_name: TableName
    last_slice: int
    first_slice: int = MIN_SLICE
    first_time: datetime | None = None
    last_time: datetime | None = None
    values: dict[str, list[str]] = field(default_factory=dict)  # the accepted ones, by column
    total_column: str | None = None

    def filter_rows(self, rows: pa.Table) -> pa.Table:
        rows = select_slices(rows, self.first_slice, self.last_slice)
        mask = np.full(len(rows), set(self.values) <= set(rows.column_names))
        for name in set(self.values) & set(rows.column_names):
            mask &= np.asarray(pc.is_in(rows[name], pa.array(self.values[name], pa.string())))
        if self.first_time:
            mask &= np.asarray(pc.greater_equal(rows["ts"], self.first_time))
        if self.last_time:
            mask &= np.asarray(pc.less_equal(rows["ts"], self.last_time))
        return rows.filter(mask)


@dataclass(frozen=True)
class HistoryPage:
    rows: pa.Table
    earlier_cursor: PageCursor | None  # None at the start of the history
    has_later_slices: bool
    selected_rows: pa.Table | None = None  # all of a selection's, if one request could read them


def read_event_page(
    store: Store,
    table_name: TableName,
    entity: str,
    cursor: PageCursor,
    selection: EventSelection | None = None,
) -> HistoryPage:
    """Return up to `PAGE_SIZE` of the entity's rows in `table_name`, newest first."""
    first_slice = selection.first_slice if selection else MIN_SLICE
    data_files = store.files.list_files(table_name, first_slice)
    page_end = cursor.offset + PAGE_SIZE

    def select_newest_first(rows: pa.Table) -> pa.Table:
        rows = select_slices(rows, MIN_SLICE, cursor.last_slice)
        rows = (
            selection.filter_rows(rows)
            if selection
            else rows.slice(max(0, len(rows) - page_end - 1))
        )
        return rows.take(np.arange(len(rows))[::-1])

    open_rows = _read_open_rows(store, table_name, entity, cursor.last_slice)
    tables, next_slice = [select_newest_first(open_rows)], None
    for data_file, next_slice in _iterate_files(data_files, cursor.last_slice):  # noqa: B007
        tables.append(select_newest_first(_read_entity_rows(store, table_name, data_file, entity)))
        if not selection and sum(map(len, tables)) > page_end:
            break
    rows = concat_tables(tables)
    earlier_cursor = None if next_slice is None else PageCursor(next_slice)
    if len(rows) > page_end:
        slices = get_slice_numbers(rows)
        offset = int((slices[:page_end] == slices[page_end]).sum())
        earlier_cursor = PageCursor(int(slices[page_end]), offset)
    page_rows = rows.slice(cursor.offset, PAGE_SIZE)
    if not selection:
        has_later_slices = _has_slices_after(data_files, cursor.last_slice)
        return HistoryPage(page_rows, earlier_cursor, has_later_slices)
    has_later_slices = cursor.last_slice < selection.last_slice
    is_complete = next_slice is None and not has_later_slices
    return HistoryPage(page_rows, earlier_cursor, has_later_slices, rows if is_complete else None)


def read_score_page(
    store: Store, entity: str, last_slice: int, *, centred: bool = False
) -> HistoryPage:
    """Return the entity's scores up to `last_slice`, oldest first.

    With `centred`, up to half of the read budget goes to the slices after `last_slice`.
    """
    data_files = store.files.list_files("node_scores", detector=GRAPH_DETECTOR)
    if centred:
        later_files = [data_file for data_file in data_files if data_file.last_slice > last_slice]
        total_cost = 0.0
        for data_file in later_files:
            total_cost += _compute_read_cost(data_file)
            if total_cost > 0.5:
                break
            last_slice = data_file.last_slice
    tables, next_slice = [SCHEMAS["node_scores"].empty_table()], None
    for data_file, next_slice in _iterate_files(data_files, last_slice):  # noqa: B007
        rows = _read_entity_rows(store, "node_scores", data_file, entity)
        tables.append(select_slices(rows, -MAX_SLICE, last_slice))
    rows = concat_tables(tables)
    return HistoryPage(
        _downsample_scores(rows.filter(rows["score"].is_valid()).sort_by("slice")),
        None if next_slice is None else PageCursor(next_slice),
        _has_slices_after(data_files, last_slice),
    )


def find_entities(
    store: Store, candidates: list[str], last_slice: int
) -> tuple[list[str], int | None]:
    """Return the `candidates` that occur in the events or labels up to `last_slice`.

    If the read budget ends before one is found, also return the slice at which to continue.
    """
    tables_by_file = {
        data_file: table_name
        for table_name in TABLES
        for kind in (table_name, BUFFER_KIND_BY_TABLE[table_name])
        for data_file in store.files.list_files(kind)
    }
    data_files = sorted(tables_by_file, key=lambda data_file: data_file.last_slice)
    next_slice = None
    for data_file, next_slice in _iterate_files(data_files, last_slice):  # noqa: B007
        columns = _read_id_columns(store, tables_by_file[data_file], data_file)
        if entities := {
            entity
            for column in columns
            for entity in column.filter(pc.is_in(column, pa.array(candidates))).unique().to_pylist()
        }:
            return sorted(entities), None
    return [], next_slice


def _read_open_rows(store: Store, table_name: TableName, entity: str, last_slice: int) -> pa.Table:
    """Return the entity's buffered events, since one can raise an alert before its slice closes."""
    last_span = get_last_span(store)
    first_slice = last_span.last_slice + 1 if last_span else MIN_SLICE
    tables = [SCHEMAS[table_name].empty_table()]
    if table_name in ACTIVITY_TABLES and first_slice <= last_slice:
        data_files = store.files.list_files(
            BUFFER_KIND_BY_TABLE[table_name], first_slice, last_slice
        )
        for data_file, _ in _iterate_files(data_files, last_slice):
            rows = _read_entity_rows(store, table_name, data_file, entity)
            tables.append(select_slices(rows, first_slice, last_slice))
    return concat_tables(tables).sort_by([("slice", "ascending"), ("ts", "ascending")])


def _iterate_files(
    data_files: list[DataFile], last_slice: int
) -> Iterator[tuple[DataFile, int | None]]:
    """Yield files from `last_slice` backwards until the read budget is spent.

    Each comes with the last slice of the next older file, or None if there is no such file.
    """
    candidates = [
        data_file for data_file in reversed(data_files) if data_file.first_slice <= last_slice
    ]
    total_cost, min_read_slice = 0.0, last_slice
    for next_index, data_file in enumerate(candidates, 1):
        next_slice = candidates[next_index].last_slice if next_index < len(candidates) else None
        yield data_file, next_slice
        total_cost += _compute_read_cost(data_file)
        min_read_slice = min(min_read_slice, data_file.first_slice)
        # Workers that share a slice write one file each, and a page must include all of them.
        if total_cost >= 1 and next_slice is not None and next_slice < min_read_slice:
            return


def _compute_read_cost(data_file: DataFile) -> float:
    """Return the fraction of a request's read budget that `data_file` uses."""
    return max(
        data_file.row_count / MAX_SCAN_ROWS,
        data_file.size_bytes / MAX_SCAN_BYTES,
        1 / MAX_SCAN_FILES,
    )


def _has_slices_after(data_files: list[DataFile], slice_number: int) -> bool:
    return bool(data_files) and data_files[-1].last_slice > slice_number


def _read_id_columns(store: Store, table_name: TableName, data_file: DataFile) -> pa.Table:
    """Without linked entities, the other columns are not decoded."""
    if not store.get_settings().reading.entity_kinds.by_linked_field:
        return store.files.read_file(data_file, ID_COLUMNS[table_name])
    rows = store.files.read_file(data_file)
    return rows.select(list_entity_columns(table_name, rows.column_names))


def _read_entity_rows(
    store: Store, kind: Literal[TableName, "node_scores"], data_file: DataFile, entity: str
) -> pa.Table:
    """Decode the id columns first, and the others only if `entity` occurs: most files lack it."""
    if kind == "edges" or kind == "nodes":
        id_columns = _read_id_columns(store, kind, data_file)
    else:
        id_columns = store.files.read_file(data_file, ["id"])
    entity_mask = reduce(pc.or_kleene, (pc.equal(column, entity) for column in id_columns))
    if not pc.any(entity_mask).as_py():
        return SCHEMAS[kind].empty_table()
    column_names = (
        [name for name in SCHEMAS[kind].names if name != "id"] if kind == "node_scores" else None
    )
    return store.files.read_file(data_file, column_names).filter(entity_mask)


def _downsample_scores(scores: pa.Table) -> pa.Table:
    """Keep the maximum of each of `_MAX_CHART_POINTS` buckets of rows, which preserves spikes."""
    buckets = np.arange(len(scores)) * _MAX_CHART_POINTS // max(len(scores), _MAX_CHART_POINTS)
    order = np.lexsort((-np.asarray(scores["score"]), buckets))
    return scores.take(order[np.unique(buckets, return_index=True)[1]])
