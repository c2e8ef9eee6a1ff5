"""NumPy conversions and column medians. This module does not import torch."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def to_numpy_array(value: Any) -> NDArray[Any]:
    """Convert an array-like to NumPy. A tensor may be on any device and may require gradients."""
    return np.asarray(value.numpy(force=True) if hasattr(value, "numpy") else value)


def to_dense_array(value: Any) -> NDArray[Any]:
    """Convert an array-like, a tensor, or a SciPy or torch sparse matrix to a NumPy array."""
    if hasattr(value, "toarray"):
        return to_numpy_array(value.toarray())
    return to_numpy_array(value.to_dense() if hasattr(value, "to_dense") else value)


def compute_lower_medians(table: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each column's lower median, ignoring NaN, or NaN for a column with no values.

    Unlike an interpolated median, the lower median is always a value of the column.
    """
    if not len(table):
        return np.full(table.shape[1], np.nan, np.float32)
    median_rows = (np.count_nonzero(~np.isnan(table), axis=0) - 1) // 2
    return np.asarray(np.sort(table, axis=0)[median_rows, np.arange(table.shape[1])], np.float32)
