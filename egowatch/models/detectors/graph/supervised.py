"""The supervised node model: BAED's network, boosted trees, or their blend."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from egowatch.config.detector_names import GRAPH_DETECTOR
from egowatch.errors import EgowatchError
from egowatch.models.detectors.graph.attribution import build_network_attribution, sum_attributions
from egowatch.models.detectors.graph.blend import Blend, Margins
from egowatch.models.detectors.graph.groups import GroupBaselines, Groups, get_groups
from egowatch.models.protocol import Attribution, Scores, Subject
from egowatch.models.serialisation import deserialise_model, serialise_model
from egowatch.models.trees import Trees
from egowatch.snapshots.ego import EgoGraphs

if TYPE_CHECKING:  # imported lazily, because `--detector trees` must not import torch
    from egowatch.models.baed.model import BaedModel


class Calibration(NamedTuple):
    blend: Blend
    trees_only_blend: Blend


@dataclass(frozen=True)
class SupervisedNodeModel:
    name: ClassVar[str] = GRAPH_DETECTOR
    subject: ClassVar[Subject] = "node"
    is_calibrated: ClassVar[bool] = True

    required_features: tuple[str, ...]  # in the column order of training
    baseline: NDArray[np.float32]  # [F] each feature's median over the normal examples
    trees: Trees
    baed: BaedModel | None
    blend: Blend
    trees_only_blend: Blend  # calibrates the trees' own score, which reports compare with
    kind_calibrations: dict[str, Calibration] = field(default_factory=dict)  # replace those two
    prior_offset: float | None = None  # corrects its margins for the sampling of its examples
    scored_groups: tuple[str, ...] | None = None  # None scores every node
    group_baselines: GroupBaselines | None = None

    def score_batch(self, graphs: EgoGraphs) -> Scores:
        """Return probabilities, or NaN for a group that is not in `scored_groups`.

        Features are matched by key; any that `graphs` lacks are NaN.
        """
        groups = get_groups(graphs)
        is_scored = self.is_group_scored(groups)
        margins = self.compute_margins(graphs if is_scored.all() else graphs.take(is_scored))
        scores = self.convert_margins(*margins, groups[is_scored])
        score, trees_score = np.full((2, len(graphs)), np.nan, np.float32)
        score[is_scored], trees_score[is_scored] = scores.score, scores.trees
        return Scores(score, trees_score)

    def is_group_scored(self, groups: Groups) -> NDArray[np.bool_]:
        if self.scored_groups is None:
            return np.ones(len(groups), np.bool_)
        return np.isin(groups, self.scored_groups)

    def compute_margins(self, graphs: EgoGraphs) -> tuple[Margins | None, Margins]:
        """Return the margins of the network, if there is one, and of the trees."""
        graphs = _align_features(graphs, self.required_features)
        network_margins = self.baed.network.compute_margins(graphs) if self.baed else None
        return network_margins, self.trees.compute_margins(graphs)

    def convert_margins(
        self, network_margins: Margins | None, tree_margins: Margins, groups: Groups
    ) -> Scores:
        """Return the probabilities, each by the calibration of its kind."""
        score = self.blend.compute_probabilities(network_margins, tree_margins)
        trees_score = self.trees_only_blend.compute_probabilities(None, tree_margins)
        for kind, (blend, trees_only_blend) in self.kind_calibrations.items():
            rows = groups == kind
            kind_margins = None if network_margins is None else network_margins[rows]
            score[rows] = blend.compute_probabilities(kind_margins, tree_margins[rows])
            trees_score[rows] = trees_only_blend.compute_probabilities(None, tree_margins[rows])
        return Scores(score, trees_score)

    def explain_batch(self, graphs: EgoGraphs) -> Attribution:
        """Return each feature's and each member's contribution to the score's log-odds."""
        graphs, scaled_attributions = _align_features(graphs, self.required_features), []
        network_weight, slope = self.blend.network_weight, self.blend.slope
        if network_weight < 1:
            scaled_attributions.append(
                (slope * (1 - network_weight), self.trees.explain_batch(graphs))
            )
        if self.baed and network_weight > 0:
            arrays = self.baed.network.compute_attributions(graphs, self.baseline)
            network_attribution = build_network_attribution(graphs, self.baseline, *arrays)
            scaled_attributions.append((slope * network_weight, network_attribution))
        attribution = sum_attributions(scaled_attributions)
        if self.group_baselines is None:
            return attribution
        return self.group_baselines.replace_baselines(attribution, get_groups(graphs))

    def to_bytes(self) -> bytes:
        """Serialise the model. The keys of the arrays and the metadata are the file format."""
        arrays = {"usual": self.baseline, "trees": np.frombuffer(self.trees.to_bytes(), np.uint8)}
        metadata = {
            "names": self.required_features,
            "backbone": self.baed.network.backbone if self.baed else None,
            "blends": [self.blend.to_dict(), self.trees_only_blend.to_dict()],
            "kind_blends": {
                kind: [blend.to_dict() for blend in blends]
                for kind, blends in self.kind_calibrations.items()
            },
            "prior_offset": self.prior_offset,
            "scored_groups": self.scored_groups,
            "group_usual": self.group_baselines and self.group_baselines.to_dict(),
        }
        return serialise_model(arrays | (self.baed.to_tensors() if self.baed else {}), metadata)

    @classmethod
    def from_bytes(cls, data: bytes, device: str = "auto") -> SupervisedNodeModel:
        arrays, metadata = deserialise_model(data)
        try:
            feature_keys, baed = tuple(metadata["names"]), None
            if metadata["backbone"]:
                from egowatch.models.baed.model import BaedModel

                baed = BaedModel.from_arrays(arrays, feature_keys, metadata["backbone"], device)
            blend, trees_only_blend = (Blend.from_dict(values) for values in metadata["blends"])
            trees = Trees.from_bytes(arrays["trees"].tobytes())
            # Files from before store format 3 have none of the remaining keys.
            groups, baselines = metadata.get("scored_groups"), metadata.get("group_usual")
            return cls(
                feature_keys,
                arrays["usual"],
                trees,
                baed,
                blend,
                trees_only_blend,
                kind_calibrations={
                    kind: Calibration(*map(Blend.from_dict, blends))
                    for kind, blends in metadata.get("kind_blends", {}).items()
                },
                prior_offset=metadata.get("prior_offset"),
                scored_groups=None if groups is None else tuple(groups),
                group_baselines=baselines and GroupBaselines.from_dict(baselines),
            )
        except KeyError as error:
            raise EgowatchError(
                f"the model file is not a graph detector: it lacks the key {error}"
            ) from error


def _align_features(graphs: EgoGraphs, feature_keys: tuple[str, ...]) -> EgoGraphs:
    """Return `graphs` with exactly the columns `feature_keys`. Absent columns are NaN."""
    if graphs.feature_keys == feature_keys:
        return graphs
    column_by_key = {key: column for column, key in enumerate(graphs.feature_keys)}
    padded_features = np.pad(graphs.features, ((0, 0), (0, 1)), constant_values=np.nan)
    features = padded_features.take([column_by_key.get(key, -1) for key in feature_keys], axis=1)
    return replace(graphs, feature_keys=feature_keys, features=features)
