"""The records of events: their fields, and how one event reads and updates them.

Each function writes its features to `features` from index `column`, and returns the next index.
Times are microseconds, as floats.
"""

import math

import numpy as np

from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel

SECOND = 1e6
HOUR = 3600 * SECOND
DAY = 24 * HOUR
MAX_FEATURE = 1e30

# Every record starts with these two.
LAST_TIME, COUNT = 0, 1
_COUNT_1H, _COUNT_30D = 2, 3
GROUP_WIDTH = 4
_COUNT_5M, _COUNT_1D, _COUNT_7D, _FIRST_TIME, _COUNT_TODAY = range(4, 9)
_COUNTERPARTIES, _NEW_TODAY, _NEW_1D, _NEW_7D = range(9, 13)
_LAST_HOUR, _CLOCK_1D, _CLOCK_30D = 13, 14, 16  # each clock is a sum of cosines, then of sines
ENTITY_WIDTH = 18

# The fields for each numeric column follow.
_VALUE_COUNT, _LOG_MEAN, _LOG_VARIANCE = range(3)
GROUP_NUMBER_WIDTH = 3
_SUM, _MAX, _TOTAL_TODAY, _EXCESS_1D, _EXCESS_7D, _LAGS = range(3, 9)
_LAG_COUNT = 3
_LEVELS = _LAGS + _LAG_COUNT  # a weight and a mean for each of three half-lives
ENTITY_NUMBER_WIDTH = _LEVELS + 6

_MOVING_WINDOW = 64
"""A moving mean is the plain mean up to this many values, and then gives a new one this share."""
_MAX_EXCESS = 5.0  # so that one extreme value does not dominate the sum for months
_MAX_HALF_LIVES = 60.0  # avoids subnormal numbers, which are slow


@inline_kernel
def compute_decay(elapsed: float, half_life: float) -> float:
    half_lives = elapsed * (1 / half_life)
    return math.exp(-math.log(2.0) * half_lives) if half_lives < _MAX_HALF_LIVES else 0.0


@inline_kernel
def compute_signed_log(value: float) -> float:
    return math.copysign(math.log(1 + abs(value)), value)


@inline_kernel
def _divide(value: float, divisor: float) -> float:
    ratio = value / divisor
    return ratio if abs(ratio) < MAX_FEATURE else np.nan


Shares = tuple[float, float, float, float]


@inline_kernel
def compute_shares(stream_age: float) -> Shares:
    """Return the ratios of decayed counts at a steady rate, `stream_age` after the first event.

    They are those of 5 minutes, 1 hour and 1 day to 30 days, and that of 1 day to the plain count.
    """
    age = max(stream_age, 0.0) + SECOND
    long_window, day_window = _compute_window(age, 30 * DAY), _compute_window(age, DAY)
    return (
        _compute_window(age, HOUR / 12) / long_window,
        _compute_window(age, HOUR) / long_window,
        day_window / long_window,
        day_window / age,
    )


@inline_kernel
def compute_clock(time: float) -> tuple[float, float, float]:
    """Return the hour of day, and the cosine and the sine of its angle on a 24-hour clock."""
    fraction = (time - np.floor(time / DAY) * DAY) / DAY
    return 24 * fraction, math.cos(2 * math.pi * fraction), math.sin(2 * math.pi * fraction)


@inline_kernel
def _compute_window(age: float, half_life: float) -> float:
    return half_life / math.log(2.0) * (1 - compute_decay(age, half_life))


@inline_kernel
def _compute_burst(count: float, expected: float) -> float:
    """The variance is a Poisson count's, plus terms for rare events and for a varying rate."""
    return max(count - expected, 0.0) / math.sqrt(1 + expected + (expected / 2) ** 2)


