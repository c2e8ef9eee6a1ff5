"""BWGNN (Tang et al. 2022): concatenated Beta wavelets of order 2."""

from typing import ClassVar

import torch
from torch import Tensor

from egowatch.models.backbones._spectral import SpectralBackbone
from egowatch.models.baed.batches import Messages
from egowatch.models.baed.layers import Linear, Rng
from egowatch.models.baed.stored_keys import StoredKeys


class Layer(SpectralBackbone):
    """x' = [W_0 x, W_1 x, W_2 x, net_inflow] W + b.

    The wavelet W_p = (L/2)^p (I - L/2)^(2-p) / 2B(p + 1, 3 - p) is 3/2 times Bernstein band p.
    """

    STORED_KEYS: ClassVar[StoredKeys] = {"mix": "mix"}

    def __init__(self, width: int, rng: Rng) -> None:
        super().__init__(width, rng)
        self.mix = Linear(4 * width, width, rng)

    def forward(self, x: Tensor, messages: Messages) -> Tensor:
        bands, net_inflow = self.compute_bands(x, messages)
        output: Tensor = self.mix(torch.cat([1.5 * bands.flatten(1), net_inflow], 1))
        return output
