import numpy as np

from egowatch.models.trees.signed_log import apply_signed_log, invert_signed_log


def test_signed_log_is_monotonic_and_invertible():
    values = np.array([[-1e30, -2.5, 0, 1e-6, 3, 1e30]], np.float32).T
    scales = np.array([1e-6], np.float32)
    log_values = apply_signed_log(values, np.array([0]), scales)[:, :1]
    assert (np.diff(log_values[:, 0]) > 0).all()
    np.testing.assert_allclose(invert_signed_log(log_values, scales), values, rtol=1e-4)
