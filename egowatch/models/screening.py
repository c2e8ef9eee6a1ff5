"""Finds the fields that must not be features: leaks, envelope metadata, clocks and unique ids."""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.field_meanings import (
    find_envelope_fields,
    is_clock_like,
    is_id_like,
    is_outcome_like,
)
from egowatch.snapshots.events import NUMBER_PREFIX, TEXT_PREFIX

_MAX_SAMPLE_ROWS = 20_000
_MIN_VALUE_COUNT = 20
_MIN_CONCORDANCE = 0.98  # below 1, since a clock and `ts` may order close events differently
_MIN_ORDERED_PAIR_FRACTION = 0.55  # a field with two values orders at most half of all pairs
_MAX_CLOCK_OFFSET = 2 * 86_400e6  # in microseconds
_MIN_EPOCH_TIME = 1e14  # 1973. Earlier times are steps, which ordinary numbers can be close to
_MIN_DISTINCT_FRACTION = 0.95
_MIN_CONSTANT_CLASS_ROWS = 10
_MAX_CHANCE_PROBABILITY = 1e-4
_LABEL_ERROR_RATE = 0.01  # of the smaller class, so that one corrected label does not hide a leak


class Cause(StrEnum):
    """Why a field is not a feature. The text is stored and shown."""

    OUTCOME_NAME = "it is named like a label"
    LEAK = "it gives the label away"
    ENVELOPE = "it is envelope metadata"
    CLOCK = "it is a clock or a counter that moves with time"
    UNIQUE_ID = "it is a unique id or free text"


class RowLabels(NamedTuple):
    """One way of assigning the known labels to a table's rows."""

    labels: NDArray[np.int8]  # 1, 0, or -1 for an unlabelled row
    subjects: NDArray[np.int64]  # equal for the rows that share one label, such as a node's


def list_field_columns(rows: pa.Table) -> list[str]:
    return [name for name in rows.column_names if name.startswith((NUMBER_PREFIX, TEXT_PREFIX))]


def screen_fields(rows: pa.Table) -> dict[str, Cause]:
    """Return the cause for each column of edges or nodes that is unusable whatever the labels."""
    names = {column: column.partition("_")[2] for column in list_field_columns(rows)}
    envelope_names = find_envelope_fields(names.values())
    if len(rows) > _MAX_SAMPLE_ROWS:
        rng = np.random.default_rng(0)
        rows = rows.take(np.sort(rng.choice(len(rows), _MAX_SAMPLE_ROWS, replace=False)))
    causes, all_times = {}, np.asarray(rows["ts"].cast(pa.int64()))
    for column, name in names.items():
        cells, times = rows[column].drop_null(), all_times[np.asarray(rows[column].is_valid())]
        if is_outcome_like(name):
            causes[column] = Cause.OUTCOME_NAME
        elif name in envelope_names:
            causes[column] = Cause.ENVELOPE
        elif len(cells) >= _MIN_VALUE_COUNT:
            screen = _screen_numbers if column.startswith(NUMBER_PREFIX) else _screen_text
            if cause := screen(name, cells, times):
                causes[column] = cause
    return causes


def find_leaks(rows: pa.Table, assignments: Iterable[RowLabels]) -> dict[str, Cause]:
    """Find the columns with one value, or none, throughout one class that the other never has."""
    causes = {}
    for labels, subjects in assignments:
        class_rows = [np.flatnonzero(labels == label) for label in (0, 1)]
        if not all(map(len, class_rows)):
            continue
        class_subjects = [np.unique(subjects[rows], return_inverse=True)[1] for rows in class_rows]
        counts = [int(indices.max()) + 1 for indices in class_subjects]
        arrangement_count = math.comb(sum(counts), min(*counts, 20))
        if arrangement_count * _MAX_CHANCE_PROBABILITY < 1:
            continue
        max_errors = int(_LABEL_ERROR_RATE * min(counts))
        for column in list_field_columns(rows):
            encoded = rows[column].combine_chunks().dictionary_encode(null_encoding="encode")
            codes = [np.asarray(encoded.indices)[indices] for indices in class_rows]
            for label in (0, 1):
                value = np.bincount(codes[label]).argmax()
                # An anomalous node also has ordinary events, so one different row marks a subject.
                marked_subjects = class_subjects[1 - label][codes[1 - label] != value]
                error_count = np.count_nonzero(codes[label] != value) + (
                    np.count_nonzero(codes[0] == value)
                    if label
                    else counts[1] - np.count_nonzero(np.bincount(marked_subjects))
                )
                if counts[label] >= _MIN_CONSTANT_CLASS_ROWS and error_count <= max_errors:
                    causes[column] = Cause.LEAK
    return causes


