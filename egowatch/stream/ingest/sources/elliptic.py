"""Reads the Elliptic Bitcoin data set (Weber et al. 2019) from its publisher's three files."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.snapshots.events import Events
from egowatch.stream.ingest.decoding.records import Records
from egowatch.stream.ingest.decoding.validation import validate_records
from egowatch.stream.ingest.decoding.values import to_numpy_mask, trim_strings
from egowatch.stream.ingest.sources.checks import require_valid_record
from egowatch.stream.ingest.sources.delimited import read_delimited
from egowatch.stream.ingest.sources.dialect_detection import detect_dialect
from egowatch.stream.ingest.sources.files import InputFile
from egowatch.stream.ingest.sources.source import Source

FILE_NAMES = tuple(f"elliptic_txs_{table}.csv" for table in ("features", "edgelist", "classes"))
_STEP_DAYS = 14
_STEP_PATTERN = r"^\s*[1-9]\d{0,2}(\.0)?\s*$"
_LABEL_BY_CLASS = {"1": "1", "2": "0"}


def try_open_elliptic(
    path: Path, files: list[InputFile], read_settings: ReadSettings
) -> Source | None:
    """Return None if `files` has none of `FILE_NAMES`, or `path` is one of them with a --map."""
    matches = {file.base_name.name: file for file in files if file.base_name.name in FILE_NAMES}
    if not matches or (len(matches) == 1 and path.is_file() and read_settings.map):
        return None
    if missing_names := [name for name in FILE_NAMES if name not in matches]:
        raise EgowatchError(
            f"{path} lacks {' and '.join(missing_names)}: pass a directory or zip file that"
            " contains all three Elliptic files"
        )
    features_file, edges_file, classes_file = (matches[name] for name in FILE_NAMES)

    def read_batches() -> Iterator[Events]:
        reader = _EllipticReader(read_settings)
        yield from require_valid_record(features_file, reader.read_nodes(features_file))
        yield from require_valid_record(edges_file, reader.read_edges(edges_file))
        yield from require_valid_record(classes_file, reader.read_labels(classes_file))

    paths = list(dict.fromkeys(file.path for file in matches.values()))
    return Source(paths, read_batches, {"slice": f"{_STEP_DAYS}d"})


class _EllipticReader:
    """Only the features file has the transactions' times, so `read_nodes` must run first."""

    def __init__(self, read_settings: ReadSettings) -> None:
        self._read_settings = msgspec.structs.replace(
            read_settings, map=(), time_unit="d", time_format=None
        )
        self._transaction_times: list[pa.Table] = []

    def read_nodes(self, file: InputFile) -> Iterator[Events]:
        for records in self._read_records(file):
            has_valid_step = to_numpy_mask(
                pc.match_substring_regex(records.columns[1][1], _STEP_PATTERN)
            )
            records = records.drop_rows(~has_valid_step, "the time step is not a whole number")
            ids, steps, *features = (cells for _, cells in records.columns)
            days = pc.multiply(pc.subtract(trim_strings(steps).cast(pa.float64()), 1), _STEP_DAYS)
            feature_columns = [(f"features.{index}", cells) for index, cells in enumerate(features)]
            columns = [("id", ids), ("ts", days), *feature_columns]
            events = validate_records(
                "nodes", replace(records, columns=columns), self._read_settings
            )
            self._transaction_times.append(events.nodes.select(["id", "ts"]))
            yield events

    def read_edges(self, file: InputFile) -> Iterator[Events]:
        for records in self._read_records(file):
            yield validate_records(
                "edges", self._join_times(records, "src", "dst"), self._read_settings
            )

    def read_labels(self, file: InputFile) -> Iterator[Events]:
        for records in self._read_records(file):
            is_unknown = pc.equal(pc.utf8_lower(trim_strings(records.columns[1][1])), "unknown")
            records = records.drop_rows(to_numpy_mask(is_unknown))
            classes = trim_strings(records.columns[1][1])
            class_indices = pc.index_in(classes, pa.array(_LABEL_BY_CLASS.keys()))
            labels = pa.array(_LABEL_BY_CLASS.values()).take(class_indices)
            records = replace(records, columns=[records.columns[0], ("label", labels)])
            records = records.drop_rows(
                to_numpy_mask(labels.is_null()), "the class is not 1, 2 or unknown"
            )
            yield validate_records(
                "labels", self._join_times(records, "id", "label"), self._read_settings
            )

    def _join_times(self, records: Records, id_name: str, value_name: str) -> Records:
        """Name the first two columns `id_name` and `value_name`, and add each id's time as `ts`."""
        transactions = pa.concat_tables(self._transaction_times).combine_chunks().to_batches()
        if not transactions:
            raise EgowatchError(f"{FILE_NAMES[0]} has no rows")
        (_, ids), (_, values), *_ = records.columns
        ts = transactions[0]["ts"].take(pc.index_in(trim_strings(ids), transactions[0]["id"]))
        records = replace(records, columns=[(id_name, ids), (value_name, values), ("ts", ts)])
        return records.drop_rows(
            to_numpy_mask(ts.is_null()), f"the transaction is not in {FILE_NAMES[0]}"
        )

    def _read_records(self, file: InputFile) -> Iterator[Records]:
        encoding = self._read_settings.encoding
        dialect = detect_dialect(file, "edges", ReadSettings(encoding=encoding))
        if len(dialect.column_names) < 2:
            raise EgowatchError(f"{file} has one column, but Elliptic's files have at least two")
        return read_delimited(file, dialect, encoding)
