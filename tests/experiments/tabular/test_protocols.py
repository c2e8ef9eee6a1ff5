import numpy as np
import pytest

from egowatch.experiments.tabular.protocols import compute_development_mask, split_rows


@pytest.mark.parametrize(
    "protocol, expected_train_counts, expected_test_counts",
    [("one-class", [450, 0], [450, 60]), ("contaminated", [630, 62], [270, 28])],
)
def test_split_excludes_training_and_development_rows_from_the_test_set(
    protocol, expected_train_counts, expected_test_counts
):
    y = np.repeat([0, 1], [900, 90])
    for seed in (15, 42):
        train_indices, test_indices = split_rows(y, protocol, seed)
        assert not set(train_indices) & set(test_indices)
        assert not compute_development_mask(y)[test_indices].any()
        assert np.bincount(y[train_indices], minlength=2).tolist() == expected_train_counts
        assert np.bincount(y[test_indices], minlength=2).tolist() == expected_test_counts
