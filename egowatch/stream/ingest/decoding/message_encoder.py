"""Encodes events as Kafka message values: the inverse of `MessageDecoder`."""

from typing import Any, Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.snapshots.events import ENTITY_PREFIX, EXTRA_PREFIXES, TIME_TYPE, TableName
from egowatch.stream.ingest.decoding.fields import ROLES
from egowatch.stream.ingest.decoding.records import Column

_TARGET_ARROW_MESSAGE_BYTES = 512 * 1024
"""Half of a broker's default message size limit."""


def encode_messages(
    table: TableName, rows: pa.Table, message_format: Literal["json", "arrow"]
) -> list[bytes]:
    """Return messages that decode to `rows`: one per row in JSON, or many rows each in Arrow.

    They use the standard field names and times with explicit units, so they decode with the
    default settings and the same --entity.
    """
    if not len(rows):
        return []
    columns = _select_message_columns(table, rows)
    if message_format == "json":
        return _encode_json_messages(columns)
    names, arrays = zip(*columns, strict=True)
    return _encode_arrow_messages(pa.record_batch(list(arrays), names=list(names)))


def _select_message_columns(table: TableName, rows: pa.Table) -> list[Column]:
    columns = []
    for name, cells in zip(rows.column_names, rows.columns, strict=True):
        if cells.null_count == len(rows) and name != "label":
            continue
        if table == "labels" and name.startswith(ENTITY_PREFIX):
            columns.append((name, cells.combine_chunks()))
        elif name.startswith((*EXTRA_PREFIXES, ENTITY_PREFIX)):
            columns.append((name.partition("_")[2], cells.combine_chunks()))
        elif name in ROLES[table]:
            columns.append((name, cells.combine_chunks()))
    return columns


def _encode_json_messages(columns: list[Column]) -> list[bytes]:
    values_by_field: dict[str, list[Any]] = {}
    for name, cells in columns:
        values = (_format_iso_8601(cells) if cells.type == TIME_TYPE else cells).to_pylist()
        if name in values_by_field:
            # Merge the numeric and the text column of one field.
            values = [
                previous_value if value is None else value
                for previous_value, value in zip(values_by_field[name], values, strict=True)
            ]
        values_by_field[name] = values

    # Join the numeric fields features.0, features.1, ... into one list.
    item_columns: list[list[Any]] = []
    text_fields = {name for name, cells in columns if pa.types.is_string(cells.type)}
    while (name := f"features.{len(item_columns)}") in values_by_field and name not in text_fields:
        item_columns.append(values_by_field.pop(name))
    if item_columns:
        values_by_field["features"] = list(zip(*item_columns, strict=True))

    json_names = {f"field{index}": name for index, name in enumerate(values_by_field)}
    message_type = msgspec.defstruct("Message", list(json_names), rename=json_names, gc=False)
    return list(map(msgspec.json.Encoder().encode, map(message_type, *values_by_field.values())))


def _format_iso_8601(times: pa.Array) -> pa.Array:
    text = times.view(pa.timestamp("us")).cast(pa.string())
    return pc.binary_join_element_wise(pc.binary_replace_slice(text, 10, 11, "T"), "Z", "")


def _encode_arrow_messages(batch: pa.RecordBatch) -> list[bytes]:
    batch_bytes = pa.ipc.get_record_batch_size(batch)
    if batch_bytes > _TARGET_ARROW_MESSAGE_BYTES and len(batch) > 1:
        chunk_rows = max(1, int(0.9 * len(batch) * _TARGET_ARROW_MESSAGE_BYTES / batch_bytes))
        chunks = (batch.slice(start, chunk_rows) for start in range(0, len(batch), chunk_rows))
        return [message for chunk in chunks for message in _encode_arrow_messages(chunk)]
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return [sink.getvalue().to_pybytes()]
