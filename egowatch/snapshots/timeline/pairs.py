"""The history of the links between each pair of nodes."""

import numpy as np

from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.kernels.hashing import HashIndex, hash_pair, hash_pairs
from egowatch.snapshots.ragged import compute_index_map
from egowatch.snapshots.timeline.edges import MUTUAL, ONE_WAY, PARALLEL, EdgeLog
from egowatch.snapshots.timeline.versions import EDGE_OUT, EXPIRED_OUT

# A pair gets a new version in each slice in which either edge count changes to or from zero.
PAIR_VERSION = np.dtype(
    [
        ("slice", "i8"),
        ("low_node", "i4"),
        ("high_node", "i4"),
        ("forward_count", "u4"),  # edges from `low_node` to `high_node`
        ("reverse_count", "u4"),
        ("previous", "i4"),
    ],
    align=True,
)


class PairHistory:
    """Whether two nodes are linked as of a slice, at a cost independent of their degrees."""

    def __init__(self) -> None:
        self.pair_versions = GrowableArray(PAIR_VERSION)
        self.slots = HashIndex()

    def apply_changes(
        self, edge_log: EdgeLog, slices: Array, change_types: Array, rows: Array, edge_count: int
    ) -> None:
        """Apply `edge_count` arrivals and expiries, and record each one's effect in `edge_log`."""
        self.pair_versions.reserve_capacity(edge_count)
        if not self.slots.has_capacity(self.pair_versions.size + edge_count):
            self._rebuild_index(edge_count)
        buffers = (self.pair_versions.data, self.slots.data, self.pair_versions.size)
        self.pair_versions.size = _apply_changes(
            *buffers, edge_log.edges.data, slices, change_types, rows
        )

    def retain_versions(self, earliest_slice: int, node_index_map: Array) -> None:
        """Drop the versions that no query as of `earliest_slice` or later needs."""
        versions = self.pair_versions.used
        recent_mask = versions["slice"] > earliest_slice
        required_mask = (versions["forward_count"] | versions["reverse_count"]) > 0
        superseded = versions["previous"][~recent_mask]
        required_mask[superseded[superseded >= 0]] = False
        required_mask |= recent_mask
        versions = versions[required_mask]
        versions["previous"] = compute_index_map(required_mask)[versions["previous"]]
        versions["low_node"] = node_index_map[versions["low_node"]]
        versions["high_node"] = node_index_map[versions["high_node"]]
        self.pair_versions.replace_data(versions)
        self._rebuild_index(0)

    def _rebuild_index(self, extra_count: int) -> None:
        versions = self.pair_versions.used
        hashes = hash_pairs(versions["low_node"], versions["high_node"])
        self.slots.rebuild_index(hashes, extra_count)


@inline_kernel
def _find_slot(pair_versions: Array, slots: Array, low_node: int, high_node: int) -> int:
    """Return the slot of the pair's latest version, or the empty slot that ends the probe."""
    mask = len(slots) - 1
    slot = np.int64(hash_pair(low_node, high_node)) & mask
    while slots[slot] >= 0 and (
        pair_versions[slots[slot]].low_node != low_node
        or pair_versions[slots[slot]].high_node != high_node
    ):
        slot = (slot + 1) & mask
    return int(slot)


@kernel
def _apply_changes(
    pair_versions: Array,
    slots: Array,
    version_count: int,
    edges: Array,
    slices: Array,
    change_types: Array,
    rows: Array,
) -> int:
    """Return the updated `version_count`."""
    for change in range(len(change_types)):
        is_arrival = change_types[change] == EDGE_OUT
        if not is_arrival and change_types[change] != EXPIRED_OUT:
            continue
        edge, effect = edges[rows[change]], PARALLEL
        if edge.src != edge.dst:
            low_node, high_node = min(edge.src, edge.dst), max(edge.src, edge.dst)
            is_forward = edge.src < edge.dst
            slot = _find_slot(pair_versions, slots, low_node, high_node)
            latest = slots[slot]
            forward_count = np.int64(pair_versions[latest].forward_count) if latest >= 0 else 0
            reverse_count = np.int64(pair_versions[latest].reverse_count) if latest >= 0 else 0
            old_count, opposite_count = (
                (forward_count, reverse_count) if is_forward else (reverse_count, forward_count)
            )
            new_count = old_count + (1 if is_arrival else -1)
            if old_count == 0 or new_count == 0:
                effect = MUTUAL if opposite_count > 0 else ONE_WAY
                if latest < 0 or pair_versions[latest].slice != slices[change]:
                    version = pair_versions[version_count]
                    version.slice, version.previous = slices[change], latest
                    version.low_node, version.high_node = low_node, high_node
                    slots[slot] = version_count
                    version_count += 1
            version = pair_versions[slots[slot]]
            version.forward_count, version.reverse_count = (
                (new_count, opposite_count) if is_forward else (opposite_count, new_count)
            )
        if is_arrival:
            edge.arrival_effect = effect
        else:
            edge.expiry_effect = effect
    return version_count


@inline_kernel
def find_pair_links(
    pair_versions: Array, slots: Array, src: int, dst: int, as_of: int
) -> tuple[bool, bool]:
    """Return whether `src` has an edge to `dst` as of slice `as_of`, and `dst` one to `src`."""
    index = slots[_find_slot(pair_versions, slots, min(src, dst), max(src, dst))]
    while index >= 0 and pair_versions[index].slice > as_of:
        index = pair_versions[index].previous
    if index < 0:
        return False, False
    has_forward = pair_versions[index].forward_count > 0
    has_reverse = pair_versions[index].reverse_count > 0
    return (has_forward, has_reverse) if src < dst else (has_reverse, has_forward)
