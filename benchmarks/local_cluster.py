"""Worker processes, with a Kafka broker, PostgreSQL and an S3 server on loopback."""

import json
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.subprocesses import run_egowatch
from egowatch.config.kafka import KafkaSettings
from egowatch.snapshots.store import Store
from egowatch.stream.kafka.admin import Admin
from egowatch.stream.kafka.connection import Connection
from egowatch.stream.synthetic import write_payments
from egowatch.stream.training.registry import ModelRegistry
from tools.broker import Broker
from tools.servers import ObjectStore, Postgres


@dataclass
class Worker:
    role: str
    process: subprocess.Popen[bytes]
    log_path: Path

    def find_last_log_record(self, message: str) -> dict[str, Any] | None:
        complete_lines = self.log_path.read_text().split("\n")[:-1]
        records = [json.loads(line) for line in complete_lines if line.startswith("{")]
        return next((record for record in reversed(records) if record["message"] == message), None)

    @property
    def cpu_seconds(self) -> float:
        return float(sum(psutil.Process(self.process.pid).cpu_times()[:2]))

    @property
    def resident_memory_gb(self) -> float:
        return float(psutil.Process(self.process.pid).memory_info().rss / 1e9)


@dataclass
class Cluster:
    directory: Path
    bootstrap: str
    object_store: ObjectStore
    postgres: Postgres

    @property
    def stream_directory(self) -> Path:
        """The generated payments that the workers process."""
        return self.directory / "stream"

    @property
    def model_directory(self) -> Path:
        """The output of a replay that trained models on a smaller generated stream."""
        return self.directory / "models"

    @contextmanager
    def run_workers(self, *roles: str) -> Iterator[tuple[Store, list[Worker]]]:
        """Yield a new store with the trained models, and one worker for each item of `roles`."""
        location, catalogue = self.object_store.build_store_url(), self.postgres.create_catalogue()
        options = ["--store", location, "--catalogue", catalogue, "--bootstrap", self.bootstrap]
        command = [sys.executable, "-m", "egowatch", "run", *options, "--device", "cpu"]
        with ExitStack() as exit_stack:
            store = exit_stack.enter_context(Store(location, catalogue, create=True))
            model_store = exit_stack.enter_context(Store(self.model_directory))
            ModelRegistry(store).import_models(ModelRegistry(model_store))
            workers = []
            for role in roles:
                log_path = self.directory / f"{uuid.uuid4().hex}.log"
                log_file = exit_stack.enter_context(log_path.open("w"))
                process = subprocess.Popen([*command, "--role", role], stderr=log_file)
                exit_stack.enter_context(process)
                exit_stack.callback(process.kill)
                workers.append(Worker(role, process, log_path))
            yield store, workers


@contextmanager
def run_cluster(account_count: int) -> Iterator[Cluster]:
    """Start the servers, generate a stream among `account_count` accounts, and train the models."""
    with (
        TemporaryDirectory() as directory,
        ObjectStore() as object_store,
        Postgres() as postgres,
        Broker(Path(directory, "broker")) as broker,
    ):
        cluster = Cluster(Path(directory), broker.bootstrap, object_store, postgres)
        with Admin(Connection(KafkaSettings(bootstrap=broker.bootstrap))) as admin:
            admin.create_topics(["egowatch.edges"], partition_count=3)
        write_payments(cluster.stream_directory, seed=1, accounts=account_count)
        training_stream = cluster.directory / "training_stream"
        write_payments(training_stream)
        run_egowatch("replay", training_stream, "--out", cluster.model_directory, "--segments", 2)
        yield cluster


def wait_until(condition: Callable[[], object], workers: list[Worker]) -> None:
    """Poll `condition`. If one of `workers` exits first, exit with its log."""
    while not condition():
        for worker in workers:
            if (exit_code := worker.process.poll()) is not None:
                log_text = worker.log_path.read_text()
                sys.exit(f"the {worker.role} worker exited with code {exit_code}:\n{log_text}")
        time.sleep(0.2)
