"""Each detector's scores in one step of the alert stage, in the order of the stream."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.snapshots.effective_time import EFFECTIVE_TIME
from egowatch.snapshots.ids import IdIndex, hash_strings
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.hashing import hash_pairs
from egowatch.snapshots.slices import get_slice_numbers

_MAX_SCORE = np.finfo(np.float32).max


class ScoredRows(NamedTuple):
    """Sorted by `tick` and `key`. The rows of one tick compete for the budget by priority."""

    tick: NDArray[np.int64]
    """Twice the event time, plus 1 for the nodes of a slice, which follow its last events."""
    key: NDArray[np.uint64]
    """A hash that identifies the event, or the node and slice."""
    slices: NDArray[np.int64]
    entity: NDArray[np.int32]
    entity_hash: NDArray[np.uint64]
    counterparty_hash: NDArray[np.uint64]
    """That of an edge's `dst`, or else `entity_hash`."""
    score: NDArray[np.float32]
    """NaN if the row is unscored."""
    is_probability: NDArray[np.bool_]

    @classmethod
    def from_event_scores(cls, scores: pa.Table, ids: IdIndex) -> Self:
        """`scores` is a result of `read_event_scores`. Its entities are added to `ids`."""
        entity = ids.intern_ids(scores["entity"])
        return cls(
            2 * np.asarray(scores[EFFECTIVE_TIME]),
            np.array(scores["event_key"]),
            np.array(get_slice_numbers(scores)),
            entity,
            ids.get_hashes(entity),
            hash_strings(pc.coalesce(scores["dst"], scores["entity"])),
            _convert_scores(scores),
            np.array(scores["is_probability"]),
        )

    @classmethod
    def from_node_scores(cls, scores: pa.Table, ids: IdIndex, slice_width: int) -> Self:
        """`scores` has the columns `id`, `slice`, `score` and `is_probability`."""
        entity, slices = ids.intern_ids(scores["id"]), get_slice_numbers(scores)
        entity_hash = ids.get_hashes(entity)
        keys = hash_pairs(entity_hash, slices)
        # Shards commit in any order.
        order = np.argsort(keys)
        order = order[np.argsort(slices[order], kind="stable")]
        columns: tuple[Array, ...] = (
            2 * (slices + 1) * slice_width - 1,
            keys,
            slices,
            entity,
            entity_hash,
            entity_hash,
            _convert_scores(scores),
            np.asarray(scores["is_probability"]),
        )
        return cls(*(column[order] for column in columns))


class DetectorScores(NamedTuple):
    name: str
    model_version: int
    """0 if the detector has no model."""
    rows: ScoredRows
    min_priority: float = -np.inf
    """Applies in addition to each row's own minimum."""


def _convert_scores(scores: pa.Table) -> NDArray[np.float32]:
    return np.asarray(scores["score"], np.float32).clip(-_MAX_SCORE, _MAX_SCORE)
