"""Clipping, decay and elapsed time, as every group of features computes them."""

import numpy as np

from egowatch.snapshots.features.built_in import HALF_LIFE_SLICES
from egowatch.snapshots.kernels.compilation import inline_kernel
from egowatch.snapshots.timeline.versions import NEVER

MAX_MAGNITUDE = 1e30
"""Values, including infinities, are clipped to this so that their sums stay finite in float32."""

_MICROSECONDS_PER_DAY = 86_400e6


@inline_kernel
def clip_value(value: float) -> float:
    return min(max(value, -MAX_MAGNITUDE), MAX_MAGNITUDE)


@inline_kernel
def compute_decay(slice_count: int) -> float:
    """Return the weight, in a decayed count, of an event that is `slice_count` slices old."""
    return 1.0 if slice_count == 0 else float(np.exp2(-slice_count / HALF_LIFE_SLICES))


@inline_kernel
def compute_elapsed_days(start_time: int, end_time: float) -> float:
    """Return the days between two times in microseconds, or NaN if `start_time` is `NEVER`."""
    return np.nan if start_time == NEVER else (end_time - start_time) / _MICROSECONDS_PER_DAY
