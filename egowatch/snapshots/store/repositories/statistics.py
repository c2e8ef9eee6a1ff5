"""Counts and aggregates over spans, alerts and models, for the health page and the report."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.tables import alerts, models, spans
from egowatch.snapshots.store.catalogue.transaction import Reader

_FETCH_BATCH_SIZE = 500


class SpanTotals(NamedTuple):
    first_slice: int
    last_slice: int
    closed_at: float
    event_count: int  # edge and node events


@dataclass(frozen=True)
class SegmentTotals:
    segment: int
    first_slice: int
    last_slice: int
    event_count: int  # edge and node events


@dataclass(frozen=True)
class ModelAlertCounts:
    total: int = 0
    confirmed: int = 0
    dismissed: int = 0


def list_model_detectors(reader: Reader) -> list[str]:
    """Return the distinct detector names in the models table, ordered by their first model."""
    statement = sa.select(models.c.detector).group_by(models.c.detector)
    rows = reader.fetch_rows(statement.order_by(sa.func.min(models.c.version)))
    return [row.detector for row in rows]


def list_recent_span_totals(reader: Reader, limit: int) -> list[SpanTotals]:
    """Return the totals of the newest `limit` spans, oldest first."""
    columns = spans.c
    statement = sa.select(
        columns.first_slice, columns.last_slice, columns.closed_at, columns.edges + columns.nodes
    )
    rows = reader.fetch_rows(statement.order_by(columns.last_slice.desc()).limit(limit))
    return [SpanTotals(*row) for row in reversed(rows)]


def list_segment_totals(reader: Reader) -> list[SegmentTotals]:
    """Return the totals of every segment that has a span, oldest first."""
    columns = spans.c
    statement = sa.select(
        columns.segment,
        sa.func.min(columns.first_slice),
        sa.func.max(columns.last_slice),
        sa.func.sum(columns.edges + columns.nodes),
    )
    rows = reader.fetch_rows(statement.group_by(columns.segment).order_by(columns.segment))
    # PostgreSQL returns the sum of a BIGINT column as a decimal.
    return [
        SegmentTotals(segment, first_slice, last_slice, int(event_count))
        for segment, first_slice, last_slice, event_count in rows
    ]


def count_alerts_by_model(reader: Reader) -> dict[int, ModelAlertCounts]:
    """Return the counts by model version. A model without alerts has no entry."""
    group_columns = alerts.c["model_version", "verdict"]
    statement = sa.select(*group_columns, sa.func.count().label("alert_count"))
    verdict_counts = defaultdict[int, Counter[str | None]](Counter)
    for row in reader.fetch_rows(statement.group_by(*group_columns)):
        verdict_counts[row.model_version][row.verdict] = row.alert_count
    return {
        version: ModelAlertCounts(counts.total(), counts["confirmed"], counts["dismissed"])
        for version, counts in verdict_counts.items()
    }


def iterate_alert_subjects(reader: Reader, node_detector: str) -> Iterator[Sequence[Sequence[Any]]]:
    """Yield batches of each alert's detector, entity, slice, `explore` and payload.

    The payload identifies an event, so it is null for `node_detector`. Batches bound the number of
    Python objects in memory.
    """
    payload = sa.case((alerts.c.detector != node_detector, alerts.c.payload))
    statement = sa.select(*alerts.c["detector", "entity", "slice", "explore"], payload)
    with reader.open_connection() as connection:
        yield from connection.execute(statement).partitions(_FETCH_BATCH_SIZE)
