"""XGBoost's trees as implicit binary trees in arrays, so that scoring does not import XGBoost."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel

ROWS_PER_BLOCK = 512  # evaluated together: enough to vectorise, and few enough to stay in the cache
_MAX_ROWS_TO_FOLLOW = 4
_BLOCK_PADDING = 16  # stops the columns of a block from mapping to the same cache sets


@dataclass(frozen=True)
class Forest:
    """T trees over P split features. Node 1 is the root, and node n has children 2n and 2n + 1.

    A split feature is a table column together with a fill value for NaN: -inf if the split sends
    missing values left, and +inf if it sends them right.
    """

    feature_columns: NDArray[np.uint32]  # [P] each split feature's column in the table
    missing_fill_values: NDArray[np.float32]  # [P]
    split_features: NDArray[np.uint32]  # [T, 2^depth] each node's split feature, in 0..P
    thresholds: NDArray[np.float32]  # [T, 2^depth] NaN where a node does not split
    node_values: NDArray[np.float32]  # [T, 2^(depth + 1)] the mean margin of a node's training rows

    @classmethod
    def from_xgboost(cls, booster_json: bytes | bytearray, depth: int, bias: float) -> Self:
        trees = json.loads(booster_json)["learner"]["gradient_booster"]["model"]["trees"]
        split_keys = np.zeros((len(trees), 2**depth), np.int64)
        thresholds = np.full(split_keys.shape, np.nan, np.float32)
        node_values = np.zeros((len(trees), 2 ** (depth + 1)), np.float32)
        for index, tree in enumerate(trees):
            _copy_subtree(tree, 0, 1, split_keys[index], thresholds[index], node_values[index])
        node_values[0] += bias
        return cls._from_split_keys(split_keys, thresholds, node_values)

    @classmethod
    def average_forests(cls, forests: Sequence[Self]) -> Self:
        """Return a forest whose margin is the mean of `forests`, of equal depth and columns."""
        return cls._from_split_keys(
            np.vstack([forest._compute_split_keys() for forest in forests]),
            np.vstack([forest.thresholds for forest in forests]),
            np.vstack([forest.node_values for forest in forests]) / np.float32(len(forests)),
        )

    @classmethod
    def _from_split_keys(cls, split_keys: Array, thresholds: Array, node_values: Array) -> Self:
        """A split's key is twice its column, plus 1 if missing values go left."""
        unique_keys, split_features = np.unique(split_keys, return_inverse=True)
        return cls(
            feature_columns=(unique_keys // 2).astype(np.uint32),
            missing_fill_values=np.where(unique_keys % 2, -np.inf, np.inf).astype(np.float32),
            split_features=split_features.astype(np.uint32),
            thresholds=thresholds,
            node_values=node_values,
        )

    def _compute_split_keys(self) -> Array:
        feature_keys: Array = 2 * self.feature_columns + (self.missing_fill_values < 0)
        return np.asarray(feature_keys[self.split_features])

    def truncate(self, tree_count: int) -> Self:
        """Return the forest of the first `tree_count` boosting rounds."""
        split_keys = self._compute_split_keys()[:tree_count]
        return self._from_split_keys(
            split_keys, self.thresholds[:tree_count], self.node_values[:tree_count]
        )

    def centre_thresholds(self, training_table: Array) -> Self:
        """Return a copy with each threshold midway between the training values around it.

        XGBoost uses the upper value, which misclassifies many new rows if the table is small.
        """
        thresholds = self.thresholds.copy()
        for feature_index, column in enumerate(self.feature_columns):
            uses_feature = self.split_features == feature_index
            sorted_values = np.sort(training_table[:, column])
            upper_values = thresholds[uses_feature]
            lower_indices = np.maximum(np.searchsorted(sorted_values, upper_values) - 1, 0)
            lower_values = sorted_values[lower_indices]
            midpoints = lower_values / 2 + upper_values / 2
            is_movable = (lower_values < midpoints) & (
                upper_values <= np.fmax.reduce(sorted_values)
            )
            thresholds[uses_feature] = np.where(is_movable, midpoints, upper_values)
        return replace(self, thresholds=thresholds)

    def compute_margins(self, table: Array) -> NDArray[np.float32]:
        margins = np.zeros(len(table), np.float32)
        self._evaluate_table(table, margins, np.empty((0, 0), np.float32))
        return margins

    def compute_contributions(self, table: Array) -> NDArray[np.float32]:
        """Attribute each change of node value on a row's path to the split's column (Saabas)."""
        return self.explain_margins(table)[1]

    def explain_margins(self, table: Array) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the margins and the contributions, from one pass."""
        margins, contributions = np.zeros(len(table), np.float32), np.zeros(table.shape, np.float32)
        self._evaluate_table(table, margins, contributions)
        return margins, contributions

    def _evaluate_table(self, table: Array, margins: Array, contributions: Array) -> None:
        """Add to `margins`, and also to `contributions` unless it is empty."""
        block_width = min(len(table), ROWS_PER_BLOCK) + _BLOCK_PADDING
        block = np.empty((len(self.feature_columns), block_width), np.float32)
        _evaluate_trees(
            self.feature_columns,
            self.missing_fill_values,
            self.split_features,
            self.thresholds,
            self.node_values,
            table,
            margins,
            contributions,
            block,
            np.empty(ROWS_PER_BLOCK, np.int32),
        )


def _copy_subtree(
    tree: dict[str, Any],
    xgboost_node: int,
    node: int,
    split_keys: Array,
    thresholds: Array,
    node_values: Array,
) -> None:
    """Copy the subtree at `xgboost_node` of the JSON `tree` into the arrays, at index `node`."""
    left_child = tree["left_children"][xgboost_node]
    right_child = tree["right_children"][xgboost_node]
    if left_child < 0:
        node_values[node] = tree["split_conditions"][xgboost_node]
        return
    split_keys[node] = 2 * tree["split_indices"][xgboost_node] + tree["default_left"][xgboost_node]
    thresholds[node] = tree["split_conditions"][xgboost_node]
    _copy_subtree(tree, left_child, 2 * node, split_keys, thresholds, node_values)
    _copy_subtree(tree, right_child, 2 * node + 1, split_keys, thresholds, node_values)
    left_weight, right_weight = tree["sum_hessian"][left_child], tree["sum_hessian"][right_child]
    weighted_sum = left_weight * node_values[2 * node] + right_weight * node_values[2 * node + 1]
    node_values[node] = weighted_sum / (left_weight + right_weight)


@kernel
def _evaluate_trees(
    feature_columns: Array,
    missing_fill_values: Array,
    split_features: Array,
    thresholds: Array,
    node_values: Array,
    table: Array,
    margins: Array,
    contributions: Array,
    block: Array,
    leaves: Array,
) -> None:
    """`block` [split features, rows] and `leaves` [rows] are scratch buffers for one block."""
    for first_row in range(0, len(table), ROWS_PER_BLOCK):
        row_count = min(ROWS_PER_BLOCK, len(table) - first_row)
        for feature_index in range(len(feature_columns)):
            column, fill_value = feature_columns[feature_index], missing_fill_values[feature_index]
            for row in range(row_count):
                value = table[np.uint64(first_row + row), column]
                block[feature_index, row] = value if value == value else fill_value
        for tree in range(len(split_features)):
            _find_leaves(split_features[tree], thresholds[tree], block, leaves, row_count)
            for row in range(row_count):
                margins[np.uint64(first_row + row)] += node_values[tree, np.uint32(leaves[row])]
            for row in range(row_count if len(contributions) else 0):
                node = np.int64(leaves[row])
                while node > 1:
                    value_change = node_values[tree, node] - node_values[tree, node >> 1]
                    node >>= 1
                    split_column = feature_columns[split_features[tree, node]]
                    contributions[first_row + row, split_column] += value_change


@inline_kernel
def _find_leaves(
    split_features: Array, thresholds: Array, block: Array, leaves: Array, row_count: int
) -> None:
    """Write each row's leaf in one tree into `leaves`.

    Evaluating every split on every row vectorises, and so is faster than following each row's path,
    except for a few rows.
    """
    if row_count <= _MAX_ROWS_TO_FOLLOW:
        for row in range(row_count):
            node = 1
            while node < len(thresholds) and thresholds[node] == thresholds[node]:
                node = 2 * node + (block[split_features[node], row] >= thresholds[node])
            leaves[row] = node
        return
    for row in range(row_count):
        leaves[row] = 1
    for node in range(1, len(split_features)):
        feature_index, threshold = split_features[node], thresholds[node]
        if threshold == threshold:
            parent = np.int32(node)
            left_child, right_child = np.int32(2 * node), np.int32(2 * node + 1)
            for row in range(row_count):
                child = right_child if block[feature_index, row] >= threshold else left_child
                leaves[row] = max(leaves[row], child if leaves[row] == parent else np.int32(0))
