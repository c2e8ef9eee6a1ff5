"""The network's sparse representation of a batch of ego-graphs, and its differentiable products."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from egowatch.models.device import to_device
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import kernel
from egowatch.snapshots.ragged import compute_offsets

# Is the centre, is at hop 1, and log1p of the in-degree and out-degree within the ego-graph.
STRUCTURAL_FEATURE_COUNT = 4


@dataclass(frozen=True)
class GraphBatch:
    """B graphs with N members and E edges, as 2N neighbour lists in CSR format.

    The lists are called bags, as in `embedding_bag`. Bag 2i contains the in-neighbours of member i
    and bag 2i + 1 its out-neighbours, so every edge has an entry in two bags.
    """

    feature_row: Tensor  # [N] each member's row in the feature matrix
    structural_features: Tensor  # [N, STRUCTURAL_FEATURE_COUNT]
    pool_group: Tensor  # [N] 2b for the centre of graph b, 2b + 1 for its other members
    pool_group_ptr: Tensor  # [2B + 1]
    bag_ptr: Tensor  # [2N + 1]
    bag: Tensor  # [2E] each entry's bag
    neighbour: Tensor  # [2E] each entry's neighbouring member
    reverse_bag: Tensor  # [2E] the bag that contains the same edge at its other endpoint

    @classmethod
    def from_graphs(
        cls, graphs: EgoGraphs, graph_indices: NDArray[np.integer], device: torch.device
    ) -> Self:
        graph_indices = graph_indices.astype(np.int64, copy=False)
        first_members = graphs.member_ptr[graph_indices]
        member_ptr = compute_offsets(graphs.member_ptr[graph_indices + 1] - first_members)
        edge_ranges = np.stack(
            [graphs.edge_ptr[graph_indices], graphs.edge_ptr[graph_indices + 1]], 1
        )
        member_count, entry_count = member_ptr[-1], 2 * np.diff(edge_ranges).sum()
        bag_ptr = np.zeros(2 * member_count + 2, np.int32)
        bag, reverse_bag = np.empty((2, entry_count), np.int32)
        source, target = graphs.edge_index
        member_shifts = member_ptr[:-1] - first_members
        _fill_bags(edge_ranges, member_shifts, source, target, bag_ptr, bag, reverse_bag)
        feature_row, pool_group = np.empty((2, member_count), np.int32)
        structural_features = np.empty((member_count, STRUCTURAL_FEATURE_COUNT), np.float32)
        outputs = feature_row, structural_features, pool_group
        _fill_member_arrays(
            first_members, member_ptr, graphs.row_index, graphs.hop, bag_ptr, *outputs
        )
        pool_group_ptr = np.stack([member_ptr, member_ptr + 1], 1, dtype=np.int32).ravel()[:-1]
        arrays = *outputs, pool_group_ptr, bag_ptr[:-1], bag, reverse_bag >> 1, reverse_bag
        return cls(*(to_device(array, device) for array in arrays))

    @property
    def degree(self) -> Tensor:
        """[N, 2] each member's in-degree and out-degree."""
        return self.bag_ptr.diff().view(-1, 2).float()

    @property
    def member_counts(self) -> Tensor:
        return self.pool_group_ptr[::2].diff()

    def pool_members(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Reduce `x` [N, W] to each graph's centre row and its other members' sum, both [B, W]."""
        group_sums: Tensor = _SumPooling.apply(x, self)
        centres, neighbour_sums = group_sums.view(-1, 2, x.shape[1]).unbind(1)
        return centres, neighbour_sums


class Messages:
    """The product [N, W] -> [N, 2W] that concatenates the in-neighbour and out-neighbour sums.

    In direction d, the message from j to i has weight receiver_scale[i, d] * sender_scale[j, d].
    """

    def __init__(
        self, batch: GraphBatch, receiver_scale: Tensor, sender_scale: Tensor | None = None
    ) -> None:
        self._batch = batch
        self.receiver_scale, self.sender_scale = receiver_scale, sender_scale
        self._entry_weights = self._compute_entry_weights(batch.bag, batch.reverse_bag)

    def __call__(self, x: Tensor) -> Tensor:
        result: Tensor = _MessagePassing.apply(x, self)
        return result

    def compute_product(self, x: Tensor) -> Tensor:
        batch = self._batch
        return _sum_bags(x, batch.neighbour, batch.bag_ptr, self._entry_weights).view(len(x), -1)

    def compute_transposed_product(self, x: Tensor) -> Tensor:
        batch = self._batch
        weights = self._compute_entry_weights(batch.reverse_bag, batch.bag)
        bag_rows = x.reshape(2 * len(x), -1)
        return _sum_bags(bag_rows, batch.reverse_bag, batch.bag_ptr[::2].contiguous(), weights)

    def _compute_entry_weights(self, receiver_bags: Tensor, sender_bags: Tensor) -> Tensor:
        weights = self.receiver_scale.reshape(-1).index_select(0, receiver_bags)
        if self.sender_scale is None:
            return weights
        # The sender's bag has the opposite direction, which is the lowest bit of a bag's index.
        return weights * self.sender_scale.reshape(-1).index_select(0, sender_bags ^ 1)


def _sum_bags(x: Tensor, indices: Tensor, offsets: Tensor, weights: Tensor | None = None) -> Tensor:
    # A CSR product. Unlike scatter-add and cuSPARSE, its summation order is fixed on CUDA too.
    return torch.nn.functional.embedding_bag(
        indices,
        x.detach(),
        offsets,
        mode="sum",
        per_sample_weights=weights,
        include_last_offset=True,
    )


class _MessagePassing(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, messages: Messages) -> Tensor:
        context.messages = messages
        return messages.compute_product(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.messages.compute_transposed_product(gradient.contiguous()), None


class _SumPooling(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, batch: GraphBatch) -> Tensor:
        context.pool_group = batch.pool_group
        members = torch.arange(len(x), dtype=torch.int32, device=x.device)
        return _sum_bags(x, members, batch.pool_group_ptr)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.index_select(0, context.pool_group), None


_LOG_DEGREES = np.log1p(np.arange(1024, dtype=np.float32))


@kernel
def _fill_bags(
    edge_ranges: Array,
    member_shifts: Array,
    source: Array,
    target: Array,
    bag_ptr: Array,
    bag: Array,
    reverse_bag: Array,
) -> None:
    """Counting-sort the edges into bags. `member_shifts` converts members to batch indices."""
    # Bag b is counted in bag_ptr[b + 2] and filled with bag_ptr[b + 1] as its cursor, so that
    # bag_ptr[b] ends as its start offset.
    for graph in range(len(edge_ranges)):
        for edge in range(edge_ranges[graph, 0], edge_ranges[graph, 1]):
            bag_ptr[2 * (target[edge] + member_shifts[graph]) + 2] += 1
            bag_ptr[2 * (source[edge] + member_shifts[graph]) + 3] += 1
    for index in range(1, len(bag_ptr)):
        bag_ptr[index] += bag_ptr[index - 1]
    for graph in range(len(edge_ranges)):
        for edge in range(edge_ranges[graph, 0], edge_ranges[graph, 1]):
            in_bag = 2 * (target[edge] + member_shifts[graph])
            out_bag = 2 * (source[edge] + member_shifts[graph]) + 1
            for current_bag, opposite_bag in ((in_bag, out_bag), (out_bag, in_bag)):
                entry = bag_ptr[current_bag + 1]
                bag[entry], reverse_bag[entry] = current_bag, opposite_bag
                bag_ptr[current_bag + 1] = entry + 1


@kernel
def _fill_member_arrays(
    first_members: Array,
    member_ptr: Array,
    rows: Array,
    hops: Array,
    bag_ptr: Array,
    feature_row: Array,
    structural_features: Array,
    pool_group: Array,
) -> None:
    """Fill the last three arguments. `first_members` has each centre's index in `rows`, `hops`."""
    for graph in range(len(first_members)):
        for member in range(member_ptr[graph], member_ptr[graph + 1]):
            input_member = first_members[graph] + member - member_ptr[graph]
            feature_row[member] = rows[input_member]
            pool_group[member] = 2 * graph + (member > member_ptr[graph])
            for column in range(2):  # both a hop and an edge direction
                degree = bag_ptr[2 * member + column + 1] - bag_ptr[2 * member + column]
                log_degree = _LOG_DEGREES[min(degree, len(_LOG_DEGREES) - 1)]
                structural_features[member, column] = hops[input_member] == column
                structural_features[member, 2 + column] = log_degree
