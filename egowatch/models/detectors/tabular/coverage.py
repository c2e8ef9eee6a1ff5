"""Measures the region that the labelled normal events cover."""

import numpy as np

from egowatch.models.detectors.tabular.columns import EventColumns
from egowatch.models.detectors.tabular.supervised import Coverage
from egowatch.models.detectors.tabular.unsupervised import is_burst
from egowatch.snapshots.kernels.arrays import Array

_RECENT_QUANTILES = (0.002, 0.998)
"""A few labels show little of a range, so it also includes all but the extreme recent events."""
_MIN_DEVIATION_RANGE = 5.0  # in standard deviations, on each side
_MAX_DRIFTED_FRACTION = 0.25
_LOW_QUANTILE = 0.1
_MAX_TYPICAL_SCORE = 0.2


def measure_coverage(
    field_keys: tuple[str, ...],
    normal: EventColumns,
    normal_anomaly_scores: Array,
    recent: EventColumns,
) -> Coverage:
    """Measure the ranges of the numeric `field_keys` and of the bursts. Rows are by time."""
    bursts = tuple(feature.key for feature in filter(is_burst, normal.behaviour_features))
    ranges = []
    for key in field_keys + bursts:
        labelled, unlabelled = (rows.get_numbers((key,), np.float32) for rows in (normal, recent))
        labelled, unlabelled = labelled[np.isfinite(labelled)], unlabelled[np.isfinite(unlabelled)]
        if key in bursts:
            # An earlier burst without a label must not hide the next.
            ranges.append((key, -_MIN_DEVIATION_RANGE, labelled.max(initial=_MIN_DEVIATION_RANGE)))
        elif len(labelled) and not _is_drifting(labelled) and not _is_drifting(unlabelled):
            quantiles = _get_quantiles(unlabelled, *_RECENT_QUANTILES)
            ranges.append((key, min(labelled.min(), *quantiles), max(labelled.max(), *quantiles)))
    ranges = [(key, float(low), float(high)) for key, low, high in ranges if low < high]
    scores = normal_anomaly_scores[np.isfinite(normal_anomaly_scores)]
    low_score = _get_quantiles(scores, _LOW_QUANTILE)[0]
    keys, lows, highs = zip(*ranges, strict=True) if ranges else ((), (), ())
    return Coverage(keys, lows, highs, low_score if low_score > _MAX_TYPICAL_SCORE else None)


def _get_quantiles(values: Array, *fractions: float) -> list[float]:
    if not len(values):
        return [np.nan] * len(fractions)
    return list(np.quantile(values, fractions, method="nearest").tolist())


def _is_drifting(values: Array) -> bool:
    """Return whether the later values leave the earlier ones' range, as a running total does."""
    earlier, later = np.array_split(values, 2)
    if not len(later):
        return False
    return bool(np.mean((later < earlier.min()) | (later > earlier.max())) > _MAX_DRIFTED_FRACTION)
