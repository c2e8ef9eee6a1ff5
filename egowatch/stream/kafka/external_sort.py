"""Sorts a source of any size by event time, by merging sorted runs on disk."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.snapshots.events import Events, TableName, concat_tables

Window = dict[TableName, pa.Table]
"""The rows of one time range, sorted by time within each table."""

PUBLISH_ORDER: tuple[TableName, ...] = ("labels", "nodes", "edges")

_SAMPLE_INTERVAL_BYTES = 16 << 10


@dataclass
class _SortedRun:
    """A memory-mapped, sorted table that is consumed from its first row."""

    table_name: TableName
    rows: pa.Table
    times: NDArray[np.int64]

    def pop_rows(self, row_count: int) -> pa.Table:
        head = self.rows.slice(0, row_count)
        self.rows, self.times = self.rows.slice(row_count), self.times[row_count:]
        return head

    def estimate_row_count(self, byte_count: int) -> int:
        """Return the number of average-sized rows in `byte_count` bytes, at least 1."""
        return max(1, byte_count * len(self.rows) // max(int(self.rows.nbytes), 1))


def get_sort_times(table_name: TableName, rows: pa.Table) -> NDArray[np.int64]:
    """Return `ts` in microseconds, or for labels the later of `ts` and `known_at`."""
    times = rows["ts"].cast(pa.int64())
    if table_name == "labels":
        times = pc.max_element_wise(times, rows["known_at"].cast(pa.int64()))
    return np.asarray(times)


class ExternalSorter:
    def __init__(self, batches: Iterable[Events], spill_directory: Path) -> None:
        self._runs = [
            _spill_run(name, batch[name], spill_directory / f"{batch_index}-{name}.arrow")
            for batch_index, batch in enumerate(batches)
            for name in PUBLISH_ORDER
            if len(batch[name])
        ]
        self._runs.sort(key=lambda run: PUBLISH_ORDER.index(run.table_name))
        self.row_count = sum(len(run.rows) for run in self._runs)

    def iterate_windows(self, window_bytes: int) -> Iterator[Window]:
        """Yield windows of about `window_bytes` bytes, in non-decreasing time order."""
        for boundary in self._sample_boundaries(window_bytes):
            yield self._pop_window(boundary)
            # Rows with equal times need no sorting, so any number of them can be split by size.
            for run in self._runs:
                tie_count = int(np.searchsorted(run.times, boundary, "right"))
                chunk_rows = run.estimate_row_count(window_bytes) if tie_count else 1
                for start in range(0, tie_count, chunk_rows):
                    yield {run.table_name: run.pop_rows(min(chunk_rows, tie_count - start))}
        yield self._pop_window(np.iinfo(np.int64).max)

    def _sample_boundaries(self, window_bytes: int) -> list[int]:
        """Return times that divide the rows into ranges of about `window_bytes` bytes."""
        samples = [
            run.times[:: run.estimate_row_count(_SAMPLE_INTERVAL_BYTES)] for run in self._runs
        ]
        times = np.sort(np.concatenate([np.empty(0, np.int64), *samples]))
        stride = max(window_bytes // _SAMPLE_INTERVAL_BYTES, 1)
        return [int(boundary) for boundary in np.unique(times[stride::stride])]

    def _pop_window(self, end_time: int) -> Window:
        """Remove the rows before `end_time` from every run, and merge them."""
        chunks: dict[TableName, list[pa.Table]] = {}
        for run in self._runs:
            if row_count := int(np.searchsorted(run.times, end_time)):
                chunks.setdefault(run.table_name, []).append(run.pop_rows(row_count))
        return {name: _sort_rows(name, concat_tables(tables)) for name, tables in chunks.items()}


def _sort_rows(table_name: TableName, rows: pa.Table) -> pa.Table:
    return rows.take(np.argsort(get_sort_times(table_name, rows), kind="stable"))


def _spill_run(table_name: TableName, rows: pa.Table, path: Path) -> _SortedRun:
    rows = _sort_rows(table_name, rows).combine_chunks()
    with pa.ipc.new_file(str(path), rows.schema) as writer:
        writer.write_table(rows)
    with pa.memory_map(str(path)) as file:
        mapped_rows = pa.ipc.open_file(file).read_all()
    return _SortedRun(table_name, mapped_rows, get_sort_times(table_name, mapped_rows))
