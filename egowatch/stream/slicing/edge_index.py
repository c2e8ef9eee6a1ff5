"""Finds buffered and stored edges by `event_id`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.snapshots.event_ids import get_event_ids
from egowatch.snapshots.events import EDGE_SCHEMA, concat_tables, list_entity_columns
from egowatch.snapshots.ids import hash_strings
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import DataFile

Hashes = NDArray[np.uint32]
"""Sorted hashes of event ids."""


class EdgeIndex:
    """Caches a 4-byte hash per edge of each searched file, to avoid reading the file again."""

    def __init__(self, store: Store) -> None:
        self._files = store.files
        self._hashes_by_path: dict[str, Hashes] = {}
        self._buffer_paths: set[str] = set()

    def index_new_buffer_files(self) -> list[Hashes]:
        """Return the hashes of each buffer file that was not there at the previous call."""
        files = self._files.list_files("inbox_edges")
        old_paths, self._buffer_paths = self._buffer_paths, {file.path for file in files}
        for path in old_paths - self._buffer_paths:
            self._hashes_by_path.pop(path, None)
        return [self._load_hashes(file) for file in files if file.path not in old_paths]

    def find_edges(self, event_ids: pa.ChunkedArray) -> pa.Table:
        """Return `event_id`, `ts` and the entity columns of the distinct edges with `event_ids`."""
        files = [*self._files.list_files("inbox_edges"), *self._files.list_files("edges")]
        paths = {file.path for file in files}
        self._hashes_by_path = {
            path: hashes for path, hashes in self._hashes_by_path.items() if path in paths
        }
        hashes = compute_sorted_hashes(event_ids)
        candidates = [EDGE_SCHEMA.empty_table().drop_columns("kind")]
        for file in files:
            if has_intersection(self._load_hashes(file), hashes):
                edges = self._files.read_file(file)
                ids = get_event_ids(edges)
                edges = edges.select(["ts", *list_entity_columns("edges", edges.column_names)])
                is_candidate = _flag_members(hash_strings(ids).astype(np.uint32), hashes)
                candidates.append(edges.append_column("event_id", ids).filter(is_candidate))
        edges = concat_tables(candidates)
        edges = edges.filter(pc.is_in(edges["event_id"], event_ids))
        # The buffer has duplicates, and also the edges of a provisional snapshot.
        return edges.group_by(edges.column_names, use_threads=False).aggregate([])

    def _load_hashes(self, file: DataFile) -> Hashes:
        if file.path not in self._hashes_by_path:
            event_ids = self._files.read_file(file, ["event_id"])["event_id"]
            if event_ids.null_count:
                event_ids = get_event_ids(self._files.read_file(file))
            self._hashes_by_path[file.path] = compute_sorted_hashes(event_ids)
        return self._hashes_by_path[file.path]


def compute_sorted_hashes(event_ids: pa.Array | pa.ChunkedArray) -> Hashes:
    return np.sort(hash_strings(event_ids).astype(np.uint32))


def has_intersection(left: Hashes, right: Hashes) -> bool:
    shorter, longer = sorted((left, right), key=len)
    return bool(len(shorter) and _flag_members(shorter, longer).any())


def _flag_members(values: NDArray[np.uint32], hashes: Hashes) -> NDArray[np.bool_]:
    return np.asarray(hashes.take(hashes.searchsorted(values), mode="clip") == values)
