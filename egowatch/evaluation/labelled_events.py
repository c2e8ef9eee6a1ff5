"""Joins the labels on events to the stored edges and node events that they describe."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.snapshots.amounts import find_amount_column
from egowatch.snapshots.event_ids import compute_content_hashes, get_event_ids
from egowatch.snapshots.events import ACTIVITY_TABLES, TIME_TYPE, concat_tables, list_entity_columns
from egowatch.snapshots.labels import find_event_labels
from egowatch.snapshots.store import Store

_EVENT_SCHEMA = pa.schema(
    [
        ("event_id", pa.string()),
        ("ts", TIME_TYPE),
        ("slice", pa.int64()),
        ("label", pa.int8()),
        ("id", pa.string()),  # the labelled end
        ("amount", pa.float64()),
    ]
)
_LINK_SCHEMA = pa.schema(
    [("entity", pa.string()), ("slice", pa.int64()), ("label", pa.int8()), ("event", pa.int64())]
)


class LabelledEvents(NamedTuple):
    events: pa.Table
    links: pa.Table
    """A row per entity of each event. `event` is an index into `events`."""
    labels: pa.Table
    """The `label` per distinct `event_id` and `ts`, sorted by `ts`."""


def read_labelled_events(store: Store, event_labels: pa.Table) -> LabelledEvents:
    """`event_labels` is the result of `get_event_labels`. Events are read one file at a time."""
    tables, links, offset = [_EVENT_SCHEMA.empty_table()], [_LINK_SCHEMA.empty_table()], 0
    for table_name in ACTIVITY_TABLES if len(event_labels) else ():
        for events in store.files.scan_slices(table_name):
            event_ids = get_event_ids(events)
            labels = select_time_range(event_labels, events["ts"])
            indices = find_labels(labels, events, event_ids)
            rows = np.flatnonzero(indices >= 0)
            events, labels = events.take(rows), labels.take(indices[rows])
            amount_column = find_amount_column(events.column_names)
            amounts = events[amount_column] if amount_column else pa.nulls(len(rows))
            columns = [event_ids.take(rows), events["ts"], events["slice"], labels["label"]]
            tables.append(pa.table([*columns, labels["id"], amounts], schema=_EVENT_SCHEMA))
            link_columns = [events["slice"], labels["label"], offset + np.arange(len(rows))]
            links += [
                pa.table([events[name], *link_columns], schema=_LINK_SCHEMA).drop_null()
                for name in list_entity_columns(table_name, events.column_names)
            ]
            offset += len(rows)
    events = concat_tables(tables)
    labels = events.group_by(["event_id", "ts"], use_threads=False).aggregate([("label", "max")])
    labels = labels.rename_columns({"label_max": "label"}).sort_by("ts")
    return LabelledEvents(events, concat_tables(links), labels)


def select_time_range(labels: pa.Table, times: pa.ChunkedArray) -> pa.Table:
    """Return the rows of `labels`, which is sorted by `ts`, within the range of `times`."""
    bounds = pc.min_max(times.cast(pa.int64())).as_py()
    label_times = np.asarray(labels["ts"].cast(pa.int64()))
    start, stop = label_times.searchsorted([bounds["min"] or 0, (bounds["max"] or 0) + 1])
    return labels.slice(start, stop - start)


def find_labels(labels: pa.Table, events: pa.Table, event_ids: pa.Array) -> NDArray[np.int64]:
    """Return the index in `labels` of each event's label, or -1."""
    indices = find_event_labels(labels, pa.table({"event_id": event_ids, "ts": events["ts"]}))
    if not events["event_id"].null_count:
        return indices
    # The inline labels of identical events all have the generated id of the first of them.
    first_ids = get_event_ids(events, compute_content_hashes(events))
    shared = find_event_labels(labels, pa.table({"event_id": first_ids, "ts": events["ts"]}))
    return np.where(indices >= 0, indices, shared)