@inline_kernel
def read_reverse(
    record: Array, time: float, values: Array, number_count: int, features: Array, column: int
) -> int:
    column = _read_activity(record, time, features, column)
    for index in range(number_count):
        start = ENTITY_WIDTH + index * ENTITY_NUMBER_WIDTH
        features[column + index] = _divide(values[index], record[start + _LAGS])
    return column + number_count


@inline_kernel
def update_group(
    record: Array, time: float, shares: Shares, logs: Array, features: Array, column: int
) -> int:
    column = _update_activity(record, time, shares, features, column)
    for index in range(len(logs)):
        number = record[GROUP_WIDTH + index * GROUP_NUMBER_WIDTH :]
        _update_moments(number, logs[index], features, column + 2 * index)
    return column + 2 * len(logs)


@inline_kernel
def update_entity(
    record: Array,
    time: float,
    clock: tuple[float, float, float],
    shares: Shares,
    values: Array,
    logs: Array,
    new_count: float,
    features: Array,
    column: int,
) -> int:
    """`clock` is the result of `compute_clock`.

    `new_count` is 1 for a new counterparty, otherwise 0, and negative if there are no pairs.
    """
    if not record[COUNT]:
        record[LAST_TIME] = record[_FIRST_TIME] = time
    time = max(time, record[LAST_TIME])
    elapsed, today = time - record[LAST_TIME], np.floor(time / DAY)
    decays = (
        compute_decay(elapsed, HOUR),
        compute_decay(elapsed, DAY),
        compute_decay(elapsed, 7 * DAY),
    )
    is_same_day = today == np.floor(record[LAST_TIME] / DAY)
    earlier_days = today - np.floor(record[_FIRST_TIME] / DAY)
    column = _update_activity(record, time, shares, features, column)
    long_count = record[_COUNT_30D] - 1
    for index, decay in enumerate((compute_decay(elapsed, HOUR / 12), decays[1], decays[2])):
        features[column + index] = count = record[_COUNT_5M + index] * decay
        record[_COUNT_5M + index] = count + 1
    features[column + 3] = (time - record[_FIRST_TIME]) / DAY
    features[column + 4] = record[_COUNT_TODAY] = record[_COUNT_TODAY] * is_same_day + 1
    features[column + 5] = _divide(record[COUNT] - record[_COUNT_TODAY], earlier_days)
    features[column + 6] = _compute_burst(features[column], shares[0] * long_count)
    features[column + 7] = _compute_burst(features[column + 1], shares[2] * long_count)
    column = _update_clock(
        record, clock, decays[1], compute_decay(elapsed, 30 * DAY), features, column + 8
    )
    if new_count >= 0:
        features[column] = record[_COUNTERPARTIES] = record[_COUNTERPARTIES] + new_count
        features[column + 1] = record[_NEW_TODAY] = record[_NEW_TODAY] * is_same_day + new_count
        features[column + 2] = _divide(record[_COUNTERPARTIES] - record[_NEW_TODAY], earlier_days)
        features[column + 3] = record[_NEW_1D] = record[_NEW_1D] * decays[1] + new_count
        features[column + 4] = record[_NEW_7D] = record[_NEW_7D] * decays[2] + new_count
        features[column + 5] = _compute_burst(record[_NEW_1D], shares[3] * record[_COUNTERPARTIES])
        column += 6
    for index in range(len(values)):
        number = record[ENTITY_WIDTH + index * ENTITY_NUMBER_WIDTH :]
        number[_TOTAL_TODAY] *= is_same_day
        column = _update_number(number, values[index], logs[index], decays, features, column)
    return column


@inline_kernel
def _read_activity(record: Array, time: float, features: Array, column: int) -> int:
    elapsed = max(time - record[LAST_TIME], 0.0) if record[COUNT] else np.nan
    features[column] = record[COUNT]
    features[column + 1] = elapsed / SECOND
    features[column + 2] = record[_COUNT_1H] * compute_decay(elapsed, HOUR)
    features[column + 3] = record[_COUNT_30D] * compute_decay(elapsed, 30 * DAY)
    return column + 4


