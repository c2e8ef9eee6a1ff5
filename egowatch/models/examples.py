"""Labelled ego-graphs for training, with their weights and their hold-out split."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from egowatch.models.arrays import compute_lower_medians
from egowatch.snapshots.ego import EgoGraphs

HOLDOUT_FRACTION = 0.2
OLDEST_EXAMPLE_WEIGHT = 0.3  # relative to the newest example
MAX_BASELINE_SAMPLE_SIZE = 20_000


@dataclass(frozen=True)
class TrainingExamples:
    graphs: EgoGraphs
    labels: NDArray[np.int8]  # [B] 1 for anomalous, 0 for normal
    slices: NDArray[np.int64]  # [B] in ascending order
    is_new: NDArray[np.bool_]  # [B] true if the previous model was not trained on the example
    weights: NDArray[np.float32] | None = None  # [B] inverse sampling probabilities, if sampled

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def sampling_weights(self) -> NDArray[np.float64]:
        """Weights that restore the class proportions that the labels had before sampling."""
        return np.ones(len(self)) if self.weights is None else self.weights.astype(np.float64)

    @property
    def recency_weights(self) -> NDArray[np.float32]:
        return compute_recency_weights(self.slices)

    def compute_baseline(self) -> NDArray[np.float32]:
        """Return each feature's median over the normal centres, or NaN if they all lack it."""
        graphs, normal_indices = self.graphs, np.flatnonzero(self.labels == 0)
        sample_indices = normal_indices[:: 1 + len(normal_indices) // MAX_BASELINE_SAMPLE_SIZE]
        return compute_lower_medians(
            graphs.features[graphs.row_index[graphs.member_ptr[sample_indices]]]
        )

    def select_holdout(self, rng: np.random.Generator) -> NDArray[np.int64]:
        return select_holdout(self.labels, self.slices, self.is_new, rng)


def compute_recency_weights(times: NDArray[np.int64]) -> NDArray[np.float32]:
    """Return weights with mean 1 that decay with the fraction of examples that are newer."""
    newer_counts = len(times) - np.searchsorted(times, times, side="right")
    newer_fractions = newer_counts / len(times)
    weights: NDArray[np.float32] = (OLDEST_EXAMPLE_WEIGHT**newer_fractions).astype(np.float32)
    weights /= weights.mean()
    return weights


def select_holdout(
    labels: NDArray[np.int8],
    times: NDArray[np.int64],
    is_new: NDArray[np.bool_],
    rng: np.random.Generator,
) -> NDArray[np.int64]:
    """Return the sorted indices of about the newest `HOLDOUT_FRACTION` of the new examples.

    Examples with equal `times` share neighbours, so the split is between two times if that is
    within 50% of the target count.
    """
    candidates = rng.permutation(np.flatnonzero(is_new))
    candidates = candidates[np.argsort(-times[candidates], kind="stable")]
    target_count = round(HOLDOUT_FRACTION * len(candidates))
    boundaries = np.flatnonzero(np.diff(times[candidates])) + 1
    boundaries = boundaries[(target_count / 2 <= boundaries) & (boundaries <= 1.5 * target_count)]
    holdout_count = target_count
    if len(boundaries):
        holdout_count = boundaries[np.abs(boundaries - target_count).argmin()]
    holdout_indices = candidates[:holdout_count]
    # At least half of each class must remain for training.
    for label in (0, 1):
        max_class_count = np.sum(labels == label) // 2
        excess_positions = np.flatnonzero(labels[holdout_indices] == label)[max_class_count:]
        if len(excess_positions):
            holdout_indices = holdout_indices[: excess_positions[0]]
    return np.sort(holdout_indices)
