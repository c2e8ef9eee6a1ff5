"""Ranking and classification metrics over labelled rows."""

from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Metrics = dict[str, float | None]


def compute_metrics(
    labels: ArrayLike, scores: ArrayLike, flagged: ArrayLike | None = None
) -> Metrics:
    """Compute the metrics over the rows whose score is not NaN. An undefined metric is None.

    `flagged` marks the rows predicted anomalous, and defaults to `scores >= 0.5`, which suits
    probabilities. AUROC and AUPRC equal scikit-learn's, which takes a second to import.
    """
    score_values = np.asarray(scores, np.float64)
    is_scored = ~np.isnan(score_values)
    is_anomalous = np.asarray(labels)[is_scored] == 1
    is_flagged = (score_values >= 0.5 if flagged is None else np.asarray(flagged, bool))[is_scored]
    return {
        **_compute_ranking_metrics(is_anomalous, score_values[is_scored]),
        **_compute_classification_metrics(is_anomalous, is_flagged),
        "base_rate": _compute_ratio(is_anomalous.sum(), len(is_anomalous)),
    }


def average_metrics(results: Sequence[dict[str, Any]], names: Iterable[str]) -> Metrics:
    """Average each metric in `names` over the results in which it is defined."""
    defined_values = {
        name: [result[name] for result in results if result[name] is not None] for name in names
    }
    return {name: fmean(values) if values else None for name, values in defined_values.items()}


def _compute_ranking_metrics(
    is_anomalous: NDArray[np.bool_], scores: NDArray[np.float64]
) -> Metrics:
    if is_anomalous.all() or not is_anomalous.any():
        return {"auroc": None, "auprc": None}
    # Rows with equal scores form a group, and groups are in descending order of score.
    _, group_indices, group_sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    group_positives = np.bincount(group_indices, is_anomalous)
    true_positives = group_positives.cumsum()
    positive_count = true_positives[-1]
    concordant_pairs = (group_sizes - group_positives) @ (true_positives - group_positives / 2)
    return {
        "auroc": float(concordant_pairs / positive_count / (len(scores) - positive_count)),
        "auprc": float(group_positives @ (true_positives / group_sizes.cumsum()) / positive_count),
    }


def _compute_classification_metrics(
    is_anomalous: NDArray[np.bool_], is_flagged: NDArray[np.bool_]
) -> Metrics:
    true_positives = (is_anomalous & is_flagged).sum()
    true_negatives = (~is_anomalous & ~is_flagged).sum()
    error_count = (is_anomalous != is_flagged).sum()
    anomaly_f1 = _compute_ratio(2 * true_positives, 2 * true_positives + error_count)
    normal_f1 = _compute_ratio(2 * true_negatives, 2 * true_negatives + error_count)
    macro_f1 = None if anomaly_f1 is None or normal_f1 is None else (anomaly_f1 + normal_f1) / 2
    return {
        "f1": anomaly_f1,
        "macro_f1": macro_f1,
        "precision": _compute_ratio(true_positives, is_flagged.sum()),
        "recall": _compute_ratio(true_positives, is_anomalous.sum()),
    }


def _compute_ratio(numerator: int | np.integer, denominator: int | np.integer) -> float | None:
    return float(numerator / denominator) if denominator else None
