"""The network's graph layers, one per module. A module's name is its `--backbone` value."""

from importlib import import_module

from torch import nn

from egowatch.models.baed.batches import GraphBatch, Messages
from egowatch.models.baed.layers import Rng


class Backbone(nn.Module):
    """One graph layer, `forward(x, messages)`: [N, W] -> [N, W]. The network applies the ReLU.

    A layer declares `STORED_KEYS`, so that its attributes can be renamed.
    """

    def __init__(self, width: int, rng: Rng) -> None:
        super().__init__()

    @staticmethod
    def messages(batch: GraphBatch) -> Messages:
        """Return the weighted adjacency of `batch`. It is built once and shared by all layers."""
        raise NotImplementedError


def import_backbone(name: str) -> type[Backbone]:
    layer_class: type[Backbone] = import_module(f"{__name__}.{name}").Layer
    return layer_class
