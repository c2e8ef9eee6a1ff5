"""GCN (Kipf and Welling 2017), with one convolution per edge direction."""

from typing import ClassVar

from torch import Tensor

from egowatch.models.backbones import Backbone
from egowatch.models.baed.batches import GraphBatch, Messages
from egowatch.models.baed.layers import Linear, Rng
from egowatch.models.baed.stored_keys import StoredKeys


class Layer(Backbone):
    """x' = S(A) x W_in + S(A^T) x W_out + b, where S(A) = D^-1/2 (A + I) D^-1/2."""

    STORED_KEYS: ClassVar[StoredKeys] = {"mix": "mix"}

    def __init__(self, width: int, rng: Rng) -> None:
        super().__init__(width, rng)
        self.mix = Linear(2 * width, width, rng)

    @staticmethod
    def messages(batch: GraphBatch) -> Messages:
        scale = (batch.degree + 1).rsqrt()
        return Messages(batch, scale, scale)

    def forward(self, x: Tensor, messages: Messages) -> Tensor:
        self_loops = messages.receiver_scale.square()[:, :, None] * x[:, None]
        output: Tensor = self.mix(messages(x) + self_loops.flatten(1))
        return output
