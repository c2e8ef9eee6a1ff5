"""BernNet (He et al. 2021): a learned, non-negative filter of order 2 in the Bernstein basis."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from egowatch.models.backbones._spectral import SpectralBackbone
from egowatch.models.baed.batches import Messages
from egowatch.models.baed.layers import Linear, Rng
from egowatch.models.baed.stored_keys import StoredKeys


class Layer(SpectralBackbone):
    """x' = [sum_k relu(theta_k) band_k(x), net_inflow] W + b, with one theta_k per channel."""

    STORED_KEYS: ClassVar[StoredKeys] = {"theta": "theta", "mix": "mix"}

    def __init__(self, width: int, rng: Rng) -> None:
        super().__init__(width, rng)
        theta = rng.uniform(0.2, 1.8, (3, width))
        self.theta = nn.Parameter(torch.tensor(theta, dtype=torch.float32))
        self.mix = Linear(2 * width, width, rng)

    def forward(self, x: Tensor, messages: Messages) -> Tensor:
        bands, net_inflow = self.compute_bands(x, messages)
        output: Tensor = self.mix(torch.cat([(bands * self.theta.relu()).sum(1), net_inflow], 1))
        return output
