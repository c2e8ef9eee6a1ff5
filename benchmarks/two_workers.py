"""Two graph workers against one: their load balance, and the CPU time of a second graph copy."""

from collections import Counter
from dataclasses import dataclass

from benchmarks.local_cluster import Cluster, Worker, run_cluster, wait_until
from benchmarks.measurement import Measurement
from egowatch.config.detector_names import GRAPH_DETECTOR
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.cursors import SHARD_COUNT, get_completed_slice
from egowatch.snapshots.store.repositories.spans import get_last_span
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.ingest.sources import open_source
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter


@dataclass(frozen=True)
class _ScoringRun:
    """CPU seconds are summed over the workers, and only `total_seconds` includes start-up."""

    scoring_seconds: float
    total_seconds: float
    score_counts: list[int]  # by worker


def run_benchmark(account_count: int = 100_000) -> list[Measurement]:
    with run_cluster(account_count) as cluster:
        baseline_run = _score_stream(cluster, worker_count=1)
        sharded_run = _score_stream(cluster, worker_count=2)
    (score_count,) = baseline_run.score_counts
    assert sum(sharded_run.score_counts) == score_count
    workload = f"two graph workers, {score_count / 1e6:.1f}M scores"
    return [
        Measurement(
            workload,
            "% of scores by the busier worker",
            100 * max(sharded_run.score_counts) / score_count,
            target="about 50",
        ),
        Measurement(
            workload,
            "CPU seconds, start-up excluded",
            sharded_run.scoring_seconds,
            baseline_run.scoring_seconds,
            "one worker",
            "1.3x at most",
        ),
        Measurement(
            workload,
            "CPU seconds, start-up included",
            sharded_run.total_seconds,
            baseline_run.total_seconds,
            "one worker",
        ),
    ]


def _score_stream(cluster: Cluster, worker_count: int) -> _ScoringRun:
    with cluster.run_workers(*["graph"] * worker_count) as (store, workers):
        shards_per_worker = SHARD_COUNT // worker_count
        wait_until(
            lambda: all(len(_get_shards(worker)) == shards_per_worker for worker in workers),
            workers,
        )
        settings = store.get_settings()
        event_buffer = EventBuffer(store, settings.pipeline)
        for events in open_source(cluster.stream_directory, settings.reading).read_batches():
            event_buffer.add_events(events)
        start_up_seconds = sum(worker.cpu_seconds for worker in workers)
        SnapshotWriter(store, settings).flush_slices()
        last_span = get_last_span(store)
        assert last_span
        wait_until(
            lambda: get_completed_slice(store, GRAPH_DETECTOR) == last_span.last_slice, workers
        )
        total_seconds = sum(worker.cpu_seconds for worker in workers)
        score_counts = _count_scores_by_worker(store, workers)
        return _ScoringRun(total_seconds - start_up_seconds, total_seconds, score_counts)


def _get_shards(worker: Worker) -> list[int]:
    record = worker.find_last_log_record("assigned")
    return record["shards"] if record else []


def _count_scores_by_worker(store: Store, workers: list[Worker]) -> list[int]:
    """One worker commits a whole file, so the shard of its first node identifies the worker."""
    id_index, row_count_by_shard = IdIndex(), Counter[int]()
    for file in store.files.list_files("node_scores"):
        first_id = store.files.read_file(file, ["id"])["id"][:1]
        (shard,) = id_index.get_hashes(id_index.intern_ids(first_id)) % SHARD_COUNT
        row_count_by_shard[int(shard)] += file.row_count
    return [sum(row_count_by_shard[shard] for shard in _get_shards(worker)) for worker in workers]
