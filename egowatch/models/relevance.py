"""Measures each column's association with the labels, to choose among wide inputs."""

import numpy as np
from numpy.typing import NDArray

_BIN_COUNT = 32
_COLUMNS_PER_BLOCK = 256


def compute_relevance(
    matrix: NDArray[np.floating], labels: NDArray[np.int8]
) -> NDArray[np.float64]:
    """Return each column's largest likelihood-ratio statistic (G) over splits of its rows.

    A split separates the missing values, or the values above a threshold, or those between two
    adjacent thresholds. Thresholds are quantiles of the anomalies, so that the resolution is
    highest where they are. G exceeds 15 by chance for about one split in 10,000.
    """
    relevance, is_anomalous = np.zeros(matrix.shape[1]), labels == 1
    if is_anomalous.all() or not is_anomalous.any():
        return relevance
    for start in range(0, matrix.shape[1], _COLUMNS_PER_BLOCK):
        block = matrix[:, start : start + _COLUMNS_PER_BLOCK].T
        for index, values in enumerate(np.ascontiguousarray(block), start):
            anomalous, normal = np.sort(values[is_anomalous]), np.sort(values[~is_anomalous])
            thresholds = np.unique(anomalous[:: len(anomalous) // _BIN_COUNT + 1])
            anomaly_counts, normal_counts = (
                _count_split_rows(sorted_values, thresholds)
                for sorted_values in (anomalous, normal)
            )
            relevance[index] = _compute_g_statistics(
                anomaly_counts, normal_counts, len(anomalous), len(normal)
            ).max()
    return relevance


def _count_split_rows(
    sorted_values: NDArray[np.floating], thresholds: NDArray[np.floating]
) -> NDArray[np.int64]:
    """Count the rows on one side of each split. NaN sorts last."""
    below = np.searchsorted(sorted_values, thresholds, side="left")
    through = np.searchsorted(sorted_values, thresholds, side="right")
    present_count = np.searchsorted(sorted_values, np.nan)
    ranges = through[1:] - below[:-1], through[-1:] - below[:1]
    return np.concatenate([[present_count], through, present_count - below, *ranges])


def _compute_g_statistics(
    anomaly_counts: NDArray[np.int64],
    normal_counts: NDArray[np.int64],
    anomaly_total: int,
    normal_total: int,
) -> NDArray[np.float64]:
    selected = np.stack([anomaly_counts, normal_counts])
    totals = np.array([[anomaly_total], [normal_total]])
    observed = np.stack([selected, totals - selected])
    expected = observed.sum(axis=1, keepdims=True) * totals / totals.sum()
    ratios = np.divide(observed, expected, out=np.ones(observed.shape), where=observed > 0)
    return np.asarray(2 * (observed * np.log(ratios)).sum(axis=(0, 1)))
