"""Each node's versions, and the search for the version that is current as of a slice."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.ragged import compute_index_map

NEVER = -(2**63)
"""The slice or timestamp of an event that has not occurred. It precedes every real value."""
UNBOUNDED = 2**62
"""The window of a graph without retention, and the end of an open range of slices."""

# Change types. For an edge's change, the low bit is the direction: 0 for out, 1 for in.
EXPIRED_OUT, EXPIRED_IN, EDGE_OUT, EDGE_IN, NODE_EVENT, LABEL = range(6)

VERSION = np.dtype(
    [
        ("slice", "i8"),
        ("last_active_slice", "i8"),  # the last slice with an edge or a node event
        ("last_event_slice", "i8"),  # the last slice with an edge, a node event or a label
        ("node", "i4"),
        ("previous", "i4"),
        ("jump", "i4"),  # a skew-binary jump pointer, so that a search takes logarithmic time
        ("depth", "i4"),
    ],
    align=True,
)


class Changes(NamedTuple):
    """The versions that one append creates, and the changes that each version applies."""

    first_version: int
    # One element per new version:
    slices: Array
    previous_versions: Array  # the version whose state it inherits, or -1 if it starts empty
    offsets: Array  # the start of its range in `types` and `rows`; the next element is the end
    # One element per change:
    types: Array
    rows: Array  # an index into the edge log, the node events or the labels, depending on the type


class Timeline:
    """All versions, ordered by slice and, within a slice, by their nodes' first change."""

    def __init__(self, window: int) -> None:
        self.window = window
        self.versions = GrowableArray(VERSION)
        self.latest_versions = GrowableArray(np.int32)  # by node

    def add_nodes(self, total_count: int) -> None:
        """Add nodes without versions until there are `total_count` nodes."""
        self.latest_versions.extend(np.full(total_count - self.latest_versions.size, -1, np.int32))

    def create_versions(
        self, nodes: Array, slices: Array, change_types: Array, rows: Array
    ) -> Changes:
        """Create a version for each distinct node and slice. The changes must be in time order."""
        change_count = len(nodes)
        self.versions.reserve_capacity(change_count)
        changes = Changes(
            first_version=self.versions.size,
            slices=np.empty(change_count, np.int64),
            previous_versions=np.empty(change_count, np.int32),
            offsets=np.zeros(change_count + 2, np.int64),
            types=np.empty_like(change_types),
            rows=np.empty_like(rows),
        )
        buffers = (self.versions.data, self.latest_versions.data, self.window)
        change_versions = np.empty(change_count, np.int32)
        version_count = _create_versions(
            *buffers, nodes, slices, change_types, rows, change_versions, changes
        )
        self.versions.size += version_count
        return changes._replace(
            slices=changes.slices[:version_count],
            previous_versions=changes.previous_versions[:version_count],
        )

    def find_versions(self, nodes: Array, slices: Array) -> NDArray[np.int32]:
        """Return each node's version as of its slice, or -1 if it has none."""
        matches = np.empty(len(nodes), np.int32)
        buffers = (self.versions.data, self.latest_versions.data, self.window)
        _find_versions(*buffers, nodes, slices, matches)
        return matches

    def find_required_versions(self, earliest_slice: int) -> NDArray[np.bool_]:
        """Return a mask of the versions that a query as of `earliest_slice` or later can read."""
        required_mask = self.versions.used["slice"] > earliest_slice
        nodes = np.arange(self.latest_versions.size, dtype=np.int32)
        current_versions = self.find_versions(nodes, np.full(len(nodes), earliest_slice))
        required_mask[current_versions[current_versions >= 0]] = True
        return required_mask

    def retain_versions(self, version_mask: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Drop the versions outside `version_mask`. Return a mask of the nodes that have any left.

        Those nodes are renumbered in their existing order.
        """
        versions = self.versions.used[version_mask]
        node_mask = np.zeros(self.latest_versions.size, np.bool_)
        node_mask[versions["node"]] = True
        versions["node"] = compute_index_map(node_mask)[versions["node"]]
        self.versions.replace_data(versions)
        self.latest_versions.replace_data(np.full(np.count_nonzero(node_mask), -1, np.int32))
        _relink_versions(self.versions.data, self.latest_versions.data)
        return node_mask


@inline_kernel
def _link_version(versions: Array, latest_versions: Array, index: int) -> None:
    """Make version `index` its node's latest, and set its `previous`, `jump` and `depth`."""
    version = versions[index]
    previous = latest_versions[version.node]
    latest_versions[version.node] = index
    version.previous = previous
    if previous < 0:
        version.jump, version.depth = index, 0
        return
    parent = versions[previous]
    target = versions[parent.jump]
    has_equal_jumps = parent.depth - target.depth == target.depth - versions[target.jump].depth
    version.jump = target.jump if has_equal_jumps else previous
    version.depth = parent.depth + 1


@kernel
def _relink_versions(versions: Array, latest_versions: Array) -> None:
    for index in range(len(versions)):
        _link_version(versions, latest_versions, index)


@kernel
def _create_versions(
    versions: Array,
    latest_versions: Array,
    window: int,
    nodes: Array,
    slices: Array,
    change_types: Array,
    rows: Array,
    change_versions: Array,
    changes: Changes,
) -> int:
    """Fill `changes` and return the number of new versions. `change_versions` is scratch space."""
    version_count = 0
    for change in range(len(nodes)):
        node, current_slice = nodes[change], slices[change]
        previous = latest_versions[node]
        if previous < changes.first_version or versions[previous].slice != current_slice:
            inherits = (
                previous >= 0 and current_slice - versions[previous].last_event_slice <= window
            )
            version = versions[changes.first_version + version_count]
            version.slice, version.node = current_slice, node
            version.last_active_slice = versions[previous].last_active_slice if inherits else NEVER
            version.last_event_slice = (
                versions[previous].last_event_slice if inherits else current_slice
            )
            _link_version(versions, latest_versions, changes.first_version + version_count)
            changes.slices[version_count] = current_slice
            changes.previous_versions[version_count] = previous if inherits else -1
            version_count += 1
        version = versions[latest_versions[node]]
        if change_types[change] >= EDGE_OUT:
            version.last_event_slice = current_slice
            if change_types[change] != LABEL:
                version.last_active_slice = current_slice
        change_versions[change] = latest_versions[node] - changes.first_version
        changes.offsets[change_versions[change] + 2] += 1
    # A counting sort by version, after which `offsets` holds the start of each version's range.
    for index in range(version_count):
        changes.offsets[index + 2] += changes.offsets[index + 1]
    for change in range(len(nodes)):
        sorted_index = changes.offsets[change_versions[change] + 1]
        changes.offsets[change_versions[change] + 1] += 1
        changes.types[sorted_index], changes.rows[sorted_index] = change_types[change], rows[change]
    return version_count


@inline_kernel
def find_version(
    versions: Array, latest_versions: Array, window: int, node: int, as_of: int
) -> tuple[int, int]:
    """Return the version of `node` as of slice `as_of`, and the number of search steps.

    The version is -1 if the node had no event in the `window` slices that end with `as_of`.
    """
    index, step_count = latest_versions[node], 0
    while index >= 0 and versions[index].slice > as_of:
        version = versions[index]
        can_jump = version.depth > 0 and versions[version.jump].slice > as_of
        index = version.jump if can_jump else version.previous
        step_count += 1
    if index >= 0 and as_of - versions[index].last_event_slice >= window:
        return -1, step_count
    return index, step_count


@kernel
def _find_versions(
    versions: Array,
    latest_versions: Array,
    window: int,
    nodes: Array,
    slices: Array,
    matches: Array,
) -> None:
    for row in range(len(nodes)):
        matches[row] = find_version(versions, latest_versions, window, nodes[row], slices[row])[0]
