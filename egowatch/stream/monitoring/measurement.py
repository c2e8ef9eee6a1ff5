"""Computes the score quantiles, feature quantiles and alert precision of drift windows."""

from collections.abc import Iterator, Mapping

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.models.protocol import Subject
from egowatch.snapshots.events import ACTIVITY_TABLES, NUMBER_PREFIX, TEXT_PREFIX, concat_tables
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.labels import LABEL_COLUMNS, get_effective_labels
from egowatch.snapshots.slices import get_slice_numbers, select_slices
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import SCORE_KIND_BY_SUBJECT, FileKind
from egowatch.snapshots.store.repositories.alerts import find_alerted_entities
from egowatch.snapshots.store.repositories.drift import (
    DriftMetrics,
    DriftWindow,
    MeasuredWindow,
    QuantileSummary,
)

QUANTILE_COUNT = 21

_MIN_VALUES = 200
_MAX_SAMPLED_EVENTS = 4096
_MAX_READ_ROWS = 250_000
_SAMPLED_RANGE_COUNT = 12


def measure_windows(
    store: Store, windows: list[DriftWindow], subjects: Mapping[str, Subject], slice_width: int
) -> Iterator[MeasuredWindow]:
    """`subjects` gives each detector's subject by its name."""
    for group in _group_windows(windows):
        scores = {
            name: _read_group(store, SCORE_KIND_BY_SUBJECT[subject], group, ["score"], name)
            for name, subject in subjects.items()
        }
        events = {name: _read_group(store, name, group) for name in ACTIVITY_TABLES}
        label_counts = _count_labelled_alerts(store, group, slice_width)
        for window, (labelled, confirmed) in zip(group, label_counts, strict=True):
            bounds = (window.first_slice, window.last_slice)
            columns = {
                name: select_slices(table, *bounds)["score"] for name, table in scores.items()
            }
            by_detector = {
                name: _summarise_values(np.asarray(column.drop_null()))
                for name, column in columns.items()
                if len(column) - column.null_count >= _MIN_VALUES
            }
            by_feature = {
                f"{table_name}.{field}": _summarise_values(values)
                for table_name, table in events.items()
                for field, values in _sample_fields(select_slices(table, *bounds))
            }
            metrics = DriftMetrics(by_detector, by_feature, labelled, confirmed)
            yield MeasuredWindow(**msgspec.structs.asdict(window), metrics=metrics)


def _group_windows(windows: list[DriftWindow]) -> Iterator[list[DriftWindow]]:
    """Small windows are read together, since a read's fixed cost exceeds that of their rows."""
    start, row_count = 0, 0
    for index, window in enumerate(windows):
        row_count += window.row_count
        if row_count > _MAX_READ_ROWS and index > start:
            yield windows[start:index]
            start, row_count = index, window.row_count
    yield windows[start:]


def _read_group(
    store: Store,
    kind: FileKind,
    group: list[DriftWindow],
    columns: list[str] | None = None,
    detector: str = "",
) -> pa.Table:
    """A window above `_MAX_READ_ROWS` is alone in its group, and is sampled at even intervals."""
    first, last, row_count = group[0].first_slice, group[-1].last_slice, group[0].row_count
    slice_count = last - first + 1
    if row_count <= _MAX_READ_ROWS or slice_count <= _SAMPLED_RANGE_COUNT:
        return store.files.read_slices(kind, first, last, columns, detector=detector)
    length = max(slice_count * _MAX_READ_ROWS // row_count // _SAMPLED_RANGE_COUNT, 1)
    starts = (
        first + index * slice_count // _SAMPLED_RANGE_COUNT for index in range(_SAMPLED_RANGE_COUNT)
    )
    return concat_tables(
        store.files.read_slices(kind, start, start + length - 1, columns, detector=detector)
        for start in starts
    )


def _sample_fields(events: pa.Table) -> Iterator[tuple[str, Array]]:
    """Yield each field's name and values. Text is represented by a 16-bit hash."""
    if len(events) < _MIN_VALUES:
        return
    if len(events) > _MAX_SAMPLED_EVENTS:
        events = events.take(
            np.random.default_rng(0).integers(len(events), size=_MAX_SAMPLED_EVENTS)
        )
    for name in sorted(events.column_names):
        column = events[name]
        if column.null_count == len(column):
            continue
        if name.startswith(NUMBER_PREFIX):
            yield name.removeprefix(NUMBER_PREFIX), np.asarray(column)
        elif name.startswith(TEXT_PREFIX) or name == "kind":
            texts = IdIndex()
            codes = texts.intern_ids(column.drop_null())
            hashes = texts.get_hashes(codes) >> np.uint64(48)
            yield name.removeprefix(TEXT_PREFIX), np.append(hashes, [np.nan] * column.null_count)


def _summarise_values(values: Array) -> QuantileSummary:
    indices = (np.arange(QUANTILE_COUNT) * 2 + 1) * len(values) // (2 * QUANTILE_COUNT)
    quantiles = np.sort(values)[indices].tolist()
    return QuantileSummary(
        [float(f"{value:.6g}") if np.isfinite(value) else None for value in quantiles]
    )


def _count_labelled_alerts(
    store: Store, group: list[DriftWindow], slice_width: int
) -> list[list[int]]:
    """For each window, count the alerts that got a label in it, and those labelled anomalous."""
    counts, window_ends = (
        np.zeros((len(group), 2), np.int64),
        [window.last_slice for window in group],
    )
    labels = store.files.read_slices("labels", group[0].first_slice, window_ends[-1], LABEL_COLUMNS)
    if not len(labels):
        return list(counts.tolist())
    described = np.asarray(labels["ts"].cast(pa.int64())) // slice_width
    bounds = int(described.min()), int(described.max())
    if len(alerted := find_alerted_entities(store, labels["id"].unique(), *bounds)):
        labels = labels.append_column("described", [described]).join(
            alerted, ["id", "described"], ["entity", "slice"], "left semi", use_threads=False
        )
        # The window's index is appended to each id, so that labels replace each other only in it.
        window_indices = np.searchsorted(window_ends, get_slice_numbers(labels))
        ids = pc.binary_join_element_wise(
            labels["id"], pa.array(window_indices).cast(pa.string()), " "
        )
        labels = labels.drop_columns("id").append_column("id", ids)
        effective = get_effective_labels(labels, slice_width)
        window_indices = np.searchsorted(window_ends, effective["known_slice"])
        np.add.at(counts, (window_indices, 0), 1)
        np.add.at(counts, (window_indices, 1), np.asarray(effective["label"]))
    return list(counts.tolist())
