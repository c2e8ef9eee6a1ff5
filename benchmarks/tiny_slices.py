"""The fixed cost of a slice, on `bitcoin_otc` in one-hour slices.

A replay processes many slices as one span, so its fixed cost is the difference between an hourly
and a monthly run. In the live service each slice is a span, and incurs every stage's queries, files
and commits.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.measurement import Measurement
from benchmarks.real_streams import get_stream_directory
from benchmarks.subprocesses import run_egowatch
from egowatch.snapshots.store import Store
from egowatch.stream.gc_tuning import raise_gc_threshold
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.ingest.sources import open_source
from egowatch.stream.pipeline import Pipeline
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from egowatch.stream.training.registry import ModelRegistry

SPAN_COUNT = 200


def run_benchmark() -> list[Measurement]:
    stream_directory = get_stream_directory("bitcoin_otc")
    timestamps = pd.read_parquet(stream_directory / "edges.parquet").ts
    with TemporaryDirectory() as directory:
        model_directory, output_directory = Path(directory, "models"), Path(directory, "run")
        command = ("replay", stream_directory)
        run_egowatch(*command, "--out", model_directory, "--slice", "1h", "--label-delay", "7d")
        options = ("--out", output_directory, "--model", model_directory, "--no-train")
        hourly_result = run_egowatch(*command, *options, "--overwrite", "--slice", "1h")
        monthly_result = run_egowatch(*command, *options, "--overwrite", "--slice", "30d")
        span_measurements = _measure_single_slice_spans(
            stream_directory, model_directory, Path(directory, "live")
        )
    slice_count = timestamps.dt.floor("h").nunique()
    workload = f"replay of bitcoin_otc in {slice_count:,} one-hour slices"
    total_ms = hourly_result.cpu_seconds / slice_count * 1e3
    fixed_ms = (hourly_result.cpu_seconds - monthly_result.cpu_seconds) / slice_count * 1e3
    return [
        Measurement(workload, "ms of total cost per slice", total_ms),
        Measurement(workload, "ms of fixed cost per slice", fixed_ms, target="2"),
        *span_measurements,
    ]


@raise_gc_threshold()
def _measure_single_slice_spans(
    stream_directory: Path, model_directory: Path, store_directory: Path
) -> list[Measurement]:
    """Return the median time to close, score and alert on one slice, from the stream's midpoint."""
    with Store(model_directory) as model_store, Store(store_directory, create=True) as store:
        settings = model_store.get_settings({"device": "cpu"})
        ModelRegistry(store).import_models(ModelRegistry(model_store))
        event_buffer = EventBuffer(store, settings.pipeline)
        snapshot_writer = SnapshotWriter(store, settings)
        for events in open_source(stream_directory, settings.reading).read_batches():
            event_buffer.add_events(events)
        pipeline = Pipeline(store, settings, live=True, wait_for_training=False)
        slices, end_times = np.unique(store.files.read_slices("inbox_edges")["slice"]), []
        for slice_number in slices[len(slices) // 2 :][:SPAN_COUNT].tolist():
            while snapshot_writer.close_slices(slice_number + 1):
                pipeline.run_scoring_step()
                pipeline.alert_worker.run_step()
            end_times.append((time.process_time(), time.perf_counter()))
    cpu_ms, wall_ms = (1e3 * np.median(np.diff(end_times, axis=0), axis=0)).tolist()
    workload = "one tiny span through the snapshot writer, the scoring workers and the alert worker"
    return [Measurement(workload, "CPU-ms", cpu_ms), Measurement(workload, "ms", wall_ms)]
