"""Parses CSV and TSV files into records of strings."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import csv

from egowatch.stream.ingest.decoding import limits
from egowatch.stream.ingest.decoding.limits import InvalidRecordError
from egowatch.stream.ingest.decoding.records import Records, Reject
from egowatch.stream.ingest.decoding.values import to_numpy_mask
from egowatch.stream.ingest.sources import files
from egowatch.stream.ingest.sources.files import InputFile

_MAX_BLOCK_LINES = 1 << 18
_OVERSIZED_REASON = str(limits.build_size_error("the record", limits.MAX_RECORD_BYTES))
_UNCLOSED_QUOTE_REASON = "a quote is not closed"


@dataclass(frozen=True)
class Dialect:
    separator: str
    column_names: tuple[str, ...]
    lines_before_data: int
    has_comments: bool = False
    """Whether lines that start with # are not records, as in a log with a #fields line."""


def read_text_blocks(
    file: InputFile, encoding: str, block_size: int, skip_lines: int = 0
) -> Iterator[bytes]:
    """Yield blocks of complete lines, transcoded to UTF-8, with line feeds as line endings."""
    with file.open_stream() as stream:
        try:
            text = io.TextIOWrapper(stream, "utf-8-sig" if encoding == "utf-8" else encoding)
            for _ in range(skip_lines):
                text.readline()
            for block in files.read_line_blocks(text, "\n", block_size):
                yield block.encode()
        except (UnicodeError, LookupError) as error:
            raise InvalidRecordError(
                f"it is not {encoding} text; save it as UTF-8, or pass --encoding, as in"
                " --encoding cp1252 or --encoding utf-16"
            ) from error


def read_delimited(file: InputFile, dialect: Dialect, encoding: str) -> Iterator[Records]:
    line_number = dialect.lines_before_data + 1
    pending_text = b""
    for text in read_text_blocks(file, encoding, files.BLOCK_BYTES, dialect.lines_before_data):
        for chunk in _split_by_line_count(text):
            parser = _BlockParser(file, dialect, pending_text + chunk, line_number, is_last=False)
            yield parser.parse_records()
            line_number, pending_text = parser.next_line_number, parser.pending_text
    if pending_text or line_number == dialect.lines_before_data + 1:
        parser = _BlockParser(file, dialect, pending_text or b"\n", line_number, is_last=True)
        yield parser.parse_records()


