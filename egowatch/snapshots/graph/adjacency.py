"""Each version's most recent neighbours, in a list whose length is bounded at any degree.

A node appends its edges to a block of links. When the block is full, the links to its
`MAX_EGO_NODES` most recent neighbours are copied to a new block of twice their length. Older
versions keep referring to the old block, so every version's list is one short contiguous range.
"""

import numpy as np
from numpy.typing import NDArray

from egowatch.errors import InfrastructureError
from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.ragged import compute_offsets
from egowatch.snapshots.timeline.edges import PARALLEL, EdgeLog
from egowatch.snapshots.timeline.versions import EDGE_IN, EDGE_OUT, Changes

MAX_EGO_NODES = 64
"""The maximum size of an ego-graph, and so the number of neighbours that a list must retain."""

_MAX_BLOCK_LENGTH = 4 * MAX_EGO_NODES
_MAX_LINK_COUNT = 2**32 - 1

# A range of `links`, oldest first. A link is 2 * neighbour, plus 1 if the edge is incoming.
NEIGHBOUR_LIST = np.dtype([("start", "u4"), ("length", "i2"), ("spare_capacity", "i2")], align=True)


class Adjacency:
    def __init__(self) -> None:
        self.lists = GrowableArray(NEIGHBOUR_LIST)  # by version
        self.links = GrowableArray(np.int32)

    def apply_changes(self, changes: Changes, edge_log: EdgeLog, visited_bits: Array) -> None:
        """`visited_bits` is scratch space by node, and is all zero before and after the call."""
        version_count, index = len(changes.slices), 0
        self.lists.grow_by(version_count)
        recent_links = np.empty(2 * MAX_EGO_NODES, np.int32)
        while index < version_count:
            self.links.reserve_capacity(_MAX_BLOCK_LENGTH + 2 * (version_count - index))
            if len(self.links.data) > _MAX_LINK_COUNT:
                raise InfrastructureError(
                    f"the graph is too large: it needs {len(self.links.data):,} adjacency links, "
                    f"and the maximum is {_MAX_LINK_COUNT:,}; set --retention"
                )
            buffers = (self.lists.data, self.links.data, self.links.size, edge_log.edges.data)
            index, self.links.size = _apply_changes(
                *buffers, changes, index, visited_bits, recent_links
            )

    def retain_versions(self, version_mask: NDArray[np.bool_], node_index_map: Array) -> None:
        lists = self.lists.used[version_mask]
        starts = lists["start"].astype(np.int64)
        # The cumulative sum of `deltas` is the number of retained lists that cover each link.
        deltas = np.bincount(starts, minlength=self.links.size + 1)
        deltas -= np.bincount(
            starts + lists["length"] + lists["spare_capacity"], minlength=len(deltas)
        )
        link_mask = np.cumsum(deltas)[:-1] > 0
        lists["start"] = compute_offsets(link_mask)[starts]
        links = self.links.used[link_mask]
        self.lists.replace_data(lists)
        self.links.replace_data(2 * node_index_map[links >> 1] + (links & 1))


@inline_kernel
def _encode_link(edges: Array, changes: Changes, change: int) -> int:
    """Return the link for the edge of `change`, or -1 for a self-loop."""
    edge, is_incoming = edges[changes.rows[change]], changes.types[change] & 1
    if edge.src == edge.dst:
        return -1
    return int(2 * edge.src + 1 if is_incoming else 2 * edge.dst)


@kernel
def _apply_changes(
    lists: Array,
    links: Array,
    link_count: int,
    edges: Array,
    changes: Changes,
    index: int,
    visited_bits: Array,
    recent_links: Array,
) -> tuple[int, int]:
    """Process the new versions from `index` until `links` is nearly full.

    Return the next index and the updated `link_count`.
    """
    while index < len(changes.slices) and link_count + _MAX_BLOCK_LENGTH <= len(links):
        start = end = block_end = 0
        if changes.previous_versions[index] >= 0:
            old_list = lists[changes.previous_versions[index]]
            start = old_list.start
            end = start + old_list.length
            block_end = end + old_list.spare_capacity
        # A version's changes are ordered: expiries, then new edges, then the other types.
        change_start = change_end = changes.offsets[index]
        while change_end < changes.offsets[index + 1] and changes.types[change_end] <= EDGE_IN:
            if changes.types[change_end] < EDGE_OUT:
                change_start += 1
                if edges[changes.rows[change_end]].expiry_effect != PARALLEL:
                    expired_link = _encode_link(edges, changes, change_end)
                    start = _skip_expired_links(links, start, end, expired_link)
            change_end += 1
        if end + change_end - change_start <= block_end:
            for change in range(change_start, change_end):
                link = _encode_link(edges, changes, change)
                if link >= 0 and (end == start or links[end - 1] != link):
                    links[end] = link
                    end += 1
        else:
            count = _collect_recent_links(
                links,
                start,
                end,
                edges,
                changes,
                change_start,
                change_end,
                visited_bits,
                recent_links,
            )
            start, end, block_end = link_count, link_count + count, link_count + 2 * count
            for offset in range(count):
                links[end - 1 - offset] = recent_links[offset]
            link_count = block_end
        new_list = lists[changes.first_version + index]
        new_list.start, new_list.length = start, end - start
        new_list.spare_capacity = block_end - end
        index += 1
    return index, link_count


@inline_kernel
def _skip_expired_links(links: Array, start: int, end: int, expired_link: int) -> int:
    """Return the index after the last `expired_link` in the range, or `start` if there is none.

    Every link before that index has also expired, or occurs again after it.
    """
    while end > start and links[end - 1] != expired_link:
        end -= 1
    return end


@inline_kernel
def _collect_recent_links(
    links: Array,
    start: int,
    end: int,
    edges: Array,
    changes: Changes,
    change_start: int,
    change_end: int,
    visited_bits: Array,
    recent_links: Array,
) -> int:
    """Fill `recent_links` with the distinct links to the most recent neighbours, newest first.

    They come from the range of changes, and then from the range of `links`. Return their count.
    """
    link_count = neighbour_count = 0
    while change_end > change_start or end > start:
        if change_end > change_start:
            change_end -= 1
            link = _encode_link(edges, changes, change_end)
        else:
            end -= 1
            link = links[end]
        if link < 0 or visited_bits[link >> 1] & (1 << (link & 1)):
            continue
        neighbour_count += visited_bits[link >> 1] == 0
        if neighbour_count > MAX_EGO_NODES:
            break
        visited_bits[link >> 1] |= 1 << (link & 1)
        recent_links[link_count] = link
        link_count += 1
    for index in range(link_count):
        visited_bits[recent_links[index] >> 1] = 0
    return link_count
