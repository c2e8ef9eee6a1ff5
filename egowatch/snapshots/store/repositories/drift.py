"""Drift windows with their metrics, and the health events that they raise."""

from collections.abc import Sequence
from typing import Any, Literal, TypeVar

import msgspec
import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.tables import drift_windows, health_events
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction

Record = TypeVar("Record", bound=msgspec.Struct)
HealthKind = Literal["score_drift", "feature_drift", "precision_drop"]


class HealthEvent(msgspec.Struct, frozen=True):
    slice: int
    kind: HealthKind
    subject: str
    message: str
    raised_at: float


class QuantileSummary(msgspec.Struct, frozen=True):
    """The distribution of a score or a feature in one window.

    `quantiles` are evenly spaced, and None where values are missing; text is summarised by its
    hash. `distance`, from 0 to 1, is to the most similar recent window, and above `limit` it is
    drift. `limit` is None until there are enough earlier windows.
    """

    quantiles: list[float | None]
    distance: float | None = None
    limit: float | None = None

    @property
    def exceeds_limit(self) -> bool:
        return self.limit is not None and (self.distance or 0) > self.limit


class DriftMetrics(msgspec.Struct, frozen=True):
    """`labelled` alerts received a label in the window, and `confirmed` an anomalous one."""

    scores: dict[str, QuantileSummary]
    features: dict[str, QuantileSummary]
    labelled: int
    confirmed: int
    precision_dropped: bool = False

    @property
    def precision(self) -> float | None:
        return self.confirmed / self.labelled if self.labelled else None


class DriftWindow(msgspec.Struct, frozen=True):
    """A range of slices in which no detector changes its model."""

    first_slice: int
    last_slice: int
    row_count: int
    model_versions: dict[str, int]


class MeasuredWindow(DriftWindow, frozen=True):
    metrics: DriftMetrics


def read_health_events(reader: Reader, limit: int | None = None) -> list[HealthEvent]:
    """Return the newest `limit` events, oldest first."""
    query = health_events.select().order_by(health_events.c.seq.desc()).limit(limit)
    return _fetch_records(reader, query, HealthEvent)[::-1]


def read_measured_windows(reader: Reader, limit: int | None = None) -> list[MeasuredWindow]:
    """Return the newest `limit` measured windows, oldest first."""
    query = drift_windows.select().where(drift_windows.c.metrics.is_not(None))
    query = query.order_by(drift_windows.c.last_slice.desc()).limit(limit)
    return _fetch_records(reader, query, MeasuredWindow)[::-1]


def read_unmeasured_windows(reader: Reader) -> list[DriftWindow]:
    query = drift_windows.select().where(drift_windows.c.metrics.is_(None))
    return _fetch_records(reader, query.order_by(drift_windows.c.last_slice), DriftWindow)


def insert_windows(commit: Transaction, windows: Sequence[DriftWindow]) -> None:
    commit.insert_missing(drift_windows, msgspec.to_builtins(windows))


def save_metrics(commit: Transaction, window: MeasuredWindow) -> None:
    update = drift_windows.update().filter_by(last_slice=window.last_slice)
    update = update.where(drift_windows.c.metrics.is_(None))
    commit.execute_fenced(update.values(metrics=msgspec.to_builtins(window.metrics)), "drift")


def insert_health_events(commit: Transaction, events: Sequence[HealthEvent]) -> None:
    if events:
        commit.execute(health_events.insert(), msgspec.to_builtins(events))


def _fetch_records(reader: Reader, query: sa.Select[Any], record: type[Record]) -> list[Record]:
    return [msgspec.convert(row, record, from_attributes=True) for row in reader.fetch_rows(query)]
