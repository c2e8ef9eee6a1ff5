"""CPU time of the alert stage: per alert of a large replay, per tiny slice and per live slice."""

import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import egowatch
from benchmarks.measurement import Measurement
from egowatch.config.detector_names import GRAPH_DETECTOR
from egowatch.config.settings import load_settings
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.training_jobs import (
    SUPERSEDED,
    cancel_pending_jobs,
    list_pending_jobs,
)
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.ingest.sources import open_source
from egowatch.stream.pipeline import Pipeline
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from egowatch.stream.synthetic import write_payments
from egowatch.stream.training.registry import ModelRegistry


@dataclass(frozen=True)
class _Scenario:
    """A generated stream and its settings. With `span_per_slice`, slices close one at a time."""

    account_count: int
    day_count: int
    options: dict[str, str]
    span_per_slice: bool = False


@dataclass(frozen=True)
class _StageTotals:
    cpu_seconds: float
    alert_count: float
    row_count: int
    slice_count: int


WARM_UP = _Scenario(2_000, 2, {})
LARGE_REPLAY = _Scenario(100_000, 15, {"alert_budget": "1000000/1d"})
TINY_SLICES = _Scenario(2_000, 75, {"slice": "1s"})
LIVE_SLICES = _Scenario(50_000, 12, {"alert_budget": "1/1d"}, span_per_slice=True)


def run_benchmark() -> list[Measurement]:
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        model_directory = directory / "models"
        write_payments(directory / "stream")
        egowatch.replay(directory / "stream", model_directory, detector="trees", segments=2)
        _run_scenario(WARM_UP, model_directory, directory / "warm_up")
        large = _run_scenario(LARGE_REPLAY, model_directory, directory / "large")
        tiny = _run_scenario(TINY_SLICES, model_directory, directory / "tiny")
        live = _run_scenario(LIVE_SLICES, model_directory, directory / "live")
    return [
        Measurement(
            f"alerts: {large.alert_count:,.0f}, explained",
            "CPU µs per alert",
            large.cpu_seconds * 1e6 / large.alert_count,
        ),
        Measurement(
            f"alerts: {tiny.slice_count:,} tiny slices",
            "CPU µs per slice",
            tiny.cpu_seconds * 1e6 / tiny.slice_count,
        ),
        Measurement(
            f"alerts: one slice of {live.row_count / live.slice_count:,.0f} rows",
            "CPU ms",
            live.cpu_seconds * 1e3 / live.slice_count,
        ),
    ]


def _run_scenario(scenario: _Scenario, model_directory: Path, directory: Path) -> _StageTotals:
    """Score a generated stream with the models in `model_directory`, and time the alert stage."""
    stream_directory = directory / "stream"
    write_payments(
        stream_directory, seed=1, accounts=scenario.account_count, days=scenario.day_count
    )
    # With a long segment, a drift window covers as many slices as it does in the live service.
    settings = load_settings(scenario.options, segment="3000d" if scenario.span_per_slice else None)
    with Store(directory / "run", create=True) as store, Store(model_directory) as model_store:
        pipeline = Pipeline(store, settings, live=False, wait_for_training=False)
        pipeline.registry.import_models(ModelRegistry(model_store))
        for events in open_source(stream_directory, settings.reading).read_batches():
            EventBuffer(store, settings.pipeline).add_events(events)
        snapshot_writer, cpu_seconds = SnapshotWriter(store, settings), 0.0
        end_slice = (snapshot_writer.get_last_buffered_slice() or 0) + 1
        close_count = scenario.day_count if scenario.span_per_slice else 1
        for before_slice in range(end_slice - close_count + 1, end_slice + 1):
            while snapshot_writer.close_slices(before_slice):
                _skip_training(store)
                while pipeline.run_scoring_step():
                    start_time = time.process_time()
                    pipeline.alert_worker.run_step()
                    cpu_seconds += time.process_time() - start_time
        scores = store.files.read_slices("node_scores", columns=["score"], detector=GRAPH_DETECTOR)
        alert_count = store.get_counters().get("alerts", 0)
        return _StageTotals(cpu_seconds, alert_count, len(scores), len(scores["slice"].unique()))


def _skip_training(store: Store) -> None:
    if list_pending_jobs(store):
        with store.commit() as commit:
            cancel_pending_jobs(commit, SUPERSEDED, "training is off")
