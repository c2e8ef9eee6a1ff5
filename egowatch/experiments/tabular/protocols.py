"""Splits a tabular data set under the one-class or the contaminated protocol."""

import numpy as np
from numpy.typing import NDArray

_MAX_TRAINING_ROWS = 5000


def compute_development_mask(y: NDArray[np.int8]) -> NDArray[np.bool_]:
    """Select a third of each class, the same for every seed: the only rows for tuning defaults."""
    rng, mask = np.random.default_rng(0), np.zeros(len(y), bool)
    for label in (0, 1):
        indices = rng.permutation(np.flatnonzero(y == label))
        mask[indices[: len(indices) // 3]] = True
    return mask


def split_rows(y: NDArray[np.int8], protocol: str, seed: int) -> tuple[NDArray[np.intp], ...]:
    """Return the indices of the training rows and of the test rows.

    "one-class" trains on half of the normal rows, and "contaminated" on 70% of each class.
    Development rows are assigned to training first, and are never test rows.
    """
    rng, development_mask = np.random.default_rng(seed), compute_development_mask(y)
    order = np.lexsort((rng.random(len(y)), ~development_mask))
    train_mask = np.zeros(len(y), bool)
    for label, fraction in enumerate((0.5, 0.0) if protocol == "one-class" else (0.7, 0.7)):
        indices = order[y[order] == label]
        train_mask[indices[: int(fraction * len(indices))]] = True
    train_indices = rng.permutation(np.flatnonzero(train_mask))[:_MAX_TRAINING_ROWS]
    return train_indices, np.flatnonzero(~train_mask & ~development_mask)
