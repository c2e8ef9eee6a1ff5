"""Kernels that compute the counts and aggregates of ego-graphs that `features.py` declares.

The aggregate vector of an ego-graph contains the values of `COUNT_FEATURES`, followed by a
flattened [roles, statistics, node features] array. A set of members is a bit mask, in which bit i
is the graph's member i and bit 0 is the centre.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from egowatch.models.trees.features import (
    COUNT_FEATURES,
    MAXIMUM,
    MEAN,
    MINIMUM,
    MOTIF_COUNT_FEATURES,
    ROLES,
    STATISTICS,
)
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.graph.adjacency import MAX_EGO_NODES
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.kernels.intrinsics import count_bits, find_lowest_bit

_ROLE_COUNT, _STATISTIC_COUNT = len(ROLES), len(STATISTICS)
_MASK_COUNT = len(ROLES) + len(MOTIF_COUNT_FEATURES)
_STATISTICS_OFFSET = len(COUNT_FEATURES)  # in the aggregate vector


class EgoGraphArrays(NamedTuple):
    """The arrays of `EgoGraphs`, with the types and memory layout that the kernels require."""

    values: Array  # [R, width] the node features to aggregate, after `apply_signed_log`
    member_offsets: Array
    member_rows: Array  # each member's row of `values`
    edge_offsets: Array
    edge_index: Array


class _ScratchBuffers(NamedTuple):
    successor_masks: Array  # by member
    predecessor_masks: Array  # by member
    member_masks: Array  # by role, then by motif
    value_counts: Array  # by node feature: the number of non-missing values
    aggregates: Array  # the aggregate vector


def compute_aggregate_indices(
    role_indices: Array, statistic_indices: Array, value_columns: Array, width: int
) -> Array:
    """Return the indices of these statistics in the aggregate vector of `width` node features."""
    block_indices = role_indices * _STATISTIC_COUNT + statistic_indices
    return np.asarray(_STATISTICS_OFFSET + block_indices * width + value_columns)


def convert_graphs(graphs: EgoGraphs, values: Array) -> EgoGraphArrays:
    """Convert `graphs` for the kernels. `values` has one row per row of `graphs.features`."""
    if len(graphs) and (max_node_count := np.diff(graphs.member_ptr).max()) > MAX_EGO_NODES:
        raise ValueError(
            f"graphs must have at most {MAX_EGO_NODES} nodes each; got {max_node_count}"
        )
    return EgoGraphArrays(
        values=values,
        member_offsets=np.require(graphs.member_ptr, np.int64, ["C", "W"]),
        member_rows=np.require(graphs.row_index, np.int32, ["C", "W"]),
        edge_offsets=np.require(graphs.edge_ptr, np.int64, ["C", "W"]),
        edge_index=np.require(graphs.edge_index, np.int32, ["C", "W"]),
    )


def _allocate_scratch(width: int) -> _ScratchBuffers:
    aggregate_count = _STATISTICS_OFFSET + _ROLE_COUNT * _STATISTIC_COUNT * width
    return _ScratchBuffers(
        successor_masks=np.zeros(MAX_EGO_NODES, np.int64),
        predecessor_masks=np.zeros(MAX_EGO_NODES, np.int64),
        member_masks=np.zeros(_MASK_COUNT, np.int64),
        value_counts=np.zeros(width, np.float32),
        aggregates=np.zeros(aggregate_count, np.float32),
    )


def write_aggregates(
    graphs: EgoGraphArrays,
    first_graph: int,
    aggregate_indices: Array,
    table: Array,
    first_column: int,
) -> None:
    """Write the `aggregate_indices` of each aggregate vector into `table`, from `first_column`.

    Row i of `table` belongs to graph `first_graph + i`.
    """
    width = graphs.values.shape[1]
    offsets = aggregate_indices[aggregate_indices >= _STATISTICS_OFFSET] - _STATISTICS_OFFSET
    is_required = np.zeros((_ROLE_COUNT, _STATISTIC_COUNT), np.bool_)
    is_required.flat[offsets // max(width, 1)] = True
    scratch = _allocate_scratch(width)
    _fill_table(graphs, first_graph, is_required, aggregate_indices, table, first_column, scratch)


def compute_member_masks(graphs: EgoGraphArrays) -> NDArray[np.int64]:
    """Return [B, roles + motifs] masks of the members that have each role or lie on each motif."""
    member_masks = np.empty((len(graphs.member_offsets) - 1, _MASK_COUNT), np.int64)
    _fill_member_masks(graphs, _allocate_scratch(0), member_masks)
    return member_masks


@kernel
def _fill_member_masks(
    graphs: EgoGraphArrays, scratch: _ScratchBuffers, member_masks: Array
) -> None:
    for graph_index in range(len(member_masks)):
        _classify_members(graphs, graph_index, scratch)
        for mask_index in range(_MASK_COUNT):
            member_masks[graph_index, mask_index] = scratch.member_masks[mask_index]


@inline_kernel
def _find_neighbours(member_mask: int, adjacency_masks: Array) -> tuple[int, int]:
    """Return masks of the nodes adjacent to at least one, and at least two, of `member_mask`.

    Both exclude the centre.
    """
    at_least_one = at_least_two = 0
    while member_mask:
        neighbours = adjacency_masks[find_lowest_bit(member_mask)]
        at_least_two |= at_least_one & neighbours
        at_least_one |= neighbours
        member_mask &= member_mask - 1
    return at_least_one & ~1, at_least_two & ~1


@inline_kernel
def _classify_members(graphs: EgoGraphArrays, graph_index: int, scratch: _ScratchBuffers) -> None:
    """Set `scratch.member_masks` for one graph, in the order of `COUNT_FEATURES`."""
    successors, predecessors = scratch.successor_masks, scratch.predecessor_masks
    first_member = graphs.member_offsets[graph_index]
    member_count = graphs.member_offsets[graph_index + 1] - first_member
    for member in range(member_count):
        successors[member] = predecessors[member] = 0
    for edge in range(graphs.edge_offsets[graph_index], graphs.edge_offsets[graph_index + 1]):
        source = graphs.edge_index[0, edge] - first_member
        target = graphs.edge_index[1, edge] - first_member
        successors[source] |= 1 << target
        predecessors[target] |= 1 << source
    senders, receivers = predecessors[0], successors[0]
    upstream, common_upstream = _find_neighbours(senders, predecessors)
    downstream, common_downstream = _find_neighbours(receivers, successors)
    co_receivers, common_co_receivers = _find_neighbours(senders, successors)
    co_senders, common_co_senders = _find_neighbours(receivers, predecessors)
    masks = scratch.member_masks
    masks[0], masks[1] = senders, receivers
    masks[2], masks[3] = upstream, downstream
    masks[4], masks[5] = co_receivers, co_senders
    # The centre's neighbours are ordered newest first, so the lowest bit is the latest one.
    masks[6], masks[7] = senders & -senders, receivers & -receivers
    masks[8] = ((2 << (member_count - 1)) - 1) & ~1  # every member except the centre
    masks[9] = (senders | receivers) & (upstream | downstream | co_receivers | co_senders)
    masks[10], masks[11] = receivers & upstream, upstream & downstream  # cycles of 3 and 4 edges
    masks[12], masks[13] = common_downstream, common_upstream
    masks[14], masks[15] = common_co_receivers, common_co_senders


@kernel
def _fill_table(
    graphs: EgoGraphArrays,
    first_graph: int,
    is_required: Array,
    aggregate_indices: Array,
    table: Array,
    first_column: int,
    scratch: _ScratchBuffers,
) -> None:
    aggregates, width = scratch.aggregates, graphs.values.shape[1]
    for graph_index in range(first_graph, first_graph + len(table)):
        _classify_members(graphs, graph_index, scratch)
        for mask_index in range(_MASK_COUNT):
            aggregates[mask_index] = count_bits(scratch.member_masks[mask_index])
        edge_count = graphs.edge_offsets[graph_index + 1] - graphs.edge_offsets[graph_index]
        aggregates[_MASK_COUNT] = edge_count
        for role_index in range(_ROLE_COUNT):
            member_mask = scratch.member_masks[role_index]
            role_offset = _STATISTICS_OFFSET + role_index * _STATISTIC_COUNT * width
            if is_required[role_index, MEAN]:
                mean_offset = np.uint64(role_offset + MEAN * width)
                _compute_means(graphs, graph_index, member_mask, scratch, mean_offset)
            if is_required[role_index, MINIMUM] or is_required[role_index, MAXIMUM]:
                minimum_offset = np.uint64(role_offset + MINIMUM * width)
                _compute_extrema(graphs, graph_index, member_mask, aggregates, minimum_offset)
        for index in range(len(aggregate_indices)):
            value = aggregates[np.uint64(aggregate_indices[index])]
            table[graph_index - first_graph, np.uint64(first_column + index)] = value


# Unsigned indices need no check for negative values, which lets the next two kernels vectorise.
@inline_kernel
def _compute_means(
    graphs: EgoGraphArrays,
    graph_index: int,
    member_mask: int,
    scratch: _ScratchBuffers,
    offset: np.uint64,
) -> None:
    """Write each column's mean over `member_mask` into `scratch.aggregates`, from `offset`."""
    values, value_counts, aggregates = graphs.values, scratch.value_counts, scratch.aggregates
    width = np.uint64(values.shape[1])
    for column in range(width):
        value_counts[column] = aggregates[offset + column] = 0
    while member_mask:
        member = graphs.member_offsets[graph_index] + find_lowest_bit(member_mask)
        row = np.uint64(graphs.member_rows[member])
        member_mask &= member_mask - 1
        for column in range(width):
            value = values[row, column]
            is_present = value == value
            aggregates[offset + column] += value if is_present else np.float32(0)
            value_counts[column] += np.float32(is_present)
    for column in range(width):
        aggregates[offset + column] /= value_counts[column]


@inline_kernel
def _compute_extrema(
    graphs: EgoGraphArrays, graph_index: int, member_mask: int, aggregates: Array, offset: np.uint64
) -> None:
    """Write the column minima over `member_mask`, then the maxima, from `offset`."""
    width = np.uint64(graphs.values.shape[1])
    for index in range(width + width):
        aggregates[offset + index] = np.nan
    while member_mask:
        member = graphs.member_offsets[graph_index] + find_lowest_bit(member_mask)
        row = np.uint64(graphs.member_rows[member])
        member_mask &= member_mask - 1
        for column in range(width):
            value = graphs.values[row, column]
            minimum, maximum = aggregates[offset + column], aggregates[offset + width + column]
            aggregates[offset + column] = (
                value if (value < minimum) | (minimum != minimum) else minimum
            )
            aggregates[offset + width + column] = (
                value if (value > maximum) | (maximum != maximum) else maximum
            )
