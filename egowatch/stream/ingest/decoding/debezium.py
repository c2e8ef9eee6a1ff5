"""Decodes the decimals in Debezium's change events, and rejects changes that are not new edges."""

import base64
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.expressions import format_derive_option, quote_argument, quote_field
from egowatch.snapshots.events import TableName
from egowatch.stream.ingest.decoding.canonical_text import format_unscaled_decimal
from egowatch.stream.ingest.decoding.derivation import list_steps
from egowatch.stream.ingest.decoding.expression_inputs import has_field
from egowatch.stream.ingest.decoding.fields import resolve_layout
from egowatch.stream.ingest.decoding.records import Column, Records
from egowatch.stream.ingest.decoding.rejects import FixableCause, FixableReason
from egowatch.stream.ingest.decoding.values import to_numpy_mask

_SCHEMA_FIELD = "schema.fields"
_DECIMAL_TYPE = "org.apache.kafka.connect.data.Decimal"
# ExtractNewRecordState replaces the envelope with fields that start with two underscores.
_FLAT_OPERATION_FIELDS = ("__op", "payload.__op")
_OPERATION_FIELDS = ("op", "payload.op", *_FLAT_OPERATION_FIELDS)
_SAMPLE_ROWS = 256
_CHANGE_OPERATIONS = pa.array(["u", "d", "t"])
# One to eight bytes. Without padding, base64 cannot be told from a word.
_PADDED_BASE64_PATTERN = r"^([\w+/]{4}){0,2}([\w+/][AQgw]==|[\w+/]{2}[AEIMQUYcgkosw048]=)$"


def decode_decimals(records: Records) -> Records:
    """Decode the base64 decimals whose scale is in the record, and drop Kafka Connect's schema."""
    for name in {name.removesuffix(".scale") for name in records.field_names} - {
        *records.field_names
    }:
        if _get_text(records, f"{name}.value") is not None and name.startswith(
            ("after.", "payload.")
        ):
            records = _decode_variable_scale(records, name)
    if (schemas := _get_text(records, _SCHEMA_FIELD)) is None:
        return records
    has_schema = _mark_rows_with(records, "payload.") & to_numpy_mask(schemas.is_valid())
    encoded_schemas = schemas.dictionary_encode()
    columns = list(records.columns)
    for schema_index, schema in enumerate(encoded_schemas.dictionary.to_pylist()):
        scales = _parse_decimal_scales(schema)
        rows = has_schema & to_numpy_mask(pc.equal(encoded_schemas.indices, schema_index))
        for index, (name, cells) in enumerate(columns):
            if name in scales and pa.types.is_string(cells.type):
                columns[index] = name, pc.if_else(rows, _decode_cells(cells, scales[name]), cells)
    columns = [
        (name, pc.if_else(has_schema, None, cells) if name.startswith("schema.") else cells)
        for name, cells in columns
        if not (name.startswith("schema.") and has_schema.all())
    ]
    return replace(records, columns=columns)


def reject_unreadable_changes(
    table: TableName, records: Records, settings: ReadSettings
) -> Records:
    """Reject changes to edges, and decimals of unknown scale, unless an option covers them."""
    for field in _OPERATION_FIELDS:
        if (operations := _get_text(records, field)) is None:
            continue
        is_change = _mark_envelopes(records, field) & to_numpy_mask(
            pc.is_in(operations, _CHANGE_OPERATIONS)
        )
        steps = [step for step in list_steps(settings, table) if step.derived_field is None]
        if table == "edges" and not any(has_field(step.expression.fields, field) for step in steps):
            condition = quote_argument(f"edges: {field} IN ('c', 'r')")
            text = (
                f"{field} marks a Debezium update or deletion, which is not a new edge: to read"
                f" only inserted rows, pass --where {condition}"
            )
            records = records.drop_rows(
                is_change, FixableReason(FixableCause.CHANGE_EVENT, field, text)
            )
        records = _reject_encoded_decimals(table, records, settings, field)
    return records


def check_no_encoded_decimals(table: TableName, records: Records, settings: ReadSettings) -> None:
    """Raise if a whole field of a file is short base64, as a decimal outside an envelope is."""
    for field, cells in _iterate_text_features(table, records, settings):
        sample = cells[:_SAMPLE_ROWS].drop_null()
        padded_count = pc.match_substring_regex(sample, _PADDED_BASE64_PATTERN).true_count
        if (
            padded_count
            and not pc.match_substring_regex(sample, r"^([\w+/=]{4}){1,3}$").false_count
        ):
            raise EgowatchError(_format_decimal_message(table, field))


