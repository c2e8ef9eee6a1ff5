"""The records of an entity's labels and of its latest graph score, whatever its role."""

import numpy as np

from egowatch.snapshots.features.behaviour.activity import COUNT, DAY, LAST_TIME, compute_decay
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel

_FRAUDS, _FRAUDS_SENT, _RUN_LENGTH = range(2, 5)
_RUN_START, _FIRST_FRAUD, _LAST_FRAUD, _LAST_NORMAL = range(5, 9)  # times of labelled events
_RECENT_FRAUDS, _RECENT_LABELS = 9, 12  # one for each of `_HALF_LIVES`
LABELS_WIDTH = 15
_HALF_LIVES = (DAY, 7 * DAY, 30 * DAY)

_SCORE, _IS_PROBABILITY = 2, 3
GRAPH_SCORE_WIDTH = 4


@inline_kernel
def update_labels(
    record: Array, time: float, event_time: float, is_fraud: bool, is_sender: bool
) -> None:
    elapsed = max(time - record[LAST_TIME], 0.0)
    for index, half_life in enumerate(_HALF_LIVES):
        decay = compute_decay(elapsed, half_life)
        record[_RECENT_FRAUDS + index] = record[_RECENT_FRAUDS + index] * decay + is_fraud
        record[_RECENT_LABELS + index] = record[_RECENT_LABELS + index] * decay + 1
    if is_fraud:
        if not record[_FRAUDS]:
            record[_FIRST_FRAUD] = record[_LAST_FRAUD] = event_time
        if not record[_RUN_LENGTH]:
            record[_RUN_START] = event_time
        record[_RUN_START] = min(record[_RUN_START], event_time)
        record[_FIRST_FRAUD] = min(record[_FIRST_FRAUD], event_time)
        record[_LAST_FRAUD] = max(record[_LAST_FRAUD], event_time)
        record[_FRAUDS] += 1
        record[_FRAUDS_SENT] += is_sender
        record[_RUN_LENGTH] += 1
    else:
        is_first = record[COUNT] == record[_FRAUDS]
        record[_LAST_NORMAL] = event_time if is_first else max(record[_LAST_NORMAL], event_time)
        record[_RUN_LENGTH] = 0
    record[LAST_TIME] = time
    record[COUNT] += 1


@inline_kernel
def read_labels(record: Array, time: float, features: Array, column: int) -> int:
    fraud_count = record[_FRAUDS]
    for index in range(3):
        features[column + index] = record[_FRAUDS + index]
    label_counts = (record[_RUN_LENGTH], fraud_count, fraud_count, record[COUNT] - fraud_count)
    for index, count in enumerate(label_counts):
        features[column + 3 + index] = (
            (time - record[_RUN_START + index]) / DAY if count else np.nan
        )
    elapsed = max(time - record[LAST_TIME], 0.0)
    for index, half_life in enumerate(_HALF_LIVES):
        frauds = record[_RECENT_FRAUDS + index]
        features[column + 7 + index] = frauds * compute_decay(elapsed, half_life) if frauds else 0.0
        features[column + 10 + index] = frauds / record[_RECENT_LABELS + index]
    return column + 13


@inline_kernel
def update_graph_score(record: Array, time: float, score: float, is_probability: float) -> None:
    record[LAST_TIME], record[COUNT] = time, 1
    record[_SCORE], record[_IS_PROBABILITY] = score, is_probability


@inline_kernel
def read_graph_score(record: Array, features: Array, column: int) -> int:
    """The two sorts of score have different scales, so each has its own feature."""
    score = record[_SCORE] if record[COUNT] else np.nan
    features[column] = score if record[_IS_PROBABILITY] else np.nan
    features[column + 1] = np.nan if record[_IS_PROBABILITY] else score
    return column + 2
