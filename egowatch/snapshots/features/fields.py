"""Which of a table's columns become features. The decision uses only current and earlier rows."""

from collections import Counter

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.snapshots.events import NUMBER_PREFIX, TEXT_PREFIX
from egowatch.snapshots.features.arithmetic import MAX_MAGNITUDE
from egowatch.snapshots.features.declarations import build_field_name
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.ragged import compute_offsets, expand_ranges
from egowatch.snapshots.timeline.versions import UNBOUNDED

MAX_CATEGORIES = 8192
MAX_TEXT_FIELDS = 256
MAX_EDGE_NUMERIC_FIELDS, MAX_NODE_NUMERIC_FIELDS = 1024, 4096
BLOCK_SIZE = 32
"""Categories are numbered in blocks of this size. A field with more than one block is *wide*."""

# A field that exceeds this many categories within this many values is free text, not a feature.
_FREE_TEXT_CATEGORY_COUNT, _FREE_TEXT_VALUE_COUNT = 2048, 2100


class Field(msgspec.Struct):
    """A numeric field, or a text field with its categories. Checkpoints store each `name=`."""

    name: str = msgspec.field(name="name")
    first_slice: int = msgspec.field(name="since")
    """The slice of the field's first value."""
    categories: dict[str, int] | None = msgspec.field(name="categories", default=None)
    """Each category's first slice, in order of appearance. None for a numeric field."""
    value_count: int = msgspec.field(name="rows", default=0)
    """The number of non-null values before `has_overflowed` was set."""
    has_overflowed: bool = msgspec.field(name="full", default=False)
    """Whether it takes no more categories, because it has `MAX_CATEGORIES` or is free text."""
    end_slice: int = msgspec.field(name="until", default=UNBOUNDED)
    """The slice in which the field was classified as free text."""

    @property
    def code_count(self) -> int:
        return max(len(self.categories or ()), 1)

    @property
    def is_wide(self) -> bool:
        return self.code_count > BLOCK_SIZE