def _split_by_line_count(text: bytes) -> Iterator[bytes]:
    """Split `text` into chunks of at most `_MAX_BLOCK_LINES` lines.

    The parser's memory is proportional to the line count, and a block can hold millions of empty
    lines.
    """
    if len(text) > _MAX_BLOCK_LINES and text.count(b"\n") > _MAX_BLOCK_LINES:
        middle = text.rfind(b"\n", 0, len(text) // 2) + 1 or text.index(b"\n") + 1
        yield from _split_by_line_count(text[:middle])
        yield from _split_by_line_count(text[middle:])
    else:
        yield text


class _BlockParser:
    """Parses a block of complete lines with Arrow, and adds the line numbers that Arrow lacks."""

    def __init__(
        self, file: InputFile, dialect: Dialect, text: bytes, first_line_number: int, is_last: bool
    ) -> None:
        self.origin_prefix = f"{file} line "
        self.dialect = dialect
        self.first_line_number = first_line_number
        self.rejects: list[Reject] = []
        self.text = text
        self.pending_text = b""
        """Trailing lines that may start a record which continues in the next block."""
        characters = np.frombuffer(text, np.uint8)
        line_ends = np.flatnonzero(characters == ord("\n"))
        needs_slow_path = np.diff(line_ends, prepend=-1).max() > limits.MAX_RECORD_BYTES
        if b'"' in text:
            needs_slow_path |= not _has_balanced_quotes(characters, line_ends, dialect.separator)
        if needs_slow_path:
            self.raw_rows = self._split_quoted_rows(is_last)
            self.text = b"\n".join([*self.raw_rows, b""])
        self.next_line_number = first_line_number + len(line_ends) - self.pending_text.count(b"\n")

    @cached_property
    def raw_rows(self) -> list[bytes]:
        return self.text.split(b"\n")

    @cached_property
    def line_numbers(self) -> list[int]:
        """The line on which each of `raw_rows` starts."""
        line_counts = (row.count(b"\n") + 1 for row in self.raw_rows)
        return list(accumulate(line_counts, initial=self.first_line_number))

    def parse_records(self) -> Records:
        column_count = len(self.dialect.column_names)
        invalid_indices: list[int] = []

        def handle_invalid_row(row: Any) -> str:
            invalid_indices.append(row.number - 1)
            is_comment = self.dialect.has_comments and row.text.startswith("#")
            if row.text.strip(f" \t{self.dialect.separator}") and not is_comment:
                reason = (
                    f"the row has {row.actual_columns} fields where the table has {column_count}"
                )
                self.rejects.append((self._get_origin(row.number - 1), reason, row.text))
            return "skip"

        placeholder_names = [str(index) for index in range(column_count)]
        table = csv.read_csv(
            pa.BufferReader(self.text or b"\n"),
            csv.ReadOptions(
                use_threads=False, block_size=len(self.text) + 2, column_names=placeholder_names
            ),
            csv.ParseOptions(
                delimiter=self.dialect.separator,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(placeholder_names, pa.string())
            ),
        )
        columns = [
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for column in table.columns
        ]
        raw_indices = np.delete(np.arange(len(table) + len(invalid_indices)), invalid_indices)
        records = Records(
            columns=list(zip(self.dialect.column_names, columns, strict=True)),
            row_count=len(table),
            get_origin=lambda index: self._get_origin(raw_indices[index]),
            get_raw_records=lambda indices: [
                self.raw_rows[index] for index in raw_indices[indices]
            ],
            rejects=self.rejects,
        )
        blank_mask = _is_blank(columns[0])
        if blank_mask.true_count:
            blank_mask = reduce(pc.and_, map(_is_blank, columns))
        if self.dialect.has_comments:
            blank_mask = pc.or_(blank_mask, pc.starts_with(columns[0], "#"))
        return records.drop_rows(to_numpy_mask(blank_mask))

    def _get_origin(self, raw_index: int) -> str:
        return f"{self.origin_prefix}{self.line_numbers[raw_index]}"

    def _split_quoted_rows(self, is_last: bool) -> list[bytes]:
        """Split the text into rows, keeping quoted line breaks inside their row.

        A line with an unclosed quote is rejected alone, so the records after it are still read.
        Rejected lines are replaced by empty rows, which preserves the line numbers.
        """
        rows: list[bytes] = []
        line_number = self.first_line_number
        for match in re.finditer(_build_record_pattern(self.dialect), self.text):
            row, is_unclosed = match[0][:-1], match[1] is not None
            if (
                is_unclosed
                and not is_last
                and len(self.text) - match.start() <= limits.MAX_RECORD_BYTES
            ):
                self.pending_text = self.text[match.start() :]
                break
            line_count = row.count(b"\n") + 1
            is_oversized = len(row) > limits.MAX_RECORD_BYTES
            if is_unclosed or is_oversized:
                reason = _OVERSIZED_REASON if is_oversized else _UNCLOSED_QUOTE_REASON
                self.rejects.append((f"{self.origin_prefix}{line_number}", reason, row))
                rows += [b""] * line_count
            else:
                rows.append(row)
            line_number += line_count
        return rows


def _has_balanced_quotes(
    characters: NDArray[np.uint8], line_ends: NDArray[np.intp], separator: str
) -> bool:
    """Return whether every opening quote starts a field and is closed on the same line."""
    quote_offsets = np.flatnonzero(characters == ord('"'))
    before_opening = characters[quote_offsets[::2] - 1]
    starts_field = np.isin(before_opening, list(f'{separator}"\n'.encode()), kind="table")
    return bool(starts_field.all() and not (np.searchsorted(quote_offsets, line_ends) % 2).any())


def _build_record_pattern(dialect: Dialect) -> bytes:
    """Return a regex for one record and its line feed. Group 1 matches a line that is no record."""
    separator = dialect.separator
    separator_count = len(dialect.column_names) - 1
    inline_field = rf'(?>(?!")[^{separator}\n]*+|"(?:[^"\n]++|"")*+"[^{separator}\n]*+)'
    any_field = rf'(?>{inline_field}|"(?:[^"]++|"")*+")'
    single_line = rf"{inline_field}(?:[{separator}]{inline_field})*+\n"
    # Requiring the exact field count also prevents quadratic time on a file of unclosed quotes.
    multi_line = rf"{any_field}(?:[{separator}]{any_field}){{{separator_count}}}\n"
    return rf"{single_line}|{multi_line}|([^\n]*+\n)".encode()


def _is_blank(cells: pa.Array) -> pa.BooleanArray:
    return pc.or_(pc.equal(pc.binary_length(cells), 0), pc.ascii_is_space(cells))
