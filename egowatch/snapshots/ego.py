"""A batch of ego-graphs: the output of extraction and the input of every graph model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from egowatch.snapshots.ragged import compute_offsets, expand_ranges


@dataclass(frozen=True)
class EgoGraphs:
    """B graphs with N members and E edges in all, over R distinct rows of F features.

    A graph's members are contiguous: the centre first, and the others in order of hop. Graphs of
    the same slice share the feature rows of the nodes that they have in common.
    """

    feature_keys: tuple[str, ...]
    features: NDArray[np.float32]  # [R, F] in the user's units; NaN where missing
    node_index: NDArray[np.int32]  # [R] each row's index in the graph's `IdIndex`
    member_ptr: NDArray[np.int64]  # [B + 1]
    row_index: NDArray[np.int32]  # [N] each member's row of `features`
    hop: NDArray[np.int8]  # [N]
    edge_ptr: NDArray[np.int64]  # [B + 1]
    edge_index: NDArray[np.int32]  # [2, E] members in 0..N; distinct directed pairs, no self-loops

    def __len__(self) -> int:
        return len(self.member_ptr) - 1

    @property
    def centre_inputs(self) -> NDArray[np.float32]:
        """[B, F] the features of each graph's centre."""
        return self.features[self.row_index[self.member_ptr[:-1]]]

    def take(self, indices: ArrayLike) -> Self:
        """Select graphs by integer `indices` or a boolean mask, dropping unused feature rows."""
        selected = np.asarray(indices)
        selected = np.flatnonzero(selected) if selected.dtype == bool else selected.astype(np.int64)
        member_starts, edge_starts = self.member_ptr[:-1][selected], self.edge_ptr[:-1][selected]
        member_counts = self.member_ptr[1:][selected] - member_starts
        edge_counts = self.edge_ptr[1:][selected] - edge_starts
        members, member_ptr = (
            expand_ranges(member_starts, member_counts),
            compute_offsets(member_counts),
        )
        used_rows, member_rows = np.unique(self.row_index[members], return_inverse=True)
        edges = expand_ranges(edge_starts, edge_counts)
        member_shifts = np.repeat((member_ptr[:-1] - member_starts).astype(np.int32), edge_counts)
        return type(self)(
            feature_keys=self.feature_keys,
            features=self.features[used_rows],
            node_index=self.node_index[used_rows],
            member_ptr=member_ptr,
            row_index=member_rows.astype(np.int32),
            hop=self.hop[members],
            edge_ptr=compute_offsets(edge_counts),
            edge_index=self.edge_index.take(edges, axis=1) + member_shifts,
        )

    @classmethod
    def concat(cls, batches: Sequence["EgoGraphs"]) -> Self:
        """Concatenate `batches`, which must have the same `feature_keys`."""
        distinct_keys = {batch.feature_keys for batch in batches}
        if len(distinct_keys) != 1:
            raise ValueError(
                f"batches must have the same feature_keys; got {len(distinct_keys)} distinct tuples"
            )
        row_offsets = compute_offsets(
            np.array([len(batch.node_index) for batch in batches])
        ).tolist()
        member_offsets = compute_offsets(
            np.array([len(batch.row_index) for batch in batches])
        ).tolist()
        return cls(
            feature_keys=batches[0].feature_keys,
            features=np.concatenate([batch.features for batch in batches]),
            node_index=np.concatenate([batch.node_index for batch in batches]),
            member_ptr=compute_offsets(
                np.concatenate([np.diff(batch.member_ptr) for batch in batches])
            ),
            row_index=np.concatenate(
                [batch.row_index + row_offsets[index] for index, batch in enumerate(batches)]
            ),
            hop=np.concatenate([batch.hop for batch in batches]),
            edge_ptr=compute_offsets(
                np.concatenate([np.diff(batch.edge_ptr) for batch in batches])
            ),
            edge_index=np.hstack(
                [batch.edge_index + member_offsets[index] for index, batch in enumerate(batches)]
            ),
        )
