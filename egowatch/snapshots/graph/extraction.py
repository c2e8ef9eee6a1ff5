"""Selects each ego-graph's members and finds the edges among them.

A member's position is its index within its ego-graph. A set of members is a 64-bit mask by
position. A row is one node as of one slice, and consecutive ego-graphs of that slice share it.
"""

from typing import NamedTuple

import numpy as np

from egowatch.snapshots.graph.adjacency import MAX_EGO_NODES
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.kernels.intrinsics import count_bits, find_lowest_bit, prefetch
from egowatch.snapshots.timeline.pairs import find_pair_links
from egowatch.snapshots.timeline.versions import find_version

# The mask for each value of `ScratchBuffers.positions`.
_POSITION_MASKS = np.append(0, 1 << np.arange(MAX_EGO_NODES))

# `start` and `end` delimit the version's links. A hub has more neighbours than a list retains.
_ROW = np.dtype(
    [("start", "i8"), ("end", "i8"), ("node", "i4"), ("version", "i4"), ("is_hub", "i1")],
    align=True,
)


class GraphArrays(NamedTuple):
    """The state of the temporal graph that extraction reads."""

    versions: Array
    latest_versions: Array
    window: int
    structure_states: Array
    link_states: Array  # like `structure_states`, for linked entities; empty if there are none
    neighbour_lists: Array
    links: Array
    pair_versions: Array
    pair_slots: Array


class ScratchBuffers(NamedTuple):
    """One thread's working memory."""

    # By node:
    positions: Array  # its position in the current ego-graph plus 1, or 0 if it is not a member
    node_rows: Array  # its row; valid only if that row's `node` matches
    # By position, in order of selection:
    member_rows: Array
    cursors: Array  # the end of the member's unread links, which are read from newest to oldest
    target_masks: Array  # the members to which it has an edge
    output_positions: Array  # its position once the members are sorted by hop


class ExtractionBuffers(NamedTuple):
    """The output for a batch, allocated for ego-graphs of the maximum size."""

    rows: Array
    row_slices: Array
    member_ptr: Array
    member_rows: Array
    hops: Array
    target_masks: Array
    edge_ptr: Array


def allocate_scratch(node_capacity: int) -> ScratchBuffers:
    by_node = (np.zeros(node_capacity, np.int8), np.zeros(node_capacity, np.int32))
    by_position = (np.zeros(MAX_EGO_NODES, np.int64) for _ in range(4))
    return ScratchBuffers(*by_node, *by_position)


def extract_ego_graphs(
    graph: GraphArrays, nodes: Array, slices: Array, max_nodes: int, scratch: ScratchBuffers
) -> tuple[ExtractionBuffers, int]:
    """Return the ego-graphs, and the number of versions, links and pairs that were read."""
    capacity = len(nodes) * max_nodes
    output = ExtractionBuffers(
        rows=np.empty(capacity, _ROW),
        row_slices=np.empty(capacity, np.int64),
        member_ptr=np.zeros(len(nodes) + 1, np.int64),
        member_rows=np.empty(capacity, np.int32),
        hops=np.empty(capacity, np.int8),
        target_masks=np.empty(capacity, np.int64),
        edge_ptr=np.zeros(len(nodes) + 1, np.int64),
    )
    row_count, read_count = _extract_ego_graphs(graph, nodes, slices, max_nodes, scratch, output)
    member_count = output.member_ptr[-1]
    output = output._replace(
        rows=output.rows[:row_count],
        row_slices=output.row_slices[:row_count],
        member_rows=output.member_rows[:member_count],
        hops=output.hops[:member_count],
    )
    return output, read_count


@kernel
def _extract_ego_graphs(
    graph: GraphArrays,
    nodes: Array,
    slices: Array,
    max_nodes: int,
    scratch: ScratchBuffers,
    output: ExtractionBuffers,
) -> tuple[int, int]:
    row_count = first_row = read_count = 0
    for index in range(len(nodes)):
        as_of = slices[index]
        if index and as_of != slices[index - 1]:
            first_row = row_count
        member_count, row_count, selection_reads = _select_members(
            graph, nodes[index], as_of, max_nodes, scratch, output, first_row, row_count
        )
        read_count += selection_reads + _find_edges(
            graph, as_of, member_count, scratch, output.rows
        )
        _write_ego_graph(index, member_count, scratch, output)
    return row_count, read_count


