"""Converts any detector's scores to priorities: log-odds of fraud, which all detectors share.

A probability is its own log-odds. Any other score is compared with the detector's recent scores.
Each row also gets a `min_priority`, below which it never alerts, however much budget is left.
"""

import math
from typing import Any

import numpy as np

from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.kernels.hashing import hash_pair

MAX_PRIORITY = 17.0  # about that of the largest float32 probability below 1

_SAMPLE_CAPACITY = 1024
_MIN_SAMPLE_SIZE = 20
_RELIABLE_SAMPLE_SIZE = 100
_OUTLIER_SLOTS = 256
# An outlier's distance from the median is at least one of these multiples of a percentile's. The
# second applies if outliers are so frequent that the 99th percentile is one of them.
_RATIO_TO_99TH = 1.9
_RATIO_TO_95TH = 5.0
_OUTLIER_PRIORITY = -2.5
_PRIORITY_PER_LOG_DISTANCE = 2.0

# One detector's recent scores. The field names are stored keys.
SCORE_HISTORY = np.dtype(
    [
        ("model_version", "i8"),
        ("last_slice", "i8"),
        ("probability_count", "f8"),  # this, its sum and `score_count` decay with event time
        ("probability_sum", "f8"),
        ("score_count", "f8"),  # of the model's scores that are not probabilities
        ("sample_size", "i8"),
        ("median", "f8"),
        ("outlier_margin", "f8"),  # a score that exceeds the median by this much is an outlier
        ("sample", "<f4", _SAMPLE_CAPACITY),  # a reservoir sample of those scores, ascending
        ("outlier_tags", "<u2", _OUTLIER_SLOTS),  # of the last entities and slices with outliers
    ],
    align=True,
)
# These apply until there are enough scores: a base rate of 1%, and ordinary scores from 0 to 4.
INITIAL_HISTORY = {
    "probability_count": 10,
    "probability_sum": 0.1,
    "outlier_margin": 4,
}

# What one row's score was compared with.
SCORE_SCALE = np.dtype([("min_priority", "f4"), ("median", "f4"), ("outlier_margin", "f4")])


@kernel
def compute_priorities(
    rows: Any, decay_slices: int, histories: Array, priorities: Array, scales: Array
) -> None:
    """Add one detector's `ScoredRows` to `histories[0]`, and fill `priorities` and `scales`.

    An unscored row has a NaN priority.
    """
    history, start = histories[0], 0
    while start < len(rows.tick):
        stop = start + 1
        while stop < len(rows.tick) and rows.tick[stop] == rows.tick[start]:
            stop += 1
        # The many outliers of one tick must not hide each other, but a new model's first rows can
        # only be compared with themselves.
        has_history = history.sample_size >= _RELIABLE_SAMPLE_SIZE
        if not has_history:
            _add_rows(history, rows, start, stop, decay_slices)
        # A huge event must alert even as the first row. Nodes wait for a sample to compare with.
        lacks_sample = rows.tick[start] % 2 == 1 and history.sample_size < _MIN_SAMPLE_SIZE
        for row in range(start, stop):
            priorities[row] = _convert_score(history, rows.score[row], rows.is_probability[row])
            if lacks_sample and not rows.is_probability[row]:
                priorities[row] = math.nan
            fill_scale(history, rows.is_probability[row], scales[row])
        if has_history:
            _add_rows(history, rows, start, stop, decay_slices)
        start = stop


@inline_kernel
def fill_scale(history: Any, is_probability: bool, scale: Any) -> None:
    scale.median, scale.outlier_margin = history.median, history.outlier_margin
    scale.min_priority = _OUTLIER_PRIORITY
    if is_probability:
        # Halfway from the base rate to even odds, and at least e times the base rate's odds.
        base_priority = compute_log_odds(history.probability_sum / history.probability_count)
        scale.min_priority = max(base_priority / 2, base_priority + 1)


def restore_scores(priorities: Array, is_probability: Array, scales: Array) -> Array:
    """Return the scores that would have `priorities`."""
    distances = np.exp((priorities - _OUTLIER_PRIORITY) / _PRIORITY_PER_LOG_DISTANCE)
    scores = scales["median"] + scales["outlier_margin"] * distances
    return np.asarray(np.where(is_probability, 1 / (1 + np.exp(-priorities)), scores))


