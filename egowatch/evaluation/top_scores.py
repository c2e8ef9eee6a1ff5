"""Streaming top-k selection of scores, which gives the cutoff at an alert budget."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike, NDArray


@dataclass
class TopScores:
    """The highest scores so far, and the number of dropped scores that equal their minimum."""

    values: NDArray[np.float32] = field(default_factory=lambda: np.zeros(0, np.float32))
    dropped_tie_count: int = 0

    def retain_highest(self, count: int, new_scores: ArrayLike = ()) -> None:
        """Add `new_scores`, then keep only the `count` highest values."""
        values = np.concatenate([self.values, np.asarray(new_scores, np.float32)])
        if 0 < count < len(values):
            dropped, values = np.split(np.partition(values, -count), [-count])
            is_same_cutoff = len(self.values) and self.values.min() == values[0]
            previous_tie_count = self.dropped_tie_count if is_same_cutoff else 0
            self.dropped_tie_count = previous_tie_count + int((dropped == values[0]).sum())
        self.values = values[:count].copy()

    def compute_flag_weights(self, scores: NDArray[np.float32]) -> NDArray[np.float64]:
        """Return 1 for each score above the cutoff, 0 below it, and a fraction at it.

        Tree models give many rows the same score, so the rows at the cutoff share the remaining
        budget equally.
        """
        if not len(self.values):
            return np.zeros(len(scores))
        cutoff = self.values.min()
        retained_tie_count = int((self.values == cutoff).sum())
        tie_weight = retained_tie_count / (retained_tie_count + self.dropped_tie_count)
        return np.where(scores == cutoff, tie_weight, scores > cutoff)