@inline_kernel
def _select_members(
    graph: GraphArrays,
    centre: int,
    as_of: int,
    max_nodes: int,
    scratch: ScratchBuffers,
    output: ExtractionBuffers,
    first_row: int,
    row_count: int,
) -> tuple[int, int, int]:
    """Return the member count, the updated `row_count` and the read count.

    The centre's neighbours fill up to half of `max_nodes`. Each of them then adds one neighbour at
    a time, round-robin. Any remaining capacity goes to further neighbours of the centre, and then
    to their neighbours. Rows from `first_row` on belong to slice `as_of`, and are reused.
    """
    member_count = source = read_count = 0
    first_hop_mask = 0
    pending_mask = 0  # first-hop members that may have unread links
    round_mask = 0  # pending members that have yet to add a node in this round
    node, centre_limit = centre, max_nodes // 2 + 1
    while True:
        if scratch.positions[node] == 0:
            row = scratch.node_rows[node]
            if not (first_row <= row < row_count and output.rows[row].node == node):
                row, row_count = row_count, row_count + 1
                read_count += _initialise_row(graph, node, as_of, output, row)
                scratch.node_rows[node] = row
            scratch.member_rows[member_count] = row
            scratch.cursors[member_count] = output.rows[row].end
            member_count += 1
            scratch.positions[node] = member_count
            round_mask &= round_mask - 1
            if member_count == max_nodes:
                return member_count, row_count, read_count
        if source == 0 and node != centre:
            bit = 1 << (scratch.positions[node] - 1)
            pending_mask |= bit & ~first_hop_mask
            first_hop_mask |= bit
        while True:  # select `source`, the member whose next link is read
            if (
                member_count < centre_limit
                and scratch.cursors[0] > output.rows[scratch.member_rows[0]].start
            ):
                source = 0
                break
            if pending_mask:
                round_mask = round_mask if round_mask else pending_mask
                source = find_lowest_bit(round_mask)
                if scratch.cursors[source] > output.rows[scratch.member_rows[source]].start:
                    break
                pending_mask &= ~(1 << source)
                round_mask &= round_mask - 1
            elif centre_limit < max_nodes:
                centre_limit = max_nodes
            else:
                return member_count, row_count, read_count
        scratch.cursors[source] -= 1
        node = graph.links[scratch.cursors[source]] >> 1
        next_node = graph.links[max(scratch.cursors[source] - 1, 0)] >> 1
        prefetch(scratch.positions, next_node)
        prefetch(scratch.node_rows, next_node)
        prefetch(graph.latest_versions, next_node)
        read_count += 1


@inline_kernel
def _initialise_row(
    graph: GraphArrays, node: int, as_of: int, output: ExtractionBuffers, row_index: int
) -> int:
    """Return the number of steps in the search for the node's version."""
    prefetch(graph.neighbour_lists, graph.latest_versions[node])
    version, step_count = find_version(
        graph.versions, graph.latest_versions, graph.window, node, as_of
    )
    row = output.rows[row_index]
    row.node, row.version, output.row_slices[row_index] = node, version, as_of
    row.start = row.end = row.is_hub = 0
    if version >= 0:
        row.start = graph.neighbour_lists[version].start
        row.end = row.start + graph.neighbour_lists[version].length
        prefetch(graph.links, row.end - 1)
        if (
            row.end - row.start >= MAX_EGO_NODES
        ):  # only a list this long can have dropped older links
            state = graph.structure_states[version]
            neighbour_count = state.successor_count + state.predecessor_count - state.mutual_count
            if len(graph.link_states):
                state = graph.link_states[version]
                neighbour_count += state.successor_count + state.predecessor_count
            row.is_hub = neighbour_count > MAX_EGO_NODES
    return step_count


