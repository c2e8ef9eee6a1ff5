"""Converts arrays, lists and data frames to a matrix of numbers and category codes."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec import Struct, field
from numpy.typing import NDArray

from egowatch.errors import EgowatchError
from egowatch.models.arrays import to_dense_array

MAX_CATEGORIES = 8192


class InputError(EgowatchError, ValueError):
    """An argument of ADAEN is invalid. This is also a ValueError, which PyOD's users expect."""


class ColumnSchema(Struct, frozen=True):
    """The columns of the training table. Each field's `name` is its key in model files."""

    names: tuple[str, ...] = field(name="names")
    match_by_name: bool = field(name="named")
    vocabularies: dict[int, list[str | None]] = field(name="vocabularies")
    """The categories of each text column, by column index, most frequent first. None is null."""

    def encode_table(self, table: Any) -> NDArray[np.floating]:
        """Return `table` as a [rows, columns] matrix, with NaN for missing numbers.

        A category's code is its index in the vocabulary, or the vocabulary's length if unseen.
        """
        table = _convert_table(table)
        if isinstance(table, pa.Table) and self.match_by_name:
            if missing_names := [name for name in self.names if name not in table.column_names]:
                raise InputError(f"X is missing columns of the training table: {missing_names[:5]}")
            table = table.select(self.names)
        if table.shape[1] != len(self.names):
            raise InputError(
                f"X must have {len(self.names)} columns, like the training table; "
                f"got {table.shape[1]}"
            )
        if isinstance(table, pa.Table):
            encoded_columns = [
                self._encode_column(index, column) for index, column in enumerate(table.columns)
            ]
            return np.stack(encoded_columns, axis=1)
        if self.vocabularies:
            raise InputError("X must be a data frame, because the training table had text columns")
        return np.asarray(table)

    def _encode_column(self, index: int, column: pa.ChunkedArray) -> NDArray[np.float64]:
        try:
            if (vocabulary := self.vocabularies.get(index)) is not None:
                categories = pa.array(vocabulary, pa.string())
                codes = pc.index_in(column.cast(pa.string()), categories)
                column = codes.fill_null(len(categories))
            elif pa.types.is_temporal(column.type):
                column = _convert_to_microseconds(column)
            return np.asarray(column.cast(pa.float64(), safe=False))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InputError(
                f"cannot convert column {self.names[index]!r} of X: {error}"
            ) from error


def infer_schema(table: Any) -> tuple[ColumnSchema, NDArray[np.floating]]:
    """Return the schema of the training table `table`, and the table encoded with it."""
    table = _convert_table(table)
    if table.shape[0] < 2 or not table.shape[1]:
        raise InputError(f"X must have at least 2 rows and 1 column; got shape {table.shape}")
    if not isinstance(table, pa.Table):
        names = tuple(f"x{index}" for index in range(table.shape[1]))
        return ColumnSchema(names, match_by_name=False, vocabularies={}), table
    vocabularies = {
        index: _build_vocabulary(column)
        for index, column in enumerate(table.columns)
        if column.type in (pa.string(), pa.large_string(), pa.string_view())
        or pa.types.is_dictionary(column.type)
    }
    names = tuple(table.column_names)
    if len(set(names)) < len(names):
        duplicate_name = next(name for name in names if names.count(name) > 1)
        raise InputError(f"X has more than one column named {duplicate_name!r}")
    schema = ColumnSchema(names, match_by_name=True, vocabularies=vocabularies)
    return schema, schema.encode_table(table)


def _build_vocabulary(column: pa.ChunkedArray) -> list[str | None]:
    counts = pa.table(column.cast(pa.string()).value_counts().flatten(), ["value", "count"])
    sorted_counts = counts.sort_by([("count", "descending"), ("value", "ascending")])
    return list(sorted_counts["value"][:MAX_CATEGORIES].to_pylist())


def _convert_to_microseconds(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Normalise the time unit, which a data frame infers from its values and so may vary."""
    target_type = pa.duration("us") if pa.types.is_duration(column.type) else pa.timestamp("us")
    return column.cast(target_type, safe=False).cast(pa.int64())


def _convert_table(table: Any) -> Any:
    """Return an Arrow table if `table` has named columns, and otherwise a 2-D float array."""
    try:
        if hasattr(table, "iloc") and table.ndim == 2:
            return pa.Table.from_pandas(table.rename(columns=str), preserve_index=False)
        if hasattr(table, "columns") or isinstance(table, dict):
            return pa.table(table)
        array = to_dense_array(table)
        if array.dtype != np.float32:
            array = array.astype(np.float64, copy=False)
    except (TypeError, ValueError, OverflowError, pa.ArrowException) as error:
        raise InputError(
            f"cannot convert X to a table ({error}): "
            "pass numeric rows of equal length, or a data frame if there is text"
        ) from error
    if array.ndim != 2:
        raise InputError(
            f"X must be 2-D, rows by columns; got shape {array.shape}: "
            "use [[a, b]] for one row and [[a], [b]] for one column"
        )
    return array
