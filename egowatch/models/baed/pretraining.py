"""Graph autoencoder (GAE) pre-training: the graph layers reconstruct the training graphs' edges."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import softplus

from egowatch.models.baed.batches import GraphBatch
from egowatch.models.baed.layers import Rng, create_torch_rng
from egowatch.models.baed.network import EMBEDDING_WIDTH, EgoGraphNetwork
from egowatch.models.device import AdaptiveBatchSize
from egowatch.models.optimiser import Optimiser, compute_loss_curve
from egowatch.snapshots.ego import EgoGraphs

LEARNING_RATE = 5e-3
SAMPLED_EDGES_PER_GRAPH = 8


def pretrain_network(
    network: EgoGraphNetwork,
    graphs: EgoGraphs,
    scaled_features: Tensor,
    graph_indices: NDArray[np.int64],
    step_count: int,
    batch_size: AdaptiveBatchSize,
    rng: Rng,
) -> list[float]:
    """Train `network` on the graphs at `graph_indices`, without labels. Return the loss curve."""
    indices_with_edges = graph_indices[np.diff(graphs.edge_ptr)[graph_indices] > 0]
    if not len(indices_with_edges):
        return []
    optimiser, torch_rng = Optimiser(network), create_torch_rng(rng, network.device)

    def run_step(graph_count: int) -> Tensor:
        batch_indices = rng.choice(indices_with_edges, graph_count)
        batch = GraphBatch.from_graphs(graphs, batch_indices, network.device)
        projected = network.projection(scaled_features.index_select(0, batch.feature_row))
        embeddings = network.body.embed_members(projected, batch)[-1]
        loss = _compute_link_loss(embeddings, batch, graph_count, torch_rng)
        optimiser.step(loss, LEARNING_RATE)
        return loss.detach()

    losses = [batch_size.retry_on_oom(run_step) for _ in range(step_count)]
    return compute_loss_curve(losses, "the autoencoder")


def _compute_link_loss(
    embeddings: Tensor, batch: GraphBatch, graph_count: int, torch_rng: torch.Generator
) -> Tensor:
    """Return the logistic loss on sampled edges and on negative samples with random targets.

    To model edge direction, the first half of an embedding represents the member as a source and
    the second half represents it as a target.
    """

    def sample_indices(upper_bound: int) -> Tensor:
        shape = (graph_count * SAMPLED_EDGES_PER_GRAPH,)
        return torch.randint(upper_bound, shape, generator=torch_rng, device=embeddings.device)

    entries = sample_indices(len(batch.bag))
    bag, reverse_bag = batch.bag[entries], batch.reverse_bag[entries]
    # An odd bag lists out-neighbours, so its member is the edge's source.
    sources = bag.where(bag & 1 == 1, reverse_bag) >> 1
    targets = bag.where(bag & 1 == 0, reverse_bag) >> 1
    source_halves, target_halves = (embeddings - embeddings.mean(0)).split(EMBEDDING_WIDTH // 2, 1)
    source_embeddings = source_halves[sources]
    positive_logits = (source_embeddings * target_halves[targets]).sum(1)
    negative_logits = (source_embeddings * target_halves[sample_indices(len(embeddings))]).sum(1)
    return (softplus(-positive_logits) + softplus(negative_logits)).mean() / 2
