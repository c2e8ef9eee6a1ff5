"""Single-pass statistics of a source, and the slice width and alert budget that they suggest."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.units import Budget, Duration
from egowatch.snapshots.events import (
    ACTIVITY_TABLES,
    EXTRA_PREFIXES,
    TABLES,
    Events,
    TableName,
    concat_tables,
)

MAX_DISTINCT_VALUES = 100

_DAY = Duration.parse("1d")
_SHORT_WIDTHS = [Duration.parse(width) for width in ("1d", "6h", "1h", "10m", "1m", "10s", "1s")]
_LONG_WIDTHS = [Duration.parse(width) for width in ("7d", "14d", "30d")]
_MIN_SLICE_COUNT = 30
_MIN_EVENTS_PER_SLICE = 5
_ALERTS_PER_EVENT = 0.01
_MIN_ALERTS_PER_PERIOD = 5
_MAX_ALERTS_PER_DAY = 200
_TIME_SAMPLES_PER_BATCH = 4_096
_MAX_SAMPLE_CELLS = 4_000_000


@dataclass
class FieldProfile:
    non_null_count: int = 0
    min_value: float = np.inf
    max_value: float = -np.inf
    distinct_values: dict[str, None] = field(default_factory=dict)
    """An ordered set of strings, which stops growing once it exceeds `MAX_DISTINCT_VALUES`."""

    def add_values(self, cells: pa.ChunkedArray) -> None:
        self.non_null_count += len(cells) - cells.null_count
        if pa.types.is_floating(cells.type):
            extremes = pc.min_max(cells).as_py()
            self.min_value = min(self.min_value, extremes["min"])
            self.max_value = max(self.max_value, extremes["max"])
        elif len(self.distinct_values) <= MAX_DISTINCT_VALUES:
            unique_cells = cells.drop_null().unique()[: MAX_DISTINCT_VALUES + 1]
            self.distinct_values |= dict.fromkeys(unique_cells.to_pylist())


class SourceProfile:
    def __init__(self, batches: Iterable[Events]) -> None:
        self.row_counts: Counter[TableName] = Counter()
        self.label_counts: Counter[int | None] = Counter()
        self.field_profiles: dict[tuple[TableName, str], FieldProfile] = {}
        self.reject_counts: Counter[str] = Counter()
        self.first_reject_origins: dict[str, str] = {}
        """The origin of the first reject with each reason."""
        self.filtered_count = 0
        self._first_rows: dict[TableName, list[pa.Table]] = {name: [] for name in TABLES}
        samples = [np.empty(0, np.int64)]
        for events in batches:
            self._add_events(events)
            for table in ACTIVITY_TABLES:
                times = np.sort(events[table]["ts"].cast(pa.int64()).to_numpy())
                stride = len(times) // _TIME_SAMPLES_PER_BATCH + 1
                samples += [times[::stride].copy(), times[-1:].copy()]
        self.sampled_times = np.unique(np.concatenate(samples))
        """A sorted sample of the event times, which includes the earliest and the latest."""

    def get_first_events(self) -> Events:
        """Return a bounded number of each table's first rows."""
        tables = {name: concat_tables(rows) for name, rows in self._first_rows.items() if rows}
        return replace(Events(), **tables)

    def suggest_slice_width(self) -> Duration:
        """Return one day, unless that gives too few slices to train on or too few events in one."""
        target_count = min(_MIN_SLICE_COUNT, self._count_non_empty_slices(_SHORT_WIDTHS[-1]))
        width = next(
            width for width in _SHORT_WIDTHS if self._count_non_empty_slices(width) >= target_count
        )
        for longer_width in _LONG_WIDTHS:
            slice_count = self._count_non_empty_slices(longer_width)
            is_sparse = self._compute_events_per_slice(width) < _MIN_EVENTS_PER_SLICE
            # Times with a resolution of weeks gain nothing from narrower slices.
            is_coarse = slice_count == self._count_non_empty_slices(width)
            if (is_sparse or is_coarse) and slice_count >= _MIN_SLICE_COUNT:
                width = longer_width
        return width

    def suggest_budget(self, slice_width: int) -> Budget:
        period = Duration(max(slice_width, _DAY))
        alert_count = round(_ALERTS_PER_EVENT * self._compute_events_per_slice(period))
        max_alert_count = _MAX_ALERTS_PER_DAY * period // _DAY
        return Budget(max(_MIN_ALERTS_PER_PERIOD, min(alert_count, max_alert_count)), period)

    def _add_events(self, events: Events) -> None:
        self.filtered_count += events.filtered_count
        for table in TABLES:
            max_rows = _MAX_SAMPLE_CELLS // events[table].num_columns - self.row_counts[table]
            if max_rows > 0 and len(events[table]):
                self._first_rows[table].append(events[table][:max_rows])
            self.row_counts[table] += len(events[table])
            for name in events[table].column_names:
                if name.startswith(EXTRA_PREFIXES):
                    field_profile = self.field_profiles.setdefault((table, name), FieldProfile())
                    field_profile.add_values(events[table][name])
        for row in events.labels["label"].value_counts().to_pylist():
            self.label_counts[row["values"]] += row["counts"]
        reasons = events.rejects["reason"].to_pylist()
        self.reject_counts.update(reasons)
        for reason, origin in zip(reasons, events.rejects["origin"].to_pylist(), strict=True):
            self.first_reject_origins.setdefault(reason, origin)

    def _count_non_empty_slices(self, slice_width: int) -> int:
        return len(np.unique(self.sampled_times // slice_width))

    def _compute_events_per_slice(self, slice_width: int) -> float:
        event_count = sum(self.row_counts[table] for table in ACTIVITY_TABLES)
        return event_count / max(1, self._count_non_empty_slices(slice_width))
