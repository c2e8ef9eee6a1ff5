import numpy as np
import pytest
import torch

from egowatch.models.baed.denoiser import GraphConstraints
from egowatch.models.baed.generator import EgoGraphGenerator
from egowatch.models.baed.templates import Templates
from tests.models.baed.graphs import generate_random_graphs


@torch.no_grad()
def predict_edges(adjacency, hop, edge_mask):
    """Return an untrained generator's logits for the masked graphs, and their embeddings."""
    generator = EgoGraphGenerator(np.random.default_rng(0))
    constraints, clean = GraphConstraints.from_adjacency(adjacency, hop)
    guidance = generator.encoder(clean, constraints)
    time = torch.full((len(clean),), 0.5)
    return generator.denoiser(clean * edge_mask, time, constraints, guidance), guidance


@pytest.fixture
def dense_batch():
    graphs = generate_random_graphs(6, max_size=8)
    (bucket,) = Templates(graphs, np.arange(6), torch.device("cpu")).buckets
    edge_mask = torch.rand(6, 8, 8, generator=torch.Generator().manual_seed(0)) < 0.5
    return bucket.adjacency, bucket.hop, edge_mask


def test_prediction_is_equivariant_to_member_permutation(dense_batch):
    order = [0, 3, 7, 1, 6, 2, 5, 4]
    adjacency, hop, edge_mask = dense_batch
    logits, guidance = predict_edges(*dense_batch)
    actual = predict_edges(
        adjacency[:, order][:, :, order], hop[:, order], edge_mask[:, order][:, :, order]
    )
    expected = logits[:, order][:, :, order], guidance
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_prediction_is_independent_of_padding_and_batch(dense_batch):
    logits, guidance = predict_edges(*dense_batch)
    for index, (adjacency, hop, edge_mask) in enumerate(zip(*dense_batch, strict=True)):
        size = int((hop >= 0).sum())
        actual = predict_edges(
            adjacency[None, :size, :size], hop[None, :size], edge_mask[None, :size, :size]
        )
        expected = logits[index : index + 1, :size, :size], guidance[index : index + 1]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
