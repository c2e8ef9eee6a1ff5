"""Looks up the edges of a span, for the evidence and the amounts of its node alerts."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.snapshots.amounts import find_amount_column
from egowatch.snapshots.event_ids import get_event_ids
from egowatch.snapshots.events import NUMBER_PREFIX, list_entity_columns
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.arrays import Array
from egowatch.stream.alerting.alert import Link
from egowatch.stream.alerting.event_records import collect_fields, convert_to_datetimes

_MAX_LINK_FIELDS = 4

LinkDetails = tuple[datetime, str, dict[str, Any]]


def find_links(edges: pa.Table, pairs: pa.Table) -> list[Link]:
    """Return a link for each `src`, `dst` and `slice` of `pairs`, with that slice's last event."""
    edges = edges.filter(pc.is_in(edges["src"], pairs["src"]))
    index = IdIndex()
    pair_indices = index.intern_ids(_join_keys(pairs, "src", "dst"))
    counts, last_rows = np.zeros(len(index), np.int64), np.full(len(index), -1)
    for column in list_entity_columns("edges", edges.column_names)[1:]:
        indices = index.find_indices(_join_keys(edges, "src", column))
        rows = np.flatnonzero(indices >= 0)
        counts += np.bincount(indices[rows], minlength=len(index))
        np.maximum.at(last_rows, indices[rows], rows)
    rows = last_rows[pair_indices]
    rows = rows[rows >= 0]
    # Identical events are numbered, so their ids are computed before any is left out.
    details = iterate_link_details(edges.take(rows), get_event_ids(edges).take(rows))
    columns = (pairs["src"].to_pylist(), pairs["dst"].to_pylist(), counts[pair_indices].tolist())
    return [
        Link(src, dst, count, *next(details)) if count else Link(src, dst)
        for src, dst, count in zip(*columns, strict=True)
    ]


def iterate_link_details(events: pa.Table, event_ids: pa.Array) -> Iterator[LinkDetails]:
    """Yield the `ts`, `event_id` and `fields` of a `Link` for each event."""
    times = convert_to_datetimes(np.asarray(events["ts"].cast(pa.int64())))
    fields = collect_fields(events, [(NUMBER_PREFIX,)], _MAX_LINK_FIELDS)
    return zip(times, event_ids.to_pylist(), fields, strict=True)


def get_amounts(events: pa.Table) -> NDArray[np.float64]:
    """NaN where an event has no amount."""
    column = find_amount_column(events.column_names)
    return np.asarray(events[column], np.float64) if column else np.full(len(events), np.nan)


def sum_node_amounts(edges: pa.Table, nodes: pa.Table) -> NDArray[np.float64]:
    """Return the largest total of each `entity` of `nodes` in its `slice`, in any one role.

    That is the larger of what it sent and received. It is NaN if none of its edges has an amount.
    """
    index = IdIndex()
    node_indices = index.intern_ids(_join_keys(nodes, "entity"))
    totals = np.full(len(index), np.nan)
    for column in list_entity_columns("edges", edges.column_names):
        matches = edges.filter(pc.is_in(edges[column], nodes["entity"]))
        indices, amounts = index.find_indices(_join_keys(matches, column)), get_amounts(matches)
        is_counted = (indices >= 0) & ~np.isnan(amounts)
        indices = indices[is_counted]
        sums: Array = np.bincount(indices, np.abs(amounts[is_counted]), len(index))
        totals[indices] = np.fmax(totals[indices], sums[indices])
    return totals[node_indices]


def _join_keys(table: pa.Table, *id_columns: str) -> pa.ChunkedArray:
    columns = (table[name].cast(pa.string()) for name in ("slice", *id_columns))
    return pc.binary_join_element_wise(*columns, "\0")
