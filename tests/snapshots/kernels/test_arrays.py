import numpy as np

from egowatch.snapshots.kernels.arrays import GrowableArray


def test_existing_view_stays_valid_when_array_grows():
    array = GrowableArray(np.int64)
    array.extend(np.arange(60))
    view = array.used
    for start in range(60, 5000, 10):
        array.extend(np.arange(start, start + 10))
    assert view.tolist() == list(range(60))
    assert array.used.tolist() == list(range(5000))
