"""Parses JSON objects into records.

msgspec decodes into a Struct several times faster than into dicts, so each batch is decoded into
a Struct type that is inferred from a sample of the batch. A document that does not match the type
is validated and normalised value by value, and its fields are added to the type. The result does
not depend on earlier batches.
"""

import json
import re
from bisect import bisect
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, reduce
from operator import iadd
from types import NoneType
from typing import Annotated, Any

import msgspec
import pyarrow as pa

from egowatch.stream.ingest.decoding import limits
from egowatch.stream.ingest.decoding.limits import InvalidRecordError
from egowatch.stream.ingest.decoding.records import Column, Records, Reject, split_list_column
from egowatch.stream.ingest.decoding.rejects import Origin

FieldPath = tuple[str | int, ...]
"""The object keys that lead to a value, followed by its index if it is in a numeric list."""
FieldPaths = frozenset[FieldPath]

_SAMPLE_SIZE = 8
_DECODE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)
_ARROW_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_NULL_TYPES = (NoneType, msgspec.UnsetType)


def parse_json_records(
    documents: Sequence[bytes], get_origin: Callable[[int], Origin], keep_nulls: bool = False
) -> Records:
    """Parse one record from each of `documents`; those that are invalid become rejects.

    With `keep_nulls`, a null becomes an empty string, which distinguishes it from an absent field.
    """
    sampled_paths = _sample_paths(documents)
    rows: list[Any] = []
    document_indices: Sequence[int] = range(len(documents))
    rejects: list[Reject] = []
    with suppress(*_DECODE_ERRORS):
        max_document_bytes = max(map(len, documents), default=0)
        if max_document_bytes <= limits.MAX_RECORD_BYTES and _is_within_limits(
            len(sampled_paths), documents
        ):
            rows = list(map(_get_decoder(sampled_paths).decode, documents))
    if len(rows) < len(documents):
        rows_by_index, reasons = _decode_individually(documents, sampled_paths)
        rows, document_indices = list(rows_by_index.values()), list(rows_by_index)
        rejects = [
            (get_origin(index), reasons[index], documents[index]) for index in sorted(reasons)
        ]
    return Records(
        columns=list(_build_columns("", rows, keep_nulls)) if rows else [],
        row_count=len(rows),
        get_origin=lambda row_index: get_origin(document_indices[row_index]),
        get_raw_records=lambda row_indices: [
            documents[document_indices[index]] for index in row_indices
        ],
        is_sparse=True,
        rejects=rejects,
    )


