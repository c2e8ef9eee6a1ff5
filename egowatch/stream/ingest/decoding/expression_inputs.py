"""Prepares records' fields for an expression, so that no result depends on the record's batch."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial, reduce
from itertools import filterfalse

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.field_names import is_column_index, normalise_name
from egowatch.config.reading import ReadSettings
from egowatch.expressions import TextKind
from egowatch.stream.ingest.decoding import limits, times
from egowatch.stream.ingest.decoding.records import Column, Records
from egowatch.stream.ingest.decoding.values import (
    NULL_TOKENS,
    LocaleFormat,
    to_numpy_mask,
    trim_strings,
)


def is_field_or_child(name: str, field: str) -> bool:
    return f"{normalise_name(name)}.".startswith(f"{normalise_name(field)}.")


def has_field(field_names: Iterable[str], field: str) -> bool:
    return any(is_field_or_child(name, field) for name in field_names)


def mark_complete_rows(records: Records, fields: Sequence[str]) -> NDArray[np.bool_]:
    """Return a mask of the records that have all of `fields`."""
    is_complete = np.ones(records.row_count, bool)
    for field in fields:
        has_value = np.zeros(records.row_count, bool)
        for name, cells in records.columns:
            if is_field_or_child(name, field):
                has_value |= to_numpy_mask(cells.is_valid()) | (not records.is_sparse)
        is_complete &= has_value
    return is_complete


def iterate_type_groups(
    records: Records, fields: Sequence[str], selected: NDArray[np.bool_]
) -> Iterator[tuple[NDArray[np.intp], dict[str, pa.Array]]]:
    """Group the `selected` rows by the types of `fields`. Yield each group's rows and columns.

    A null is text, whatever the type of the field in other records.
    """
    variants_by_field = {field: _list_variants(records, field) for field in fields}
    variant_indices = {field: np.zeros(records.row_count, np.intp) for field in fields}
    group_indices = np.zeros(records.row_count, np.intp)
    for field, variants in variants_by_field.items():
        for variant_index, cells in enumerate(variants[1:], 1):
            variant_indices[field][to_numpy_mask(cells.is_valid())] = variant_index
        if len(variants) > 1:
            keys = pa.array(group_indices * len(variants) + variant_indices[field])
            group_indices = keys.dictionary_encode().indices.to_numpy().astype(np.intp)
    if not records.row_count:
        yield group_indices, {field: variants[-1] for field, variants in variants_by_field.items()}
    for group_index in np.flatnonzero(np.bincount(group_indices[selected])):
        rows = np.flatnonzero(selected & (group_indices == group_index))
        yield (
            rows,
            {
                field: variants[variant_indices[field][rows[0]]].take(rows)
                for field, variants in variants_by_field.items()
            },
        )


def normalise_text(
    field_names: Sequence[str],
    settings: ReadSettings,
    locale_format: LocaleFormat,
    field: str,
    text: pa.Array,
    kind: TextKind,
) -> pa.Array:
    """Rewrite `text` so that an expression sees the number or time that the field would give."""
    name = next((name for name in field_names if is_field_or_child(name, field)), field)
    encoded_text = text.dictionary_encode()
    tokens = encoded_text.dictionary
    is_missing = pc.is_in(pc.ascii_lower(tokens), pa.array(NULL_TOKENS))
    if kind == "number":
        tokens = locale_format.normalise_numbers(name, tokens)
    else:
        values = times.parse_times(tokens, settings, partial(locale_format.infer_date_order, name))
        timestamps = pa.array(values, pa.timestamp("us"), mask=values < times.MIN_TIME)
        tokens = timestamps.cast(pa.string()).fill_null("not a time")
    return pc.if_else(is_missing, None, tokens).take(encoded_text.indices)


def _list_variants(records: Records, field: str) -> list[pa.Array]:
    """Return a column for each type that `field` has, starting with text."""
    key = normalise_name(field)
    columns = [(name, cells) for name, cells in records.columns if is_field_or_child(name, field)]
    variants = [cells for name, cells in columns if normalise_name(name) == key]
    children = [
        (name.split(".", key.count(".") + 1)[-1], cells)
        for name, cells in columns
        if normalise_name(name) != key
    ]
    # In a table, `Account.1` is a second column named Account.
    if children and (records.is_sparse or not variants):
        items = list(filter(_is_list_item, children))
        members = list(filterfalse(_is_list_item, children))
        variants += [_join_list(items)] if items else []
        variants += [_join_object(members)] if members else []
    texts = [trim_strings(cells) for cells in variants if pa.types.is_string(cells.type)]
    return [
        pc.coalesce(*texts) if texts else pa.nulls(records.row_count, pa.string()),
        *(cells for cells in variants if not pa.types.is_string(cells.type)),
    ]


def _is_list_item(column: Column) -> bool:
    name, cells = column
    is_number = pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type)
    return is_number and is_column_index(name) and int(name) < limits.MAX_FIELD_COUNT


def _join_list(items: list[Column]) -> pa.Array:
    """Undo `split_list_column`. Trailing nulls cannot be told from a shorter list."""
    matrix = np.full((len(items[0][1]), max(int(name) for name, _ in items) + 1), np.nan)
    for name, cells in items:
        matrix[:, int(name)] = np.fmax(matrix[:, int(name)], cells.to_numpy(zero_copy_only=False))
    is_in_list = np.logical_or.accumulate(~np.isnan(matrix[:, ::-1]), axis=1)[:, ::-1]
    lengths = is_in_list.sum(axis=1)
    return pa.ListArray.from_arrays(
        np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32),
        pa.array(matrix[is_in_list], from_pandas=True),
        mask=pa.array(lengths == 0),
    )


def _join_object(members: list[Column]) -> pa.Array:
    """Return '{}' for each record that has the object, which is enough to test it for NULL."""
    is_present = reduce(pc.or_, (cells.is_valid() for _, cells in members))
    return pc.if_else(is_present, "{}", pa.scalar(None, pa.string()))
