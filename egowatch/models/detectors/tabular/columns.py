"""Reads the inputs of the event model by key, from a batch or from one event.

A key is `kind`, a `num_` or `text_` column, or the key of a behaviour feature. A key that the rows
lack has missing values.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.models.categories import CategoryEncoding
from egowatch.models.protocol import EventBatch
from egowatch.snapshots.events import NUMBER_PREFIX, TEXT_PREFIX, TableName
from egowatch.snapshots.features.behaviour.declarations import BehaviourFeature
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.kernels.arrays import Array

_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def is_text_key(key: str) -> bool:
    return key == "kind" or key.startswith(TEXT_PREFIX)


@dataclass(frozen=True)
class Vocabulary:
    """A text's code is its index, or the number of texts if it is not among them."""

    texts: Sequence[str | None]

    @cached_property
    def codes(self) -> dict[str | None, int]:
        return {text: code for code, text in enumerate(self.texts)}

    @cached_property
    def array(self) -> pa.StringArray:
        return pa.array(self.texts, pa.string())


class Fields(Protocol):
    def get_numbers(self, names: Sequence[str]) -> NDArray[np.float64]: ...

    def get_texts(self, name: str) -> list[str | None]: ...

    def find_codes(self, name: str, vocabulary: Vocabulary) -> Array: ...

    def encode_categories(self, name: str, encoding: CategoryEncoding) -> Array: ...

    def take(self, indices: Array | slice) -> "Fields": ...


@dataclass(frozen=True)
class TableFields:
    rows: pa.Table

    def get_column(self, name: str) -> pa.ChunkedArray:
        column_type = pa.string() if is_text_key(name) else pa.float64()
        if self.rows.schema.get_field_index(name) < 0:
            return pa.chunked_array([pa.nulls(len(self.rows), column_type)])
        return self.rows[name].cast(column_type)

    def get_numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        numbers = np.empty((len(names), len(self.rows)))
        for index, name in enumerate(names):
            numbers[index] = self.get_column(name).to_numpy()
        return numbers.T

    def get_texts(self, name: str) -> list[str | None]:
        return list(self.get_column(name).to_pylist())

    def find_codes(self, name: str, vocabulary: Vocabulary) -> Array:
        codes = pc.index_in(self.get_column(name), vocabulary.array)
        return np.asarray(codes.fill_null(len(vocabulary.texts)))

    def encode_categories(self, name: str, encoding: CategoryEncoding) -> Array:
        return encoding.encode_cells(self.get_column(name))

    def take(self, indices: Array | slice) -> "TableFields":
        if isinstance(indices, slice):
            return TableFields(self.rows[indices])
        names = [n for n in self.rows.schema.names if is_text_key(n) or n.startswith(NUMBER_PREFIX)]
        return TableFields(self.rows.select(names).take(indices))


@dataclass(frozen=True)
class RecordFields:
    """One event, without Arrow, whose calls would take most of its time."""

    event: Mapping[str, Any]

    def get_numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        return np.array([[self.event.get(name) for name in names]], np.float64)

    def get_texts(self, name: str) -> list[str | None]:
        return [self.event.get(name)]

    def find_codes(self, name: str, vocabulary: Vocabulary) -> Array:
        return np.array([vocabulary.codes.get(self.event.get(name), len(vocabulary.texts))])

    def encode_categories(self, name: str, encoding: CategoryEncoding) -> Array:
        return encoding.encode_text(self.event.get(name))

    def take(self, indices: Array | slice) -> "RecordFields":
        return self


@dataclass(frozen=True)
class EventColumns:
    layout: BehaviourLayout
    table_name: TableName
    fields: Fields
    behaviour: NDArray[np.float32]
    """[B, K] In the order of `layout.get_features`."""

    @classmethod
    def from_batch(cls, layout: BehaviourLayout, batch: EventBatch) -> "EventColumns":
        shape = (len(batch), len(layout.get_features(batch.table_name)))
        if batch.behaviour is None and shape[1]:
            raise ValueError(f"batch.behaviour must have shape {shape}; got None")
        behaviour = batch.behaviour if shape[1] else np.empty(shape, np.float32)
        assert behaviour is not None
        return cls(layout, batch.table_name, TableFields(batch.rows), behaviour)

    def __len__(self) -> int:
        return len(self.behaviour)

    @property
    def behaviour_features(self) -> tuple[BehaviourFeature, ...]:
        return self.layout.get_features(self.table_name)

    def get_numbers(
        self, keys: tuple[str, ...], dtype: type[np.floating[Any]] = np.float64
    ) -> Array:
        """Return the [B, keys] values. A key that is not a number's gives NaN."""
        sources = _locate_keys(self.layout, self.table_name, keys)
        if self.behaviour.shape[1]:
            numbers = self.behaviour.take(sources.behaviour_columns, axis=1).astype(
                dtype, copy=False
            )
        else:
            numbers = np.empty((len(self), len(keys)), dtype)
        if len(sources.missing_indices):
            numbers[:, sources.missing_indices] = np.nan
        if sources.field_names:
            fields = self.fields.get_numbers(sources.field_names)
            if dtype is np.float32:
                fields = np.maximum(np.minimum(fields, _MAX_FLOAT32), -_MAX_FLOAT32)
            numbers[:, sources.field_indices] = fields
        return numbers

    def slice_rows(self, rows: slice) -> "EventColumns":
        return replace(self, fields=self.fields.take(rows), behaviour=self.behaviour[rows])

    def take(self, indices: Array) -> "EventColumns":
        """`indices` must be ascending and distinct."""
        if len(indices) == len(self):
            return self
        return replace(self, fields=self.fields.take(indices), behaviour=self.behaviour[indices])


@dataclass(frozen=True)
class _KeySources:
    behaviour_columns: Array  # for each key; 0 if it is no behaviour feature
    field_names: list[str]
    field_indices: Array
    missing_indices: Array


@lru_cache(maxsize=512)
def _locate_keys(
    layout: BehaviourLayout, table_name: TableName, keys: tuple[str, ...]
) -> _KeySources:
    columns = {feature.key: index for index, feature in enumerate(layout.get_features(table_name))}
    behaviour_columns = np.array([columns.get(key, -1) for key in keys], np.int64)
    is_field = np.array([key.startswith(NUMBER_PREFIX) for key in keys], np.bool_)
    return _KeySources(
        behaviour_columns.clip(0),
        [key for key in keys if key.startswith(NUMBER_PREFIX)],
        np.flatnonzero(is_field),
        np.flatnonzero(~is_field & (behaviour_columns < 0)),
    )
