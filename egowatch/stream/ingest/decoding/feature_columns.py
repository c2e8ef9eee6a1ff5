"""Converts the fields that have no role to columns, each of its field's one type."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from egowatch.expressions import format_derive_option, quote_field
from egowatch.snapshots.events import CONTEXT_PREFIX, NUMBER_PREFIX, TEXT_PREFIX, TableName
from egowatch.stream.ingest.decoding.field_types import FieldType
from egowatch.stream.ingest.decoding.fields import FieldLayout
from egowatch.stream.ingest.decoding.inventory import (
    CONTEXT,
    MIN_TYPE_SAMPLE_SIZE,
    FieldInventory,
    TypeRecord,
)
from egowatch.stream.ingest.decoding.marked_numbers import build_mending_expression
from egowatch.stream.ingest.decoding.records import Records
from egowatch.stream.ingest.decoding.rejects import FixableCause, FixableReason, Reason
from egowatch.stream.ingest.decoding.values import LocaleFormat, parse_feature, trim_strings

_MAX_MENDED_TEXTS = 100


class _ParsedColumn(NamedTuple):
    """A column of the records, split into the cells that are numbers and the other text."""

    field: str
    cells: pa.Array
    numbers: pa.Array | None
    text: pa.Array | None


class FeatureParser:
    """Parses one batch. `reject_rows` receives a mask of rows and the reason for rejecting them."""

    def __init__(
        self,
        table: TableName,
        inventory: FieldInventory,
        locale_format: LocaleFormat,
        reject_rows: Callable[[pa.BooleanArray, Reason], None],
    ) -> None:
        self._table = table
        self._inventory = inventory
        self._locale_format = locale_format
        self._reject_rows = reject_rows

    def parse_columns(
        self, records: Records, layout: FieldLayout, valid_mask: pa.BooleanArray
    ) -> dict[str, pa.Array]:
        """Return the columns by stored name. Only the rows in `valid_mask` decide a type."""
        features: dict[str, list[_ParsedColumn]] = {}
        columns: dict[str, list[pa.Array]] = {}
        for field, cells in sorted(records.columns, key=lambda column: column[0]):
            if (name := layout.features.get(field)) is None:
                continue
            parsed = _ParsedColumn(field, cells, *parse_feature(field, cells, self._locale_format))
            if field in layout.excluded_fields:
                if parsed.text is not None:
                    columns.setdefault(CONTEXT_PREFIX + name, []).append(_get_all_text(parsed))
                    self._inventory.add_fields(self._table, {field: CONTEXT})
            elif parsed.numbers is not None or parsed.text is not None:
                features.setdefault(name, []).append(parsed)
        for name, field_type in self._resolve_types(features, valid_mask).items():
            for parsed in features[name]:
                if field_type == "text":
                    columns.setdefault(TEXT_PREFIX + name, []).append(_get_all_text(parsed))
                    continue
                if parsed.text is not None:
                    self._reject_rows(
                        parsed.text.is_valid(),
                        self._describe_invalid_text(parsed.field, parsed.text),
                    )
                if parsed.numbers is not None:
                    columns.setdefault(NUMBER_PREFIX + name, []).append(parsed.numbers)
        return {
            name: pc.coalesce(*parts) if len(parts) > 1 else parts[0]
            for name, parts in sorted(columns.items())
        }

    def _resolve_types(
        self, features: dict[str, list[_ParsedColumn]], valid_mask: pa.BooleanArray
    ) -> dict[str, FieldType]:
        inventory, table = self._inventory, self._table
        types, new_records, is_mendable = {}, {}, False
        for name, parsed_columns in features.items():
            if fixed_type := inventory.get_fixed_type(table, name):
                types[name] = fixed_type
                continue
            sample = inventory.extend_sample(table, name, _select_cells(parsed_columns, valid_mask))
            types[name], note = sample.infer_type(name), ""
            if example := sample.find_marked_example():
                field = parsed_columns[0].field
                note = self._describe_marks(field, example, sample.texts)
                # A producer's new field must not turn an established stream into rejects.
                if not (inventory.is_live and inventory.has_fixed_types(table)):
                    reason = FixableReason(FixableCause.MARKED_NUMBERS, field, note)
                    for parsed in parsed_columns:
                        if parsed.text is not None:
                            self._reject_rows(parsed.text.is_valid(), reason)
                    is_mendable = True
            if len(sample):
                new_records[name] = TypeRecord(
                    types[name], len(sample) >= MIN_TYPE_SAMPLE_SIZE, note
                )
        for name, record in () if is_mendable else new_records.items():
            inventory.set_type(table, name, record)
        return types

    def _describe_marks(self, field: str, example: str, texts: list[str]) -> str:
        return (
            f"the field {field!r} holds numbers with marks, such as {example!r}, and would be"
            f" read as text: {self._format_hint(field, texts)}"
        )

    def _describe_invalid_text(self, field: str, text: pa.Array) -> str:
        hint = self._format_hint(field, text.drop_null().unique()[:_MAX_MENDED_TEXTS].to_pylist())
        return f"{field} is not a number, as the field's other values are: {hint}"

    def _format_hint(self, field: str, texts: list[str]) -> str:
        target = f"{self._table}.{field}"
        if sql := build_mending_expression(field, texts, self._locale_format.reads_separators):
            return f"to read the numbers, pass {format_derive_option(target, sql)}"
        sql = f"'#' || {quote_field(field)}"
        return f"if the field is text, pass {format_derive_option(target, sql)}"


def _select_cells(parsed_columns: list[_ParsedColumn], mask: pa.BooleanArray) -> Iterator[pa.Array]:
    """Yield the cells in `mask`. If a row has several, only the first is stored, and counts."""
    for parsed in parsed_columns:
        for part in (parsed.numbers, parsed.text):
            if part is not None:
                yield part.filter(mask)
                mask = pc.and_(mask, part.is_null())


def _get_all_text(parsed: _ParsedColumn) -> pa.Array:
    """Return the column as text, in which a cell such as 007 keeps its spelling."""
    if parsed.numbers is None:
        return parsed.text
    original_text = trim_strings(parsed.cells.cast(pa.string()))
    return pc.if_else(parsed.numbers.is_valid(), original_text, parsed.text)
