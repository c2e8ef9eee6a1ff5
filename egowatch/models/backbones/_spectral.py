"""The base class of BWGNN and BernNet: Bernstein polynomials of the normalised Laplacian."""

import torch
from torch import Tensor

from egowatch.models.backbones import Backbone
from egowatch.models.baed.batches import GraphBatch, Messages


class SpectralBackbone(Backbone):
    """Filters of L = I - D^-1/2 (A + A^T) D^-1/2, whose eigenvalues are in [0, 2]."""

    @staticmethod
    def messages(batch: GraphBatch) -> Messages:
        scale = batch.degree.sum(1, keepdim=True).clamp(min=1).rsqrt().repeat(1, 2)
        return Messages(batch, scale, scale)

    @staticmethod
    def compute_bands(x: Tensor, messages: Messages) -> tuple[Tensor, Tensor]:
        """Return the frequency bands of `x` as [N, 3, W], and its net inflow as [N, W].

        Band k is C(2, k) (L/2)^k (I - L/2)^(2-k) x. L is symmetric and so ignores edge direction.
        The net inflow, D^-1/2 (A^T - A) D^-1/2 x, is the antisymmetric component that L omits.
        """
        incoming, outgoing = messages(x).chunk(2, 1)
        one_hop = incoming + outgoing
        two_hop = torch.add(*messages(one_hop).chunk(2, 1))
        even_terms, odd_term = (x + two_hop) / 4, one_hop / 2
        bands = torch.stack([even_terms + odd_term, (x - two_hop) / 2, even_terms - odd_term], 1)
        return bands, incoming - outgoing
