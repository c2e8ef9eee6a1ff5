"""Discrete diffusion over directed edges, with p = 0, so noise only deletes edges (Eq. 10-16).

Time runs from 0, the clean graph, to 1, the empty graph. An edge of the clean graph is present at
time t with probability 1 - t. `clean` and `noisy` are adjacency matrices of shape [B, n, n].
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

TIMESTEP_COUNT = 128

# Maps `noisy` and its times [B] to the log-odds that each absent edge is in the clean graph.
EdgePredictor = Callable[[Tensor, Tensor], Tensor]


def add_noise(clean: Tensor, time: Tensor, rng: torch.Generator) -> Tensor:
    """Sample from the forward process q(A_t | A_0)."""
    return clean * (_sample_uniform_like(clean, rng) > time[:, None, None])


def compute_unmask_probability(time: float, earlier_time: float) -> float:
    """Return the posterior that a clean edge absent at `time` was present at `earlier_time`."""
    return 1 - earlier_time / time


def compute_step_loss(logits: Tensor, clean: Tensor, noisy: Tensor, timestep: Tensor) -> Tensor:
    """Return an upper bound on each graph's term of the negative ELBO at `timestep`, in 1..T.

    The bound is the cross-entropy times the step's unmasking probability, 1 / `timestep`. Edges in
    `noisy` are never removed by a reverse step, so they contribute no loss.
    """
    cross_entropy = binary_cross_entropy_with_logits(logits, clean, reduction="none")
    return (cross_entropy * (1 - noisy)).sum((1, 2)) / timestep


def sample_graphs(
    predict_edges: EdgePredictor, empty_adjacency: Tensor, step_count: int, rng: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Run `step_count` reverse steps. Return the sampled adjacency and the first step's logits."""
    noisy, first_logits = empty_adjacency, None
    for time, earlier_time in pairwise(compute_sampling_times(step_count)):
        logits = predict_edges(noisy, noisy.new_full((len(noisy),), time))
        first_logits = logits if first_logits is None else first_logits
        edge_probability = logits.sigmoid().mul_(compute_unmask_probability(time, earlier_time))
        noisy = torch.maximum(noisy, _sample_uniform_like(noisy, rng).le_(edge_probability))
    assert first_logits is not None
    return noisy, first_logits


def compute_sampling_times(step_count: int) -> list[float]:
    """Return `step_count` + 1 times, descending from 1 to 0.

    Edges that are added in the same step are sampled independently, so later steps are shorter.
    """
    return [
        max(round(TIMESTEP_COUNT * (remaining_steps / step_count) ** 1.5), remaining_steps)
        / TIMESTEP_COUNT
        for remaining_steps in range(step_count, -1, -1)
    ]


def _sample_uniform_like(tensor: Tensor, rng: torch.Generator) -> Tensor:
    """Sample from (0, 1]. torch returns 0 once in 2^24 draws, which would add a masked edge."""
    return 1 - torch.empty_like(tensor).uniform_(generator=rng)
