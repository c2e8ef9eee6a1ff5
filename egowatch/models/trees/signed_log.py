"""An approximate signed logarithm, which stops one extreme value from dominating a mean.

The bits of a float, read as an integer, are a piecewise linear approximation of its logarithm.
Unlike the exact logarithm it is identical on every machine, and it is much faster.
"""

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import kernel

LANE_COUNT = 32
"""The number of columns that one iteration of a vectorised loop processes."""

_BITS_FOR_ONE = 0x3F800000  # the float32 1.0, read as an int32
_BITS_PER_DOUBLING = 2**23  # doubling a float32 adds this to that integer


def apply_signed_log(features: Array, column_indices: Array, scales: Array) -> NDArray[np.float32]:
    """Return about sign(x) * log2(1 + |x| / scale) for the `column_indices` of `features`.

    The result is padded with unused columns to a multiple of `LANE_COUNT`.
    """
    padding_width = -len(column_indices) % LANE_COUNT
    values = features.take(np.append(column_indices, np.zeros(padding_width, np.int64)), axis=1)
    _apply_signed_log_in_place(values, np.append(1 / scales, np.ones(padding_width, np.float32)))
    return values


@kernel
def _apply_signed_log_in_place(values: Array, inverse_scales: Array) -> None:
    for row in range(len(values)):
        for column in range(values.shape[1]):
            value = values[row, column]
            bits = np.float32(abs(value) * inverse_scales[column] + np.float32(1)).view(np.int32)
            logarithm = np.float32(np.int32(bits - _BITS_FOR_ONE)) * np.float32(
                1 / _BITS_PER_DOUBLING
            )
            values[row, column] = logarithm if value > 0 else -logarithm if value < 0 else value


def invert_signed_log(log_values: Array, scales: Array) -> NDArray[np.float32]:
    magnitudes = np.nan_to_num(np.abs(log_values))
    bits = np.rint(magnitudes * _BITS_PER_DOUBLING).astype(np.int32) + _BITS_FOR_ONE
    return np.asarray((bits.view(np.float32) - 1) * scales * np.sign(log_values), np.float32)
