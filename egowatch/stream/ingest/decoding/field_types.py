"""Infers whether a field holds numbers or text, from a sample of its first values."""

import re
from dataclasses import dataclass, field
from typing import Literal

import pyarrow as pa

from egowatch.config.field_meanings import is_id_like
from egowatch.stream.ingest.decoding.marked_numbers import find_marked_numbers

FieldType = Literal["number", "text"]

_MAX_SAMPLE_SIZE = 1000
_MAX_INVALID_FRACTION = 0.05
_MAX_CODE_COUNT = 32
_MAX_PLACEHOLDER_COUNT = 5
_MIN_REPEATED_CODES = 3
_CODE_NAME_PATTERN = re.compile(r"zip|postal|post_?code|phone|iban|code$")


@dataclass
class FieldSample:
    """The cells that parse as numbers and the others. The lists are bounded; the counts are not."""

    number_count: int = 0
    text_count: int = 0
    numbers: list[float] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return self.number_count + self.text_count

    def add_cells(self, cells: pa.Array) -> None:
        cells = cells.drop_null()
        values = cells[:: len(cells) // _MAX_SAMPLE_SIZE + 1].to_pylist()
        if pa.types.is_string(cells.type):
            self.text_count += len(cells)
            self.texts = (self.texts + values)[-_MAX_SAMPLE_SIZE:]
        else:
            self.number_count += len(cells)
            self.numbers = (self.numbers + values)[-_MAX_SAMPLE_SIZE:]

    def find_marked_example(self) -> str | None:
        """Return a cell such as 28,18 EUR, if the field holds numbers and many have marks."""
        if self.text_count <= _MAX_INVALID_FRACTION * len(self):
            return None
        marked = find_marked_numbers(self.texts)
        marked_count = self.text_count * len(marked) / len(self.texts)
        is_numeric = 2 * (self.number_count + marked_count) > len(self)
        # One such cell among a few plain numbers is an invalid cell, and not the field's format.
        is_format = marked_count > _MAX_INVALID_FRACTION * len(self) and (
            len(marked) > 1 or not self.number_count
        )
        return marked[0].text if is_numeric and is_format else None

    def infer_type(self, name: str) -> FieldType:
        """Text among numbers is invalid, unless the numbers are codes, such as 1, 2 and U."""
        if not self.text_count:
            return "number"
        if self.number_count < self.text_count:
            return "text"
        if any(number % 1 for number in self.numbers):
            return "number"
        if (
            self.number_count == self.text_count
            or is_id_like(name)
            or _CODE_NAME_PATTERN.search(name)
        ):
            return "text"
        if self.text_count < _MIN_REPEATED_CODES:
            return "number"
        if len(set(self.numbers)) <= _MAX_CODE_COUNT:
            return "text"
        is_rare = self.text_count <= _MAX_INVALID_FRACTION * len(self)
        return "number" if is_rare or len(set(self.texts)) <= _MAX_PLACEHOLDER_COUNT else "text"
