"""Building blocks that use an explicit random generator, never torch's global one."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from egowatch.models.baed.stored_keys import StoredKeys

Rng = np.random.Generator


def create_torch_rng(rng: Rng, device: torch.device) -> torch.Generator:
    """Return a random generator on `device`, seeded with one draw from `rng`."""
    return torch.Generator(device).manual_seed(int(rng.integers(2**63)))


class Linear(nn.Module):
    """A linear layer initialised from `rng`. Its weight has shape [in_features, out_features]."""

    STORED_KEYS: ClassVar[StoredKeys] = {"weight": "weight", "bias": "bias"}

    def __init__(self, in_features: int, out_features: int, rng: Rng, gain: float = 1.0) -> None:
        super().__init__()
        weight = rng.normal(0, gain / np.sqrt(max(in_features, 1)), (in_features, out_features))
        self.weight = nn.Parameter(torch.from_numpy(weight.astype(np.float32)))
        self.bias = nn.Parameter(torch.zeros(out_features, dtype=torch.float32))

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight.T, self.bias)
