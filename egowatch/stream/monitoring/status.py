"""The status of a store's service, read from the catalogue alone. Field names are public JSON."""

import time
from datetime import datetime, timedelta

from msgspec import Struct

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.cursors import ALERT_STAGE, get_completed_slice
from egowatch.snapshots.store.repositories.data_files import count_buffered_events
from egowatch.snapshots.store.repositories.drift import read_health_events
from egowatch.snapshots.store.repositories.heartbeat import get_live_heartbeat
from egowatch.snapshots.store.repositories.outboxes import count_unpublished
from egowatch.snapshots.store.repositories.partitions import read_positions
from egowatch.snapshots.store.repositories.spans import (
    count_spans_after,
    get_event_totals,
    get_last_span,
)
from egowatch.snapshots.store.repositories.training_jobs import DONE, FAILED, list_training_jobs
from egowatch.snapshots.times import EPOCH, get_slice_start
from egowatch.stream.monitoring.fields import FieldStatus, read_field_statuses
from egowatch.stream.training.registry import ModelRegistry

WATERMARK = "watermark"
"""The metadata key of the watermark, in microseconds."""

_COUNTERS = (
    "messages",
    "rejects",
    "filtered",
    "skipped",
    "alerts",
    "alerts_held_back",
    "gaps",
    "trainer_deaths",
)
_MAX_RECENT_ENTRIES = 5
_SECONDS_PREFIX = "seconds_"


class PartitionStatus(Struct, frozen=True):
    topic: str
    partition: int
    next_offset: int
    lag: int
    event_time: datetime | None
    idle: bool


class ModelStatus(Struct, frozen=True):
    detector: str
    version: int
    method: str
    age_seconds: float


class TrainingJobStatus(Struct, frozen=True):
    before: datetime
    state: str
    note: str
    seconds: float | None


class Status(Struct, frozen=True):
    """`lag` counts unread offsets at the service's last poll, and `waiting` the buffered events.

    `health` lists faults for an operator, and `drift` health events for an analyst.
    """

    running: bool
    address: str | None
    lag: int
    partitions: list[PartitionStatus]
    watermark: datetime | None
    closed_until: datetime | None
    unscored_spans: int
    waiting: int
    unpublished: dict[str, int]
    counts: dict[str, int]
    stage_seconds: dict[str, float]
    models: list[ModelStatus]
    fits: list[TrainingJobStatus]
    health: list[str]
    drift: list[str]
    fields: list[FieldStatus]


def get_store_status(store: Store) -> Status:
    slice_width, counters = store.get_settings().pipeline.slice, store.get_counters()
    last_span, heartbeat = get_last_span(store), get_live_heartbeat(store)
    partitions = _list_partitions(store)
    jobs = [
        TrainingJobStatus(get_slice_start(job.slice, slice_width), job.state, job.note, job.seconds)
        for job in list_training_jobs(store)[-_MAX_RECENT_ENTRIES:]
    ]
    return Status(
        running=bool(heartbeat),
        address=heartbeat["address"] if heartbeat else None,
        lag=sum(partition.lag for partition in partitions),
        partitions=partitions,
        watermark=_convert_time(store.get_metadata(WATERMARK)),
        closed_until=get_slice_start(last_span.last_slice + 1, slice_width) if last_span else None,
        unscored_spans=count_spans_after(store, get_completed_slice(store, ALERT_STAGE)),
        waiting=count_buffered_events(store),
        unpublished=count_unpublished(store),
        counts=get_event_totals(store) | {name: int(counters.get(name, 0)) for name in _COUNTERS},
        stage_seconds=get_stage_seconds(counters),
        models=[
            ModelStatus(model.detector, model.version, model.method, time.time() - model.created_at)
            for model in ModelRegistry(store).list_serving_records()
        ],
        fits=jobs,
        health=[*(heartbeat["outages"] if heartbeat else ()), *_describe_failure(jobs)],
        drift=[
            f"{get_slice_start(event.slice, slice_width):%Y-%m-%d %H:%M}: {event.message}"
            for event in read_health_events(store, _MAX_RECENT_ENTRIES)
        ],
        fields=read_field_statuses(store),
    )


def get_stage_seconds(counters: dict[str, float]) -> dict[str, float]:
    """Return each stage's total processing time."""
    names = (name for name in counters if name.startswith(_SECONDS_PREFIX))
    return {name.removeprefix(_SECONDS_PREFIX): counters[name] for name in names}


def _list_partitions(store: Store) -> list[PartitionStatus]:
    return [
        PartitionStatus(
            position.topic,
            position.partition,
            position.next_offset,
            position.lag,
            _convert_time(position.event_time),
            position.idle,
        )
        for position in read_positions(store).values()
        if position.end_offset is not None
    ]


def _convert_time(microseconds: int | None) -> datetime | None:
    return None if microseconds is None else EPOCH + timedelta(microseconds=microseconds)


def _describe_failure(jobs: list[TrainingJobStatus]) -> list[str]:
    finished = [job for job in jobs if job.state in (DONE, FAILED)]
    return [f"the last fit failed: {job.note}" for job in finished[-1:] if job.state == FAILED]