class FieldRegistry(msgspec.Struct):
    """The fields of the edges, or of the node events. Checkpoints store each `name=`."""

    max_numeric_fields: int = msgspec.field(name="most_numbers")
    reserved_pattern: str = msgspec.field(name="reserved", default="")
    """Matches the names that belong to other features."""
    fields: dict[str, Field] = msgspec.field(name="fields", default_factory=dict)
    """By column name, ordered by first slice and then by column name."""
    block_fields: list[int] = msgspec.field(name="blocks", default_factory=list)
    """The index of the field that owns each block. A field's codes fill its blocks in order."""

    def __post_init__(self) -> None:
        """Upgrade a checkpoint in which each field had one block and no further categories."""
        if self.block_fields:
            return
        self.block_fields = list(range(len(self.fields)))
        self.max_numeric_fields = max(self.max_numeric_fields, MAX_EDGE_NUMERIC_FIELDS)
        for field in self.fields.values():
            if field.categories and field.has_overflowed:
                # Stored node attributes use this code for every value that was not a category.
                field.categories[f"(erased {BLOCK_SIZE})"] = UNBOUNDED
                field.has_overflowed, field.end_slice = False, UNBOUNDED
        self._allocate_blocks()

    def get_code_offsets(self) -> Array:
        """Return the offsets of each field's codes in an array of all. A number has one code."""
        return compute_offsets(np.array([field.code_count for field in self.fields.values()]))

    def get_slots(self) -> Array:
        """Return a permanent index for each code, in the order of `get_code_offsets`."""
        block_fields = np.array(self.block_fields, np.int64)
        blocks = np.argsort(block_fields, kind="stable")
        slots = (blocks[:, None] * BLOCK_SIZE + np.arange(BLOCK_SIZE)).ravel()
        starts = BLOCK_SIZE * np.searchsorted(block_fields[blocks], np.arange(len(self.fields)))
        return slots[expand_ranges(starts, np.diff(self.get_code_offsets()))]

    def get_text_mask(self) -> Array:
        return np.array([field.categories is not None for field in self.fields.values()], np.bool_)

    def encode_table(self, table: pa.Table, slices: Array) -> Array:
        """Register new fields and categories, and return the values of all fields.

        The result has shape [rows, fields], and contains numbers and category codes, with NaN for
        missing values.
        """
        if not len(table):
            return np.empty((0, len(self.fields)))
        column_names = table.schema.names
        new_columns = [column for column in column_names if column not in self.fields]
        self._register_fields(table, new_columns, slices)
        values = np.full((len(table), len(self.fields)), np.nan)
        present_columns, numeric_indices = set(column_names), {}
        for index, (column, field) in enumerate(self.fields.items()):
            if column in present_columns and field.categories is None:
                numeric_indices[column] = index
            elif column in present_columns and table[column].null_count < len(table):
                values[:, index] = _encode_categories(field, table[column], slices)
        if numeric_indices:
            batch = table.select(list(numeric_indices)).combine_chunks().to_batches()[0]
            matrix = np.asarray(batch.to_tensor(null_to_nan=True), np.float64)
            values[:, list(numeric_indices.values())] = matrix.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)
        self._allocate_blocks()
        return values

    def erase_categories(self, entity_id: str, erase_mask: Array) -> None:
        """Replace the text of any category that equals `entity_id` or is in `erase_mask`.

        The mask is in the order of `get_code_offsets`.
        """
        for field, offset in zip(self.fields.values(), self.get_code_offsets(), strict=False):
            if field.categories is not None:
                field.categories = {
                    f"(erased {code})"
                    if text == entity_id or erase_mask[offset + code]
                    else text: first
                    for code, (text, first) in enumerate(field.categories.items())
                }

    def get_wide_mask(self) -> Array:
        """Return whether each code's field is wide, in the order of `get_code_offsets`."""
        is_wide = np.array([field.is_wide for field in self.fields.values()], np.bool_)
        return is_wide.repeat(np.diff(self.get_code_offsets()))

    def _allocate_blocks(self) -> None:
        block_counts = Counter(self.block_fields)
        for index, field in enumerate(self.fields.values()):
            required_count = -(-field.code_count // BLOCK_SIZE)
            self.block_fields += [index] * (required_count - block_counts[index])

    def _register_fields(self, table: pa.Table, columns: list[str], slices: Array) -> None:
        candidates = []
        for column in columns:
            is_feature = column == "kind" or column.startswith((NUMBER_PREFIX, TEXT_PREFIX))
            if is_feature and table[column].null_count < len(table):
                first_row = pc.index(pc.is_null(table[column], nan_is_null=True), False).as_py()
                candidates += [(int(slices[first_row]), column)] if first_row >= 0 else []
        if not candidates:
            return
        used_names = {field.name for field in self.fields.values()}
        counts = Counter(
            column.startswith(NUMBER_PREFIX) for column in self.fields if column != "kind"
        )
        for first_slice, column in sorted(candidates):
            is_numeric = column.startswith(NUMBER_PREFIX)
            if column != "kind":
                counts[is_numeric] += 1
                max_count = self.max_numeric_fields if is_numeric else MAX_TEXT_FIELDS
                if counts[is_numeric] > max_count:
                    continue
            name = build_field_name(
                column.removeprefix(NUMBER_PREFIX if is_numeric else TEXT_PREFIX),
                used_names,
                self.reserved_pattern,
            )
            used_names.add(name)
            self.fields[column] = Field(name, first_slice, None if is_numeric else {})


def _encode_categories(field: Field, column: pa.ChunkedArray, slices: Array) -> Array:
    """Register new categories in `field`, and return each row's category code.

    The code is `MAX_CATEGORIES` for a value that is not a category, and NaN for a null.
    """
    assert field.categories is not None
    text = column.cast(pa.string())
    codes = pc.index_in(text, value_set=pa.array(list(field.categories), pa.string()))
    valid_mask = np.asarray(text.is_valid())
    if codes.null_count > text.null_count and not field.has_overflowed:
        rows = np.flatnonzero(valid_mask & np.asarray(codes.is_null()))
        new_values = text.take(rows).combine_chunks().dictionary_encode()
        first_rows = rows[np.unique(new_values.indices, return_index=True)[1]]
        earlier_counts = field.value_count + np.cumsum(valid_mask) - 1
        values = new_values.dictionary[: MAX_CATEGORIES + 1].to_pylist()
        for value, row in zip(values, first_rows, strict=False):
            is_free_text = (
                len(field.categories) == _FREE_TEXT_CATEGORY_COUNT
                and earlier_counts[row] < _FREE_TEXT_VALUE_COUNT
            )
            if is_free_text or len(field.categories) == MAX_CATEGORIES:
                field.has_overflowed, field.value_count = True, int(earlier_counts[row])
                field.end_slice = int(slices[row]) if is_free_text else UNBOUNDED
                break
            field.categories[value] = int(slices[row])
        codes = pc.index_in(text, value_set=pa.array(list(field.categories), pa.string()))
    if not field.has_overflowed:
        field.value_count += len(text) - text.null_count
    return np.where(valid_mask, codes.fill_null(MAX_CATEGORIES).to_numpy(), np.nan)
