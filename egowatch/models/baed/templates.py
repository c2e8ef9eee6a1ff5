"""Real anomalies as dense adjacency matrices on the device, bucketed by padded size."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from egowatch.models.baed.denoiser import GraphConstraints
from egowatch.models.device import to_device
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.ragged import compute_offsets, expand_ranges


@dataclass(frozen=True)
class TemplateBucket:
    """M templates, each padded to n members."""

    adjacency: Tensor  # [M, n, n] bool
    hop: Tensor  # [M, n]; -1 for padding

    @property
    def template_count(self) -> int:
        return len(self.hop)

    @property
    def padded_size(self) -> int:
        return self.hop.shape[1]

    def get_batch(self, rows: NDArray[np.int64]) -> tuple[GraphConstraints, Tensor]:
        """Return the constraints and the clean adjacency of the templates at `rows`."""
        device_rows = to_device(rows, self.hop.device)
        return GraphConstraints.from_adjacency(
            self.adjacency.index_select(0, device_rows), self.hop.index_select(0, device_rows)
        )


class Templates:
    """The graphs at `graph_indices`, which supply the members and features of generated graphs.

    Template i is graph `graph_indices[i]`, and is row `bucket_rows[i]` of bucket
    `bucket_indices[i]`.
    """

    def __init__(
        self, graphs: EgoGraphs, graph_indices: NDArray[np.int64], device: torch.device
    ) -> None:
        self._graphs, self._graph_indices = graphs, graph_indices
        self._member_counts = np.diff(graphs.member_ptr)[graph_indices]
        padded_sizes = 2 ** np.ceil(np.log2(self._member_counts.clip(8))).astype(np.int64)
        distinct_sizes, self.bucket_indices = np.unique(padded_sizes, return_inverse=True)
        self.bucket_rows = np.zeros(len(graph_indices), np.int64)
        self.buckets = []
        for bucket_index, padded_size in enumerate(distinct_sizes):
            in_bucket = self.bucket_indices == bucket_index
            self.bucket_rows[in_bucket] = np.arange(in_bucket.sum())
            arrays = _build_dense_arrays(graphs, graph_indices[in_bucket], padded_size)
            self.buckets.append(TemplateBucket(*(to_device(array, device) for array in arrays)))

    def __len__(self) -> int:
        return len(self._graph_indices)

    def build_graphs(
        self, template_indices: NDArray[np.int64], edges: NDArray[np.int64]
    ) -> EgoGraphs:
        """Return copies of the templates with new `edges`. They share the original feature matrix.

        Each row of `edges` is (position in `template_indices`, source member, target member).
        """
        graphs = self._graphs
        members, _ = _expand_offsets(graphs.member_ptr, self._graph_indices[template_indices])
        member_ptr = compute_offsets(self._member_counts[template_indices])
        edges = edges[np.argsort(edges[:, 0], kind="stable")]
        return replace(
            graphs,
            member_ptr=member_ptr,
            row_index=graphs.row_index[members],
            hop=graphs.hop[members],
            edge_ptr=np.searchsorted(edges[:, 0], np.arange(len(template_indices) + 1)),
            edge_index=(edges[:, 1:].T + member_ptr[edges[:, 0]]).astype(np.int32, order="C"),
        )


def _build_dense_arrays(
    graphs: EgoGraphs, graph_indices: NDArray[np.int64], padded_size: int
) -> tuple[NDArray[np.bool_], NDArray[np.int8]]:
    """Return the `adjacency` and `hop` of a `TemplateBucket` for the graphs at `graph_indices`."""
    first_members = graphs.member_ptr[graph_indices]
    hop = np.full((len(graph_indices), padded_size), -1, np.int8)
    members, member_graphs = _expand_offsets(graphs.member_ptr, graph_indices)
    hop[member_graphs, members - first_members[member_graphs]] = graphs.hop[members]
    adjacency = np.zeros((len(graph_indices), padded_size, padded_size), np.bool_)
    edges, edge_graphs = _expand_offsets(graphs.edge_ptr, graph_indices)
    source, target = graphs.edge_index[:, edges] - first_members[edge_graphs]
    adjacency[edge_graphs, source, target] = True
    return adjacency, hop


def _expand_offsets(
    offsets: NDArray[np.int64], graph_indices: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the indices in the selected CSR ranges, and their positions in `graph_indices`."""
    lengths = offsets[graph_indices + 1] - offsets[graph_indices]
    element_indices = expand_ranges(offsets[graph_indices], lengths)
    return element_indices, np.repeat(np.arange(len(graph_indices)), lengths)
