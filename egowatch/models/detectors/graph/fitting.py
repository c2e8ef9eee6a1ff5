"""Training of the supervised node model: the network, the trees, and their calibrated blend."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from egowatch.config.detector import DetectorSettings
from egowatch.errors import EgowatchError
from egowatch.models.detectors.graph.attribution import compute_network_values
from egowatch.models.detectors.graph.blend import Margins
from egowatch.models.detectors.graph.calibration import build_calibration_set
from egowatch.models.detectors.graph.groups import GroupBaselines, get_groups, sample_group_members
from egowatch.models.detectors.graph.supervised import SupervisedNodeModel
from egowatch.models.examples import TrainingExamples
from egowatch.models.trees import Trees

if TYPE_CHECKING:  # imported lazily, because `--detector trees` must not import torch
    from egowatch.models.baed.model import BaedModel
    from egowatch.models.baed.training import BaedTrainer

# The network's weight in the blend for each `--detector` value. None is fitted on the hold-out.
NETWORK_WEIGHTS = {"blend": None, "baed": 1.0, "trees": 0.0}


@dataclass(frozen=True)
class SupervisedTrainingResult:
    model: SupervisedNodeModel
    holdout_indices: NDArray[np.int64]  # indices of the examples that the blend was fitted on
    holdout_scores: NDArray[np.float32]  # out of sample: computed before the refit
    summary: dict[str, Any]  # its keys are stored with the model and are public


def fit_supervised_model(
    examples: TrainingExamples,
    settings: DetectorSettings,
    previous_model: SupervisedNodeModel | None = None,
    report_progress: Callable[[float], None] | None = None,
    holdout_indices: NDArray[np.int64] | None = None,
    scored_groups: tuple[str, ...] | None = None,
) -> SupervisedTrainingResult:
    """Train without the hold-out, fit the blend on the hold-out, then refit on all `examples`.

    The network is warm-started from `previous_model`. `report_progress` receives the completed
    fraction. `holdout_indices` defaults to the result of `TrainingExamples.select_holdout`.
    The model scores the nodes of `scored_groups`, or by default all nodes.
    """
    previous_baed = previous_model.baed if previous_model else None
    if holdout_indices is None:
        holdout_indices = examples.select_holdout(np.random.default_rng(settings.seed))
    trainer = _EnsembleTrainer(
        examples, holdout_indices, settings, report_progress or (lambda progress: None)
    )
    network_margins, tree_margins = trainer.train_without_holdout(previous_baed)
    calibration_set = build_calibration_set(
        examples, holdout_indices, network_margins, tree_margins, previous_model, scored_groups
    )
    calibration, kind_calibrations = calibration_set.fit_calibrations(
        NETWORK_WEIGHTS[settings.detector]
    )
    trees, baed = trainer.refit_with_holdout()
    model = SupervisedNodeModel(
        examples.graphs.feature_keys,
        examples.compute_baseline(),
        trees,
        baed,
        *calibration,
        kind_calibrations=kind_calibrations,
        prior_offset=calibration_set.calibrator.prior_offset,
        scored_groups=scored_groups,
    )
    if scored_groups is not None:
        model = replace(model, group_baselines=_fit_group_baselines(model, examples))
    summary = {
        "holdout": len(holdout_indices),
        "blend": model.blend.to_dict(),
        "network": trainer.baed_trainer.summary if trainer.baed_trainer else None,
        "seconds": {key: round(seconds, 3) for key, seconds in trainer.elapsed_seconds.items()},
    }
    holdout_groups = get_groups(examples.graphs)[holdout_indices]
    holdout_scores = model.convert_margins(network_margins, tree_margins, holdout_groups).score
    is_scored = model.is_group_scored(holdout_groups)
    return SupervisedTrainingResult(
        model, holdout_indices[is_scored], holdout_scores[is_scored], summary
    )


def _fit_group_baselines(model: SupervisedNodeModel, examples: TrainingExamples) -> GroupBaselines:
    groups = get_groups(examples.graphs)
    indices = sample_group_members(groups, np.flatnonzero(examples.labels == 0))
    graphs = examples.graphs.take(indices)
    attribution = model.trees.explain_batch(graphs)
    features, values = compute_network_values(graphs)
    return GroupBaselines.fit(
        groups[indices], (*attribution.features, *features), np.hstack([attribution.value, values])
    )


class _EnsembleTrainer:
    """Trains the trees and, unless `--detector` is `trees`, the network. Times both."""

    def __init__(
        self,
        examples: TrainingExamples,
        holdout_indices: NDArray[np.int64],
        settings: DetectorSettings,
        report_progress: Callable[[float], None],
    ) -> None:
        self._examples, self._holdout_indices = examples, holdout_indices
        self._settings, self._report_progress = settings, report_progress
        self._training_indices = np.setdiff1d(np.arange(len(examples)), holdout_indices)
        training_labels = examples.labels[self._training_indices]
        normal_count, anomaly_count = np.bincount(training_labels, minlength=2)
        if not normal_count or not anomaly_count:
            raise EgowatchError(
                f"training requires labels of both classes; got {anomaly_count} anomalous "
                f"and {normal_count} normal"
            )
        self.baed_trainer: BaedTrainer | None = None
        self.elapsed_seconds: dict[str, float] = defaultdict(float)

    def train_without_holdout(
        self, previous_baed: BaedModel | None
    ) -> tuple[Margins | None, Margins]:
        """Return the hold-out margins of the network, if there is one, and of the trees."""
        holdout_graphs = self._examples.graphs.take(self._holdout_indices)
        network_margins, tree_margins = None, np.zeros(0, np.float32)
        if len(holdout_graphs):
            tree_margins = self._fit_trees(self._training_indices).compute_margins(holdout_graphs)
        self._report_progress(0.1)
        if self._settings.detector != "trees":
            from egowatch.models.baed.training import BaedTrainer

            with self._measure_time("network"):
                self.baed_trainer = BaedTrainer(
                    self._examples, self._holdout_indices, self._settings, previous_baed
                )
                self.baed_trainer.train_without_holdout(
                    lambda progress: self._report_progress(0.1 + 0.6 * progress)
                )
                network_margins = self.baed_trainer.network.compute_margins(holdout_graphs)
        return network_margins, tree_margins

    def refit_with_holdout(self) -> tuple[Trees, BaedModel | None]:
        if self.baed_trainer and len(self._holdout_indices):
            with self._measure_time("network"):
                self.baed_trainer.refit_with_holdout(
                    lambda progress: self._report_progress(0.7 + 0.2 * progress)
                )
        trees = self._fit_trees(np.arange(len(self._examples)))
        self._report_progress(1.0)
        return trees, self.baed_trainer.current_model if self.baed_trainer else None

    def _fit_trees(self, indices: NDArray[np.int64]) -> Trees:
        examples = self._examples
        graphs = examples.graphs if len(indices) == len(examples) else examples.graphs.take(indices)
        with self._measure_time("trees"):
            labels, weights = examples.labels[indices], examples.recency_weights[indices]
            return Trees.fit(graphs, labels, weights, self._settings.seed)

    @contextmanager
    def _measure_time(self, summary_key: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.elapsed_seconds[summary_key] += time.perf_counter() - start_time
