"""Scoring transactions with a trained model: in bulk against Snap ML and XGBoost, and one by one.

Both sides start from a table in memory, compute every edge's features, score them with trees
trained on the stream's labels, and store nothing. egowatch also applies the labels and the graph
scores, and runs ADAEN.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import cast

import numpy as np
import pandas as pd

from benchmarks.measurement import Measurement, measure_cpu_seconds
from benchmarks.peers import snapml_trees
from benchmarks.real_streams import PAYMENT_OPTIONS, get_stream_directory
from benchmarks.replay import PEER_NAME
from benchmarks.subprocesses import run_egowatch
from egowatch import Scorer
from egowatch.models.detectors.tabular.model import EventModel
from egowatch.models.protocol import EventBatch
from egowatch.snapshots.behaviour_loader import BehaviourLoader
from egowatch.snapshots.features.behaviour.state import BehaviourState
from egowatch.snapshots.store import Store
from egowatch.stream.slicing.snapshot_writer import get_stream_position
from egowatch.stream.training.registry import ModelRegistry

STREAM_NAME = "handbook"
_REQUEST_COUNT = 5000
_PEER_WINDOW_SECONDS = 86_400


def run_benchmark(edge_count: int = 330_000) -> list[Measurement]:
    stream = pd.read_parquet(get_stream_directory(STREAM_NAME, "payments") / "edges.parquet")
    stream = stream.sort_values("ts", kind="stable")
    edges, requests = stream[:edge_count], stream[edge_count:][:_REQUEST_COUNT]
    with TemporaryDirectory() as directory:
        source, run = Path(directory, "edges.parquet"), Path(directory, "run")
        edges.to_parquet(source, index=False)
        options = (*PAYMENT_OPTIONS[STREAM_NAME], "--detector", "trees", "--device", "cpu")
        run_egowatch("replay", source, "--out", run, *options)
        return [measure_bulk_rate(run, edges), *measure_scorer(run, requests)]


def measure_bulk_rate(run: Path, edges: pd.DataFrame) -> Measurement:
    with Store(run) as store:
        registry, settings = ModelRegistry(store, "cpu"), store.get_settings().pipeline
        record = registry.get_serving_record("tabular")
        assert record
        model = cast(EventModel, registry.load_model(record.version))
        layout = model.behaviour_layout
        assert layout and model.is_calibrated
        position = get_stream_position(store, settings.slice)
        updates = BehaviourLoader(store, settings, layout).read_updates(position).updates

    def score_edges() -> None:
        features = BehaviourState(layout).apply_updates(updates)["edges"]
        model.score_batch(EventBatch("edges", updates.edges, features))

    score_edges()  # loads the kernels
    peer_edges = edges.drop(columns=["label", "event_id"], errors="ignore")
    peer_model = snapml_trees.fit_trees(peer_edges, edges["label"].to_numpy(), _PEER_WINDOW_SECONDS)
    score_with_peer = partial(
        snapml_trees.score_edges, peer_edges, _PEER_WINDOW_SECONDS, peer_model
    )
    return Measurement(
        f"features and scores in bulk, {STREAM_NAME}",
        "events per CPU-second",
        len(updates.edges) / measure_cpu_seconds(score_edges),
        len(edges) / measure_cpu_seconds(score_with_peer),
        PEER_NAME,
        "3x",
    )


def measure_scorer(
    run: Path, requests: pd.DataFrame, get_time: Callable[[], float] = time.perf_counter
) -> list[Measurement]:
    times = requests["ts"].dt.strftime("%Y-%m-%dT%H:%M:%SZ")
    events, latency_ms = requests.drop(columns="label").assign(ts=times).to_dict("records"), []
    with Scorer(run) as scorer:
        for event in events:
            start_time = get_time()
            reply = scorer.score_event(event)
            latency_ms.append(1000 * (get_time() - start_time))
            assert reply["probability"] is not None and reply["reasons"]
    workload = f"Scorer.score_event with reasons, {STREAM_NAME}"
    return [
        Measurement(workload, "ms, median", np.median(latency_ms)),
        Measurement(workload, "ms, p99", np.quantile(latency_ms, 0.99), target="under 1"),
    ]
