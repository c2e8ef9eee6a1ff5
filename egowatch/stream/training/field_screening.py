"""Screens the fields for one training job, on the events and labels that were known before it."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.field_names import normalise_name, normalise_selector
from egowatch.config.settings import Settings
from egowatch.models.screening import (
    Cause,
    RowLabels,
    find_leaks,
    list_field_columns,
    screen_fields,
)
from egowatch.snapshots.event_ids import compute_content_hashes, get_event_ids
from egowatch.snapshots.events import ACTIVITY_TABLES, ID_COLUMNS, Events, TableName, concat_tables
from egowatch.snapshots.labels import (
    LABEL_COLUMNS,
    NODE_VERDICT_ID,
    find_event_labels,
    get_effective_labels,
    get_event_labels,
)
from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE, get_slice_numbers, set_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.stream.training.sampling import get_oldest_slice

_MAX_LABEL_ROWS = 100_000
_MAX_EVENT_ROWS = 200_000

ExcludedColumns = dict[TableName, dict[str, str]]
"""By table, the cause of each column that no trainer receives."""


def screen_job_fields(
    store: Store, settings: Settings, before_slice: int, recent: Events
) -> ExcludedColumns:
    """A field that --features names is the user's decision, and is never excluded."""
    causes = {name: screen_fields(recent[name]) for name in ACTIVITY_TABLES}
    tables = [name for name in ACTIVITY_TABLES if list_field_columns(recent[name])]
    label_files = store.files.scan_slices("labels", MIN_SLICE, before_slice - 1, newest_first=True)
    labels = _read_newest_rows(label_files, _MAX_LABEL_ROWS) if tables else None
    if labels is not None:
        # With a label delay, the labelled events are older than the recent ones.
        last_slice = pc.max(labels["ts"].cast(pa.int64())).as_py() // int(settings.pipeline.slice)
        slices = get_oldest_slice(settings, before_slice), min(last_slice, before_slice - 1)
        for name in tables:
            event_files = store.files.scan_slices(name, *slices, newest_first=True)
            if (rows := _read_newest_rows(event_files, _MAX_EVENT_ROWS)) is not None:
                assignments = _assign_labels(name, rows, labels, settings, before_slice)
                causes[name] = find_leaks(rows, assignments) | causes[name]
    return {name: _omit_selected_columns(causes[name], settings) for name in causes}


def screen_sample(events: Events, settings: Settings) -> ExcludedColumns:
    """Screen decoded events as a job would after all their labels were known.

    A column that passes has the cause "".
    """

    def add_slices(rows: pa.Table) -> pa.Table:
        slices = np.asarray(rows["ts"].cast(pa.int64())) // int(settings.pipeline.slice)
        return set_slice_numbers(rows, slices)

    labels, excluded = add_slices(events.labels.filter(events.labels["id"].is_valid())), {}
    for name in ACTIVITY_TABLES:
        rows = add_slices(events[name])
        causes = screen_fields(rows)
        if len(labels) and list_field_columns(rows):
            causes = (
                find_leaks(rows, _assign_labels(name, rows, labels, settings, MAX_SLICE)) | causes
            )
        excluded[name] = dict.fromkeys(list_field_columns(rows), "")
        excluded[name] |= _omit_selected_columns(causes, settings)
    return excluded


def _omit_selected_columns(causes: Mapping[str, Cause], settings: Settings) -> dict[str, str]:
    """Return the causes of the columns whose field --features does not name."""
    selected = {
        normalise_selector(name).removeprefix("features.") for name in settings.reading.features
    }
    return {
        column: str(cause)
        for column, cause in causes.items()
        if normalise_name(column.partition("_")[2]) not in selected
    }


def _assign_labels(
    table_name: TableName, rows: pa.Table, labels: pa.Table, settings: Settings, before_slice: int
) -> Iterator[RowLabels]:
    """Label `rows` by event, by each end's label in that slice, and by each end's only class.

    Both tables are stored rows, with a `slice` column.
    """
    pipeline, slices = settings.pipeline, get_slice_numbers(rows)
    defaults = np.full(len(rows), -1, np.int8)
    if pipeline.assume_normal_after is not None:
        defaults[slices < before_slice - pipeline.count_slices(pipeline.assume_normal_after)] = 0

    def select_labels(source: pa.Table, indices: np.ndarray) -> np.ndarray:
        values = np.append(np.asarray(source["label"]), -1)[indices]
        return np.where(indices >= 0, values, defaults).astype(np.int8)

    labels = labels.select([*LABEL_COLUMNS, "slice"])
    is_node_label = pc.equal(labels["event_id"], NODE_VERDICT_ID).fill_null(True)
    if not pc.all(is_node_label).as_py() and table_name == "edges":
        event_labels = get_event_labels(labels)
        event_ids = (
            get_event_ids(rows, compute_content_hashes(rows))
            if rows["event_id"].null_count
            else rows["event_id"]
        )
        indices = find_event_labels(
            event_labels, pa.table({"event_id": event_ids, "ts": rows["ts"]})
        )
        yield RowLabels(select_labels(event_labels, indices), np.arange(len(rows)))
        labels = labels.filter(is_node_label)
    if not len(labels):
        return
    examples = get_effective_labels(labels, pipeline.slice)
    nodes = examples.group_by("id").aggregate([("label", "min"), ("label", "max")])
    nodes = nodes.rename_columns({"label_max": "label"})
    nodes = nodes.filter(pc.equal(nodes["label_min"], nodes["label"]))
    numbered_examples = examples.select(["id", "slice"]).append_column(
        "example", [np.arange(len(examples))]
    )
    for column in ID_COLUMNS[table_name]:
        ids = rows[column].combine_chunks()
        pairs = pa.table({"id": ids, "slice": slices, "row": np.arange(len(rows))})
        matches = pairs.join(numbered_examples, ["id", "slice"], join_type="inner")
        example_indices = np.full(len(rows), -1)
        example_indices[np.asarray(matches["row"])] = np.asarray(matches["example"])
        node_indices = np.asarray(pc.index_in(ids, nodes["id"].combine_chunks()).fill_null(-1))
        id_codes = np.asarray(ids.dictionary_encode().indices, np.int64)
        slice_codes = np.unique(slices, return_inverse=True)[1]
        yield RowLabels(
            select_labels(examples, example_indices), id_codes * len(rows) + slice_codes
        )
        yield RowLabels(select_labels(nodes, node_indices), id_codes)


def _read_newest_rows(newest_first: Iterable[pa.Table], max_count: int) -> pa.Table | None:
    """Return the last `max_count` rows, which do not depend on file boundaries, or None."""
    tables, row_count = [], 0
    for table in newest_first:
        tables.append(table)
        if (row_count := row_count + len(table)) >= max_count:
            break
    if not row_count:
        return None
    return concat_tables(reversed(tables)).slice(max(row_count - max_count, 0))
