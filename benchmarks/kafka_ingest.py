"""JSON edges from a topic to durable snapshots, against plain Faust and Quix Streams consumers.

No measurement includes imports. The peers' timers start at their first message, and egowatch's
before it connects. The peers store nothing per event.
"""

import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from uv import find_uv_bin

from benchmarks.measurement import Measurement
from benchmarks.payment_producer import create_producer, send_payments
from egowatch.config.settings import load_settings
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.spans import get_event_totals
from egowatch.stream.kafka.admin import Admin
from egowatch.stream.kafka.connection import Connection
from egowatch.stream.service.lifecycle import run_service
from egowatch.stream.service.roles import ServiceContext, add_ingest_stages
from egowatch.stream.service.watermark_trigger import WatermarkTrigger
from tools.broker import Broker

PEER_DIRECTORY = Path(__file__).parent / "peers"
TOPIC = "egowatch.edges"
# Quix Streams pins older versions of egowatch's dependencies, so it runs in its own environment.
QUIX_REQUIREMENT = "quixstreams==3.28.1"
_EVENTS_PER_SECOND = 1000  # of event time
_EVENTS_PER_FLUSH = 50_000


def run_benchmark(
    event_count: int = 2_000_000, peer_event_count: int = 100_000
) -> list[Measurement]:
    with TemporaryDirectory() as directory, Broker(Path(directory, "broker")) as broker:
        _populate_topic(broker.bootstrap, event_count)
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            future = executor.submit(
                _measure_ingest_seconds, broker.bootstrap, Path(directory, "store"), event_count
            )
            rate = event_count / future.result()

        def measure_peer_rate(*command: str | Path) -> float:
            arguments = [*command, broker.bootstrap, TOPIC, str(peer_event_count)]
            stdout = subprocess.check_output(arguments, cwd=directory)
            return peer_event_count / float(stdout.split()[-1])

        faust_rate = measure_peer_rate(sys.executable, PEER_DIRECTORY / "faust_agent.py")
        uv_command = [find_uv_bin(), "run", "--quiet", "--isolated", "--no-project"]
        quix_rate = measure_peer_rate(
            *uv_command, "--with", QUIX_REQUIREMENT, "python", PEER_DIRECTORY / "quix_windows.py"
        )
    workload, unit = "Kafka JSON to durable snapshots", "edges per CPU-second"
    return [
        Measurement(workload, unit, rate, faust_rate, "Faust agent with a Record", "20x"),
        Measurement(workload, unit, rate, quix_rate, "Quix Streams, counting per window", "2x"),
    ]


def _populate_topic(bootstrap: str, event_count: int) -> None:
    with Admin(Connection(load_settings(bootstrap=bootstrap).kafka)) as admin:
        admin.create_topics([TOPIC], partition_count=3)
    producer, rng = create_producer(bootstrap), np.random.default_rng(0)
    for start in range(0, event_count, _EVENTS_PER_FLUSH):
        event_indices = np.arange(start, min(start + _EVENTS_PER_FLUSH, event_count))
        send_payments(producer, TOPIC, 1_700_000_000 + event_indices / _EVENTS_PER_SECOND, rng)
        producer.flush()


async def _add_snapshot_stages(service: ServiceContext) -> None:
    """Add the stages that ingest events and close slices, and none that score or alert."""
    await add_ingest_stages(service)
    trigger = WatermarkTrigger(
        service.store, service.settings, service.admin, service.stop_offsets, sys.maxsize
    )
    service.topology.add_stage("close", trigger.run_step, run_while_draining=False)
    service.completion_checks.append(lambda: trigger.is_finished)


def _measure_ingest_seconds(bootstrap: str, store_directory: Path, event_count: int) -> float:
    import faust.app  # noqa: F401  (Faust's lazy imports must precede the timer)

    options = {"bootstrap": bootstrap, "slice": "1m", "log_level": "warning"}
    start_time = time.process_time()
    run_service(
        str(store_directory), None, options, until_caught_up=True, roles=_add_snapshot_stages
    )
    cpu_seconds = time.process_time() - start_time
    with Store(store_directory) as store:
        assert get_event_totals(store)["edges"] == event_count
    return cpu_seconds