def _screen_numbers(name: str, cells: pa.ChunkedArray, times: NDArray[np.int64]) -> Cause | None:
    values = np.asarray(cells)
    if _is_epoch_time(values, times) or _is_monotonic(values, times, is_clock_like(name)):
        return Cause.CLOCK
    distinct_count = len(np.unique(values))
    if distinct_count < _MIN_DISTINCT_FRACTION * len(values) or (values % 1).any():
        return None
    # Large whole amounts are also distinct, but they span orders of magnitude.
    is_dense = np.ptp(values) < 2 * distinct_count
    median = np.median(np.abs(values))
    is_uniform_and_long = median > 1e11 and np.abs(values).max() < 3 * median
    return Cause.UNIQUE_ID if is_id_like(name) or is_dense or is_uniform_and_long else None


def _screen_text(name: str, cells: pa.ChunkedArray, times: NDArray[np.int64]) -> Cause | None:
    groups = pa.table({"value": cells, "time": times}).group_by("value", use_threads=False)
    ranges = groups.aggregate([("time", "min"), ("time", "max"), ("time", "count")])
    if len(ranges) >= _MIN_DISTINCT_FRACTION * len(cells):
        return Cause.CLOCK if is_clock_like(name) else Cause.UNIQUE_ID
    # The values of a date or a batch number follow one another and never recur.
    durations = np.asarray(pc.subtract(ranges["time_max"], ranges["time_min"]), np.float64)
    is_sequential = durations.sum() <= 1.05 * np.ptp(times)
    shares = np.asarray(ranges["time_count"]) / len(cells)
    is_varied = 1 - np.square(shares).sum() >= _MIN_ORDERED_PAIR_FRACTION
    has_own_times = pc.count_distinct(ranges["time_min"]).as_py() >= 0.9 * len(ranges)
    is_repeated = len(cells) >= 3 * len(ranges)
    is_clock = is_clock_like(name) or (is_varied and has_own_times and is_repeated)
    return Cause.CLOCK if is_sequential and is_clock else None


def _is_epoch_time(values: NDArray[np.float64], times: NDArray[np.int64]) -> bool:
    """Whether the values are close to their rows' `ts`, in s, ms, us or ns since 1970."""
    return bool(np.median(times) > _MIN_EPOCH_TIME) and any(
        np.median(np.abs(values.clip(-1e30, 1e30) * scale - times)) < _MAX_CLOCK_OFFSET
        for scale in (1e6, 1e3, 1, 1e-3)
    )


def _is_monotonic(
    values: NDArray[np.float64], times: NDArray[np.int64], has_clock_name: bool
) -> bool:
    """Whether random pairs of rows are ordered by value as by time, or all in reverse.

    Unless the field is named like a clock, it must order most pairs. So a flag that was switched on
    once is not a clock, but a day number is, even during the first day.
    """
    first, second = np.random.default_rng(0).integers(len(values), size=(2, 4000))
    is_timed = times[first] != times[second]
    first, second = first[is_timed], second[is_timed]
    is_ordered = values[first] != values[second]
    is_concordant = (values[first] > values[second]) == (times[first] > times[second])
    if not is_ordered.any():
        return has_clock_name and values.min() == values.max()
    concordance = is_concordant[is_ordered].mean()
    return bool(
        max(concordance, 1 - concordance) >= _MIN_CONCORDANCE
        and (has_clock_name or is_ordered.mean() >= _MIN_ORDERED_PAIR_FRACTION)
    )
