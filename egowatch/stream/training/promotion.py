"""Decides whether a newly trained model replaces the serving one."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

_MIN_LABELS_PER_CLASS = 10
_RESAMPLE_COUNT = 200
_CONFIDENCE = 0.95
_MIN_AUPRC_LOSS = 0.01


@dataclass(frozen=True)
class Decision:
    promoted: bool
    reason: str


def decide_promotion(
    labels: NDArray[np.int8],
    candidate_scores: NDArray[np.float32],
    baseline_scores: NDArray[np.float32],
) -> Decision:
    """Compare AUPRC by a paired bootstrap, on `labels` that neither model was trained on.

    The candidate is refitted on `labels` before it serves, so only a significant loss rejects it.
    """
    anomaly_count = int(labels.sum())
    if min(anomaly_count, len(labels) - anomaly_count) < _MIN_LABELS_PER_CLASS:
        reason = f"too few labels to tell: {anomaly_count} of {len(labels)} are anomalies"
        return Decision(True, reason)
    # Row 0 is the sample itself, and the others are Bayesian bootstrap resamples.
    weights = np.random.default_rng(0).exponential(size=(_RESAMPLE_COUNT + 1, len(labels)))
    weights[0] = 1
    candidate_auprc = _compute_average_precision(labels, candidate_scores, weights)
    baseline_auprc = _compute_average_precision(labels, baseline_scores, weights)
    is_worse = bool(
        baseline_auprc[0] - candidate_auprc[0] >= _MIN_AUPRC_LOSS
        and np.mean(candidate_auprc[1:] < baseline_auprc[1:]) >= _CONFIDENCE
    )
    return Decision(
        not is_worse,
        f"{'worse' if is_worse else 'no worse'} on {len(labels)} held-out labels: "
        f"AUPRC {candidate_auprc[0]:.3f} against {baseline_auprc[0]:.3f}",
    )


def _compute_average_precision(
    labels: NDArray[np.int8], scores: NDArray[np.float32], weights: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Return one value for each row of `weights`."""
    order = np.argsort(-scores, kind="stable")
    tie_ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    hits = np.cumsum(weights[:, order] * labels[order], axis=1)[:, tie_ends]
    precision = hits / np.cumsum(weights[:, order], axis=1)[:, tie_ends]
    average: NDArray[np.float64] = (np.diff(hits, prepend=0) * precision).sum(1) / hits[:, -1]
    return average
