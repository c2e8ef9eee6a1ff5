"""Resolves corrections and withdrawals in the label history into the current labels.

A label replaces the earlier labels with its `id` and `ts`, except those of other events. So a label
with an `event_id` corrects only that event, and one without corrects every event of that node at
that time. A null `label` withdraws what it replaces.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.snapshots.events import LABEL_SCHEMA, TIME_TYPE

LABEL_COLUMNS = LABEL_SCHEMA.names
"""The stored columns, besides `slice`, that this module's functions read."""

NODE_VERDICT_ID = ""
"""The `event_id` of a verdict on a node alert. No event has it, since an id is never empty.

The verdict's `ts` is the start of its slice. With a null `event_id`, it would replace the labels of
the events at that time, which are all of the slice's events if their times are dates.
"""

EFFECTIVE_LABEL_SCHEMA = pa.schema(
    [("id", pa.string()), ("slice", pa.int64()), ("label", pa.int8()), ("known_slice", pa.int64())]
)
EVENT_LABEL_SCHEMA = pa.schema(
    [
        ("event_id", pa.string()),
        ("id", pa.string()),
        ("ts", TIME_TYPE),
        ("label", pa.int8()),
        ("known_slice", pa.int64()),
    ]
)

_Integers = NDArray[np.int64]


class _History(NamedTuple):
    """The rows of one `id` and `ts` are adjacent in `labels`, in the order in which they apply."""

    labels: pa.Table
    subjects: _Integers
    """By row: the index of its combination of `id`, `ts` and `event_id`."""
    current_rows: _Integers
    """By subject: the row that gives its current label, or -1 if an event's label replaced it."""


def get_effective_labels(labels: pa.Table, slice_width: int) -> pa.Table:
    """Return the highest current label per node and slice of `ts`, sorted by slice and id.

    `labels` are stored rows, whose `slice` is the one in which they became known. `known_slice` is
    the first slice in which the example had its label, so a repeated label does not count as new.
    """
    history, _, current_rows = _resolve_history(labels)
    is_current = np.zeros(len(history), np.bool_)
    is_current[current_rows[current_rows >= 0]] = True
    event_slices = np.asarray(history["ts"].cast(pa.int64())) // int(slice_width)
    rows = pa.table(
        [history["id"], event_slices, history["label"], history["slice"]],
        schema=EFFECTIVE_LABEL_SCHEMA,
    )
    rows = rows.append_column("is_current", pa.array(is_current)).filter(rows["label"].is_valid())
    groups = rows.group_by(["id", "slice", "label"]).aggregate(
        [("known_slice", "min"), ("is_current", "any")]
    )
    current = groups.filter(groups["is_current_any"]).rename_columns(
        {"known_slice_min": "known_slice"}
    )
    return _select_highest(current.select(EFFECTIVE_LABEL_SCHEMA.names), "slice", "id")


def get_event_labels(labels: pa.Table) -> pa.Table:
    """Return the current label per `event_id` and `ts`, sorted by `ts` and `event_id`.

    `labels` are stored rows, and `id` is the labelled end. If both ends are labelled, or several
    edges have the `event_id` and `ts`, the row with the highest label is returned. `known_slice` is
    the first slice in which the event had its label.
    """
    history, subjects, current_rows = _resolve_history(labels)
    values = np.asarray(history["label"].fill_null(-1))
    slices = np.asarray(history["slice"])
    known_slices = slices[current_rows]
    has_current_value = values == values[current_rows[subjects]]
    np.minimum.at(known_slices, subjects[has_current_value], slices[has_current_value])
    subject_rows = np.empty(len(current_rows), np.int64)
    subject_rows[subjects] = np.arange(len(history))
    events = history.select(["event_id", "id", "ts"]).take(subject_rows)
    events = pa.table(
        [*events.columns, values[current_rows], known_slices], schema=EVENT_LABEL_SCHEMA
    ).filter((pc.field("event_id") != NODE_VERDICT_ID) & (pc.field("label") >= 0))
    return _select_highest(events, "ts", "event_id")


def find_event_labels(event_labels: pa.Table, events: pa.Table) -> _Integers:
    """Return the index in `event_labels` of each row of `events`, or -1 if it has no label.

    Rows match on `event_id` and `ts`. `events` needs the `event_id` that `get_event_ids` returns.
    """
    keys = ["event_id", "ts"]
    left = events.select(keys).append_column("event", [np.arange(len(events))])
    right = event_labels.select(keys).append_column("label", [np.arange(len(event_labels))])
    matches = left.join(right, keys, join_type="inner", use_threads=False)
    indices = np.full(len(events), -1)
    indices[np.asarray(matches["event"])] = np.asarray(matches["label"])
    return indices


def _resolve_history(labels: pa.Table) -> _History:
    labels = labels.select([*LABEL_COLUMNS, "slice"])
    labels = labels.append_column("node", [_encode_strings(labels["id"])])
    sort_keys = ("node", "ts", "slice", "known_at", "label")
    labels = labels.sort_by([(key, "ascending") for key in sort_keys])
    rows = np.arange(len(labels))
    is_first = _flag_changes(labels, "node", "ts")
    groups = np.cumsum(is_first) - 1
    event_codes = _encode_strings(labels["event_id"])
    _, subjects = np.unique(groups * len(labels) + event_codes, return_inverse=True)
    last_rows = np.zeros(subjects.max(initial=-1) + 1, np.int64)
    np.maximum.at(last_rows, subjects, rows)

    is_node_label = np.asarray(labels["event_id"].is_null(), np.bool_)
    last_node_rows = np.full(int(is_first.sum()), -1)
    np.maximum.at(last_node_rows, groups[is_node_label], rows[is_node_label])
    is_last_in_group = np.append(is_first[1:], True)
    current_rows = np.maximum(last_rows, last_node_rows[groups[last_rows]])
    current_rows[is_node_label[last_rows] & ~is_last_in_group[last_rows]] = -1
    return _History(labels, subjects, current_rows)


def _encode_strings(strings: pa.ChunkedArray) -> _Integers:
    encoded = strings.combine_chunks().dictionary_encode(null_encoding="encode")
    return np.asarray(encoded.indices, np.int64)


def _flag_changes(table: pa.Table, *columns: str) -> NDArray[np.bool_]:
    """Flag the first row, and each row that differs from the previous one in any of `columns`."""
    is_changed: NDArray[np.bool_] = np.arange(len(table)) == 0
    for name in columns:
        is_changed[1:] |= np.asarray(pc.not_equal(table[name][1:], table[name][:-1]), np.bool_)
    return is_changed


def _select_highest(labels: pa.Table, *keys: str) -> pa.Table:
    """Return the row with the highest label for each value of `keys`, sorted by them."""
    tie_breakers = [("label", "descending"), ("known_slice", "ascending"), ("id", "ascending")]
    labels = labels.sort_by([*((key, "ascending") for key in keys), *tie_breakers])
    return labels.filter(_flag_changes(labels, *keys))
