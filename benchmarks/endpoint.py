"""Latency of `POST /v1/score` at a fixed request rate, while the service ingests and retrains.

The broker, the producer, the client and the service share the machine. Requests are sent on a
schedule, whether or not earlier ones have been answered, and are timed from when they were due.
"""

import asyncio
import gc
import multiprocessing
import time
from contextlib import suppress
from multiprocessing.synchronize import Event
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import urlopen

import numpy as np

from benchmarks.event_latency import start_service
from benchmarks.measurement import Measurement
from benchmarks.payment_producer import ACCOUNT_COUNT, create_producer, send_payments
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.heartbeat import get_live_heartbeat
from egowatch.snapshots.store.repositories.spans import get_last_span
from egowatch.snapshots.store.repositories.training_jobs import insert_job, list_training_jobs

_CONNECTION_COUNT = 32
_LOAD_TIMEOUT_SECONDS = 120
_WARM_UP_SECONDS = 10
_SEND_INTERVAL_SECONDS = 0.05
_BODY_TEMPLATE = b'{"src":"acct-%d","dst":"acct-%d","ts":%.3f,"amount":%.2f}'
_REQUEST_TEMPLATE = b"POST /v1/score HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%s"


def run_benchmark(
    requests_per_second: int = 1000, events_per_second: int = 1000, seconds: int = 30
) -> list[Measurement]:
    context = multiprocessing.get_context("spawn")
    stop_event = context.Event()
    with (
        TemporaryDirectory() as directory,
        start_service(Path(directory)) as bootstrap,
        Store(Path(directory, "store")) as store,
    ):
        producer = context.Process(
            target=_send_events, args=(bootstrap, events_per_second, stop_event), daemon=True
        )
        producer.start()
        while not (heartbeat := get_live_heartbeat(store)):
            time.sleep(0.1)
        port = urlsplit(heartbeat["address"]).port or 80
        _wait_until_ready(heartbeat["address"])
        gc.disable()  # a pause of the client would count as latency
        asyncio.run(_send_requests(port, requests_per_second, _WARM_UP_SECONDS))
        job_slice = _request_training(store)
        latency_ms = asyncio.run(_send_requests(port, requests_per_second, seconds))
        job = next(job for job in list_training_jobs(store) if job.slice == job_slice)
        stop_event.set()
        producer.join()
    workload = (
        f"POST /v1/score at {requests_per_second:,} requests a second, while ingesting"
        f" {events_per_second:,} events a second; the training job is then {job.state}"
    )
    return [
        Measurement(workload, "ms, median", np.median(latency_ms)),
        Measurement(workload, "ms, p99", np.quantile(latency_ms, 0.99), target="under 10"),
    ]


def _wait_until_ready(address: str) -> None:
    for _ in range(_LOAD_TIMEOUT_SECONDS):
        with suppress(HTTPError), urlopen(f"{address}/v1/ready"):
            return
        time.sleep(1)
    raise TimeoutError(f"the scorer has not loaded after {_LOAD_TIMEOUT_SECONDS} s")


def _request_training(store: Store) -> int:
    """Add a job, as the start of a segment would, and return its slice."""
    with store.commit() as commit:
        span = get_last_span(commit)
        assert span
        job_slice = max(span.last_slice, list_training_jobs(commit)[-1].slice + 1)
        insert_job(commit, job_slice, span.segment, starts_segment=True)
    return job_slice


def _send_events(bootstrap: str, events_per_second: int, stop_event: Event) -> None:
    producer, rng, next_timestamp = (
        create_producer(bootstrap),
        np.random.default_rng(0),
        time.time(),
    )
    while not stop_event.wait(_SEND_INTERVAL_SECONDS):
        event_count = int((time.time() - next_timestamp) * events_per_second)
        timestamps = next_timestamp + np.arange(event_count) / events_per_second
        send_payments(producer, "egowatch.edges", timestamps, rng)
        next_timestamp += event_count / events_per_second


async def _send_requests(port: int, requests_per_second: int, seconds: int) -> list[float]:
    """Return the latencies. An HTTP library would take as much CPU as the endpoint does."""
    rng, request_count = np.random.default_rng(), requests_per_second * seconds
    accounts = rng.integers(ACCOUNT_COUNT, size=(request_count, 2)).tolist()
    amounts, latency_ms = rng.lognormal(3, 1, request_count).tolist(), []
    start_time = time.time() + 0.2

    async def use_connection(first_index: int) -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index in range(first_index, request_count, _CONNECTION_COUNT):
            due_time = start_time + index / requests_per_second
            await asyncio.sleep(due_time - time.time())
            body = _BODY_TEMPLATE % (*accounts[index], due_time, amounts[index])
            writer.write(_REQUEST_TEMPLATE % (len(body), body))
            headers = await reader.readuntil(b"\r\n\r\n")
            length = int(headers.partition(b"Content-Length: ")[2].partition(b"\r")[0])
            reply = await reader.readexactly(length)
            latency_ms.append(1000 * (time.time() - due_time))
            assert b" 200 " in headers[:16] and b'"score":null' not in reply, reply
        writer.close()

    await asyncio.gather(*map(use_connection, range(_CONNECTION_COUNT)))
    return latency_ms
