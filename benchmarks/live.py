"""Latency of the service at 10,000 events a second in one-second slices, while it retrains.

Payments are between random pairs of a million accounts, and one in a hundred is labelled.
The broker, the producer, the service and its trainer share the machine. A slice's latency ends
when a `read_committed` consumer receives its last alert.
"""

import json
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from confluent_kafka import Consumer, TopicPartition

from benchmarks.measurement import Measurement
from benchmarks.payment_producer import create_producer, send_payments
from egowatch.config.settings import load_settings
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.spans import list_spans
from egowatch.snapshots.store.repositories.training_jobs import list_pending_jobs
from egowatch.stream.kafka.admin import Admin
from egowatch.stream.kafka.connection import Connection
from egowatch.stream.monitoring.status import get_store_status
from tools.broker import Broker

_SEND_INTERVAL_SECONDS = 0.02
_ALLOWED_LATENESS_SECONDS = 0.1
_LABEL_TEMPLATE = b'{"id":"acct-%d","ts":%.3f,"label":%d}'
_OPTIONS = ["--slice=1s", "--segment=30s", "--alert-budget=20/1s", "--allowed-lateness=100ms"]


@dataclass
class _Observations:
    """Slices are one second wide, so a slice number is also a Unix time."""

    alert_time_by_slice: dict[int, float] = field(default_factory=dict)
    retraining_slices: set[int] = field(default_factory=set)
    backlog_seconds: list[float] = field(default_factory=list)


def run_benchmark(
    events_per_second: int = 10_000, slice_count: int = 200, timeout_seconds: int = 900
) -> list[Measurement]:
    """Run until `slice_count` slices have closed during training jobs after the first model's."""
    observations, stop_event = _Observations(), threading.Event()
    with TemporaryDirectory() as directory, Broker(Path(directory), quick_start=False) as broker:
        bootstrap, store_directory = broker.bootstrap, Path(directory, "store")
        with Admin(Connection(load_settings(bootstrap=bootstrap).kafka)) as admin:
            admin.create_topics(["egowatch.edges"], partition_count=3)
            admin.create_topics(["egowatch.labels", "egowatch.alerts"], partition_count=1)
        command = [sys.executable, "-m", "egowatch", "run", "--bootstrap", bootstrap]
        service = subprocess.Popen(
            [*command, "--store", store_directory, *_OPTIONS], stderr=subprocess.PIPE
        )
        threads = [
            threading.Thread(target=_send_events, args=(bootstrap, events_per_second, stop_event)),
            threading.Thread(target=_consume_alerts, args=(bootstrap, observations, stop_event)),
        ]
        try:
            assert service.stderr and b'"started"' in (line := service.stderr.readline()), line
            for thread in threads:
                thread.start()
            with Store(store_directory) as store:
                _poll_status(store, observations, slice_count, time.monotonic() + timeout_seconds)
                close_time_by_slice = {
                    slice_number: span.closed_at
                    for span in list_spans(store)
                    for slice_number in range(span.first_slice, span.last_slice + 1)
                }
        finally:
            stop_event.set()
            service.terminate()
            service.wait()
    return _summarise_latency(observations, close_time_by_slice, events_per_second)


def _summarise_latency(
    observations: _Observations, close_time_by_slice: dict[int, float], events_per_second: int
) -> list[Measurement]:
    slices = sorted(observations.retraining_slices & observations.alert_time_by_slice.keys())
    if not slices:
        sys.exit(f"the service never caught up with {events_per_second=} during a training job")
    alert_times = np.array([observations.alert_time_by_slice[number] for number in slices])
    ms_since_close = 1000 * (alert_times - [close_time_by_slice[number] for number in slices])
    ms_since_deadline = 1000 * (alert_times - np.array(slices) - 1 - _ALLOWED_LATENESS_SECONDS)
    workload = f"live, {events_per_second:,} events a second, {len(slices)} slices during retrains"
    return [
        Measurement(
            workload, "seconds of backlog, max", max(observations.backlog_seconds), target="bounded"
        ),
        Measurement(workload, "ms from close to alerts, median", float(np.median(ms_since_close))),
        Measurement(
            workload,
            "ms from close to alerts, p99",
            np.quantile(ms_since_close, 0.99),
            target="under 250",
        ),
        Measurement(
            workload,
            "ms from slice end plus allowed lateness to alerts, p99",
            np.quantile(ms_since_deadline, 0.99),
        ),
    ]


def _poll_status(
    store: Store, observations: _Observations, slice_count: int, deadline: float
) -> None:
    """Record the backlog each second, and the slices that close while a training job is pending."""
    is_steady, alert_times = False, observations.alert_time_by_slice
    while len(observations.retraining_slices) < slice_count and time.monotonic() < deadline:
        time.sleep(1 - time.time() % 1)
        status, now = get_store_status(store), time.time()
        lag_seconds = now - status.closed_until.timestamp() if status.closed_until else np.inf
        # The steady state begins once the slices that queued for the first model are processed.
        is_steady = is_steady or (bool(alert_times) and now - max(alert_times) < 3)
        if is_steady:
            observations.backlog_seconds.append(lag_seconds + status.unscored_spans)
            if list_pending_jobs(store):
                observations.retraining_slices.add(int(now) - 1)
    time.sleep(3)  # for the alerts of the last slices to arrive


def _send_events(bootstrap: str, events_per_second: int, stop_event: threading.Event) -> None:
    producer, rng = create_producer(bootstrap), np.random.default_rng(0)
    next_timestamp = time.time()
    while not stop_event.wait(_SEND_INTERVAL_SECONDS):
        event_count = int((time.time() - next_timestamp) * events_per_second)
        timestamps = next_timestamp + np.arange(event_count) / events_per_second
        payers = send_payments(producer, "egowatch.edges", timestamps, rng)
        for payer, ts in zip(payers[::100].tolist(), timestamps[::100].tolist(), strict=True):
            producer.produce("egowatch.labels", _LABEL_TEMPLATE % (payer, ts, payer % 10 == 0))
        next_timestamp += event_count / events_per_second
    producer.purge()


def _consume_alerts(
    bootstrap: str, observations: _Observations, stop_event: threading.Event
) -> None:
    options = {"group.id": "benchmark", "isolation.level": "read_committed"}
    consumer = Consumer({"bootstrap.servers": bootstrap, "enable.auto.commit": False, **options})
    consumer.assign([TopicPartition("egowatch.alerts", 0, 0)])
    while not stop_event.is_set():
        if (message := consumer.poll(0.1)) and not message.error():
            slice_start = datetime.fromisoformat(json.loads(message.value())["slice_start"])
            observations.alert_time_by_slice[int(slice_start.timestamp())] = time.time()
    consumer.close()
