"""The fitted tree model: scoring, explanation and serialisation."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from egowatch.errors import EgowatchError
from egowatch.models.protocol import Attribution
from egowatch.models.serialisation import deserialise_model, serialise_model
from egowatch.models.trees.features import COUNT, COUNT_FEATURES, ROLES, STATISTICS
from egowatch.models.trees.forest import ROWS_PER_BLOCK, Forest
from egowatch.models.trees.member_attribution import compute_member_contributions
from egowatch.models.trees.table import ColumnSet
from egowatch.models.trees.training import TrainingTask, train_forest
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.features.declarations import get_feature
from egowatch.snapshots.features.feature import Feature


@dataclass(frozen=True)
class Trees:
    feature_keys: tuple[str, ...]  # of the node features that it was trained on
    columns: ColumnSet  # only the columns that some split uses
    forest: Forest
    baseline: NDArray[np.float32]  # each column's median over the normal examples

    @classmethod
    def fit(
        cls,
        graphs: EgoGraphs,
        labels: NDArray[np.int8],
        weights: NDArray[np.float32] | None = None,
        seed: int = 0,
    ) -> Self:
        weights = np.ones(len(labels), np.float32) if weights is None else weights / weights.mean()
        columns, forest, baseline = train_forest(graphs, TrainingTask(labels, weights, seed))
        used_columns, feature_columns = np.unique(forest.feature_columns, return_inverse=True)
        return cls(
            feature_keys=graphs.feature_keys,
            columns=columns.select_columns(used_columns.astype(np.int64)),
            forest=replace(forest, feature_columns=feature_columns.astype(np.uint32)),
            baseline=baseline[used_columns],
        )

    def compute_margins(self, graphs: EgoGraphs) -> NDArray[np.float32]:
        """Return each graph's log-odds of being anomalous."""
        self._check_feature_keys(graphs)
        graph_arrays = self.columns.build_graph_arrays(graphs)
        margins = np.empty(len(graphs), np.float32)
        for start in range(0, len(graphs), ROWS_PER_BLOCK):
            end = min(start + ROWS_PER_BLOCK, len(graphs))
            table = self.columns.build_rows(graphs, graph_arrays, start, end)
            margins[start:end] = self.forest.compute_margins(table)
        return margins

    def explain_batch(self, graphs: EgoGraphs) -> Attribution:
        """Return the contributions of columns and of members, in log-odds.

        For each graph, both sum to its margin minus a constant.
        """
        self._check_feature_keys(graphs)
        graph_arrays = self.columns.build_graph_arrays(graphs)
        table = self.columns.build_rows(graphs, graph_arrays, 0, len(graphs))
        contributions = self.forest.compute_contributions(table)
        return Attribution(
            features=self._column_features,
            value=self.columns.restore_units(table),
            baseline=self.columns.restore_units(self.baseline[None])[0],
            weight=contributions,
            member_weight=compute_member_contributions(
                self.columns, graph_arrays, table, self.baseline, contributions
            ),
        )

    def to_bytes(self) -> bytes:
        arrays = {
            "own": self.columns.centre_features,
            "pooled": self.columns.aggregated_features,
            "scale": self.columns.log_scales,
            "role": self.columns.role_indices,
            "statistic": self.columns.statistic_indices,
            "source": self.columns.source_indices,
            "column": self.forest.feature_columns,
            "stand_in": self.forest.missing_fill_values,
            "probe": self.forest.split_features,
            "threshold": self.forest.thresholds,
            "value": self.forest.node_values,
            "usual": self.baseline,
        }
        return serialise_model(arrays, {"names": self.feature_keys})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        stored_arrays, metadata = deserialise_model(data)
        arrays = {key: array.copy() for key, array in stored_arrays.items()}
        trees = cls(
            feature_keys=tuple(metadata["names"]),
            columns=ColumnSet(
                centre_features=arrays["own"],
                aggregated_features=arrays["pooled"],
                log_scales=arrays["scale"],
                role_indices=arrays["role"],
                statistic_indices=arrays["statistic"],
                source_indices=arrays["source"],
            ),
            forest=Forest(
                feature_columns=arrays["column"],
                missing_fill_values=arrays["stand_in"],
                split_features=arrays["probe"],
                thresholds=arrays["threshold"],
                node_values=arrays["value"],
            ),
            baseline=arrays["usual"],
        )
        trees._check_index_bounds()
        return trees

    @cached_property
    def _column_features(self) -> tuple[Feature, ...]:
        return self.columns.get_features([get_feature(key) for key in self.feature_keys])

    def _check_index_bounds(self) -> None:
        """Validate the stored indices, because the kernels do not check bounds."""
        columns, forest = self.columns, self.forest
        is_count = columns.statistic_indices == COUNT
        index_bounds = (
            ("centre feature", columns.centre_features, len(self.feature_keys)),
            ("aggregated feature", columns.aggregated_features, len(self.feature_keys)),
            ("count", columns.role_indices[is_count], len(COUNT_FEATURES)),
            ("role", columns.role_indices[~is_count], len(ROLES)),
            ("statistic", columns.statistic_indices[~is_count], len(STATISTICS)),
            ("source", columns.source_indices[~is_count], len(columns.aggregated_features)),
            ("column", forest.feature_columns, len(columns)),
            ("split feature", forest.split_features, len(forest.feature_columns)),
        )
        for index_name, indices, bound in index_bounds:
            if len(invalid_indices := indices[(indices < 0) | (indices >= bound)]):
                raise EgowatchError(
                    f"the model file is corrupt: the trees' {index_name} index "
                    f"{invalid_indices[0]} is outside [0, {bound})"
                )

    def _check_feature_keys(self, graphs: EgoGraphs) -> None:
        if graphs.feature_keys != self.feature_keys:
            raise ValueError(
                "graphs.feature_keys must equal the keys that the trees were trained on, "
                f"{self.feature_keys}; got {graphs.feature_keys}"
            )
