"""Stages data files, and reads those that the catalogue lists."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from egowatch.errors import CorruptFileError, MissingFileError
from egowatch.snapshots.effective_time import EFFECTIVE_TIME
from egowatch.snapshots.events import TABLES, Events, concat_tables
from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE, select_slices
from egowatch.snapshots.store.catalogue.transaction import Reader
from egowatch.snapshots.store.data_files import (
    BUFFER_KINDS,
    SCHEMAS,
    SCORE_KINDS,
    DataFile,
    FileKind,
    generate_path,
    read_table,
    write_table,
)
from egowatch.snapshots.store.repositories.data_files import list_data_files
from egowatch.snapshots.store.storage import FileStorage
from egowatch.snapshots.store.table_cache import TableCache

# Compaction may replace a file between its listing and its read.
_MAX_READ_ATTEMPTS = 5


class StoreFiles:
    def __init__(self, storage: FileStorage, catalogue: Reader) -> None:
        self.cache = TableCache()
        self._storage = storage
        self._catalogue = catalogue

    def stage_table(
        self, kind: FileKind, table: pa.Table, *, merge_level: int = 0, detector: str = ""
    ) -> DataFile | None:
        """Write `table`, sorted by slice, for `Commit.add_files`. An empty table gives None."""
        if not len(table):
            return None
        first, last = table["slice"][0].as_py(), table["slice"][-1].as_py()
        path = generate_path(kind, first, "arrow" if kind in BUFFER_KINDS else "parquet", detector)
        size_bytes = self._storage.stage_file(path, lambda file: write_table(kind, table, file))
        self.cache.add_table(path, table)
        has_times = EFFECTIVE_TIME in table.column_names
        last_time = pc.max(table[EFFECTIVE_TIME]).as_py() if has_times else None
        return DataFile(
            path, kind, first, last, len(table), size_bytes, merge_level, 0, detector, last_time
        )

    def stage_replacement(self, file: DataFile, table: pa.Table) -> DataFile | None:
        """Stage `table` with the kind, merge level and detector of `file`."""
        return self.stage_table(
            file.kind, table, merge_level=file.merge_level, detector=file.detector
        )

    def stage_binary(
        self,
        kind: FileKind,
        slice_number: int,
        write: Callable[[pa.NativeFile], object],
        *,
        detector: str = "",
        last_time: int | None = None,
    ) -> DataFile:
        """Stage a model or a checkpoint, whose bytes `write` produces."""
        path = generate_path(kind, slice_number, "bin")
        size_bytes = self._storage.stage_file(path, write)
        return DataFile(
            path, kind, slice_number, slice_number, 0, size_bytes, 0, 0, detector, last_time
        )

    def list_files(
        self,
        kind: FileKind,
        first: int = MIN_SLICE,
        last: int = MAX_SLICE,
        *,
        detector: str = "",
        since: int | None = None,
    ) -> list[DataFile]:
        """Return the files that overlap slices `first` to `last`, oldest first.

        Without `detector`, the score files of every detector are listed. With `since`, only files
        that have an effective time of at least `since` are.
        """
        files = list_data_files(self._catalogue, kind, first, last, since)
        return [file for file in files if file.detector == detector] if detector else files

    def read_bytes(self, file: DataFile) -> pa.Buffer:
        try:
            content = self._storage.read_buffer(file.path)
        except FileNotFoundError as error:
            message = f"{file.path} is missing from {self._storage.location}"
            raise MissingFileError(message) from error
        if content.size != file.size_bytes:
            cause = f"its size is {content.size} bytes, expected {file.size_bytes}"
            raise self._build_corruption_error(file, cause)
        return content

    def read_file(self, file: DataFile, columns: list[str] | None = None) -> pa.Table:
        """Return the rows of `file` that have not been consumed."""
        if (table := self.cache.get_table(file.path)) is not None:
            return (table.select(columns) if columns else table).slice(file.consumed_row_count)
        content = self.read_bytes(file)
        try:
            table = read_table(file.kind, content, columns)
        except (OSError, pa.ArrowInvalid) as error:
            raise self._build_corruption_error(file, str(error)) from error
        if not columns:
            self.cache.add_table(file.path, table)
        return table.slice(file.consumed_row_count)

    def scan_slices(
        self,
        kind: FileKind,
        first: int = MIN_SLICE,
        last: int = MAX_SLICE,
        columns: list[str] | None = None,
        *,
        newest_first: bool = False,
    ) -> Iterator[pa.Table]:
        """Yield slices `first` to `last` of edges, nodes or labels, one table per file."""
        requested_columns = columns and [*columns, "slice"]
        for attempts_left in reversed(range(_MAX_READ_ATTEMPTS)):
            try:
                for file in self.list_files(kind, first, last)[:: -1 if newest_first else 1]:
                    yield select_slices(self.read_file(file, requested_columns), first, last)
                    if newest_first:
                        last = file.first_slice - 1
                    else:
                        first = file.last_slice + 1
                return
            except MissingFileError:
                if not attempts_left:
                    raise

    def read_slices(
        self,
        kind: FileKind,
        first: int = MIN_SLICE,
        last: int = MAX_SLICE,
        columns: list[str] | None = None,
        *,
        detector: str = "",
        since: int | None = None,
    ) -> pa.Table:
        """Return slices `first` to `last`, sorted by slice. `slice` is added to `columns`.

        `detector` and `since` select files, as in `list_files`.
        """
        if kind in SCORE_KINDS and not detector:
            raise ValueError(f"reading {kind} requires a detector")
        requested_columns = columns and [*columns, "slice"]
        for attempts_left in reversed(range(_MAX_READ_ATTEMPTS)):
            files = self.list_files(kind, first, last, detector=detector, since=since)
            try:
                tables = [
                    select_slices(self.read_file(file, requested_columns), first, last)
                    for file in files
                ]
                break
            except MissingFileError:
                if not attempts_left:
                    raise
        if not tables:
            empty = SCHEMAS[kind].empty_table()
            names = requested_columns or empty.column_names
            return empty.select([name for name in names if name in empty.column_names])
        has_overlap = any(left.last_slice > right.first_slice for left, right in pairwise(files))
        return concat_tables(tables).sort_by("slice") if has_overlap else concat_tables(tables)

    def read_events(self, first: int, last: int) -> Events:
        return Events(**{name: self.read_slices(name, first, last) for name in TABLES})

    def _build_corruption_error(self, file: DataFile, cause: str) -> CorruptFileError:
        return CorruptFileError(
            f"{file.path} in {self._storage.location} is damaged ({cause}): "
            "restore it from a backup"
        )
