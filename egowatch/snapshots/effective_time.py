"""The order in which event detectors see the stream.

A row's effective time is its `ts`, or a label's `known_at`, in microseconds. That of a late row is
the time that the stream had reached when it arrived, so effective times never decrease.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.snapshots.slices import get_slice_numbers

MIN_TIME = -(2**62)

EFFECTIVE_TIME = "effective_time"
"""The name of an int64 column. A snapshot has a value only where the row does not imply it."""


def get_time_column(table: pa.Table) -> str:
    return "known_at" if "known_at" in table.column_names else "ts"


def get_row_times(table: pa.Table) -> NDArray[np.int64]:
    """Return each row's own time, whether or not the row was late."""
    return np.asarray(table[get_time_column(table)].cast(pa.int64()))


def get_effective_times(table: pa.Table, slice_width: int) -> NDArray[np.int64]:
    implied = _get_implied_times(table, slice_width)
    if EFFECTIVE_TIME not in table.column_names:
        return implied
    return np.asarray(pc.coalesce(table[EFFECTIVE_TIME], implied))


def set_effective_times(table: pa.Table, times: NDArray[np.int64] | pa.Array) -> pa.Table:
    """`slice` remains the last column."""
    table = _drop_effective_times(table)
    return table.add_column(table.num_columns - 1, EFFECTIVE_TIME, pa.array(times, pa.int64()))


def omit_implied_times(table: pa.Table, slice_width: int) -> pa.Table:
    """Keep only the effective times of rows that were late within their slice."""
    if EFFECTIVE_TIME not in table.column_names:
        return table
    times = get_effective_times(table, slice_width)
    is_implied = times == _get_implied_times(table, slice_width)
    if is_implied.all():
        return _drop_effective_times(table)
    return set_effective_times(table, pa.array(times, mask=is_implied))


def select_time_range(table: pa.Table, slice_width: int, start: int, stop: int) -> pa.Table:
    """Return the rows with effective times from `start` up to `stop`, stably sorted by them."""
    times = get_effective_times(table, slice_width)
    if (np.diff(times) < 0).any():
        order = np.argsort(times, kind="stable")
        table, times = table.take(order), times[order]
    first, last = times.searchsorted([start, stop])
    return set_effective_times(table.slice(first, last - first), times[first:last])


def _get_implied_times(table: pa.Table, slice_width: int) -> NDArray[np.int64]:
    return np.maximum(get_row_times(table), get_slice_numbers(table) * int(slice_width))


def _drop_effective_times(table: pa.Table) -> pa.Table:
    return table.select([name for name in table.column_names if name != EFFECTIVE_TIME])
