"""The generator's two networks. Both read dense adjacency matrices, padded to n members."""

from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from egowatch.models.baed.layers import Linear, Rng
from egowatch.models.baed.stored_keys import StoredKeys

HIDDEN_WIDTH = 32
GUIDANCE_WIDTH = 16
KEY_WIDTH = 8
PAIR_FEATURE_COUNT = 3
MASKED_LOGIT = -30.0


@dataclass(frozen=True)
class GraphConstraints:
    """The properties that generated graphs take from their templates: hops and degrees."""

    hop: Tensor  # [B, n, 3] one-hot; all zero for padding
    degree: Tensor  # [B, n, 2] in-degree and out-degree
    allowed_edges: Tensor  # [B, n, n] 1 where adding the edge would change no member's hop

    @classmethod
    def from_adjacency(cls, adjacency: Tensor, hop: Tensor) -> tuple[Self, Tensor]:
        """Return the constraints, and `adjacency` restricted to the allowed edges.

        `hop` is [B, n], with -1 for padding.
        """
        is_member = hop >= 0
        within_one_hop = (hop[:, :, None] - hop[:, None]).abs() < 2
        allowed_edges = (within_one_hop & is_member[:, :, None] & is_member[:, None]).float()
        allowed_edges.diagonal(dim1=1, dim2=2).zero_()
        clean = adjacency * allowed_edges
        one_hot_hop = (hop[:, :, None] == torch.arange(3, device=hop.device)).float()
        return cls(one_hot_hop, _compute_degrees(clean), allowed_edges), clean

    def average_members(self, x: Tensor) -> Tensor:
        """Average `x` [B, n, W] over each graph's members, excluding padding, to [B, W]."""
        member_mask = self.hop.sum(2, keepdim=True)
        return (x * member_mask).sum(1) / member_mask.sum(1)


class GuidanceEncoder(nn.Module):
    """A GIN (Xu et al. 2019) that embeds the structure of a real anomaly.

    Message passing cannot distinguish a reciprocal pair or a triangle from a longer cycle, so each
    member's counts of those motifs are input features.
    """

    STORED_KEYS: ClassVar[StoredKeys] = {
        "input_layer": "first",
        "graph_layers": "layers",
        "output_layer": "out",
    }

    def __init__(self, rng: Rng) -> None:
        super().__init__()
        self.input_layer = Linear(7, HIDDEN_WIDTH, rng)
        self.graph_layers = nn.ModuleList(
            nn.Sequential(
                Linear(3 * HIDDEN_WIDTH, HIDDEN_WIDTH, rng, gain=0.5),
                nn.ReLU(),
                Linear(HIDDEN_WIDTH, HIDDEN_WIDTH, rng),
            )
            for _ in range(2)
        )
        self.output_layer = Linear(2 * HIDDEN_WIDTH, GUIDANCE_WIDTH, rng)

    def forward(self, clean: Tensor, constraints: GraphConstraints) -> Tensor:
        undirected = torch.maximum(clean, clean.mT)
        motif_counts = torch.stack(
            [(clean * clean.mT).sum(2), (undirected @ undirected * undirected).sum(2)], 2
        )
        features = [constraints.hop, constraints.degree.log1p(), motif_counts.log1p()]
        x = self.input_layer(torch.cat(features, 2))
        for layer in self.graph_layers:
            x = _apply_layer_norm(x + layer(torch.cat([x, clean @ x, clean.mT @ x], 2)))
        readout = torch.cat([x[:, 0], constraints.average_members(x)], 1)
        return _apply_layer_norm(self.output_layer(readout))


