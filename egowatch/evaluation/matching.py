"""An as-of join of labelled examples to scores, which reads one score file at a time."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.slices import MIN_SLICE, get_slice_numbers

SCORE_COLUMNS = ("score", "trees_score")


class ScoreMatcher:
    """Matches each example to its node's last score row at or before the example's slice."""

    def __init__(self, examples: pa.Table) -> None:
        self._id_index = IdIndex()
        nodes, slices = self._id_index.intern_ids(examples["id"]), get_slice_numbers(examples)
        order = np.lexsort((slices, nodes))
        self._distinct_slices = np.unique(slices)
        self._nodes, self._slices = nodes[order], slices[order]
        self._labels = np.asarray(examples["label"])[order]
        self._keys = self._compute_keys(self._nodes, self._slices)
        self._score_slices = np.full(len(order), MIN_SLICE)
        self._is_known_id = np.zeros(len(self._id_index), np.bool_)
        self._segments = np.zeros(len(order), np.int64)
        self._scores = {name: np.full(len(order), np.nan, np.float32) for name in SCORE_COLUMNS}

    def add_scores(self, scores: pa.Table) -> None:
        """Assign each row of `scores`, in any order, to its node's next example."""
        if not len(self._keys):
            return
        nodes = self._id_index.find_indices(scores["id"])
        row_indices = np.flatnonzero(nodes >= 0)
        nodes, slices = nodes[row_indices], get_slice_numbers(scores)[row_indices]
        self._is_known_id[nodes] = True
        keys = self._compute_keys(nodes, slices)
        example_indices = np.searchsorted(self._keys, keys).clip(max=len(self._keys) - 1)
        has_example = self._nodes[example_indices] == nodes
        has_example &= self._keys[example_indices] >= keys
        row_indices, example_indices = row_indices[has_example], example_indices[has_example]
        slices = slices[has_example]
        np.maximum.at(self._score_slices, example_indices, slices)
        is_latest = self._score_slices[example_indices] == slices
        row_indices, example_indices = row_indices[is_latest], example_indices[is_latest]
        self._segments[example_indices] = np.asarray(scores["segment"])[row_indices]
        for name, values in self._scores.items():
            values[example_indices] = np.asarray(scores[name])[row_indices]

    def get_matches(self) -> pa.Table:
        """Return the examples that have a score, with the `slice` and `segment` of that score."""
        fill_indices, is_scored = self._find_score_rows()
        is_scored &= ~np.isnan(self._scores["score"][fill_indices])
        fill_indices = fill_indices[is_scored]
        return pa.table(
            {
                "id": self._id_index.get_ids(self._nodes[fill_indices]),
                "slice": self._score_slices[fill_indices],
                "segment": self._segments[fill_indices],
                "label": self._labels[is_scored],
                "idle": self._score_slices[fill_indices] < self._slices[is_scored],
                **{name: values[fill_indices] for name, values in self._scores.items()},
            }
        )

    def get_active_examples(self) -> pa.Table:
        """Return the highest `label` per `id` and `slice`, moved to a slice with a score row."""
        fill_indices, has_row = self._find_score_rows()
        slices = np.where(has_row, self._score_slices[fill_indices], self._slices)
        examples = pa.table(
            {"id": self._id_index.get_ids(self._nodes), "slice": slices, "label": self._labels}
        )
        highest = examples.group_by(["id", "slice"]).aggregate([("label", "max")])
        return highest.rename_columns({"label_max": "label"})

    def describe_unknown_ids(self) -> dict[str, Any]:
        """Count the labelled ids, and those that are in no score row."""
        unknown = np.flatnonzero(~self._is_known_id).astype(np.int32)
        example = self._id_index.get_ids(unknown[:1])[0].as_py() if len(unknown) else None
        id_count = len(self._is_known_id)
        return {"ids": id_count, "unknown_ids": len(unknown), "unknown_id_example": example}

    def _find_score_rows(self) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return the index at which each example's score is stored, and whether it has one."""
        # Forward fill: a node that was idle between two examples has the same score for both.
        is_assigned = self._score_slices > MIN_SLICE
        fill_indices = np.maximum.accumulate(np.where(is_assigned, np.arange(len(is_assigned)), 0))
        return fill_indices, is_assigned[fill_indices] & (self._nodes[fill_indices] == self._nodes)

    def _compute_keys(
        self, nodes: NDArray[np.int32], slices: NDArray[np.int64]
    ) -> NDArray[np.int64]:
        """Pack each (node, slice) pair into one integer that sorts by node, then by slice."""
        stride = len(self._distinct_slices) + 1
        return nodes.astype(np.int64) * stride + np.searchsorted(self._distinct_slices, slices)
