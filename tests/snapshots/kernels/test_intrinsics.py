import numpy as np

from egowatch.snapshots.kernels.compilation import kernel
from egowatch.snapshots.kernels.intrinsics import prefetch


def test_out_of_bounds_prefetch_has_no_effect():
    @kernel
    def get_first_value(values, prefetch_index):
        prefetch(values, prefetch_index)
        return values[0]

    assert [get_first_value(np.array([7]), index) for index in (0, -1, 2**40, -(2**62))] == [7] * 4