@inline_kernel
def _update_activity(
    record: Array, time: float, shares: Shares, features: Array, column: int
) -> int:
    next_column = _read_activity(record, time, features, column)
    record[_COUNT_1H], record[_COUNT_30D] = features[column + 2] + 1, features[column + 3] + 1
    record[LAST_TIME] = max(time, record[LAST_TIME]) if record[COUNT] else time
    record[COUNT] += 1
    features[next_column] = _compute_burst(features[column + 2], shares[1] * features[column + 3])
    return next_column + 1


@inline_kernel
def _update_clock(
    record: Array,
    clock: tuple[float, float, float],
    day_decay: float,
    long_decay: float,
    features: Array,
    column: int,
) -> int:
    """The record's counts must already include the event."""
    features[column] = record[_LAST_HOUR] if record[COUNT] > 1 else np.nan
    record[_LAST_HOUR], similarity = clock[0], 0.0
    for index in range(2):
        value, earlier_sum = clock[1 + index], record[_CLOCK_30D + index] * long_decay
        similarity += value * earlier_sum
        record[_CLOCK_30D + index] = earlier_sum + value
        record[_CLOCK_1D + index] = record[_CLOCK_1D + index] * day_decay + value
        features[column + 1 + index] = record[_CLOCK_1D + index] / record[_COUNT_1D]
    features[column + 3] = similarity / record[_COUNT_30D]
    return column + 4


@inline_kernel
def _update_moments(number: Array, log: float, features: Array, column: int) -> None:
    """Write the z-score and the log ratio. The term added to the variance is a prior."""
    count, difference = number[_VALUE_COUNT], log - number[_LOG_MEAN]
    features[column] = features[column + 1] = np.nan
    if count:
        variance = number[_LOG_VARIANCE] + 1 / min(count, _MOVING_WINDOW)
        features[column], features[column + 1] = difference / math.sqrt(variance), difference
    if log == log:
        share = 1 / min(count + 1, _MOVING_WINDOW)
        number[_VALUE_COUNT] += 1
        number[_LOG_MEAN] += share * difference
        number[_LOG_VARIANCE] = (1 - share) * (number[_LOG_VARIANCE] + share * difference**2)


@inline_kernel
def _update_number(
    number: Array,
    value: float,
    log: float,
    decays: tuple[float, float, float],
    features: Array,
    column: int,
) -> int:
    count, is_present = number[_VALUE_COUNT], value == value
    _update_moments(number, log, features, column)
    z_score = features[column]
    features[column + 2] = mean = number[_SUM] / count
    features[column + 3] = _divide(value, mean)
    features[column + 4] = _divide(abs(value), number[_MAX])
    for lag in range(_LAG_COUNT):
        features[column + 5 + lag] = number[_LAGS + lag] if lag < count else np.nan
    if is_present:
        number[_SUM] += value
        number[_TOTAL_TODAY] += value
        number[_MAX] = max(number[_MAX], abs(value))
        for lag in range(_LAG_COUNT - 1, 0, -1):
            number[_LAGS + lag] = number[_LAGS + lag - 1]
        number[_LAGS] = value
    features[column + 8] = number[_TOTAL_TODAY]
    for index in range(3):
        weight, level = _LEVELS + 2 * index, _LEVELS + 2 * index + 1
        number[weight] = number[weight] * decays[index] + is_present
        if is_present:
            number[level] += (log - number[level]) / number[weight]
        features[column + 9 + index] = number[level] if number[_VALUE_COUNT] else np.nan
    excess = min(z_score - 1, _MAX_EXCESS) if z_score > 1 else 0.0
    features[column + 12] = number[_EXCESS_1D] * decays[1]
    features[column + 13] = number[_EXCESS_7D] * decays[2]
    number[_EXCESS_1D] = features[column + 12] + excess
    number[_EXCESS_7D] = features[column + 13] + excess
    return column + 14
