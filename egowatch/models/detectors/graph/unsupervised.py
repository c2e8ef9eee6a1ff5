"""The node model until there are labels: ADAEN on a node's features and its ego-graph's shape."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from egowatch.config.detector import DetectorSettings
from egowatch.config.detector_names import GRAPH_DETECTOR
from egowatch.models.adaen import ADAEN
from egowatch.models.adaen.detector import deserialise_adaen_models, serialise_adaen_models
from egowatch.models.detectors.graph.flows import (
    FLOW_FEATURES,
    MEASURE_KEYS,
    AdaenFlowModel,
    FlowLimits,
    Matrix,
    compute_flows,
)
from egowatch.models.detectors.graph.groups import GroupBaselines, get_groups, get_kinds
from egowatch.models.protocol import Attribution, Scores, Subject
from egowatch.models.trees import aggregates
from egowatch.models.trees.features import COUNT_FEATURES
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.features import labels
from egowatch.snapshots.features.built_in import BUILT_IN_FEATURES
from egowatch.snapshots.features.declarations import get_feature
from egowatch.snapshots.features.entities import LINK_FEATURES
from egowatch.snapshots.features.feature import Feature

_CONTAMINATION = 0.02
_MIN_KIND_SIZE = 32
_STRUCTURAL_FEATURES = frozenset((*BUILT_IN_FEATURES, *LINK_FEATURES, *COUNT_FEATURES))


@dataclass(frozen=True)
class UnsupervisedNodeModel:
    """The score is that of the node's profile, plus the excess of its flow in this slice.

    Each kind has its own profile model, since any merchant would be an outlier among cards.
    """

    name: ClassVar[str] = GRAPH_DETECTOR
    subject: ClassVar[Subject] = "node"
    is_calibrated: ClassVar[bool] = False

    required_features: tuple[str, ...]
    profile_models: dict[str, ADAEN]  # by kind, where "" is for nodes without one
    flow_model: FlowLimits | AdaenFlowModel
    group_baselines: GroupBaselines | None = None

    @classmethod
    def fit(
        cls,
        graphs: EgoGraphs,
        settings: DetectorSettings,
        previous: "UnsupervisedNodeModel | None" = None,
    ) -> Self:
        """Fit a profile model for the largest kind, and each other one with enough `graphs`."""

        features = _list_features(graphs.feature_keys)

        def fit_adaen(matrix: Matrix, warm_start: ADAEN | None) -> ADAEN:
            # A count that has not varied yet in a young stream is no anomaly when it first does.
            is_constant = ~(np.fmax.reduce(matrix) > np.fmin.reduce(matrix))
            min_scales = {
                f"x{column}": 1.0
                for column in np.flatnonzero(is_constant)
                if features[column] in _STRUCTURAL_FEATURES
            }
            model = ADAEN(contamination=_CONTAMINATION, seed=settings.seed, device=settings.device)
            return model.fit(matrix, previous=warm_start, min_scales=min_scales)

        if previous and previous.required_features != graphs.feature_keys:
            previous = None
        profiles, flows = _compute_profiles(graphs), compute_flows(graphs)
        kinds = get_kinds(graphs)
        names, counts = np.unique(kinds, return_counts=True)
        profile_models = {
            kind: fit_adaen(
                _apply_signed_log(profiles[kinds == kind]),
                previous.profile_models.get(kind) if previous else None,
            )
            for kind in names[counts >= min(_MIN_KIND_SIZE, counts.max())].tolist()
        }
        flow_model = FlowLimits.fit(graphs, max(map(_get_threshold, profile_models.values())))
        baselines = GroupBaselines.fit(get_groups(graphs), features, np.hstack([profiles, flows]))
        return cls(graphs.feature_keys, profile_models, flow_model, baselines)

    def score_batch(self, graphs: EgoGraphs) -> Scores:
        """A node of a kind that has no profile model gets NaN."""
        profiles = _apply_signed_log(_compute_profiles(graphs))
        scores = np.full(len(graphs), np.nan, np.float32)
        for rows, model, scale in self._iterate_kinds(graphs):
            scores[rows] = scale * model.decision_function(profiles[rows])
        return Scores(scores + self.flow_model.compute_excess(graphs))

    def explain_batch(self, graphs: EgoGraphs) -> Attribution:
        profiles, flows = _compute_profiles(graphs), compute_flows(graphs)
        features, values = _list_features(self.required_features), np.hstack([profiles, flows])
        log_baseline, weight = np.zeros((2, *values.shape), np.float32)
        width = profiles.shape[1]
        for rows, model, scale in self._iterate_kinds(graphs):
            profile = model.explain(_apply_signed_log(profiles[rows]))
            log_baseline[rows, :width], weight[rows, :width] = profile.usual, scale * profile.weight
        keys = [feature.key for feature in features]
        flow_columns = list(map(keys.index, MEASURE_KEYS))
        weight[:, flow_columns] += self.flow_model.compute_contributions(graphs)
        baseline = np.copysign(np.expm1(np.abs(log_baseline)), log_baseline)
        attribution = Attribution(features, values, baseline, weight)
        if self.group_baselines is None:
            return attribution
        return self.group_baselines.replace_baselines(attribution, get_groups(graphs))

    def to_bytes(self) -> bytes:
        models = list(self.profile_models.values())
        if isinstance(self.flow_model, AdaenFlowModel):
            return serialise_adaen_models([*models, self.flow_model.adaen], self.required_features)
        metadata = {
            "names": self.required_features,
            "kinds": list(self.profile_models),
            "flow_limits": self.flow_model.limits,
            "flow_scale": self.flow_model.scale,
            "group_usual": self.group_baselines and self.group_baselines.to_dict(),
        }
        return serialise_adaen_models(models, metadata)

    @classmethod
    def from_bytes(cls, data: bytes, device: str = "auto") -> Self:
        models, metadata = deserialise_adaen_models(data, device)
        if isinstance(metadata, list):  # a file from before store format 3 has only the keys
            return cls(tuple(metadata), {"": models[0]}, AdaenFlowModel(models[1]))
        return cls(
            tuple(metadata["names"]),
            dict(zip(metadata["kinds"], models, strict=True)),
            FlowLimits(tuple(metadata["flow_limits"]), metadata["flow_scale"]),
            metadata["group_usual"] and GroupBaselines.from_dict(metadata["group_usual"]),
        )

    def _iterate_kinds(self, graphs: EgoGraphs) -> Iterator[tuple[NDArray[np.int64], ADAEN, float]]:
        """Yield each kind's rows and model, and a factor that makes the kinds' thresholds equal."""
        kinds = get_kinds(graphs)
        thresholds = {kind: _get_threshold(model) for kind, model in self.profile_models.items()}
        for kind, model in self.profile_models.items():
            if len(rows := np.flatnonzero(kinds == kind)):
                yield rows, model, max(thresholds.values()) / thresholds[kind]


def _get_threshold(model: ADAEN) -> float:
    """A nearly constant kind has a threshold near 0, which must not amplify its scores."""
    return max(model.threshold_, 1.0)


def _list_features(feature_keys: tuple[str, ...]) -> tuple[Feature, ...]:
    """Return the columns of the profiles, and then of the flows."""
    centre_keys = (key for key in feature_keys if key not in labels.FEATURE_KEYS)
    return (*map(get_feature, centre_keys), *COUNT_FEATURES, *FLOW_FEATURES)


def _compute_profiles(graphs: EgoGraphs) -> Matrix:
    """Excludes label features, which would make the first labelled nodes outliers."""
    columns = [
        index for index, key in enumerate(graphs.feature_keys) if key not in labels.FEATURE_KEYS
    ]
    profiles = np.empty((len(graphs), len(columns) + len(COUNT_FEATURES)), np.float32)
    profiles[:, : len(columns)] = graphs.centre_inputs[:, columns]
    arrays = aggregates.convert_graphs(graphs, np.zeros((len(graphs.features), 0), np.float32))
    aggregates.write_aggregates(arrays, 0, np.arange(len(COUNT_FEATURES)), profiles, len(columns))
    return profiles


def _apply_signed_log(matrix: Matrix) -> Matrix:
    """Counts and totals grow with the stream, so hubs would otherwise always score highest."""
    return np.asarray(np.copysign(np.log1p(np.abs(matrix)), matrix))
