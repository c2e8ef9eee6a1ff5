"""Selects the reader for each file of a table from its suffix, and applies the expressions."""

import difflib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.snapshots.events import TableName
from egowatch.stream.ingest.decoding.debezium import check_no_encoded_decimals
from egowatch.stream.ingest.decoding.derivation import Step, apply_steps, list_steps, parse_steps
from egowatch.stream.ingest.decoding.expression_inputs import has_field
from egowatch.stream.ingest.decoding.preparation import prepare_records
from egowatch.stream.ingest.decoding.records import Records
from egowatch.stream.ingest.decoding.values import LocaleFormat
from egowatch.stream.ingest.sources.column_positions import resolve_column_positions
from egowatch.stream.ingest.sources.delimited import Dialect, read_delimited
from egowatch.stream.ingest.sources.dialect_detection import detect_dialect
from egowatch.stream.ingest.sources.files import InputFile
from egowatch.stream.ingest.sources.json_files import read_json, starts_with_object
from egowatch.stream.ingest.sources.locale_formats import CsvLocaleFormat, FileLocaleFormat
from egowatch.stream.ingest.sources.parquet import read_parquet

PARQUET_SUFFIXES = (".parquet", ".pq")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt", ".log")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUPPORTED_SUFFIXES = (*PARQUET_SUFFIXES, *DELIMITED_SUFFIXES, *JSON_SUFFIXES)


@dataclass(frozen=True)
class TableReader:
    """One file of the edges, nodes or labels table."""

    file: InputFile
    table: TableName
    read_settings: ReadSettings
    """The user's settings, with column positions resolved to this file's column names."""
    read_records: Callable[[], Iterator[Records]]
    """Yields the records after --derive and --where."""
    locale_format: LocaleFormat
    steps: Sequence[Step]
    """The expressions that apply to the table."""
    original_names: frozenset[str]
    """The field names that were seen while `steps` were selected."""


def open_table(file: InputFile, table: TableName, read_settings: ReadSettings) -> TableReader:
    return open_table_files([file], table, read_settings)[0]


def open_table_files(
    files: list[InputFile], table: TableName, read_settings: ReadSettings
) -> list[TableReader]:
    """Open the parts of one table. They share their expressions, date order and decimal mark."""
    # Spark writes a file for an empty partition too.
    files = [file for file in files if file.path.stat().st_size] or files
    parts = [_Part(file, table, read_settings) for file in files]
    _check_same_columns(parts, table)

    def build_locale_format(read_part: Callable[[_Part], Iterator[Records]]) -> LocaleFormat:
        def read_table() -> Iterator[Records]:
            for part in parts:
                yield from read_part(part)

        if not (dialect := parts[0].dialect):
            return FileLocaleFormat(read_table)
        return CsvLocaleFormat(read_table, str(files[0]), dialect.separator, read_settings.decimal)

    def read_prepared_records(part: _Part) -> Iterator[Records]:
        for records in part.read_records():
            prepared = prepare_records(table, records, steps, part.read_settings, original_format)
            if prepared.is_sparse:
                check_no_encoded_decimals(table, prepared, part.read_settings)
            yield prepared

    def read_derived_records(part: _Part) -> Iterator[Records]:
        """A record that --where removes still shows the order of day and month."""
        derivations = [step for step in steps if step.derived_field]
        for records in part.read_records():
            yield apply_steps(table, records, derivations, part.read_settings, original_format)

    steps, original_names = _select_steps(parts, list_steps(read_settings, table))
    locale_format = original_format = build_locale_format(_Part.read_records)
    if steps:
        locale_format = build_locale_format(read_derived_records)
    return [
        TableReader(
            part.file,
            table,
            part.read_settings,
            partial(read_prepared_records, part),
            locale_format,
            steps,
            frozenset(original_names),
        )
        for part in parts
    ]


def check_expression_fields(readers: list[TableReader], read_settings: ReadSettings) -> None:
    """Raise if an expression applies to no table, which a misspelt field would cause."""
    for step in parse_steps(read_settings.derive, read_settings.where):
        candidates = [reader for reader in readers if step.can_apply_to(reader.table)]
        if not candidates or any(step in reader.steps for reader in candidates):
            continue
        reader = min(
            candidates, key=lambda reader: len(_list_missing_fields(step, reader.original_names))
        )
        field = _list_missing_fields(step, reader.original_names)[0]
        message = f"{step.option}: {reader.file} has no field {field!r}"
        if closest_names := difflib.get_close_matches(field, reader.original_names, 1, 0):
            message += f"; did you mean {closest_names[0]!r}?"
        raise EgowatchError(f"{message} Put text in 'single' quotes")


class _Part:
    def __init__(self, file: InputFile, table: TableName, read_settings: ReadSettings) -> None:
        if (suffix := file.base_name.suffix) not in SUPPORTED_SUFFIXES:
            raise EgowatchError(
                f"{file} has the unsupported suffix {suffix!r}: save it as .csv, .tsv, .parquet or"
                " .jsonl, optionally gzipped or zipped"
            )
        self.file = file
        self.read_settings = read_settings
        self.dialect: Dialect | None = None
        self._table = table
        if suffix in DELIMITED_SUFFIXES and not (suffix == ".log" and starts_with_object(file)):
            self.dialect = detect_dialect(file, table, read_settings)
            self.read_settings = resolve_column_positions(
                read_settings, table, self.dialect.column_names
            )

    def read_records(self, keep_nulls: bool = False) -> Iterator[Records]:
        if self.dialect:
            return read_delimited(self.file, self.dialect, self.read_settings.encoding)
        if self.file.base_name.suffix in PARQUET_SUFFIXES:
            return read_parquet(self.file, self.read_settings.ignore)
        return read_json(self.file, keep_nulls or self._table == "labels")

    def iterate_field_names(self) -> Iterator[tuple[str, ...]]:
        if self.dialect:
            yield self.dialect.column_names
            return
        for records in self.read_records(keep_nulls=True):
            yield records.field_names


def _check_same_columns(parts: list[_Part], table: TableName) -> None:
    """Unless their directory is named after `table`, CSV files may be unrelated tables."""
    files_by_columns = {
        frozenset(part.dialect.column_names): part.file
        for part in parts
        if part.dialect and table not in (parent.stem for parent in Path(str(part.file)).parents)
    }
    if len(files_by_columns) > 1:
        first_file, second_file, *_ = files_by_columns.values()
        raise EgowatchError(
            f"{first_file} and {second_file} have different columns: pass the path of the edges"
            f" file or, if all are parts of it, name their directory {table}"
        )


def _select_steps(parts: list[_Part], candidates: list[Step]) -> tuple[list[Step], set[str]]:
    """Return the `candidates` whose fields the table has, and the field names that were seen.

    JSON has no schema, so the table is read until all of the fields have occurred.
    """
    names: set[str] = set()
    steps: list[Step] = []
    batches = (names for part in parts for names in part.iterate_field_names())
    while len(steps) < len(candidates) and (batch_names := next(batches, None)) is not None:
        names.update(batch_names)
        steps, available_names = [], set(names)
        for step in candidates:
            if not _list_missing_fields(step, available_names):
                steps.append(step)
                available_names.add(step.derived_field or "")
    return steps, names.union(step.derived_field for step in steps if step.derived_field)


def _list_missing_fields(step: Step, names: Collection[str]) -> list[str]:
    return [field for field in step.expression.fields if not has_field(names, field)]
