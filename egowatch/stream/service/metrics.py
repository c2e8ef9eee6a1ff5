"""Exports a store's status as Prometheus metrics."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from egowatch.snapshots.events import TABLES
from egowatch.snapshots.store import Store
from egowatch.stream.monitoring.status import Status, get_store_status

# Maps a key of `Status.counts` to the metric's name and description.
_COUNTER_METRICS = {
    "messages": ("messages", "Messages read from the input topics."),
    "rejects": ("rejects", "Records rejected."),
    "filtered": ("filtered_records", "Records removed by --where."),
    "late": ("late_events", "Events that arrived after their slice had closed."),
    "duplicates": ("duplicates", "Events dropped for a duplicate event_id."),
    "skipped": ("skipped_events", "Events skipped because the replay already covered them."),
    "alerts": ("alerts", "Alerts raised."),
    "alerts_held_back": ("alerts_held_back", "Alerts suppressed."),
    "gaps": ("gaps", "Partition offsets reset by --skip-lost-events."),
    "trainer_deaths": ("trainer_deaths", "Trainer processes that exited abnormally."),
}


class StoreCollector(Collector):
    """Reads every value from the store, so counters persist across restarts."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def collect(self) -> Iterator[Metric]:
        status = get_store_status(self._store)
        yield from _collect_counters(status)
        yield from _collect_progress_gauges(status)
        yield from _collect_model_gauges(status)


def _collect_counters(status: Status) -> Iterator[Metric]:
    for key, (name, description) in _COUNTER_METRICS.items():
        yield CounterMetricFamily(f"egowatch_{name}", description, status.counts[key])
    events = CounterMetricFamily("egowatch_events", "Events in closed slices.", labels=["table"])
    for table in TABLES:
        events.add_metric([table], status.counts[table])
    stages = CounterMetricFamily("egowatch_stage_seconds", "Processing time.", labels=["stage"])
    for stage, seconds in status.stage_seconds.items():
        stages.add_metric([stage], seconds)
    yield from (events, stages)


def _collect_progress_gauges(status: Status) -> Iterator[Metric]:
    lags = {(item.topic, str(item.partition)): item.lag for item in status.partitions}
    yield _build_gauge("lag", "Unread offsets.", lags, "topic", "partition")
    yield _build_timestamp_gauge(
        "watermark", "The event time that all partitions have passed.", status.watermark
    )
    yield _build_timestamp_gauge(
        "closed_until", "The end of the last closed slice.", status.closed_until
    )
    yield _build_gauge("waiting_events", "Events whose slice is open.", {(): status.waiting})
    yield _build_gauge(
        "unscored_spans", "Closed spans not yet fully processed.", {(): status.unscored_spans}
    )
    unpublished_counts = {(name,): count for name, count in status.unpublished.items()}
    yield _build_gauge("unpublished", "Entries not yet published.", unpublished_counts, "outbox")
    yield _build_gauge(
        "faults", "Outages and failed training jobs that status lists.", {(): len(status.health)}
    )


def _collect_model_gauges(status: Status) -> Iterator[Metric]:
    versions = {(model.detector,): model.version for model in status.models}
    ages = {(model.detector,): model.age_seconds for model in status.models}
    yield _build_gauge("model_version", "The version of the serving model.", versions, "detector")
    yield _build_gauge("model_age_seconds", "Time since the model was trained.", ages, "detector")


def _build_timestamp_gauge(name: str, description: str, timestamp: datetime | None) -> Metric:
    values = {(): timestamp.timestamp()} if timestamp else {}
    return _build_gauge(f"{name}_timestamp_seconds", description, values)


def _build_gauge(
    name: str, description: str, values: Mapping[Any, float], *label_names: str
) -> Metric:
    """Each key of `values` is a tuple of label values, in the order of `label_names`."""
    gauge = GaugeMetricFamily(f"egowatch_{name}", description, labels=label_names)
    for label_values, value in values.items():
        gauge.add_metric(label_values, value)
    return gauge
