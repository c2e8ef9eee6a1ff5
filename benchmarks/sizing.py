"""CPU time and memory per role, from JSON on Kafka to published alerts, on PostgreSQL and S3."""

from benchmarks.local_cluster import Worker, run_cluster, wait_until
from benchmarks.measurement import Measurement
from benchmarks.subprocesses import run_egowatch
from egowatch.snapshots.graph_loader import GraphLoader
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import FileKind
from egowatch.snapshots.store.repositories.spans import get_last_span
from egowatch.stream.monitoring.status import get_store_status

_ROLES = ("ingest", "graph", "tabular", "alert")
_MEASURED_FILE_KINDS: tuple[FileKind, ...] = ("edges", "nodes", "node_scores", "event_scores")


def run_benchmark(account_count: int = 50_000) -> list[Measurement]:
    with run_cluster(account_count) as cluster:
        run_egowatch("publish", cluster.stream_directory, "--bootstrap", cluster.bootstrap)
        with cluster.run_workers(*_ROLES) as (store, workers):
            start_up_seconds = _measure_start_up_seconds(workers)
            wait_until(lambda: _is_stream_processed(store), workers)
            cpu_seconds = {
                worker.role: worker.cpu_seconds - start_up_seconds[worker.role]
                for worker in workers
            }
            memory_gb = {worker.role: worker.resident_memory_gb for worker in workers}
            counts, last_span = get_store_status(store).counts, get_last_span(store)
            assert last_span
            graph = GraphLoader(store, store.get_settings().pipeline).load_span(last_span)
            score_count = sum(file.row_count for file in store.files.list_files("node_scores"))
            stored_bytes = sum(
                file.size_bytes
                for kind in _MEASURED_FILE_KINDS
                for file in store.files.list_files(kind)
            )
    event_count = counts["edges"] + counts["nodes"]
    stream_size = (
        f"{event_count / 1e6:.2f}M events, {score_count / 1e6:.2f}M scores, "
        f"{len(graph.ids):,} nodes"
    )
    return [
        *(
            Measurement(f"{role} worker", unit, value)
            for role in _ROLES
            for unit, value in (
                ("CPU s per 1M events", cpu_seconds[role] / event_count * 1e6),
                ("GB", memory_gb[role]),
            )
        ),
        Measurement(
            "graph worker", "CPU s per 1M scores", cpu_seconds["graph"] / score_count * 1e6
        ),
        Measurement(f"the graph of {stream_size}", "bytes per event", graph.nbytes / event_count),
        Measurement("snapshots and scores", "bytes per event", stored_bytes / event_count),
    ]


def _measure_start_up_seconds(workers: list[Worker]) -> dict[str, float]:
    """Wait for every worker to log `started`, and return its CPU time until then, by role."""
    cpu_seconds: dict[str, float] = {}

    def record_started_workers() -> bool:
        for worker in workers:
            if worker.role not in cpu_seconds and worker.find_last_log_record("started"):
                cpu_seconds[worker.role] = worker.cpu_seconds
        return len(cpu_seconds) == len(workers)

    wait_until(record_started_workers, workers)
    return cpu_seconds


def _is_stream_processed(store: Store) -> bool:
    """The last slice closes only after the input partitions have become idle."""
    status = get_store_status(store)
    event_times = [partition.event_time for partition in status.partitions if partition.event_time]
    is_closed = event_times and status.closed_until and status.closed_until > max(event_times)
    return bool(is_closed) and not (status.lag or status.unscored_spans)
