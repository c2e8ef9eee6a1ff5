"""GraphSAGE (Hamilton et al. 2017), with one mean aggregator per edge direction."""

from typing import ClassVar

from torch import Tensor

from egowatch.models.backbones import Backbone
from egowatch.models.baed.batches import GraphBatch, Messages
from egowatch.models.baed.layers import Linear, Rng
from egowatch.models.baed.stored_keys import StoredKeys


class Layer(Backbone):
    """x' = x W + mean_in(x) W_in + mean_out(x) W_out + b."""

    STORED_KEYS: ClassVar[StoredKeys] = {"root_linear": "own", "neighbour_weight": "neighbours"}

    def __init__(self, width: int, rng: Rng) -> None:
        super().__init__(width, rng)
        self.root_linear = Linear(width, width, rng)
        self.neighbour_weight = Linear(2 * width, width, rng).weight

    @staticmethod
    def messages(batch: GraphBatch) -> Messages:
        return Messages(batch, batch.degree.clamp_(min=1).reciprocal_())

    def forward(self, x: Tensor, messages: Messages) -> Tensor:
        root_term: Tensor = self.root_linear(x)
        return root_term.addmm_(messages(x), self.neighbour_weight)
