"""Flattens an Arrow batch, from a Parquet file or a message, into records."""

from collections.abc import Callable, Collection, Iterable, Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from egowatch.stream.ingest.decoding import limits
from egowatch.stream.ingest.decoding.canonical_text import (
    format_binary,
    format_decimals,
    format_hexadecimal,
    format_uuids,
)
from egowatch.stream.ingest.decoding.limits import InvalidRecordError
from egowatch.stream.ingest.decoding.records import (
    Column,
    Records,
    encode_json_rows,
    split_list_column,
)
from egowatch.stream.ingest.decoding.rejects import Origin


def flatten_record_batch(
    batch: pa.RecordBatch, get_origin: Callable[[int], Origin], unsplit_maps: Collection[str] = ()
) -> Records:
    """Flatten `batch` into records, checking the size and field limits after each column.

    The maps named in `unsplit_maps` become JSON text instead of a field for each key.
    """
    columns: list[Column] = []
    total_bytes = 0
    for name, array in zip(batch.schema.names, batch.columns, strict=True):
        flat_columns: Iterable[Column] = (
            [(name, _encode_nested_as_json(name, array, depth=1))]
            if name in unsplit_maps
            else flatten_array(name, array)
        )
        for column in flat_columns:
            columns.append(column)
            total_bytes += max(column[1].nbytes, 8 * len(batch))
            _check_decompressed_size(total_bytes)
            if len(columns) > limits.MAX_FIELD_COUNT:
                raise InvalidRecordError(limits.FIELD_COUNT_MESSAGE)
    return Records(
        columns, len(batch), get_origin, lambda row_indices: encode_json_rows(columns, row_indices)
    )


def flatten_array(name: str, array: pa.Array, depth: int = 1) -> Iterator[Column]:
    """Yield `array` as columns of strings, numbers, booleans or times."""
    if depth > limits.MAX_NESTING_DEPTH:
        raise InvalidRecordError(limits.NESTING_DEPTH_MESSAGE)
    if len(name) > limits.MAX_NAME_LENGTH:
        raise InvalidRecordError(limits.NAME_LENGTH_MESSAGE)
    data_type = array.type
    if isinstance(data_type, pa.UuidType):
        yield name, format_uuids(array.storage)
    elif isinstance(data_type, pa.BaseExtensionType):
        yield from flatten_array(name, array.storage, depth)
    elif types.is_dictionary(data_type) and not types.is_nested(data_type.value_type):
        yield name, _decode_dictionary(array)
    elif types.is_struct(data_type):
        for child_field, child_array in zip(data_type, array.flatten(), strict=True):
            yield from flatten_array(f"{name}.{child_field.name}", child_array, depth + 1)
    elif types.is_map(data_type) and not types.is_nested(data_type.key_type):
        _check_nested_type(name, data_type, depth)
        for key, items in _split_map_column(name, array):
            yield from flatten_array(f"{name}.{key}", items, depth + 1)
    elif _is_list(data_type) and _is_numeric(data_type.value_type):
        for item_name, items in split_list_column(name, array):
            yield item_name, _normalise_type(items)
    elif types.is_nested(data_type) or types.is_dictionary(data_type):
        yield name, _encode_nested_as_json(name, array, depth)
    else:
        yield name, _normalise_type(array)


def _normalise_type(array: pa.Array) -> pa.Array:
    """Convert a non-nested `array` to one of the types that validation accepts."""
    data_type = array.type
    if types.is_string_view(data_type) or types.is_binary_view(data_type):
        # Views can share bytes, so sum their lengths: the first of each view's four uint32 words.
        views = np.frombuffer(array.buffers()[1], np.uint32, 4 * (array.offset + len(array)))
        _check_decompressed_size(int(views[4 * array.offset :: 4].sum(dtype=np.int64)))
    if types.is_fixed_size_binary(data_type):
        return format_hexadecimal(array)
    if data_type in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return format_binary(array)
    if types.is_decimal(data_type):
        return format_decimals(array)
    if types.is_duration(data_type):
        return array.view(pa.int64())
    if types.is_timestamp(data_type):
        return array.view(pa.timestamp(data_type.unit))
    if types.is_integer(data_type) or types.is_boolean(data_type) or types.is_date(data_type):
        return array
    return array.cast(pa.float64() if types.is_floating(data_type) else pa.string())


