"""Scores the shapes of one slice: passing edges on, rings, and bursts of new counterparties.

They are scored apart from the profile, since among a hundred columns any hub would outscore a ring.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from egowatch.models.adaen import ADAEN
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.features import built_in
from egowatch.snapshots.features.feature import Feature

FLOW_FEATURES = (
    Feature(
        key="edges passed on this slice",
        display_name="edges passed on this slice",
        description="The smaller of the node's in-degree and out-degree in this slice.",
        unit="edges",
        default_value=0,
    ),
    Feature(
        key="edges passed round a ring this slice",
        display_name="edges passed round a ring this slice",
        description="The edges passed on this slice by the ego-graph's other nodes that both reach "
        "the node and are reached from it, each capped at the node's own count.",
        unit="edges",
        default_value=0,
    ),
)
_SLICE_DEGREE_KEYS = (built_in.EDGES_IN_THIS_SLICE.key, built_in.EDGES_OUT_THIS_SLICE.key)
_MAX_RING_DISTANCE = 4  # a two-hop ego-graph contains a whole ring of five
BURST_KEY = "new counterparties this slice"
MEASURE_KEYS = (*(feature.key for feature in FLOW_FEATURES), BURST_KEY)

_LIMIT_QUANTILE = 0.995
_MIN_LIMIT = 3.0  # smaller counts occur by chance, even if the training sample has none
_EXCESS_PER_SQUARED_LOG_RATIO = 3.0  # so e times a limit scores as 3 profile thresholds

Matrix = NDArray[np.float32]


@dataclass(frozen=True)
class FlowLimits:
    """The highest ordinary value of each of `MEASURE_KEYS`, relative to the node's usual volume."""

    limits: tuple[float, ...]
    scale: float

    @classmethod
    def fit(cls, graphs: EgoGraphs, profile_threshold: float) -> Self:
        quantiles = np.quantile(_compute_relative_measures(graphs), _LIMIT_QUANTILE, axis=0)
        limits = tuple(quantiles.clip(_MIN_LIMIT).tolist())
        return cls(limits, _EXCESS_PER_SQUARED_LOG_RATIO * profile_threshold)

    def compute_excess(self, graphs: EgoGraphs) -> Matrix:
        return np.asarray(self.compute_contributions(graphs).sum(axis=1))

    def compute_contributions(self, graphs: EgoGraphs) -> Matrix:
        """Return a column for each of `MEASURE_KEYS`, which is 0 up to its limit."""
        ratios = _compute_relative_measures(graphs) / np.array(self.limits, np.float32)
        return np.asarray(self.scale * np.log(np.fmax(ratios, 1)) ** 2, np.float32)


@dataclass(frozen=True)
class AdaenFlowModel:
    """What model files from before store format 3 have in place of `FlowLimits`."""

    adaen: ADAEN

    def compute_excess(self, graphs: EgoGraphs) -> Matrix:
        flows, excess = compute_flows(graphs), np.zeros(len(graphs), np.float32)
        if len(indices := np.flatnonzero(flows[:, 0] > 0)):
            excess[indices] = self.adaen.decision_function(flows[indices]) - self.adaen.threshold_
        return excess.clip(0)

    def compute_contributions(self, graphs: EgoGraphs) -> Matrix:
        weight = self.adaen.explain(compute_flows(graphs)).weight
        return np.pad(weight * (self.compute_excess(graphs) > 0)[:, None], ((0, 0), (0, 1)))


def compute_flows(graphs: EgoGraphs) -> Matrix:
    """Return the values of `FLOW_FEATURES`."""
    degrees = (graphs.features[:, graphs.feature_keys.index(key)] for key in _SLICE_DEGREE_KEYS)
    member_flow = np.minimum(*degrees)[graphs.row_index]
    centre_flow = member_flow[graphs.member_ptr[:-1]]
    member_flow = np.minimum(member_flow, np.repeat(centre_flow, np.diff(graphs.member_ptr)))
    has_flow = member_flow > 0
    source, target = graphs.edge_index[:, has_flow[graphs.edge_index].all(axis=0)]
    downstream, upstream = graphs.hop == 0, graphs.hop == 0
    for _ in range(_MAX_RING_DISTANCE):
        downstream[target[downstream[source]]] = True
        upstream[source[upstream[target]]] = True
    ring_members = np.flatnonzero(downstream & upstream & (graphs.hop > 0))
    graph_indices = np.searchsorted(graphs.member_ptr, ring_members, side="right") - 1
    ring_flow = np.bincount(graph_indices, member_flow[ring_members], len(graphs))
    return np.stack([centre_flow, ring_flow], axis=1, dtype=np.float32)


def _compute_relative_measures(graphs: EgoGraphs) -> Matrix:
    """Divide each measure by the node's usual count per slice, so that a steady hub is normal."""
    values = dict(zip(graphs.feature_keys, graphs.centre_inputs.T, strict=True))
    decay = 0.5 ** (1 / built_in.HALF_LIFE_SLICES)
    earlier_slice_counts = np.fmax(values["slices with edges"] - 1, 1)
    weight_sums = decay * (1 - decay**earlier_slice_counts) / (1 - decay)
    usual_in, usual_out = (
        (values[f"recent edges {direction}"] - values[f"edges {direction} this slice"])
        / weight_sums
        for direction in ("in", "out")
    )
    # A flow that occurs by chance is no habit, and must not hide a ring.
    usual_flow = np.minimum(usual_in, usual_out) - _MIN_LIMIT
    flows = compute_flows(graphs) / usual_flow.clip(1)[:, None]
    return np.column_stack([flows, values[BURST_KEY] / (usual_in + usual_out).clip(1)])
