"""Latency from the watermark passing a payment to its alert, inside a one-day slice.

The service continues a replay of the previous days, so it has a model. Payments are between random
pairs of a million accounts, and twenty a second are huge. The broker, the producer and the service
share the machine. The watermark is taken to pass a payment `--allowed-lateness` after its time, so
the figures include reading from Kafka.
"""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from confluent_kafka import Consumer, Producer, TopicPartition

from benchmarks.measurement import Measurement
from benchmarks.payment_producer import ACCOUNT_COUNT, create_producer, send_payments
from benchmarks.subprocesses import run_egowatch
from egowatch.config.settings import load_settings
from egowatch.stream.kafka.admin import Admin
from egowatch.stream.kafka.connection import Connection
from tools.broker import Broker

_SEND_INTERVAL_SECONDS = 0.05
_ALLOWED_LATENESS_SECONDS = 5
_WARM_UP_SECONDS = 30
_QUIET_SECONDS = 20
_HUGE_TEMPLATE = b'{"src":"huge-%d","dst":"acct-1","ts":%.3f,"amount":9000000}'


def run_benchmark(events_per_second: int = 10_000, seconds: int = 120) -> list[Measurement]:
    alert_times: dict[float, float] = {}
    stop_event = threading.Event()
    with TemporaryDirectory() as directory, start_service(Path(directory)) as bootstrap:
        consumer = threading.Thread(
            target=_consume_alerts, args=(bootstrap, alert_times, stop_event), daemon=True
        )
        consumer.start()
        producer = create_producer(bootstrap)
        sent_times = _send_events(producer, events_per_second, _WARM_UP_SECONDS + seconds)
        time.sleep(_QUIET_SECONDS)
        quiet_time = _send_huge_payment(producer, len(sent_times))
        producer.flush()
        time.sleep(2 * _QUIET_SECONDS)
        stop_event.set()
        consumer.join()
    # No later event moves the watermark past the last seconds of the stream.
    first, last = sent_times[0] + _WARM_UP_SECONDS, sent_times[-1] - _ALLOWED_LATENESS_SECONDS - 1
    measured = [sent for sent in sent_times if first <= sent <= last]
    delays = np.array([alert_times[sent] - sent for sent in measured if sent in alert_times])
    latency_ms = 1000 * (delays - _ALLOWED_LATENESS_SECONDS)
    workload = (
        f"event alerts at {events_per_second:,} events a second, "
        f"{len(delays):,} of {len(measured):,} huge payments"
    )
    return [
        Measurement(workload, "ms from the watermark to the alert, median", np.median(latency_ms)),
        Measurement(
            workload,
            "ms from the watermark to the alert, p99",
            np.quantile(latency_ms, 0.99),
            target="under 250",
        ),
        Measurement(
            "a huge payment on a quiet stream",
            "seconds to its alert",
            alert_times.get(quiet_time, np.inf) - quiet_time,
            target="under 20",
        ),
    ]


@contextmanager
def start_service(directory: Path) -> Iterator[str]:
    """Yield the address of a broker whose topics a service with a trained model consumes."""
    rng, event_count = np.random.default_rng(1), 30_000
    src, dst = np.char.add("acct-", rng.integers(ACCOUNT_COUNT, size=(2, event_count)).astype(str))
    times = time.time() - rng.uniform(60, 3 * 86_400, event_count)
    history = pd.DataFrame({"src": src, "dst": dst, "ts": times})
    history.assign(amount=rng.lognormal(3, 1, event_count)).to_parquet(directory / "edges.parquet")
    store = directory / "store"
    run_egowatch("replay", directory / "edges.parquet", "--out", store, "--alert-budget=100/1s")
    with Broker(directory, quick_start=False) as broker:
        with Admin(Connection(load_settings(bootstrap=broker.bootstrap).kafka)) as admin:
            admin.create_topics(["egowatch.edges"], partition_count=3)
            admin.create_topics(["egowatch.alerts"], partition_count=1)
        command = [sys.executable, "-m", "egowatch", "run", "--bootstrap", broker.bootstrap]
        with subprocess.Popen([*command, "--store", store], stderr=subprocess.PIPE) as service:
            try:
                assert service.stderr and b'"started"' in (line := service.stderr.readline()), line
                yield broker.bootstrap
            finally:
                service.terminate()


def _send_events(producer: Producer, events_per_second: int, seconds: int) -> list[float]:
    """Return the times of the huge payments."""
    rng, sent_times = np.random.default_rng(0), []
    next_timestamp = time.time()
    deadline = next_timestamp + seconds
    while next_timestamp < deadline:
        time.sleep(_SEND_INTERVAL_SECONDS)
        event_count = int((time.time() - next_timestamp) * events_per_second)
        timestamps = next_timestamp + np.arange(event_count) / events_per_second
        send_payments(producer, "egowatch.edges", timestamps, rng)
        next_timestamp += event_count / events_per_second
        sent_times.append(_send_huge_payment(producer, len(sent_times)))
    return sent_times


def _send_huge_payment(producer: Producer, index: int) -> float:
    timestamp = round(time.time(), 3)
    producer.produce("egowatch.edges", _HUGE_TEMPLATE % (index, timestamp))
    return timestamp


def _consume_alerts(
    bootstrap: str, alert_times: dict[float, float], stop_event: threading.Event
) -> None:
    """Record when each huge payment's alert arrives, by the payment's time."""
    options = {"group.id": "benchmark", "isolation.level": "read_committed"}
    consumer = Consumer({"bootstrap.servers": bootstrap, "enable.auto.commit": False, **options})
    consumer.assign([TopicPartition("egowatch.alerts", 0, 0)])
    while not stop_event.is_set():
        if (message := consumer.poll(0.1)) and not message.error():
            event = json.loads(message.value())["evidence"]["event"]
            if event and event["src"].startswith("huge-"):
                alert_times[round(datetime.fromisoformat(event["ts"]).timestamp(), 3)] = time.time()
    consumer.close()
