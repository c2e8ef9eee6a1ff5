"""Detects a CSV file's separator, and its header row if it has one, skipping any title rows."""

import csv
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from egowatch.config.field_names import format_column_name, normalise_name, normalise_selector
from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.snapshots.events import TableName
from egowatch.stream.ingest.decoding import limits
from egowatch.stream.ingest.decoding.derivation import list_steps
from egowatch.stream.ingest.decoding.expression_inputs import has_field
from egowatch.stream.ingest.decoding.fields import ROLES, resolve_layout
from egowatch.stream.ingest.sources.delimited import Dialect, read_text_blocks
from egowatch.stream.ingest.sources.files import InputFile

_SAMPLE_BYTES = 128 * 1024
_SAMPLE_LINES = 100
# In order of precedence: a comma may be a decimal mark, and a space separates fields only if no
# other character does.
_SEPARATORS = "\t;|, "
# Zeek's logs, and the W3C extended log format.
_FIELDS_DIRECTIVE = re.compile(r"#(?:fields(?=\t)|Fields:)([\t ])(.+)")
_NUMBER_OR_TIME = re.compile(
    r"[-+]?[\d.,]+([eE][-+]?\d+)?"
    r"|(\w{3}, )?(\d+[-/. ]\w+[-/. ]\d|\w+ \d\d?,? \d{4}|\d{8}T\d).*"
)


@dataclass(frozen=True)
class _SampleRow:
    cells: list[str]
    start_line: int
    end_line: int
    """The row occupies the zero-based lines from `start_line` up to but excluding `end_line`."""


def detect_dialect(file: InputFile, table: TableName, read_settings: ReadSettings) -> Dialect:
    """The header is the first row that has the required fields of `table`.

    Failing that, it is the first complete row, unless that row holds data.
    """
    sample = next(read_text_blocks(file, read_settings.encoding, _SAMPLE_BYTES), b"")
    lines = sample.decode().split("\n")[:_SAMPLE_LINES]
    for line_index, line in enumerate(lines):
        if match := _FIELDS_DIRECTIVE.fullmatch(line):
            names = _number_duplicates(file, match[2].strip().split(match[1]))
            return Dialect(match[1], names, line_index + 1, has_comments=True)
    rows_by_separator = {separator: _parse_rows(lines, separator) for separator in _SEPARATORS}
    if not rows_by_separator[","] and not rows_by_separator["\t"]:
        raise EgowatchError(f"{file} is empty, or is not CSV")
    for separator, rows in rows_by_separator.items():
        for index, row in enumerate(rows):
            if _has_required_fields(row.cells, table, read_settings):
                return _build_header_dialect(file, separator, rows[index:], read_settings)

    separator = next(
        (candidate for candidate, rows in rows_by_separator.items() if _count_columns(rows) > 1),
        ",",
    )
    rows = rows_by_separator[separator]
    column_count = _count_columns(rows)
    if column_count > limits.MAX_FIELD_COUNT:
        raise EgowatchError(f"cannot read {file}: {limits.FIELD_COUNT_MESSAGE}")
    header_index = next(
        (index for index, row in enumerate(rows) if _is_complete_row(row, column_count)), 0
    )
    if rows and not _is_data_row(rows[header_index]):
        return _build_header_dialect(file, separator, rows[header_index:], read_settings)
    # An incomplete first record must be rejected, not skipped as a title.
    first_data_line = next((row.start_line for row in rows if _is_data_row(row)), 0)
    return Dialect(separator, tuple(map(format_column_name, range(column_count))), first_data_line)


def _has_required_fields(names: list[str], table: TableName, read_settings: ReadSettings) -> bool:
    # With a wrong separator, most rows have one cell.
    if len(names) > limits.MAX_FIELD_COUNT or (len(names) == 1 and not read_settings.derive):
        return False
    names = list(names)
    for step in list_steps(read_settings, table):
        fields = step.expression.fields
        if step.derived_field and all(has_field(names, field) for field in fields):
            names.append(step.derived_field)
    return not resolve_layout(table, tuple(names), read_settings).missing_roles


def _parse_rows(lines: list[str], separator: str) -> list[_SampleRow]:
    """Return the non-blank rows of `lines`."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, start_line = [], 0
    # A field above the csv module's size limit only truncates the sample. The file may be valid.
    with suppress(csv.Error):
        for cells in reader:
            if any(stripped_cells := [cell.strip() for cell in cells]):
                rows.append(_SampleRow(stripped_cells, start_line, reader.line_num))
            start_line = reader.line_num
    return rows


def _count_columns(rows: list[_SampleRow]) -> int:
    """Return the most frequent cell count of `rows`. Later rows win ties."""
    frequencies = Counter(len(row.cells) for row in reversed(rows))
    return frequencies.most_common(1)[0][0] if rows else 0


def _is_complete_row(row: _SampleRow, column_count: int) -> bool:
    """Return False for a comment or a title, even one that a spreadsheet padded with cells."""
    non_empty_count = sum(map(bool, row.cells))
    return (
        len(row.cells) >= column_count - 1
        and non_empty_count >= min(3, column_count)
        and not row.cells[0].startswith("#")
    )


def _is_data_row(row: _SampleRow) -> bool:
    """Return whether `row` contains a number or a time. Every record does, and no header does."""
    return not row.cells[0].startswith("#") and any(map(_NUMBER_OR_TIME.fullmatch, row.cells))


def _build_header_dialect(
    file: InputFile, separator: str, rows: list[_SampleRow], read_settings: ReadSettings
) -> Dialect:
    """Return the dialect of a file whose header is `rows[0]`."""
    header, *data_rows = rows
    names, column_count = list(header.cells), _count_columns(data_rows)
    if names[0] == "#" and len(names) == column_count + 1:
        del names[0]  # the header is a comment, as NumPy writes it
    # A trailing separator may appear only in the header, or only in the data rows.
    while len(names) > column_count > 0 and not names[-1]:
        names.pop()
    if column_count == len(names) + 1 and not any(
        any(row.cells[column_count - 1 :]) for row in data_rows
    ):
        names.append("")
    if data_rows and all(len(row.cells) > len(names) for row in data_rows):
        extra_indices = range(len(names), column_count)
        extra_names = list(map(format_column_name, extra_indices))
        if not set(map(normalise_name, extra_names)) <= set(
            map(normalise_selector, read_settings.ignore)
        ):
            options = " ".join(f"--ignore {index}" for index in extra_indices[:_SAMPLE_LINES])
            raise EgowatchError(
                f"{file}: the rows are wider than the header: they have {column_count} fields, and"
                f" line {header.end_line} has {len(names)} names. Add the missing names or, if the"
                f" unnamed fields are the last ones, pass {options}"
            )
        names += extra_names
    return Dialect(separator, _number_duplicates(file, names), header.end_line)


def _number_duplicates(file: InputFile, names: list[str]) -> tuple[str, ...]:
    name_counts: Counter[str] = Counter()
    for index, name in enumerate(names):
        if name and name_counts[normalise_name(name)]:
            if normalise_name(name) in map(normalise_name, ROLES["edges"] + ROLES["nodes"]):
                raise EgowatchError(f"{file} has two columns named {name!r}: rename one")
            # Duplicate names get the same suffixes as in pandas.
            names[index] = f"{name}.{name_counts[normalise_name(name)]}"
        name_counts[normalise_name(name)] += 1
    if max(map(len, names)) > limits.MAX_NAME_LENGTH:
        raise EgowatchError(f"cannot read {file}: {limits.NAME_LENGTH_MESSAGE}")
    return tuple(names)
