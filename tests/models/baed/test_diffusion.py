from itertools import product

import numpy as np
import pytest
import torch

from egowatch.models.baed import diffusion
from egowatch.models.baed.generator import EgoGraphGenerator
from egowatch.models.baed.templates import Templates
from tests.models.baed.graphs import build_ego_graphs

CPU = torch.device("cpu")
FOUR_NODE_GRAPH = build_ego_graphs([[(0, 1), (1, 0), (2, 0), (1, 2), (2, 3)]])


def create_seeded_rng():
    return torch.Generator().manual_seed(0)


def to_dense_batch(graphs):
    """Return the constraints and the clean adjacency of `graphs`."""
    (bucket,) = Templates(graphs, np.arange(len(graphs)), CPU).buckets
    return bucket.get_batch(np.arange(len(graphs)))


def enumerate_subgraphs(clean):
    """Return every subset of one graph's edges, as edge masks and as adjacency matrices."""
    source, target = clean[0].nonzero().T
    edge_masks = np.array(list(product((0, 1), repeat=len(source))))
    subgraphs = torch.zeros(len(edge_masks), *clean.shape[1:])
    subgraphs[:, source, target] = torch.tensor(edge_masks).float()
    return edge_masks, subgraphs


def compute_transition_matrix(edge_masks, keep_probability):
    """Return the [from, to] probabilities between `edge_masks` under independent edge deletion."""
    before, after = edge_masks[:, None], edge_masks[None]
    return np.where(
        before, np.where(after, keep_probability, 1 - keep_probability), 1 - after
    ).prod(2)


@pytest.mark.parametrize(("earlier_time", "time"), [(0, 0.25), (0.25, 0.5), (0.1, 0.9), (0.75, 1)])
def test_posterior_matches_bayes_rule(earlier_time, time):
    edge_masks, _ = enumerate_subgraphs(to_dense_batch(FOUR_NODE_GRAPH)[1])
    prior = compute_transition_matrix(edge_masks, 1 - earlier_time)[-1]
    joint = prior[:, None] * compute_transition_matrix(edge_masks, (1 - time) / (1 - earlier_time))
    marginal = compute_transition_matrix(edge_masks, 1 - time)[-1]
    np.testing.assert_allclose(joint.sum(0), marginal, atol=1e-12)
    is_reachable = joint.sum(0) > 0
    expected = (joint[:, is_reachable] / joint.sum(0)[is_reachable]).T
    unmask_probability = diffusion.compute_unmask_probability(time, earlier_time)
    actual = compute_transition_matrix(1 - edge_masks, 1 - unmask_probability)[is_reachable]
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("time", [0, 0.3, 1])
def test_noise_only_deletes_edges_with_probability_equal_to_time(time):
    clean = to_dense_batch(FOUR_NODE_GRAPH)[1].expand(2000, -1, -1)
    noisy = diffusion.add_noise(clean, torch.full((2000,), time), create_seeded_rng())
    assert (noisy <= clean).all()
    assert float(noisy.sum() / clean.sum()) == pytest.approx(
        1 - time, abs=0.02 if time == 0.3 else 0
    )


def test_sampling_with_exact_predictions_reproduces_forward_marginals():
    clean = to_dense_batch(FOUR_NODE_GRAPH)[1].expand(2000, -1, -1)

    def predict_exactly(noisy, time):
        assert float(noisy.sum() / clean.sum()) == pytest.approx(1 - float(time[0]), abs=0.02)
        return 60 * clean - 30

    sampled, _ = diffusion.sample_graphs(
        predict_exactly, torch.zeros_like(clean), 8, create_seeded_rng()
    )
    assert sampled.equal(clean)
    assert diffusion.compute_sampling_times(128) == [step / 128 for step in range(128, -1, -1)]


@pytest.mark.parametrize("seed", range(3))
@torch.no_grad()
def test_loss_bounds_negative_elbo_which_bounds_negative_log_likelihood(seed):
    step_count = 4
    edge_masks, subgraphs = enumerate_subgraphs(to_dense_batch(FOUR_NODE_GRAPH)[1])
    constraints, clean = to_dense_batch(FOUR_NODE_GRAPH.take([0] * len(edge_masks)))
    generator = EgoGraphGenerator(np.random.default_rng(seed))
    guidance = generator.encoder(clean, constraints)
    model_marginal, negative_elbo, loss = np.eye(len(edge_masks))[0], 0, 0
    for step in range(step_count, 0, -1):
        timestep = torch.full((len(edge_masks),), float(step))
        logits = generator.denoiser(subgraphs, timestep / step_count, constraints, guidance)
        unmask_probability = diffusion.compute_unmask_probability(
            step / step_count, (step - 1) / step_count
        )
        edge_probability = torch.maximum(unmask_probability * logits.double().sigmoid(), subgraphs)
        edge_likelihoods = torch.where(
            subgraphs[None] > 0, edge_probability[:, None], 1 - edge_probability[:, None]
        )
        model_transition = edge_likelihoods.prod(3).prod(2).numpy()
        model_marginal = model_marginal @ model_transition
        forward_marginal = compute_transition_matrix(edge_masks, 1 - step / step_count)[-1]
        posterior = compute_transition_matrix(1 - edge_masks, 1 - unmask_probability)
        ratio = np.divide(
            posterior, model_transition, out=np.ones_like(model_transition), where=posterior > 0
        )
        negative_elbo += forward_marginal @ (posterior * np.log(ratio)).sum(1)
        step_losses = diffusion.compute_step_loss(logits, clean, subgraphs, timestep)
        loss += forward_marginal @ step_losses.numpy()
    assert loss >= negative_elbo >= -np.log(model_marginal[-1]) > 0
