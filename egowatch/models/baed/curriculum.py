"""Selection of the real anomalies that serve as templates and guides for generation (Eq. 17-18)."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from egowatch.config.detector import AugmentName
from egowatch.models.baed.layers import Rng

GENERATIVE_MODES: tuple[AugmentName, ...] = ("unguided", "random", "average", "curriculum")
MIXTURE_SIZE = 4


@dataclass(frozen=True)
class GenerationRequests:
    """B graphs to generate, specified by indices of real anomalies."""

    template_indices: NDArray[np.int64]  # [B] supplies the members, hops, degrees and features
    guide_indices: NDArray[np.int64]  # [B, M] their embeddings are averaged; M = 0 is unguided


def compute_curriculum_weights(
    losses: NDArray[np.floating], progress: float
) -> NDArray[np.float64]:
    """Return sampling probabilities: uniform at `progress` 0, and favouring high `losses` at 1.

    `progress` is the paper's h(t).
    """
    standardised_losses = (losses - np.median(losses)).astype(np.float64) / (losses.std() + 1e-9)
    difficulty = 1 + np.tanh(standardised_losses / 2)
    return np.asarray((1 - progress) / len(losses) + progress * difficulty / difficulty.sum())


def sample_generation_requests(
    augment: AugmentName, weights: NDArray[np.float64], graph_count: int, rng: Rng
) -> GenerationRequests:
    """Sample a template and guides for each of `graph_count` graphs, in proportion to `weights`.

    The expected mean embedding of the guides is the weighted mean of Eq. 18.
    """
    indices = rng.choice(len(weights), (graph_count, MIXTURE_SIZE), p=weights / weights.sum())
    guide_indices = {"unguided": indices[:, :0], "random": indices[:, 1:2]}.get(augment, indices)
    return GenerationRequests(indices[:, 0], guide_indices)