class Denoiser(nn.Module):
    """Predicts the log-odds [B, n, n] that each edge absent from `noisy` is in the clean graph."""

    STORED_KEYS: ClassVar[StoredKeys] = {
        "input_layer": "first",
        "context_layer": "context",
        "message_layer": "mix",
        "global_layer": "whole",
        "output_layer": "out",
    }

    def __init__(self, rng: Rng) -> None:
        super().__init__()
        self.input_layer = Linear(9, HIDDEN_WIDTH, rng)
        self.context_layer = Linear(GUIDANCE_WIDTH + 1, HIDDEN_WIDTH, rng, gain=0.5)
        self.message_layer = Linear(3 * HIDDEN_WIDTH, HIDDEN_WIDTH, rng)
        self.global_layer = Linear(HIDDEN_WIDTH, HIDDEN_WIDTH, rng, gain=0.5)
        self.output_layer = Linear(HIDDEN_WIDTH, 2 * KEY_WIDTH + PAIR_FEATURE_COUNT, rng, gain=0.3)

    def forward(
        self, noisy: Tensor, time: Tensor, constraints: GraphConstraints, guidance: Tensor
    ) -> Tensor:
        degree = _compute_degrees(noisy)
        degree_deficit = (constraints.degree - degree).clamp_(min=0)
        log_degrees = torch.cat([constraints.degree, degree, degree_deficit], 2).add_(1).log_()
        context = self.context_layer(torch.cat([guidance, time[:, None]], 1))
        features = torch.cat([constraints.hop, log_degrees], 2)
        x = (self.input_layer(features) + context[:, None]).relu_()
        scale = degree.clamp(min=1).reciprocal_()
        neighbour_means = [noisy.mT @ x * scale[:, :, :1], noisy @ x * scale[:, :, 1:]]
        local_update = self.message_layer(torch.cat([x, *neighbour_means], 2))
        global_update = self.global_layer(constraints.average_members(x))
        x = x + (local_update + global_update[:, None]).relu_()
        query, key, gates = self.output_layer(x).split(
            [KEY_WIDTH, KEY_WIDTH, PAIR_FEATURE_COUNT], 2
        )
        logits = query @ key.mT
        for gate, feature in zip(gates.split(1, 2), _compute_pair_features(noisy), strict=True):
            logits = logits.addcmul(gate, feature, value=4)
        has_deficit = degree_deficit.clamp(max=1)
        absent_edges = constraints.allowed_edges - noisy
        candidate_edges = absent_edges * has_deficit[:, None, :, 0] * has_deficit[:, :, 1:]
        logits = _match_degrees(logits, candidate_edges, degree_deficit)
        return logits * candidate_edges + MASKED_LOGIT * (1 - candidate_edges)


def _compute_degrees(adjacency: Tensor) -> Tensor:
    return torch.stack([adjacency.sum(1), adjacency.sum(2)], 2)


def _compute_pair_features(noisy: Tensor) -> list[Tensor]:
    """Return each pair's reverse edge, and its log counts of common neighbours and 2-edge paths."""
    reverse = noisy.mT.contiguous()
    undirected = torch.maximum(noisy, reverse)
    return [reverse, (undirected @ undirected).add_(1).log_(), (noisy @ noisy).add_(1).log_()]


def _match_degrees(logits: Tensor, candidate_edges: Tensor, degree_deficit: Tensor) -> Tensor:
    """Shift rows, then columns, of `logits` so expected edge counts approach `degree_deficit`.

    As a result, even an untrained denoiser samples graphs with about the template's degrees.
    """
    for axis, target_count in ((2, degree_deficit[:, :, 1:]), (1, degree_deficit[:, None, :, 0])):
        candidate_count = candidate_edges.sum(axis, keepdim=True).clamp_(min=1)
        expected_count = (logits.sigmoid() * candidate_edges).sum(axis, keepdim=True)
        target_logit = (target_count / candidate_count).logit(1e-3)
        logits = logits + (target_logit - (expected_count / candidate_count).logit(1e-3))
    return logits


def _apply_layer_norm(x: Tensor) -> Tensor:
    return nn.functional.layer_norm(x, x.shape[-1:])
