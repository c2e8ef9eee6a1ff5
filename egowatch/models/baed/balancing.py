"""Class balancing of training batches for each `--augment` mode (Algorithm 3)."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from egowatch.config.detector import AugmentName
from egowatch.models.baed.curriculum import GENERATIVE_MODES
from egowatch.models.baed.layers import Rng

# Generated graphs are reused within a round, so at least this fraction of the anomalies in a batch
# are real.
MIN_REAL_ANOMALY_FRACTION = 0.5
# The minimum odds of anomalous to normal. Batches with no anomalies would make the network unlearn
# that class.
MIN_ANOMALY_ODDS = 0.02


@dataclass(frozen=True)
class BatchSample:
    """The graphs of one batch, in the order: normal, real anomalies, generated anomalies."""

    graph_indices: NDArray[np.int64]
    normal_count: int
    generated_count: int


class ClassBalancer:
    def __init__(
        self,
        labels: NDArray[np.int8],
        weights: NDArray[np.float64],
        augment: AugmentName,
        strength: float,
    ) -> None:
        """Examples are sampled in proportion to `weights`, so a weight of 0 excludes an example.

        `strength` interpolates the class log-odds between the observed value (0) and even odds (1).
        """
        self._class_indices = [
            np.flatnonzero((labels == label) & (weights > 0)) for label in (0, 1)
        ]
        self._cumulative_weights = [weights[indices].cumsum() for indices in self._class_indices]
        normal_total, anomaly_total = (float(sums[-1]) for sums in self._cumulative_weights)
        observed_fraction = anomaly_total / (normal_total + anomaly_total)
        odds_ratio = 1.0
        if augment != "none":
            odds_ratio = max(
                max(normal_total / anomaly_total, 1) ** strength,
                MIN_ANOMALY_ODDS * normal_total / anomaly_total,
            )
        balanced_fraction = odds_ratio * anomaly_total / (normal_total + odds_ratio * anomaly_total)
        self._anomaly_fraction = observed_fraction if augment == "weights" else balanced_fraction
        self.generated_fraction = 0.0
        if augment in GENERATIVE_MODES and strength:
            real_fraction = max(observed_fraction, MIN_REAL_ANOMALY_FRACTION * balanced_fraction)
            self.generated_fraction = balanced_fraction - real_fraction
        self.anomaly_weight = odds_ratio if augment == "weights" else 1.0
        # The loss adds this to the margins, so they remain log-odds at the observed base rate.
        self.margin_offset = math.log(odds_ratio)

    def sample_batch(self, batch_size: int, generated_indices: range, rng: Rng) -> BatchSample:
        """Sample `batch_size` graphs with replacement from the examples and `generated_indices`."""
        anomaly_count = int(self._anomaly_fraction * batch_size + rng.random())
        generated_count = min(round(self.generated_fraction * batch_size), anomaly_count)
        normal_count = batch_size - anomaly_count
        real_counts = (normal_count, anomaly_count - generated_count)
        index_groups = [
            indices[cumulative_weights.searchsorted(rng.random(count) * cumulative_weights[-1])]
            for indices, cumulative_weights, count in zip(
                self._class_indices, self._cumulative_weights, real_counts, strict=True
            )
        ]
        if generated_count:
            index_groups.append(
                rng.integers(generated_indices.start, generated_indices.stop, generated_count)
            )
        return BatchSample(np.concatenate(index_groups), normal_count, generated_count)
