"""Features of the paths that one slice's edges form, which extend beyond the two-hop ego-graph.

One topological pass along the edges computes three upstream measures per node, and one pass against
the edges computes the downstream ones. A node on or after a cycle propagates none of its measures:
it contributes only its edge.
"""

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.features.built_in import PATH_FEATURES
from egowatch.snapshots.features.request import FeatureRequest, write_feature
from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.timeline.versions import EDGE_IN, EDGE_OUT, Changes

_FUNNEL_DAMPING = 0.85
_FAN_DAMPING = 0.5

# Each pair is upstream, then downstream. Flattened, this is the order of `PATH_FEATURES`.
_MEASURES = np.dtype([("chain", "f4", (2,)), ("funnel", "f4", (2,)), ("fan", "f4", (2,))])

# A version's flattened measures, as float16. Checkpoints store them in this order.
PATH_STATE = np.dtype([("float16_bits", "u2", (len(PATH_FEATURES),))])
# numba has no float16 type, so kernels convert the non-negative values through this table.
_FLOAT16_VALUES = np.arange(2**15, dtype=np.uint16).view(np.float16).astype(np.float32)


class PathFeatures:
    def __init__(self) -> None:
        self.states = GrowableArray(PATH_STATE)  # by version

    def apply_changes(self, changes: Changes, new_edge_rows: Array) -> None:
        """`new_edge_rows` are the consecutive rows that this append added to the edge log."""
        version_count = len(changes.slices)
        measures = np.zeros(version_count, _MEASURES)
        if len(new_edge_rows):
            # A row that is in no change, as a link is, remains a self-loop and has no effect.
            endpoints = np.zeros((len(new_edge_rows), 2), np.int32)
            degrees = np.zeros((version_count, 2), np.int32)
            pending_counts, ready_stack = np.empty((2, version_count + 1), np.int32)
            first_edge = int(new_edge_rows[0])
            _compute_measures(
                measures, changes, first_edge, endpoints, degrees, pending_counts, ready_stack
            )
        clipped = np.minimum(measures.view(np.float32), np.finfo(np.float16).max)
        self.states.extend(clipped.astype(np.float16).view(PATH_STATE))

    def fill_features(self, request: FeatureRequest, versions: Array, columns: Array) -> None:
        _fill_features(self.states.data, _FLOAT16_VALUES, versions, request, columns)

    def retain_versions(self, version_mask: NDArray[np.bool_]) -> None:
        self.states.replace_data(self.states.used[version_mask])


@kernel
def _compute_measures(
    measures: Array,
    changes: Changes,
    first_edge: int,
    endpoints: Array,
    degrees: Array,
    pending_counts: Array,
    ready_stack: Array,
) -> None:
    """Fill `measures`. The arrays after `first_edge` are scratch space; `degrees` must be zero.

    Versions are numbered from `changes.first_version`, and edges from `first_edge`.
    """
    for version in range(len(measures)):
        for change in range(changes.offsets[version], changes.offsets[version + 1]):
            if EDGE_OUT <= changes.types[change] <= EDGE_IN:
                endpoints[changes.rows[change] - first_edge, changes.types[change] & 1] = version
    for edge in range(len(endpoints)):
        for direction in range(2):
            is_link = endpoints[edge, 0] != endpoints[edge, 1]
            degrees[endpoints[edge, direction], direction] += is_link
    for direction in range(2):  # a pass follows each edge from endpoint `direction` to the other
        ready_count = 0
        for version in range(len(measures)):
            pending_counts[version] = degrees[version, 1 - direction]
            ready_stack[ready_count] = version
            ready_count += pending_counts[version] == 0
        # Visit the versions in Kahn's order, and then those that a cycle has left pending.
        unchecked_count = len(measures)
        while ready_count or unchecked_count:
            if ready_count:
                ready_count -= 1
                version = ready_stack[ready_count]
            else:
                version = unchecked_count = unchecked_count - 1
                if not pending_counts[version]:
                    continue
            _combine_predecessors(
                measures,
                changes,
                first_edge,
                endpoints,
                degrees,
                pending_counts,
                version,
                direction,
            )
            for change in range(changes.offsets[version], changes.offsets[version + 1]):
                if changes.types[change] == EDGE_OUT + direction and not pending_counts[version]:
                    successor = endpoints[changes.rows[change] - first_edge, 1 - direction]
                    if successor != version:
                        pending_counts[successor] -= 1
                        ready_stack[ready_count] = successor
                        ready_count += pending_counts[successor] == 0


@inline_kernel
def _combine_predecessors(
    measures: Array,
    changes: Changes,
    first_edge: int,
    endpoints: Array,
    degrees: Array,
    pending_counts: Array,
    version: int,
    direction: int,
) -> None:
    """Compute the measures of `version` in `direction` from those of its predecessors."""
    chain = funnel = fan = 0.0
    for change in range(changes.offsets[version], changes.offsets[version + 1]):
        if changes.types[change] == EDGE_IN - direction:
            predecessor = endpoints[changes.rows[change] - first_edge, direction]
            if predecessor != version:
                source, degree = measures[predecessor], float(degrees[predecessor, direction])
                weight = 1.0 * (pending_counts[predecessor] == 0)  # 0 on or after a cycle
                chain = max(chain, 1 + weight * source.chain[direction])
                funnel += (1 + weight * _FUNNEL_DAMPING * source.funnel[direction]) / degree
                fan += np.log2(degree) + weight * _FAN_DAMPING * source.fan[direction]
    result = measures[version]
    result.chain[direction], result.funnel[direction] = chain, funnel
    result.fan[direction] = fan / max(degrees[version, 1 - direction], 1)


@kernel
def _fill_features(
    states: Array, float16_values: Array, versions: Array, request: FeatureRequest, columns: Array
) -> None:
    for row in range(len(request.features)):
        version = request.versions[row]
        if version >= 0 and versions[version].slice == request.slices[row]:
            for index in range(len(columns)):
                value = float16_values[states[version].float16_bits[index]]
                write_feature(request.features, row, columns[index], value)
