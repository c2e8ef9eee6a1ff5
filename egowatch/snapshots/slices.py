"""Slice numbers, and operations on tables that are sorted by a `slice` column."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

MIN_SLICE = -(2**62)
MAX_SLICE = 2**62

SLICE_FIELD = pa.field("slice", pa.int64())


def get_slice_numbers(table: pa.Table) -> NDArray[np.int64]:
    return np.asarray(table["slice"], np.int64)


def set_slice_numbers(table: pa.Table, slices: NDArray[np.int64]) -> pa.Table:
    """Return `table` with `slices` as its last column, replacing any existing `slice` column."""
    others = table.select([name for name in table.column_names if name != "slice"])
    return others.append_column(SLICE_FIELD, pa.array(slices, pa.int64()))


def select_slices(table: pa.Table, first: int, last: int) -> pa.Table:
    """Return the rows of slices `first` to `last` inclusive, without copying."""
    start, stop = np.searchsorted(get_slice_numbers(table), [first, last + 1])
    return table.slice(start, stop - start)
