"""The trees' input table, with one row per ego-graph: its columns and how they are computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from egowatch.models.trees.aggregates import (
    EgoGraphArrays,
    compute_aggregate_indices,
    convert_graphs,
    write_aggregates,
)
from egowatch.models.trees.features import (
    COUNT,
    COUNT_FEATURES,
    ROLES,
    STATISTICS,
    declare_aggregate,
)
from egowatch.models.trees.signed_log import apply_signed_log, invert_signed_log
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.features.feature import Feature
from egowatch.snapshots.kernels.arrays import Array


@dataclass(frozen=True)
class ColumnSet:
    """A column per centre feature, then K aggregate columns, each a count or a statistic."""

    centre_features: NDArray[np.int64]  # indices of the node features that are read at the centre
    aggregated_features: NDArray[np.int64]  # [A] indices of the node features that have statistics
    log_scales: NDArray[np.float32]  # [A] their scales for `apply_signed_log`
    role_indices: NDArray[np.int64]  # [K] in ROLES, or for a count in COUNT_FEATURES
    statistic_indices: NDArray[np.int64]  # [K] in STATISTICS, or COUNT
    source_indices: NDArray[np.int64]  # [K] in `aggregated_features`; 0 for a count

    def __len__(self) -> int:
        return len(self.centre_features) + len(self.role_indices)

    def get_features(self, node_features: Sequence[Feature]) -> tuple[Feature, ...]:
        """Return each column's feature. `node_features` is in the order of the feature keys."""

        def get_aggregate_feature(role_index: int, statistic_index: int, source: int) -> Feature:
            if statistic_index == COUNT:
                return COUNT_FEATURES[role_index]
            node_feature = node_features[self.aggregated_features[source]]
            return declare_aggregate(node_feature, ROLES[role_index], STATISTICS[statistic_index])

        aggregate_features = map(
            get_aggregate_feature, self.role_indices, self.statistic_indices, self.source_indices
        )
        return (*(node_features[index] for index in self.centre_features), *aggregate_features)

    def select_columns(self, column_indices: Array) -> Self:
        """Return the subset at the ascending `column_indices`, without unused node features."""
        centre_count = len(self.centre_features)
        aggregate_indices = column_indices[column_indices >= centre_count] - centre_count
        source_indices = self.source_indices[aggregate_indices]
        statistic_indices = self.statistic_indices[aggregate_indices]
        is_statistic = statistic_indices != COUNT
        used_sources = np.unique(source_indices[is_statistic])
        return type(self)(
            centre_features=self.centre_features[column_indices[column_indices < centre_count]],
            aggregated_features=self.aggregated_features[used_sources],
            log_scales=self.log_scales[used_sources],
            role_indices=self.role_indices[aggregate_indices],
            statistic_indices=statistic_indices,
            source_indices=np.searchsorted(used_sources, source_indices) * is_statistic,
        )

    def build_graph_arrays(self, graphs: EgoGraphs) -> EgoGraphArrays:
        log_values = apply_signed_log(graphs.features, self.aggregated_features, self.log_scales)
        return convert_graphs(graphs, log_values)

    def build_table(self, graphs: EgoGraphs) -> NDArray[np.float32]:
        """Return the rows of all `graphs`. Statistics are on the signed log scale."""
        return self.build_rows(graphs, self.build_graph_arrays(graphs), 0, len(graphs))

    def build_rows(
        self, graphs: EgoGraphs, graph_arrays: EgoGraphArrays, start: int, end: int
    ) -> NDArray[np.float32]:
        """Return the rows of graphs `start` to `end`. Statistics are on the signed log scale."""
        centre_count = len(self.centre_features)
        table = np.empty((end - start, len(self)), np.float32)
        centre_values = graphs.features.take(graphs.row_index[graphs.member_ptr[start:end]], axis=0)
        table[:, :centre_count] = centre_values.take(self.centre_features, axis=1)
        width = graph_arrays.values.shape[1]
        indices = compute_aggregate_indices(
            self.role_indices, self.statistic_indices, self.source_indices, width
        )
        indices = np.where(self.statistic_indices == COUNT, self.role_indices, indices)
        write_aggregates(graph_arrays, start, indices, table, centre_count)
        return table

    def restore_units(self, table: Array) -> NDArray[np.float32]:
        """Return a copy of `table` with its statistics in the units of their node features."""
        aggregate_indices = np.flatnonzero(self.statistic_indices != COUNT)
        column_indices = len(self.centre_features) + aggregate_indices
        scales = self.log_scales[self.source_indices[aggregate_indices]]
        restored_table = table.copy()
        restored_table[:, column_indices] = invert_signed_log(table[:, column_indices], scales)
        return restored_table
