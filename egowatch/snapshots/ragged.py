"""Index arithmetic for ragged arrays: variable-length ranges stored contiguously in one array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def compute_offsets(lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Return the start of each consecutive range of `lengths`, followed by the total length."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand_ranges(starts: NDArray[Any], lengths: NDArray[Any]) -> NDArray[np.int64]:
    """Return the concatenation of `range(start, start + length)` over `starts` and `lengths`."""
    offsets = compute_offsets(lengths)
    shifts: NDArray[np.int64] = np.repeat(starts - offsets[:-1], lengths)
    return shifts + np.arange(offsets[-1])


def compute_index_map(keep_mask: NDArray[np.bool_]) -> NDArray[np.int32]:
    """Return each row's index after filtering by `keep_mask`, or -1 for a dropped row.

    An extra last element maps the index -1 to itself.
    """
    index_map = np.full(len(keep_mask) + 1, -1, np.int32)
    index_map[:-1][keep_mask] = np.arange(np.count_nonzero(keep_mask))
    return index_map