def _sample_paths(documents: Sequence[bytes]) -> FieldPaths:
    paths: FieldPaths = frozenset()
    for document in documents[:: max(1, len(documents) // _SAMPLE_SIZE)]:
        if _try_decode(_get_decoder(paths), document) is None:
            with suppress(InvalidRecordError):
                paths |= _normalise_document(document)[1]
    return paths


def _is_within_limits(field_count: int, documents: Sequence[bytes]) -> bool:
    """Return whether `field_count` columns for `documents` satisfy the field and size limits.

    Memory use is proportional to rows times fields, even if few records have each field. The size
    limit does not apply while there is at least one byte of input per cell.
    """
    cell_count = field_count * len(documents)
    is_small = 8 * cell_count <= limits.MAX_DECOMPRESSED_BYTES
    return field_count <= limits.MAX_FIELD_COUNT and (
        is_small or cell_count <= sum(map(len, documents))
    )


def _decode_individually(
    documents: Sequence[bytes], sampled_paths: FieldPaths
) -> tuple[dict[int, Any], dict[int, str]]:
    """Return the rows of valid documents and the reject reasons of the others, both by index."""
    if not _is_within_limits(len(sampled_paths), documents):
        sampled_paths = frozenset()
    struct_decoder = _get_decoder(sampled_paths)
    rows = {
        index: _try_decode(struct_decoder, document) for index, document in enumerate(documents)
    }
    reasons: dict[int, str] = {}
    normalised_documents: dict[int, bytes] = {}
    indices_by_shape: dict[FieldPaths, list[int]] = {}
    for index in [index for index, row in rows.items() if row is None]:
        del rows[index]
        try:
            normalised_documents[index], shape = _normalise_document(documents[index])
            indices_by_shape.setdefault(shape, []).append(index)
        except InvalidRecordError as error:
            reasons[index] = str(error)

    paths = sampled_paths.union(*indices_by_shape)
    if not _is_within_limits(len(paths), documents):
        if sampled_paths:
            # The sample may include the record that has too many fields, so retry without it.
            return _decode_individually(documents, frozenset())
        paths = _select_most_common_paths(indices_by_shape, documents)
        reasons |= {
            index: limits.FIELD_COUNT_MESSAGE
            for shape, indices in indices_by_shape.items()
            if shape - paths
            for index in indices
        }
    if paths != sampled_paths:
        struct_decoder = _get_decoder(paths)
        rows = {index: struct_decoder.decode(documents[index]) for index in rows}
    rows |= {
        index: struct_decoder.decode(document)
        for index, document in normalised_documents.items()
        if index not in reasons
    }
    return dict(sorted(rows.items())) if normalised_documents else rows, reasons


def _select_most_common_paths(
    indices_by_shape: dict[FieldPaths, list[int]], documents: Sequence[bytes]
) -> FieldPaths:
    """Unite the shapes (sets of paths), most frequent first, skipping any that exceeds a limit."""
    max_path_count = bisect(
        range(1, limits.MAX_FIELD_COUNT + 1),
        False,
        key=lambda path_count: not _is_within_limits(path_count, documents),
    )
    paths: set[FieldPath] = set()
    shapes = sorted(indices_by_shape, key=lambda shape: (-len(indices_by_shape[shape]), len(shape)))
    for shape in shapes:
        if len(paths) + len(shape - paths) <= max_path_count:
            paths |= shape
    return frozenset(paths)


def _try_decode(struct_decoder: msgspec.json.Decoder[Any], document: bytes) -> Any:
    """Return the Struct, or None if `document` is too large, invalid or of another shape."""
    try:
        return struct_decoder.decode(document) if len(document) <= limits.MAX_RECORD_BYTES else None
    except _DECODE_ERRORS:
        return None


def parse_document(document: bytes) -> Any:
    if len(document) > limits.MAX_RECORD_BYTES:
        raise limits.build_size_error("the record", limits.MAX_RECORD_BYTES)
    document = document.removeprefix(BOM_UTF8)
    try:
        # NaN and Infinity are not valid JSON, but Python's json module writes them by default.
        may_have_non_finite = b"NaN" in document or b"Infinity" in document
        if may_have_non_finite:
            return json.loads(document.decode())
        return msgspec.json.decode(document)
    except RecursionError:
        raise InvalidRecordError(limits.NESTING_DEPTH_MESSAGE) from None
    except (msgspec.DecodeError, ValueError) as error:
        # Omit the byte position, so that reports can group rejects by reason.
        description = re.split(r" \(|: line| in position", str(error))[0]
        raise InvalidRecordError(f"not valid JSON: {description}") from None


def _normalise_document(document: bytes) -> tuple[bytes, FieldPaths]:
    """Return `document` re-encoded to match the Struct type of its paths, and those paths."""
    value = parse_document(document)
    if not isinstance(value, dict):
        raise InvalidRecordError("the record is not a JSON object")
    paths: list[FieldPath] = []
    try:
        return msgspec.json.encode(_normalise_value(value, (), paths)), frozenset(paths)
    except (ValueError, OverflowError) as error:
        raise InvalidRecordError(f"the record has an invalid value: {error}") from None


def _normalise_value(value: Any, path: tuple[str, ...], paths: list[FieldPath]) -> Any:
    """Return `value` in a form that a Struct accepts, and append its leaf paths to `paths`."""
    if len(paths) >= limits.MAX_FIELD_COUNT:
        raise InvalidRecordError(limits.FIELD_COUNT_MESSAGE)
    if len(".".join(path)) > limits.MAX_NAME_LENGTH:
        raise InvalidRecordError(limits.NAME_LENGTH_MESSAGE)
    if isinstance(value, dict) and (value or not path):
        _check_depth(len(path) + 1)
        return {
            name: _normalise_value(item, (*path, name), paths)
            for name, item in zip(map(_sanitise_name, value), value.values(), strict=True)
        }
    if isinstance(value, list) and value and set(map(type, value)) <= {int, float, NoneType}:
        if len(paths) + len(value) > limits.MAX_FIELD_COUNT:
            raise InvalidRecordError(limits.FIELD_COUNT_MESSAGE)
        paths.extend((*path, item_index) for item_index in range(len(value)))
        return [item if item is None else float(item) for item in value]
    paths.append(path)
    if isinstance(value, list | dict):
        _check_depth(len(path) + _measure_depth(value))
        return msgspec.json.encode(value).decode() if value else None
    return value


def _sanitise_name(name: str) -> str:
    """Replace the quotes, backslashes and control characters that Struct field names forbid."""
    if name.isidentifier():
        return name
    return "".join(
        "_" if character in '"\\' or character < " " else character for character in name
    )


def _measure_depth(value: Any) -> int:
    """Return the nesting depth of the container `value`, stopping once it exceeds the limit."""
    containers, depth = [value], 0
    while containers and depth <= limits.MAX_NESTING_DEPTH:
        children = (
            child
            for container in containers
            for child in (container.values() if isinstance(container, dict) else container)
        )
        containers = [child for child in children if isinstance(child, list | dict)]
        depth += 1
    return depth


def _check_depth(depth: int) -> None:
    if depth > limits.MAX_NESTING_DEPTH:
        raise InvalidRecordError(limits.NESTING_DEPTH_MESSAGE)


@lru_cache(maxsize=32)
def _get_decoder(paths: FieldPaths) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(_define_struct(paths))


def _define_struct(paths: Iterable[FieldPath]) -> type[msgspec.Struct]:
    subpaths_by_name: dict[str, list[FieldPath]] = {}
    for name, *subpath in paths:
        subpaths_by_name.setdefault(str(name), []).append(tuple(subpath))
    struct_fields = []
    for field_index, (name, subpaths) in enumerate(sorted(subpaths_by_name.items())):
        field_type: Any = str | int | float | bool | None
        if item_count := sum(isinstance(path[0], int) for path in subpaths if path):
            field_type |= Annotated[list[float | None], msgspec.Meta(max_length=item_count)]
        if nested_paths := [path for path in subpaths if path and isinstance(path[0], str)]:
            field_type |= _define_struct(nested_paths)
        struct_fields.append(
            (f"field{field_index}", field_type, msgspec.field(default=msgspec.UNSET, name=name))
        )
    return msgspec.defstruct("Record", struct_fields, forbid_unknown_fields=True, gc=False)


def _build_columns(prefix: str, rows: list[Any], keep_nulls: bool) -> Iterator[Column]:
    """Yield one column for each field of the Structs in `rows` and each type of its values."""
    names = rows[0].__struct_encode_fields__
    cells: list[Any] = reduce(iadd, map(msgspec.structs.astuple, rows), [])
    for field_index, name in enumerate(names):
        values = cells[field_index :: len(names)]
        if keep_nulls:
            values = ["" if value is None else value for value in values]
        # Fast path: Arrow raises if strings are mixed with other types, so no check is needed.
        if isinstance(values[0], str):
            with suppress(pa.ArrowTypeError):
                yield prefix + name, pa.array(values, pa.string())
                continue
        value_types = set(map(type, values))
        for value_type in value_types.difference(_NULL_TYPES):
            typed_values = values
            if not value_types <= {value_type, NoneType}:
                typed_values = [value if type(value) is value_type else None for value in values]
            yield from _build_typed_columns(prefix + name, value_type, typed_values, keep_nulls)


def _build_typed_columns(
    name: str, value_type: type, values: list[Any], keep_nulls: bool
) -> Iterator[Column]:
    if value_type is list:
        yield from split_list_column(name, pa.array(values, pa.list_(pa.float64())))
    elif value_type not in _ARROW_TYPES:
        empty_struct = value_type()
        yield from _build_columns(
            f"{name}.", [value or empty_struct for value in values], keep_nulls
        )
    else:
        try:
            yield name, pa.array(values, _ARROW_TYPES[value_type])
        except OverflowError:
            # Strings keep integers that overflow int64 exact.
            strings = [value if value is None else str(value) for value in values]
            yield name, pa.array(strings, pa.string())
