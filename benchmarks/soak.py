"""Memory, disk use, time per slice and restart time over a long stream under --retention."""

import os
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import pyarrow as pa

from benchmarks.measurement import Measurement
from egowatch.config.settings import load_settings
from egowatch.snapshots.events import EDGE_SCHEMA, LABEL_SCHEMA, TIME_TYPE, Events
from egowatch.snapshots.graph_loader import GraphLoader
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.spans import get_last_span
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.maintenance.compaction import compact_store
from egowatch.stream.pipeline import Pipeline
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter

EDGES_PER_SLICE = 100_000
LABELS_PER_SLICE = 20
ACTIVE_ACCOUNT_COUNT = 10_000
NEW_ACCOUNTS_PER_SLICE = 1_000

_OPTIONS = {"slice": "1h", "segment": "4d", "retention": "12h", "disk_retention": "2d"}


def run_benchmark() -> list[Measurement]:
    slice_count = int(os.environ.get("EGOWATCH_SOAK_EVENTS", 50_000_000)) // EDGES_PER_SLICE
    settings = load_settings(_OPTIONS, dedupe_window="1h", device="cpu")
    memory_gb, disk_gb, slice_seconds, reload_seconds = [], [], [], []
    with TemporaryDirectory() as directory, Store(directory, create=True) as store:
        store.save_settings(settings)
        event_buffer = EventBuffer(store, settings.pipeline)
        snapshot_writer = SnapshotWriter(store, settings)
        pipeline = Pipeline(store, settings, live=False, wait_for_training=True)
        for slice_number in range(slice_count):
            event_buffer.add_events(_generate_slice(slice_number, settings.pipeline.slice))
            snapshot_writer.close_slices(slice_number + 1)
            pipeline.training_worker.run_step()
            start_time = time.process_time()
            pipeline.run_scoring_step()
            pipeline.alert_worker.run_step()
            slice_seconds.append(time.process_time() - start_time)
            pipeline.graph_loader.save_checkpoint_if_needed()
            compact_store(store, settings.pipeline)
            disk_gb.append(sum(path.stat().st_size for path in Path(directory).rglob("*")) / 1e9)
            memory_gb.append(psutil.Process().memory_info().rss / 1e9)
            if slice_number % 12 == 0:
                start_time = time.process_time()
                last_span = get_last_span(store)
                assert last_span
                GraphLoader(store, settings.pipeline).load_span(last_span)
                reload_seconds.append(time.process_time() - start_time)
    workload = f"soak of {slice_count * EDGES_PER_SLICE / 1e6:g}M events, last fifth"
    return [
        _compare_fifths(workload, "peak GB of memory", memory_gb, np.max),
        _compare_fifths(workload, "peak GB on disk", disk_gb, np.max),
        _compare_fifths(workload, "CPU s per slice", slice_seconds, np.median),
        _compare_fifths(workload, "CPU s to reload the graph", reload_seconds, np.median),
    ]


def _compare_fifths(
    workload: str, unit: str, samples: list[float], aggregate: Callable[[np.ndarray], Any]
) -> Measurement:
    """Compare the last fifth of `samples` with the second.

    In the first fifth, the retention windows are not full and no model has been trained on labels.
    """
    fifths = np.array_split(np.array(samples), 5)
    last_value, second_value = aggregate(fifths[4]), aggregate(fifths[1])
    return Measurement(workload, unit, last_value, second_value, "second fifth", "flat")


def _generate_slice(slice_number: int, slice_width: int) -> Events:
    """The range of active accounts advances each slice, so retention must evict ids too."""
    rng = np.random.default_rng(slice_number)
    first_account = slice_number * NEW_ACCOUNTS_PER_SLICE
    endpoints = first_account + rng.integers(ACTIVE_ACCOUNT_COUNT, size=(2, EDGES_PER_SLICE))
    src, dst = (pa.array(accounts).cast(pa.string()) for accounts in endpoints)
    time_offsets = rng.integers(slice_width, size=EDGES_PER_SLICE)
    timestamps = pa.array(slice_number * slice_width + time_offsets, TIME_TYPE)
    first_event = slice_number * EDGES_PER_SLICE
    event_ids = pa.array(first_event + np.arange(EDGES_PER_SLICE)).cast(pa.string())
    kinds = pa.nulls(EDGES_PER_SLICE, pa.string())
    edges = pa.table([src, dst, timestamps, kinds, event_ids], schema=EDGE_SCHEMA)
    edges = edges.append_column("num_amount", pa.array(rng.lognormal(size=EDGES_PER_SLICE)))
    label_columns = [
        src[:LABELS_PER_SLICE],
        timestamps[:LABELS_PER_SLICE],
        pa.array(np.arange(LABELS_PER_SLICE) < 2).cast(pa.int8()),
        timestamps[:LABELS_PER_SLICE],
        pa.nulls(LABELS_PER_SLICE, pa.string()),
    ]
    return Events(edges, labels=pa.table(label_columns, schema=LABEL_SCHEMA))