@inline_kernel
def _find_edges(
    graph: GraphArrays, as_of: int, member_count: int, scratch: ScratchBuffers, rows: Array
) -> int:
    """Fill `scratch.target_masks`, and return the read count.

    The list of a member that is not a hub supplies its outgoing edges, and its incoming edges from
    hubs. The edges between two hubs come from the pair history.
    """
    target_masks, read_count, hub_mask = scratch.target_masks, 0, 0
    for member in range(member_count):
        target_masks[member] = 0
        hub_mask |= rows[scratch.member_rows[member]].is_hub << member
    for member in range(member_count):
        row, bit = rows[scratch.member_rows[member]], 1 << member
        outgoing_mask = incoming_mask = 0
        if row.is_hub:
            remaining_mask = hub_mask & (bit - 1)
            read_count += count_bits(remaining_mask)
            while remaining_mask:
                other_member = find_lowest_bit(remaining_mask)
                remaining_mask &= remaining_mask - 1
                other_node = rows[scratch.member_rows[other_member]].node
                has_outgoing, has_incoming = find_pair_links(
                    graph.pair_versions, graph.pair_slots, row.node, other_node, as_of
                )
                outgoing_mask |= int(has_outgoing) << other_member
                incoming_mask |= int(has_incoming) << other_member
        else:
            read_count += row.end - row.start
            for index in range(row.start, row.end):  # branchless: a branch would be unpredictable
                link = graph.links[np.uint64(index)]
                neighbour_mask = _POSITION_MASKS[np.uint8(scratch.positions[np.uint64(link >> 1)])]
                incoming_mask |= neighbour_mask & -(link & 1)
                outgoing_mask |= neighbour_mask & ((link & 1) - 1)
        target_masks[member] |= outgoing_mask
        incoming_mask &= hub_mask
        while incoming_mask:
            target_masks[find_lowest_bit(incoming_mask)] |= bit
            incoming_mask &= incoming_mask - 1
    return read_count


@inline_kernel
def _write_ego_graph(
    graph_index: int, member_count: int, scratch: ScratchBuffers, output: ExtractionBuffers
) -> None:
    """Write the members to `output` sorted by hop, and reset `scratch.positions`.

    Hops come from the edges, because a neighbour of the centre may have been selected through
    another neighbour.
    """
    first_member, edge_count = output.member_ptr[graph_index], 0
    inner_mask = scratch.target_masks[0] | 1  # the centre and the first hop
    for member in range(member_count):
        inner_mask |= (scratch.target_masks[member] & 1) << member
    next_inner, next_outer, moved_mask = 0, count_bits(inner_mask), 0
    for member in range(member_count):
        is_inner = inner_mask >> member & 1
        scratch.output_positions[member] = next_inner if is_inner else next_outer
        next_inner, next_outer = next_inner + is_inner, next_outer + 1 - is_inner
        moved_mask |= (scratch.output_positions[member] != member) << member
    for member in range(member_count):
        target_mask = scratch.target_masks[member]
        index = first_member + scratch.output_positions[member]
        edge_count += count_bits(target_mask)
        output.target_masks[index], target_mask = (
            target_mask & ~moved_mask,
            target_mask & moved_mask,
        )
        while target_mask:
            target_position = scratch.output_positions[find_lowest_bit(target_mask)]
            output.target_masks[index] |= 1 << target_position
            target_mask &= target_mask - 1
        output.member_rows[index] = scratch.member_rows[member]
        output.hops[index] = 2 - (inner_mask >> member & 1)
        scratch.positions[output.rows[scratch.member_rows[member]].node] = 0
    output.hops[first_member] = 0
    output.member_ptr[graph_index + 1] = first_member + member_count
    output.edge_ptr[graph_index + 1] = output.edge_ptr[graph_index] + edge_count


@kernel
def fill_edge_index(member_ptr: Array, target_masks: Array, edge_index: Array) -> None:
    """Write the edges in `target_masks` to `edge_index`, sorted by source and then by target."""
    edge = 0
    for graph_index in range(len(member_ptr) - 1):
        for member in range(member_ptr[graph_index], member_ptr[graph_index + 1]):
            remaining_mask = target_masks[member]
            while remaining_mask:
                edge_index[0, edge] = member
                edge_index[1, edge] = member_ptr[graph_index] + find_lowest_bit(remaining_mask)
                remaining_mask &= remaining_mask - 1
                edge += 1