def _split_map_column(name: str, maps: pa.MapArray) -> Iterator[Column]:
    """Yield each distinct key of `maps` with its values, like the fields of a JSON object."""
    entry_type = pa.struct([maps.type.key_field, maps.type.item_field])
    entry_lists = maps.cast(pa.list_(entry_type))
    keys, items = pc.list_flatten(entry_lists).flatten()
    encoded_keys = _normalise_type(keys).cast(pa.string()).dictionary_encode()
    if len(encoded_keys.dictionary) > limits.MAX_FIELD_COUNT:
        raise InvalidRecordError(f"each key of {name!r} is a field: {limits.FIELD_COUNT_MESSAGE}")
    lengths = pc.list_value_length(entry_lists).fill_null(0).to_numpy()
    row_indices = np.repeat(np.arange(len(maps)), lengths)
    key_indices = encoded_keys.indices.to_numpy()
    for key_index, key in enumerate(encoded_keys.dictionary.to_pylist()):
        entry_indices = np.flatnonzero(key_indices == key_index)
        item_indices = np.full(len(maps), -1)
        item_indices[row_indices[entry_indices]] = entry_indices
        yield key, items.take(pa.array(item_indices, mask=item_indices < 0))


def _decode_dictionary(array: pa.DictionaryArray) -> pa.Array:
    values = _normalise_type(array.dictionary)
    if types.is_string(values.type):
        _check_decompressed_size(pc.sum(pc.binary_length(values).take(array.indices)).as_py() or 0)
    return values.take(array.indices)


def _encode_nested_as_json(name: str, array: pa.Array, depth: int) -> pa.Array:
    _check_nested_type(name, array.type, depth)
    documents = [
        msgspec.json.encode(item, enc_hook=str) if item else None for item in array.to_pylist()
    ]
    return pa.array(documents, pa.string())


def _check_nested_type(name: str, data_type: pa.DataType, depth: int) -> None:
    """Reject nested encodings that share values, because their decoded size is unbounded."""
    if depth > limits.MAX_NESTING_DEPTH:
        raise InvalidRecordError(limits.NESTING_DEPTH_MESSAGE)
    is_container = _is_list(data_type) or types.is_struct(data_type) or types.is_map(data_type)
    shares_values = (
        types.is_dictionary(data_type)
        or types.is_string_view(data_type)
        or types.is_binary_view(data_type)
    )
    if (
        shares_values
        or isinstance(data_type, pa.BaseExtensionType)
        or (data_type.num_fields and not is_container)
    ):
        raise InvalidRecordError(
            f"field {name!r} contains the Arrow type {data_type}, which is not supported in a"
            " nested value"
        )
    for child_index in range(data_type.num_fields):
        _check_nested_type(name, data_type.field(child_index).type, depth + 1)


def _check_decompressed_size(byte_count: int) -> None:
    if byte_count > limits.MAX_DECOMPRESSED_BYTES:
        raise limits.build_size_error("the decompressed data", limits.MAX_DECOMPRESSED_BYTES)


def _is_list(data_type: pa.DataType) -> bool:
    predicates = (types.is_list, types.is_large_list, types.is_fixed_size_list)
    return any(predicate(data_type) for predicate in predicates)


def _is_numeric(data_type: pa.DataType) -> bool:
    predicates = (types.is_integer, types.is_floating, types.is_decimal, types.is_null)
    return any(predicate(data_type) for predicate in predicates)
