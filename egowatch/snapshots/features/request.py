"""The interface between `NodeFeatures` and the groups that compute feature values."""

from typing import NamedTuple

import numpy as np

from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel
from egowatch.snapshots.timeline.versions import NEVER, UNBOUNDED

_PREFETCH_DISTANCE = 8  # the number of rows that are filled in the duration of one cache miss


class FeatureOutput(NamedTuple):
    """One feature that a group computes. It exists from `first_slice` until before `end_slice`.

    `output_index` is its index in the `columns` array that the group's `fill_features` receives.
    """

    key: str
    output_index: int
    column: str
    """The column of the events that it is computed from."""
    first_slice: int = NEVER
    end_slice: int = UNBOUNDED


class FeatureRequest(NamedTuple):
    """Rows of `features` to fill, each from a version (-1 for none) as of the end of a slice."""

    features: Array
    versions: Array
    slices: Array
    slice_width: float


@inline_kernel
def get_prefetch_version(request: FeatureRequest, row: int, read_count: int = 1) -> int:
    """Return the version of a row far enough ahead to prefetch `read_count` dependent reads.

    The result is 0 if that row has no version.
    """
    prefetch_row = min(row + read_count * _PREFETCH_DISTANCE, len(request.versions) - 1)
    return int(max(request.versions[prefetch_row], 0))


@inline_kernel
def write_feature(features: Array, row: int, column: int, value: float) -> None:
    """Set `features[row, column]`, unless `column` is -1, which marks an unrequested feature."""
    if column >= 0:
        features[row, np.uint64(column)] = value


@inline_kernel
def add_to_feature(features: Array, row: int, column: int, value: float) -> None:
    """Like `write_feature`, for a column that may be the sum of a group of categories."""
    if column >= 0:
        features[row, np.uint64(column)] += value
