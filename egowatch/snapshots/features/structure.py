"""Each version's structural features: degrees, counterparty counts and event times."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.features.arithmetic import compute_decay, compute_elapsed_days
from egowatch.snapshots.features.request import FeatureRequest, get_prefetch_version, write_feature
from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.kernels.intrinsics import prefetch
from egowatch.snapshots.timeline.edges import MUTUAL, ONE_WAY, PARALLEL, EdgeLog
from egowatch.snapshots.timeline.versions import EDGE_IN, EDGE_OUT, NEVER, NODE_EVENT, Changes

STRUCTURE_STATE = np.dtype(
    [
        ("first_ts", "i8"),  # of an edge or a node event
        ("previous_ts", "i8"),  # `last_ts` before the version's slice
        ("last_ts", "i8"),
        ("last_out_ts", "i8"),
        ("last_in_ts", "i8"),
        ("out_degree", "u4"),
        ("in_degree", "u4"),
        ("slice_out_degree", "u4"),  # in the version's slice
        ("slice_in_degree", "u4"),
        ("self_loop_count", "u4"),
        ("successor_count", "i4"),
        ("predecessor_count", "i4"),
        ("mutual_count", "i4"),  # neighbours that are both successors and predecessors
        ("new_neighbour_count", "i4"),  # in the version's slice
        ("edge_slice_count", "i4"),  # slices in which the node has an edge
        ("decayed_out_degree", "f4"),
        ("decayed_in_degree", "f4"),
    ],
    align=True,
)

_EMPTY_STATE = np.zeros(1, STRUCTURE_STATE)
_EMPTY_STATE[["first_ts", "previous_ts", "last_ts", "last_out_ts", "last_in_ts"]] = NEVER


class StructureFeatures:
    def __init__(self) -> None:
        self.states = GrowableArray(STRUCTURE_STATE)  # by version

    def apply_changes(
        self, changes: Changes, versions: Array, edge_log: EdgeLog, node_times: Array, window: int
    ) -> None:
        self.states.grow_by(len(changes.slices))
        buffers = (self.states.data, versions, edge_log.edges.data)
        _apply_changes(*buffers, node_times, window, _EMPTY_STATE, changes)

    def fill_features(self, request: FeatureRequest, versions: Array, columns: Array) -> None:
        _fill_features(self.states.data, versions, request, columns)

    def retain_versions(self, version_mask: NDArray[np.bool_]) -> None:
        self.states.replace_data(self.states.used[version_mask])


@kernel
def _apply_changes(
    states: Array,
    versions: Array,
    edges: Array,
    node_times: Array,
    window: int,
    empty_state: Array,
    changes: Changes,
) -> None:
    expiry_weight = compute_decay(window)
    for index in range(len(changes.slices)):
        version, previous = changes.first_version + index, changes.previous_versions[index]
        states[version] = states[previous] if previous >= 0 else empty_state[0]
        state = states[version]
        state.slice_out_degree = state.slice_in_degree = state.new_neighbour_count = 0
        state.previous_ts = state.last_ts
        if previous >= 0:
            decay = compute_decay(changes.slices[index] - versions[previous].slice)
            state.decayed_out_degree *= decay
            state.decayed_in_degree *= decay
        has_expiry = False
        for change in range(changes.offsets[index], changes.offsets[index + 1]):
            change_type, row = changes.types[change], changes.rows[change]
            has_expiry |= change_type < EDGE_OUT
            if change_type <= EDGE_IN:
                _apply_edge_change(state, edges[row], change_type, expiry_weight)
            if EDGE_OUT <= change_type <= NODE_EVENT:
                ts = node_times[row] if change_type == NODE_EVENT else edges[row].ts
                state.first_ts = ts if state.first_ts == NEVER else min(state.first_ts, ts)
                state.last_ts = max(state.last_ts, ts)
        state.edge_slice_count += state.slice_out_degree + state.slice_in_degree > 0
        state.edge_slice_count -= has_expiry  # a version's expiries all come from one slice


@inline_kernel
def _apply_edge_change(state: Any, edge: Any, change_type: int, expiry_weight: float) -> None:
    """`expiry_weight` is the weight that an edge has in a decayed degree when it expires."""
    is_arrival = change_type >= EDGE_OUT
    sign, weight = (1, 1.0) if is_arrival else (-1, -expiry_weight)
    effect = edge.arrival_effect if is_arrival else edge.expiry_effect
    link_delta = sign * (effect != PARALLEL)
    state.mutual_count += sign * (effect == MUTUAL)
    state.new_neighbour_count += is_arrival and effect == ONE_WAY
    if change_type & 1:
        state.in_degree += sign
        state.slice_in_degree += is_arrival
        state.predecessor_count += link_delta
        state.decayed_in_degree = (
            max(state.decayed_in_degree + weight, 0.0) if state.in_degree else 0.0
        )
        state.last_in_ts = max(state.last_in_ts, edge.ts) if state.in_degree else NEVER
    else:
        state.out_degree += sign
        state.slice_out_degree += is_arrival
        state.successor_count += link_delta
        state.decayed_out_degree = (
            max(state.decayed_out_degree + weight, 0.0) if state.out_degree else 0.0
        )
        state.last_out_ts = max(state.last_out_ts, edge.ts) if state.out_degree else NEVER
        state.self_loop_count += sign * (edge.src == edge.dst)


@kernel
def _fill_features(states: Array, versions: Array, request: FeatureRequest, columns: Array) -> None:
    features = request.features
    for row in range(len(features)):
        if request.versions[row] < 0:
            continue
        prefetch(states, get_prefetch_version(request, row))
        prefetch(versions, get_prefetch_version(request, row))
        state, as_of = states[request.versions[row]], request.slices[row]
        age = as_of - versions[request.versions[row]].slice
        is_same_slice, decay = age == 0, compute_decay(age)
        end_time = (as_of + 1.0) * request.slice_width
        neighbour_count = state.successor_count + state.predecessor_count - state.mutual_count
        values = (  # in the order of `STRUCTURE_FEATURES`
            float(state.out_degree),
            float(state.in_degree),
            float(state.slice_out_degree * is_same_slice),
            float(state.slice_in_degree * is_same_slice),
            state.decayed_out_degree * decay,
            state.decayed_in_degree * decay,
            (float(state.slice_in_degree) - state.slice_out_degree) * is_same_slice,
            (state.decayed_in_degree - state.decayed_out_degree) * decay,
            float(state.successor_count),
            float(state.predecessor_count),
            float(state.mutual_count),
            state.mutual_count / neighbour_count,
            float(state.new_neighbour_count * is_same_slice),
            float(state.self_loop_count),
            float(state.edge_slice_count),
            compute_elapsed_days(state.first_ts, end_time),
            compute_elapsed_days(state.last_out_ts, end_time),
            compute_elapsed_days(state.last_in_ts, end_time),
            compute_elapsed_days(state.previous_ts if is_same_slice else state.last_ts, end_time),
        )
        for index in range(len(values)):
            write_feature(features, row, columns[index], values[index])
