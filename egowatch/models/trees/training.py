"""Selects the columns of the table, and trains the trees with XGBoost.

Two forests are averaged. The base forest uses the centre's features, the ego-graph's counts and
the few statistics that are significantly correlated with the labels. The full forest uses every
column. With few anomalies the full forest overfits to chance patterns in its many columns, and
averaging with the base forest reduces that variance.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from numpy.typing import NDArray

from egowatch.models.arrays import compute_lower_medians
from egowatch.models.trees.features import COUNT, COUNT_FEATURES, MAXIMUM, MEAN, MINIMUM, ROLES
from egowatch.models.trees.forest import Forest
from egowatch.models.trees.signed_log import LANE_COUNT
from egowatch.models.trees.table import ColumnSet
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.kernels.arrays import Array

_SAMPLE_SIZE = 2000  # rows for a median; rows per class for bin edges and for feature selection
_BOOSTING_ROUNDS = 100
_RANKING_ROUNDS, _RANKING_DEPTH = 40, 3  # of the forest that ranks the node features
_MAX_CENTRE_FEATURES = 192
_MAX_TABLE_CELLS = 6_000_000  # XGBoost's time grows with rows * columns, despite column sampling
_MAX_BINS = 64
_MIN_MINORITY_COUNT_FOR_EXTRA_STATISTICS = 300
_MAX_BASE_STATISTICS = 4
_MIN_Z_SCORE = 4.5  # rarely reached by chance among a few hundred columns

# Pairs of a role index and a statistic index.
_FIRST_HOP_ROLES = (0, 1)  # senders and receivers
_FIRST_HOP_MEANS = [(role_index, MEAN) for role_index in _FIRST_HOP_ROLES]
_ROLE_MEANS = [(index, MEAN) for index, role in enumerate(ROLES) if not role.is_single_node]
_EXTRA_STATISTICS = [
    *product(_FIRST_HOP_ROLES, (MINIMUM, MAXIMUM)),
    *((index, MEAN) for index, role in enumerate(ROLES) if role.is_single_node),
]


@dataclass(frozen=True)
class TrainingTask:
    labels: Array
    weights: Array
    seed: int

    @property
    def minority_count(self) -> int:
        """The number of examples in the smaller class."""
        return int(np.bincount(self.labels, minlength=2).min())

    @property
    def tree_depth(self) -> int:
        """From 3 to 6: one more level each time that `minority_count` quadruples."""
        return min(max((self.minority_count.bit_length() - 1) // 2, 3), 6)

    def sample_rows(self) -> Array:
        """Return the sorted indices of at most `_SAMPLE_SIZE` evenly spaced rows of each class."""
        rows_by_class = [np.flatnonzero(self.labels == label) for label in (0, 1)]
        samples = [rows[:: len(rows) // _SAMPLE_SIZE + 1] for rows in rows_by_class]
        return np.sort(np.concatenate(samples))

    def select_rows(self, row_indices: Array) -> "TrainingTask":
        return TrainingTask(self.labels[row_indices], self.weights[row_indices], self.seed)


def train_forest(
    graphs: EgoGraphs, task: TrainingTask
) -> tuple[ColumnSet, Forest, NDArray[np.float32]]:
    """Return the columns, a forest over them, and their medians over the normal examples."""
    centre_features = aggregated_features = find_informative_columns(graphs.features)
    if len(centre_features) > LANE_COUNT:
        ranked_features = _rank_node_features(graphs, task, centre_features)
        centre_features = np.sort(ranked_features[:_MAX_CENTRE_FEATURES])
        aggregated_features = np.sort(ranked_features[:LANE_COUNT])
    columns = _build_column_set(
        graphs, centre_features, aggregated_features, _ROLE_MEANS + _EXTRA_STATISTICS
    )
    is_base_column = _select_base_columns(graphs, task, columns)
    if task.minority_count < _MIN_MINORITY_COUNT_FOR_EXTRA_STATISTICS:
        first_extra_column = len(columns) - len(_EXTRA_STATISTICS) * len(aggregated_features)
        is_selected = is_base_column | (np.arange(len(columns)) < first_extra_column)
        columns = columns.select_columns(np.flatnonzero(is_selected))
        is_base_column = is_base_column[is_selected]
    table = columns.build_table(graphs)
    informative_columns = find_informative_columns(table)
    columns = columns.select_columns(informative_columns)
    table = table.take(informative_columns, axis=1)
    # Column 0 is always included, so that the base forest has at least one column.
    is_base_column = is_base_column[informative_columns]
    base_columns = np.union1d(0, np.flatnonzero(is_base_column)).astype(np.uint32)
    base_forest = run_xgboost(
        table.take(base_columns, axis=1), task, task.tree_depth, column_fraction=0.6
    )
    base_forest = replace(base_forest, feature_columns=base_columns[base_forest.feature_columns])
    full_forest = run_xgboost(
        *_subsample_rows(table, task, base_forest), task.tree_depth, column_fraction=0.3
    )
    forest = Forest.average_forests([base_forest, full_forest])
    if len(table) <= _SAMPLE_SIZE:
        forest = forest.centre_thresholds(table)
    return columns, forest, _estimate_medians(table[task.labels == 0])


def find_informative_columns(table: Array) -> Array:
    """Return the indices of the non-constant columns, without duplicates of earlier columns.

    If every column is constant, return the first.
    """
    bits = table.view(np.uint32)
    hash_factors = np.random.default_rng(0).integers(2**63, size=len(table), dtype=np.uint64)
    column_hashes = np.einsum("r,rc->c", hash_factors, bits)
    distinct_columns = np.sort(np.unique(column_hashes, return_index=True)[1])
    varying_columns = distinct_columns[(bits != bits[0]).any(axis=0)[distinct_columns]]
    return varying_columns if len(varying_columns) else np.arange(min(table.shape[1], 1))


def _select_base_columns(
    graphs: EgoGraphs, task: TrainingTask, columns: ColumnSet
) -> NDArray[np.bool_]:
    """Return a mask of the centre features, the counts and the most label-correlated statistics."""
    row_indices = task.sample_rows()
    table, labels = columns.build_table(graphs.take(row_indices)), task.labels[row_indices]
    is_base_column = np.append(
        np.ones(len(columns.centre_features), bool), columns.statistic_indices == COUNT
    )
    candidate_columns = np.setdiff1d(
        find_informative_columns(table), np.flatnonzero(is_base_column)
    )
    values = table.take(candidate_columns, axis=1)
    means = np.nansum(values, axis=0) / np.isfinite(values).sum(axis=0).clip(1)
    deviations = np.nan_to_num(values - means.astype(np.float32))
    standard_errors = np.sqrt(labels.var() * np.square(deviations).sum(axis=0) + 1e-12)
    z_scores = np.abs(deviations[labels == 1].sum(axis=0)) / standard_errors
    top_indices = np.argsort(-z_scores, kind="stable")[:_MAX_BASE_STATISTICS]
    is_base_column[candidate_columns[top_indices[z_scores[top_indices] > _MIN_Z_SCORE]]] = True
    return is_base_column


def _rank_node_features(graphs: EgoGraphs, task: TrainingTask, feature_indices: Array) -> Array:
    """Return `feature_indices` by descending importance in a small forest.

    Importance is the total absolute contribution of the centre's value and the first-hop means.
    """
    row_indices = task.sample_rows()
    sampled_graphs = graphs.take(row_indices)
    columns = _build_column_set(sampled_graphs, feature_indices, feature_indices, _FIRST_HOP_MEANS)
    table = columns.build_table(sampled_graphs)
    forest = run_xgboost(
        table,
        task.select_rows(row_indices),
        _RANKING_DEPTH,
        column_fraction=0.2,
        round_count=_RANKING_ROUNDS,
    )
    column_importances = np.abs(forest.compute_contributions(table)).sum(axis=0)
    feature_count = len(feature_indices)
    first_hop_importances = column_importances[-2 * feature_count :].reshape(2, -1).sum(axis=0)
    feature_importances = column_importances[:feature_count] + first_hop_importances
    return feature_indices[np.argsort(-feature_importances, kind="stable")]


def _subsample_rows(
    table: Array, task: TrainingTask, base_forest: Forest
) -> tuple[Array, TrainingTask]:
    """Reduce `table` to about `_MAX_TABLE_CELLS` by importance sampling.

    A row's probability increases with the error of `base_forest`, and divides the row's weight.
    """
    if table.size <= _MAX_TABLE_CELLS:
        return table, task
    errors = (1 + np.tanh((1 - 2 * task.labels) * base_forest.compute_margins(table) / 2)) / 2
    probabilities = np.sqrt(errors + 1e-4)
    for _ in range(20):  # redistribute the probability mass that clipping at 1 removes
        probabilities = np.minimum(
            probabilities * _MAX_TABLE_CELLS / table.shape[1] / probabilities.sum(), 1
        )
    rng = np.random.default_rng(task.seed)
    row_indices = np.flatnonzero(rng.random(len(table)) < probabilities)
    weights = (task.weights / probabilities)[row_indices].astype(np.float32)
    return table[row_indices], TrainingTask(task.labels[row_indices], weights, task.seed)


def _build_column_set(
    graphs: EgoGraphs,
    centre_features: Array,
    aggregated_features: Array,
    role_statistics: list[tuple[int, int]],
) -> ColumnSet:
    """Return `centre_features`, every count, and `role_statistics` of `aggregated_features`."""
    stride = len(graphs.features) // _SAMPLE_SIZE + 1
    magnitudes = np.abs(graphs.features[::stride, aggregated_features])
    magnitudes[magnitudes == 0] = np.nan
    log_scales = np.nan_to_num(_estimate_medians(magnitudes), nan=1).clip(1e-6, 1e6)
    count_columns = [(count_index, COUNT, 0) for count_index in range(len(COUNT_FEATURES))]
    statistic_columns = [
        (role_index, statistic_index, source_index)
        for role_index, statistic_index in role_statistics
        for source_index in range(len(aggregated_features))
    ]
    aggregate_columns = np.array([*count_columns, *statistic_columns])
    role_indices, statistic_indices, source_indices = aggregate_columns.T.copy()
    return ColumnSet(
        centre_features=centre_features,
        aggregated_features=aggregated_features,
        log_scales=log_scales,
        role_indices=role_indices,
        statistic_indices=statistic_indices,
        source_indices=source_indices,
    )


def _estimate_medians(table: Array) -> NDArray[np.float32]:
    return compute_lower_medians(table[:: len(table) // _SAMPLE_SIZE + 1])


def run_xgboost(
    table: Array,
    task: TrainingTask,
    depth: int,
    column_fraction: float,
    round_count: int = _BOOSTING_ROUNDS,
) -> Forest:
    import xgboost  # imported lazily: it takes about a second, and scoring does not need it

    weights = task.weights
    base_rate = float((weights[task.labels == 1].sum() + 0.5) / (weights.sum() + 1))
    # Below 50 minority-class examples, lower `min_child_weight` to allow splits, and raise
    # `colsample_bytree` to avoid overfitting to uninformative columns.
    sample_size_factor = min(1.0, task.minority_count / 50)
    parameters = {
        "objective": "binary:logistic",
        "base_score": base_rate,
        "max_depth": depth,
        "learning_rate": 0.08,
        "subsample": 0.8,
        "colsample_bytree": 1 - sample_size_factor * (1 - column_fraction),
        "min_child_weight": sample_size_factor,
        "reg_lambda": 3,
        "max_bin": _MAX_BINS,
        "seed": task.seed % 2**31,
        # XGBoost's threads busy-wait: on a loaded host, two threads took 6 times as long as one.
        "nthread": 1,
    }
    # Bin edges come from a per-class sample, on one thread because they depend on the thread count.
    bin_reference = xgboost.QuantileDMatrix(table[task.sample_rows()], max_bin=_MAX_BINS, nthread=1)
    training_matrix = xgboost.QuantileDMatrix(
        table, task.labels, weight=weights, max_bin=_MAX_BINS, ref=bin_reference, nthread=1
    )
    booster_json = xgboost.train(parameters, training_matrix, round_count).save_raw("json")
    return Forest.from_xgboost(booster_json, depth, bias=float(np.log(base_rate / (1 - base_rate))))
