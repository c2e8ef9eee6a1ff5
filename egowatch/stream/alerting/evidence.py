"""Builds each alert's evidence from its ego-graph: the top neighbours and edges."""

from collections.abc import Iterator
from itertools import product, repeat

import numpy as np
import pyarrow as pa

from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.features import built_in
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.ragged import compute_offsets
from egowatch.stream.alerting.alert import EgoGraph, Evidence, Link, Neighbour
from egowatch.stream.alerting.reasons import split_list
from egowatch.stream.alerting.transactions import find_links

FEATURE_KEYS = (built_in.LAST_LABEL_NORMAL.key, built_in.LAST_LABEL_ANOMALOUS.key)
MAX_NEIGHBOURS = 5
MAX_LINKS = 10

_MAX_MEMBERS = 64
# A lookup table avoids allocating a tuple for each of an ego-graph's hundreds of edges.
_PAIRS = np.fromiter(product(range(_MAX_MEMBERS), repeat=2), object)
_LABELS = np.array([None, 0, 1], object)
_LINK_SCHEMA = pa.schema({"src": pa.string(), "dst": pa.string(), "slice": pa.int64()})


def build_evidence(
    graphs: EgoGraphs,
    ids: IdIndex,
    member_weight: Array | None = None,
    slice_edges: tuple[pa.Table, Array] | None = None,
) -> Iterator[Evidence]:
    """Without `member_weight`, the neighbours are the most recent counterparties.

    `slice_edges` is the edge events to name in the links, and the slice of each graph.
    """
    member_ids = np.asarray(ids.get_ids(graphs.node_index))[graphs.row_index]
    labels = get_labels(graphs)
    weight = np.zeros(len(labels)) if member_weight is None else member_weight.astype(np.float64)
    weight = np.nan_to_num(weight, posinf=0, neginf=0).round(3)
    graph_index = np.repeat(np.arange(len(graphs)), np.diff(graphs.member_ptr))

    candidates = np.flatnonzero((graphs.hop > 0) & (weight > 0) | (graphs.hop == 1) & (weight == 0))
    top_members, neighbour_ptr = _select_top_items(
        candidates, graph_index[candidates], weight[candidates], MAX_NEIGHBOURS, len(graphs)
    )
    columns = (member_ids, graphs.hop, weight, labels)
    neighbours = list(map(Neighbour, *(column[top_members].tolist() for column in columns)))
    top_edges, link_ptr = _select_top_edges(graphs, top_members, weight, graph_index)
    src_ids, dst_ids = member_ids[graphs.edge_index[:, top_edges]]
    if slice_edges:
        edges, slices = slice_edges
        link_columns = [src_ids, dst_ids, slices.repeat(np.diff(link_ptr))]
        links = find_links(edges, pa.table(link_columns, schema=_LINK_SCHEMA))
    else:
        links = list(map(Link, src_ids.tolist(), dst_ids.tolist()))

    src, dst = (np.arange(len(graph_index)) - graphs.member_ptr[graph_index])[graphs.edge_index]
    pairs = split_list(_PAIRS[src * _MAX_MEMBERS + dst].tolist(), graphs.edge_ptr)
    members = (split_list(column.tolist(), graphs.member_ptr) for column in columns)
    return map(
        Evidence,
        split_list(neighbours, neighbour_ptr),
        split_list(links, link_ptr),
        map(EgoGraph, *members, pairs),
        repeat(None),
    )


def get_labels(graphs: EgoGraphs) -> Array:
    """Return each member's last known label: None, 0 or 1."""
    is_normal, is_anomalous = (
        graphs.features[:, graphs.feature_keys.index(key)] == 1 for key in FEATURE_KEYS
    )
    return np.asarray(_LABELS[(is_normal + 2 * is_anomalous)[graphs.row_index]])


def _select_top_edges(
    graphs: EgoGraphs, top_members: Array, weight: Array, graph_index: Array
) -> tuple[Array, Array]:
    """Select edges among the centre and `top_members`, and from hop 1 to a top member at hop 2."""
    # An edge is selected if the priorities of its endpoints sum to at least 4. The priority is 2
    # for the centre and top members at hop 1, 3 for top members at hop 2, and 1 for the rest
    # of hop 1.
    priorities = (graphs.hop < 2).astype(np.int8)
    priorities[graphs.member_ptr[:-1]] = 2
    priorities[top_members] = 1 + graphs.hop[top_members]
    src, dst = graphs.edge_index
    edges = np.flatnonzero(priorities[src] + priorities[dst] >= 4)
    src, dst = src[edges], dst[edges]
    return _select_top_items(
        edges, graph_index[src], weight[src] + weight[dst], MAX_LINKS, len(graphs)
    )


def _select_top_items(
    items: Array, graph_index: Array, weight: Array, limit: int, graph_count: int
) -> tuple[Array, Array]:
    """Return up to `limit` items per graph by descending `weight`, and each graph's offset."""
    counts = np.bincount(graph_index, minlength=graph_count)
    thousandths = (weight.clip(-1e6, 1e6) * 1000).astype(np.int64)
    order = np.argsort((graph_index << 32) - thousandths, kind="stable")
    rank = np.arange(len(items)) - compute_offsets(counts)[graph_index]
    return items[order[rank < limit]], compute_offsets(np.minimum(counts, limit))