def _reject_encoded_decimals(
    table: TableName, records: Records, settings: ReadSettings, operation_field: str
) -> Records:
    for field in [field for field, _ in _iterate_text_features(table, records, settings)]:
        is_encoded = pc.match_substring_regex(_get_text(records, field), _PADDED_BASE64_PATTERN)
        if is_encoded.true_count:
            text = _format_decimal_message(table, field)
            records = records.drop_rows(
                to_numpy_mask(is_encoded) & _mark_envelopes(records, operation_field),
                FixableReason(FixableCause.ENCODED_DECIMAL, field, text),
            )
    return records


def _iterate_text_features(
    table: TableName, records: Records, settings: ReadSettings
) -> Iterator[Column]:
    layout = resolve_layout(table, records.field_names, settings)
    for field, cells in records.columns:
        is_feature = field in layout.features and field not in layout.excluded_fields
        is_previous_value = field.startswith(("before.", "payload.before."))
        if is_feature and not is_previous_value and pa.types.is_string(cells.type):
            yield field, cells


def _format_decimal_message(table: TableName, field: str) -> str:
    option = format_derive_option(f"{table}.{field}", f"decode_decimal({quote_field(field)}, 2)")
    return (
        f"{field} is base64, as Debezium writes a decimal. Set decimal.handling.mode=string in the"
        f" connector, ignore the field or, if the column has 2 decimal places, pass {option}"
    )


def _mark_envelopes(records: Records, operation_field: str) -> NDArray[np.bool_]:
    """Tell change events from records that merely have a field of that name."""
    has_operation = _mark_rows_with(records, operation_field)
    if operation_field in _FLAT_OPERATION_FIELDS:
        return has_operation
    prefix = operation_field.removesuffix("op")
    names = ("before.", "after.", "source.connector")
    return has_operation & _mark_rows_with(records, *(prefix + name for name in names))


def _mark_rows_with(records: Records, *prefixes: str) -> NDArray[np.bool_]:
    masks = (cells.is_valid() for name, cells in records.columns if name.startswith(prefixes))
    return reduce(np.logical_or, map(to_numpy_mask, masks), np.zeros(records.row_count, bool))


def _get_text(records: Records, field: str) -> pa.Array | None:
    columns = records.get_columns([field])
    return next((cells for cells in columns if pa.types.is_string(cells.type)), None)


def _decode_variable_scale(records: Records, field: str) -> Records:
    """Replace Debezium's VariableScaleDecimal, an object of `scale` and `value`, with digits."""
    names = (f"{field}.scale", f"{field}.value")
    scales, values = records.get_columns(names[:1])[0], _get_text(records, names[1])
    if values is None or not pa.types.is_integer(scales.type):
        return records
    decimals = pa.nulls(records.row_count, pa.string())
    for scale in scales.drop_null().unique().to_pylist():
        has_scale = pc.equal(scales, scale).fill_null(False)
        decimals = pc.coalesce(decimals, _decode_cells(pc.if_else(has_scale, values, None), scale))
    is_decoded = pc.not_equal(decimals, values).fill_null(False)
    columns = [
        (name, pc.if_else(is_decoded, None, cells) if name in names else cells)
        for name, cells in records.columns
    ]
    columns = [
        (name, cells)
        for name, cells in columns
        if name not in names or cells.null_count < len(cells)
    ]
    return replace(records, columns=[*columns, (field, pc.if_else(is_decoded, decimals, None))])


def _decode_cells(cells: pa.Array, scale: int) -> pa.Array:
    """Return the digits of base64 `cells`. A cell that is not base64 is unchanged."""

    def decode_text(text: str) -> str:
        try:
            unscaled = base64.b64decode(text, validate=True)
            return format_unscaled_decimal(unscaled, scale) if unscaled else text
        except ValueError:
            return text

    encoded_cells = cells.dictionary_encode()
    decimals = pa.array(map(decode_text, encoded_cells.dictionary.to_pylist()), pa.string())
    return decimals.take(encoded_cells.indices)


@lru_cache(maxsize=32)
def _parse_decimal_scales(schema_fields: str) -> dict[str, int]:
    """Return the scale of each decimal field that a Kafka Connect schema declares."""

    def iterate_scales(prefix: str, fields: Any) -> Iterator[tuple[str, int]]:
        for field in fields:
            name = f"{prefix}.{field.get('field')}"
            if field.get("name") == _DECIMAL_TYPE:
                yield name, int(field["parameters"]["scale"])
            yield from iterate_scales(name, field.get("fields") or ())

    try:
        return dict(iterate_scales("payload", msgspec.json.decode(schema_fields)))
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        return {}  # The field is not a Kafka Connect schema.