@inline_kernel
def compute_log_odds(probability: float) -> float:
    if probability <= 0 or probability >= 1:
        return math.copysign(MAX_PRIORITY, probability - 0.5)
    return max(min(math.log(probability / (1 - probability)), MAX_PRIORITY), -MAX_PRIORITY)


@inline_kernel
def _convert_score(history: Any, score: float, is_probability: bool) -> float:
    if math.isnan(score):
        return math.nan
    if is_probability:
        return compute_log_odds(np.float64(score))
    distance = max((score - history.median) / history.outlier_margin, 1e-3)
    return float(_OUTLIER_PRIORITY + _PRIORITY_PER_LOG_DISTANCE * math.log(distance))


@inline_kernel
def _add_rows(history: Any, rows: Any, start: int, stop: int, decay_slices: int) -> None:
    _decay_counts(history, rows.slices[start], decay_slices)
    for row in range(start, stop):
        if math.isnan(rows.score[row]):
            continue
        if rows.is_probability[row]:
            history.probability_count += 1
            history.probability_sum += rows.score[row]
        elif not _is_repeated_outlier(history, rows, row):
            _sample_score(history, rows.score[row], rows.key[row])


@inline_kernel
def _decay_counts(history: Any, slice_number: int, decay_slices: int) -> None:
    """A count never decays below `_SAMPLE_CAPACITY`, so a quiet stream keeps a longer history."""
    if slice_number != history.last_slice:
        decay = math.exp(-abs(slice_number - history.last_slice) / decay_slices)
        history.last_slice = slice_number
        factor = max(decay, min(_SAMPLE_CAPACITY / history.probability_count, 1.0))
        history.probability_count *= factor
        history.probability_sum *= factor
        history.score_count *= max(decay, min(_SAMPLE_CAPACITY / (history.score_count + 1), 1.0))


@inline_kernel
def _is_repeated_outlier(history: Any, rows: Any, row: int) -> bool:
    """A burst from or to one node counts once per slice, so that it does not become ordinary."""
    # A burst's scores rise gradually, and those above the 99th percentile already move the margin.
    is_in_tail = rows.score[row] > history.median + history.outlier_margin / _RATIO_TO_99TH
    if not is_in_tail or history.sample_size < _MIN_SAMPLE_SIZE:
        return False
    is_repeated = _add_outlier_tag(history, rows.entity_hash[row])
    if rows.counterparty_hash[row] != rows.entity_hash[row]:
        is_repeated |= _add_outlier_tag(history, rows.counterparty_hash[row])
    return is_repeated


@inline_kernel
def _add_outlier_tag(history: Any, node_hash: int) -> bool:
    """Return whether the node already had a tag in this slice."""
    bits = hash_pair(node_hash, history.last_slice)
    slot, tag = bits % np.uint64(_OUTLIER_SLOTS), bits >> np.uint64(48)
    had_tag = history.outlier_tags[slot] == tag
    history.outlier_tags[slot] = tag
    return bool(had_tag)


@inline_kernel
def _sample_score(history: Any, score: float, key: int) -> None:
    history.score_count += 1
    sample, index = history.sample, history.sample_size
    if index < _SAMPLE_CAPACITY:
        history.sample_size += 1
    else:
        index = np.int64(key % np.uint64(history.score_count))
        if index >= _SAMPLE_CAPACITY:
            return
    last = history.sample_size - 1
    while index > 0 and sample[index - 1] > score:
        sample[index], index = sample[index - 1], index - 1
    while index < last and sample[index + 1] < score:
        sample[index], index = sample[index + 1], index + 1
    sample[index] = score
    if history.sample_size >= _MIN_SAMPLE_SIZE:
        _update_margin(history)


@inline_kernel
def _update_margin(history: Any) -> None:
    sample, size = history.sample, history.sample_size
    median = history.median = sample[size // 2]
    margin = min(
        _RATIO_TO_99TH * (sample[size * 99 // 100 - 1] - median),
        _RATIO_TO_95TH * (sample[size * 95 // 100 - 1] - median),
    )
    margin = max(margin, sample[size * 97 // 100 - 1] - median)  # at most 3% are outliers
    # A small sample may have missed the tail, and equal scores say nothing about it.
    is_reliable = size >= _RELIABLE_SAMPLE_SIZE and margin > 0
    history.outlier_margin = margin if is_reliable else max(margin, history.outlier_margin)
