"""Collects out-of-sample margins, and fits the blend and each kind's calibration to them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from egowatch.models.detectors.graph.blend import (
    MAX_EFFECTIVE_MINORITY_COUNT,
    BlendCalibrator,
    Margins,
    get_prior_network_weight,
)
from egowatch.models.detectors.graph.groups import ROLES, Groups, get_groups
from egowatch.models.detectors.graph.supervised import Calibration, SupervisedNodeModel
from egowatch.models.examples import TrainingExamples


@dataclass(frozen=True)
class CalibrationSet:
    calibrator: BlendCalibrator
    network_margins: Margins | None
    tree_margins: Margins
    groups: Groups

    def fit_calibrations(
        self, network_weight: float | None
    ) -> tuple[Calibration, dict[str, Calibration]]:
        """Return the calibration for all rows and, if there are several groups, one per kind."""
        calibrator, network_margins = self.calibrator, self.network_margins
        blend = calibrator.fit(network_margins, self.tree_margins, network_weight)
        trees_only_blend = calibrator.fit(None, self.tree_margins, 0.0)
        groups = set(self.groups.tolist())
        return Calibration(blend, trees_only_blend), {
            kind: Calibration(
                calibrator.refine_blend(
                    blend, self.groups == kind, network_margins, self.tree_margins
                ),
                calibrator.refine_blend(
                    trees_only_blend, self.groups == kind, None, self.tree_margins
                ),
            )
            for kind in sorted(groups.difference(ROLES) if len(groups) > 1 else ())
        }


def build_calibration_set(
    examples: TrainingExamples,
    holdout_indices: NDArray[np.int64],
    network_margins: Margins | None,
    tree_margins: Margins,
    previous_model: SupervisedNodeModel | None,
    scored_groups: tuple[str, ...] | None,
) -> CalibrationSet:
    """Return the hold-out, with the new model's margins for it.

    Where fraud is rare, it has a handful of anomalies. It is then topped up with the other new
    examples, with the margins of `previous_model`, which was not trained on them.
    """
    labels, weights, groups = (
        examples.labels,
        examples.sampling_weights,
        get_groups(examples.graphs),
    )
    prior_offset = float(np.log(weights[labels == 1].mean() / weights[labels == 0].mean()))
    is_scored = np.isin(groups, groups if scored_groups is None else scored_groups)
    indices, evidence_weights = holdout_indices, is_scored[holdout_indices].astype(np.float64)
    missing_count = MAX_EFFECTIVE_MINORITY_COUNT - _count_minority(labels[holdout_indices])
    prior_weight = get_prior_network_weight(_count_minority(labels))
    if (
        previous_model
        and previous_model.prior_offset is not None
        and (previous_model.baed is None) == (network_margins is None)
    ):
        # Its weight summarises earlier hold-outs, unless --detector fixed it at 0 or 1.
        if 0 < (previous_weight := previous_model.blend.network_weight) < 1:
            missing_fraction = max(missing_count, 0) / MAX_EFFECTIVE_MINORITY_COUNT
            prior_weight += missing_fraction * (previous_weight - prior_weight) / 2
        is_candidate = examples.is_new & is_scored & previous_model.is_group_scored(groups)
        extra_indices = np.setdiff1d(np.flatnonzero(is_candidate), holdout_indices)
        if missing_count > 0 and len(extra_indices):
            extra_network, extra_trees = previous_model.compute_margins(
                examples.graphs.take(extra_indices)
            )
            # The two models were trained on different proportions of normal labels.
            shift = np.float32(previous_model.prior_offset - prior_offset)
            tree_margins = np.r_[tree_margins, extra_trees + shift]
            if network_margins is not None and extra_network is not None:
                network_margins = np.r_[network_margins, extra_network + shift]
            extra_weight = min(1.0, missing_count / max(_count_minority(labels[extra_indices]), 1))
            indices = np.r_[indices, extra_indices]
            evidence_weights = np.r_[evidence_weights, np.full(len(extra_indices), extra_weight)]
    calibrator = BlendCalibrator(
        labels[indices],
        weights[indices],
        prior_offset,
        prior_network_weight=prior_weight,
        evidence_weights=evidence_weights,
    )
    return CalibrationSet(calibrator, network_margins, tree_margins, groups[indices])


def _count_minority(labels: NDArray[np.int8]) -> int:
    return int(np.bincount(labels, minlength=2).min())
