"""Finds the stored score of an event that the pipeline scored a while ago."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.detector_names import TABULAR_DETECTOR
from egowatch.snapshots.effective_time import EFFECTIVE_TIME
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import DataFile
from egowatch.snapshots.store.repositories.cursors import SHARD_COUNT

_CACHED_FILE_COUNT = 32


class StoredScore(NamedTuple):
    score: float | None
    is_probability: bool
    model_version: int | None


class _FileIndex(NamedTuple):
    first_time: int
    keys: NDArray[np.uint64]
    """Ascending, as are the rows of `scores`."""
    scores: pa.Table


class StoredScores:
    def __init__(self, store: Store, slice_width: int) -> None:
        self._store = store
        self._slice_width = slice_width
        self._get_index = lru_cache(_CACHED_FILE_COUNT)(self._read_index)

    def find_score(self, content_hash: np.uint64, time: int) -> StoredScore | None:
        """Search the files that cover the effective time `time`, so a late event may be missed."""
        number = time // self._slice_width
        files = self._store.files.list_files(
            "event_scores", number, number, detector=TABULAR_DETECTOR, since=time
        )
        # Each worker of a cluster writes its own file for a batch.
        for file in files[:SHARD_COUNT]:
            first_time, keys, scores = self._get_index(file)
            if first_time > time:
                break
            if (row := keys.searchsorted(content_hash)) < len(keys) and keys[row] == content_hash:
                return StoredScore(*(column[row].as_py() for column in scores.columns))
        return None

    def _read_index(self, file: DataFile) -> _FileIndex:
        columns = list(StoredScore._fields)
        rows = self._store.files.read_file(file, [*columns, "event_key", EFFECTIVE_TIME])
        first_time, rows = pc.min(rows[EFFECTIVE_TIME]).as_py(), rows.sort_by("event_key")
        return _FileIndex(first_time, np.asarray(rows["event_key"]), rows.select(columns))
