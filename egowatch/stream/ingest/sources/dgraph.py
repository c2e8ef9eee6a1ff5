"""Reads the DGraph-Fin data set (Huang et al. 2022) from its publisher's npz file."""

import math
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.config.reading import ReadSettings
from egowatch.snapshots.events import Events
from egowatch.stream.ingest.decoding import limits
from egowatch.stream.ingest.decoding.limits import InvalidRecordError
from egowatch.stream.ingest.decoding.records import Records, encode_json_rows
from egowatch.stream.ingest.decoding.validation import validate_records
from egowatch.stream.ingest.sources import files
from egowatch.stream.ingest.sources.checks import require_valid_record
from egowatch.stream.ingest.sources.files import InputFile, open_zip_member
from egowatch.stream.ingest.sources.origins import format_origin
from egowatch.stream.ingest.sources.source import Source

_NO_EDGE_DAY = np.iinfo(np.int64).max
_MISSING_FEATURE = -1


def try_open_dgraph(input_files: list[InputFile], read_settings: ReadSettings) -> Source | None:
    """Return None unless `input_files` includes dgraphfin.npz or is a single npz file."""
    matches = [file for file in input_files if file.base_name.name == "dgraphfin.npz"]
    if not matches and not (len(input_files) == 1 and input_files[0].base_name.suffix == ".npz"):
        return None
    # PyG's raw directory contains both the zip archive and the file extracted from it.
    file = min(matches or input_files, key=lambda candidate: candidate.is_compressed)
    read_settings = msgspec.structs.replace(read_settings, map=(), time_unit="d", time_format=None)
    return Source(
        [file.path],
        lambda: require_valid_record(file, _read_events(file, read_settings)),
        {"slice": "1d"},
    )


def _read_events(file: InputFile, read_settings: ReadSettings) -> Iterator[Events]:
    with file.open_seekable() as stream, zipfile.ZipFile(stream) as archive:
        x = _NpyReader(archive, "x", 2, "fiu")
        y = _NpyReader(archive, "y", 1, "iu")
        edge_index = _NpyReader(archive, "edge_index", 2, "iu")
        edge_type = _NpyReader(archive, "edge_type", 1, "iu")
        edge_timestamp = _NpyReader(archive, "edge_timestamp", 1, "iu")
        node_count, edge_count = len(x), len(edge_timestamp)
        if (
            edge_index.shape != (edge_count, 2)
            or len(edge_type) != edge_count
            or len(y) != node_count
        ):
            raise InvalidRecordError(
                f"the array shapes do not match DGraph's format: x {x.shape}, y {y.shape},"
                f" edge_index {edge_index.shape}, edge_type {edge_type.shape},"
                f" edge_timestamp {edge_timestamp.shape}"
            )
        if x.shape[1] > limits.MAX_FIELD_COUNT:
            raise InvalidRecordError(limits.FIELD_COUNT_MESSAGE)

        first_edge_day = np.full(node_count, _NO_EDGE_DAY)
        for start in range(0, edge_count, files.BATCH_ROWS):
            src, dst = edge_index.read_batch().T
            days = edge_timestamp.read_batch().astype(np.int64)
            in_range = (np.minimum(src, dst) >= 0) & (np.maximum(src, dst) < node_count)
            np.minimum.at(first_edge_day, src[in_range], days[in_range])
            np.minimum.at(first_edge_day, dst[in_range], days[in_range])
            records = _build_records(
                f"{file} edge ", start, src=src, dst=dst, ts=days, kind=edge_type.read_batch()
            )
            records = records.drop_rows(~in_range, "src or dst is not a row index of x")
            yield validate_records("edges", records, read_settings)

        node_settings = msgspec.structs.replace(read_settings, map=("label=label",))
        for start in range(0, node_count, files.BATCH_ROWS):
            features, classes = x.read_batch().T.copy(), y.read_batch()
            end = start + len(classes)
            ids, days = np.arange(start, end), first_edge_day[start:end]
            feature_columns = {
                f"features.{index}": pa.array(values, mask=values == _MISSING_FEATURE)
                for index, values in enumerate(features)
            }
            # Classes 2 and 3 are background users, who are labelled neither anomalous nor normal.
            labels = pa.array(classes, mask=(classes == 2) | (classes == 3))
            records = _build_records(
                f"{file} node ", start, id=ids, ts=days, label=labels, **feature_columns
            )
            records = records.drop_rows(
                days == _NO_EDGE_DAY, "the node has no edge, and so no time"
            )
            yield validate_records("nodes", records, node_settings)


def _build_records(origin_prefix: str, start_index: int, **arrays: Any) -> Records:
    columns = [(name, pa.array(values)) for name, values in arrays.items()]
    get_origin = partial(format_origin, origin_prefix, start_index)
    return Records(columns, len(columns[0][1]), get_origin, partial(encode_json_rows, columns))


class _NpyReader:
    """Reads one array of an npz file in batches of rows, where numpy would load all of it."""

    def __init__(self, archive: zipfile.ZipFile, name: str, ndim: int, dtype_kinds: str) -> None:
        if f"{name}.npy" not in archive.namelist():
            raise InvalidRecordError(
                f"the array {name!r}, which DGraph's format requires, is missing"
            )
        self._stream = open_zip_member(archive, f"{name}.npy")
        npy = np.lib.format
        try:
            is_version_1 = npy.read_magic(self._stream) == (1, 0)
            read_header = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
            self.shape, is_fortran_order, self._dtype = read_header(self._stream)
        except ValueError as error:
            raise InvalidRecordError(f"the array {name!r} is corrupt: {error}") from error
        data_size = archive.getinfo(f"{name}.npy").file_size - self._stream.tell()
        if (
            len(self.shape) != ndim
            or self._dtype.kind not in dtype_kinds
            or not self._dtype.isnative
            or data_size != math.prod(self.shape) * self._dtype.itemsize
            or 0 in self.shape[1:]
        ):
            raise InvalidRecordError(
                f"the array {name!r} does not match DGraph's format: it has shape {self.shape},"
                f" dtype {self._dtype} and {data_size:,} bytes"
            )
        self._unread_rows = None
        """Set for a column-major array, which has to be loaded at once."""
        if is_fortran_order:
            values = self._read_values(math.prod(self.shape))
            self._unread_rows = values.reshape(self.shape, order="F")

    def __len__(self) -> int:
        return self.shape[0]

    def read_batch(self) -> NDArray[Any]:
        if self._unread_rows is None:
            values = self._read_values(files.BATCH_ROWS * math.prod(self.shape[1:]))
            return values.reshape(-1, *self.shape[1:])
        rows, self._unread_rows = np.split(self._unread_rows, [files.BATCH_ROWS])
        return rows

    def _read_values(self, value_count: int) -> NDArray[Any]:
        return np.frombuffer(self._stream.read(value_count * self._dtype.itemsize), self._dtype)
