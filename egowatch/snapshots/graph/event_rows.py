"""Converts the tables of one append to arrays, and orders the changes that they cause."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from egowatch.snapshots.events import (
    Events,
)
from egowatch.snapshots.graph.links import LINK_SCHEMA, list_links
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.timeline.versions import EDGE_OUT, EXPIRED_OUT, LABEL, NODE_EVENT


@dataclass(frozen=True)
class EventRows:
    """One table's rows as arrays. For edges, `nodes` has shape [rows, 2]."""

    nodes: Array
    slices: Array
    times: Array
    values: Array
    is_link: Array | None = None
    """For the edges of a graph with linked entities."""


class SortedTable(NamedTuple):
    """A table, stably sorted by slice and then by time, with those two columns as arrays."""

    table: pa.Table
    slices: Array
    times: Array


NO_LINKS = SortedTable(LINK_SCHEMA.empty_table(), np.empty(0, np.int64), np.empty(0, np.int64))


def sort_events(events: Events) -> tuple[SortedTable, SortedTable, SortedTable]:
    """Return the edges, node events and labels. Labels sort by `known_at` before `ts`."""
    labels, known_at = events.labels, None
    if labels["id"].null_count:
        labels = labels.filter(labels["id"].is_valid())
    if len(labels) > 1:
        known_at = _convert_to_int64(labels["known_at"])  # a null becomes the minimum value
    return _sort_table(events.edges), _sort_table(events.nodes), _sort_table(labels, known_at)


def _convert_to_int64(column: pa.ChunkedArray) -> Array:
    return np.asarray(column.to_numpy().astype(np.int64))


def _sort_table(table: pa.Table, known_at: Array | None = None) -> SortedTable:
    if not len(table):
        return SortedTable(table, np.empty(0, np.int64), np.empty(0, np.int64))
    slices, times = _convert_to_int64(table["slice"]), _convert_to_int64(table["ts"])
    keys = (times, slices) if known_at is None else (times, known_at, slices)
    if all((key[1:] >= key[:-1]).all() for key in keys):
        return SortedTable(table, slices, times)
    order = np.lexsort(keys)
    return SortedTable(table.take(order), slices[order], times[order])


def collect_links(edges: SortedTable, nodes: SortedTable) -> SortedTable:
    """Return the links of the events. `merge_links` sorts them."""
    links = list_links(edges.table, nodes.table)
    return SortedTable(links, _convert_to_int64(links["slice"]), _convert_to_int64(links["ts"]))


def intern_nodes(
    ids: IdIndex, edges: SortedTable, nodes: SortedTable, labels: SortedTable, links: SortedTable
) -> list[Array]:
    """Return the node indices of each table.

    Ids are interned in slice order, so an index does not depend on how appends group the slices.
    """
    sources = [(edges, "src"), (edges, "dst"), (nodes, "id"), (labels, "id")]
    sources += [(links, "src"), (links, "dst")]
    chunks = [chunk for rows, column in sources for chunk in rows.table[column].chunks]
    text = pa.chunked_array(chunks, pa.string())
    slices = np.concatenate([rows.slices for rows, _ in sources])
    if (slices == slices[0]).all():
        indices = ids.intern_ids(text)
    else:
        order, indices = np.argsort(slices, kind="stable"), np.empty(len(slices), np.int32)
        indices[order] = ids.intern_ids(text.cast(pa.large_string()).take(order))
    node_start = 2 * len(edges.table)
    label_start = node_start + len(nodes.table)
    link_start = label_start + len(labels.table)
    return [
        indices[:node_start].reshape(2, -1).T,
        indices[node_start:label_start],
        indices[label_start:link_start],
        indices[link_start:].reshape(2, -1).T,
    ]


def merge_links(edges: EventRows, links: SortedTable, link_nodes: Array) -> EventRows:
    """Return `edges` and `links` in time order. The values of a link are all missing."""
    slices, times = np.r_[edges.slices, links.slices], np.r_[edges.times, links.times]
    order = np.lexsort((times, slices))
    is_link = order >= len(edges.slices)
    values = np.full((len(order), edges.values.shape[1]), np.nan, edges.values.dtype)
    values[~is_link] = edges.values
    nodes = np.concatenate([edges.nodes, link_nodes])[order]
    return EventRows(nodes, slices[order], times[order], values, is_link)


def break_ties_by_hash(edges: EventRows, ids: IdIndex) -> EventRows:
    """Order the edges that share a slice and a timestamp by a hash of their endpoints' ids.

    In id order, the text of an id would decide which neighbours count as the most recent.
    """
    is_new_time = (edges.times[1:] != edges.times[:-1]) | (edges.slices[1:] != edges.slices[:-1])
    if is_new_time.all():
        return edges
    hashes = ids.get_hashes(edges.nodes)
    keys = (hashes[:, 0] * np.uint64(3) + hashes[:, 1]) >> np.uint64(32)
    keys[1:] |= np.cumsum(is_new_time, dtype=np.uint64) << np.uint64(32)
    order = np.argsort(keys, kind="stable")
    is_link = None if edges.is_link is None else edges.is_link[order]
    return replace(edges, nodes=edges.nodes[order], values=edges.values[order], is_link=is_link)


def merge_changes(
    edges: Array,
    expired_rows: Array,
    new_rows: Array,
    node_events: EventRows,
    labels: EventRows,
    window: int,
) -> tuple[Array, Array, Array, Array]:
    """Return each change's node, slice, type and row, sorted by slice.

    `expired_rows` and `new_rows` index `edges`, and each of them changes both endpoints. Within a
    slice, the order is expiries, new edges, node events, labels.
    """
    edge_rows = np.concatenate([expired_rows, new_rows])
    edge_slices = edges["slice"][edge_rows]
    edge_slices[: len(expired_rows)] += window
    change_types = np.array([EXPIRED_OUT, EDGE_OUT, NODE_EVENT, LABEL], np.int8).repeat(
        [2 * len(expired_rows), 2 * len(new_rows), len(node_events.nodes), len(labels.nodes)],
    )
    change_types[1 : 2 * len(edge_rows) : 2] += 1  # the direction bit of each edge's `dst`
    endpoints = np.empty(2 * len(edge_rows), np.int32)
    endpoints[::2], endpoints[1::2] = edges["src"][edge_rows], edges["dst"][edge_rows]
    nodes = np.concatenate([endpoints, node_events.nodes, labels.nodes])
    rows = np.concatenate(
        [edge_rows.repeat(2), np.arange(len(node_events.nodes)), np.arange(len(labels.nodes))]
    )
    slices = np.concatenate([edge_slices.repeat(2), node_events.slices, labels.slices])
    order = np.argsort(slices, kind="stable")
    return nodes[order], slices[order], change_types[order], rows[order]
