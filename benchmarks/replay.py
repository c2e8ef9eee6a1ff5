"""Files to snapshots, scores and alerts with trained models, against Snap ML and XGBoost."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow.parquet as pq

from benchmarks.measurement import Measurement, measure_cpu_seconds
from benchmarks.peers import snapml_trees
from benchmarks.real_streams import REPLAY_OPTIONS, get_stream_directory
from benchmarks.subprocesses import run_egowatch
from benchmarks.tiling import tile_stream
from egowatch.config.units import Duration

STREAM_NAMES = ("eth_phishing", "elliptic_shape")
PEER_NAME = "Snap ML + XGBoost"


def run_benchmark() -> list[Measurement]:
    return [measurement for name in STREAM_NAMES for measurement in _measure_stream(name)]


def _measure_stream(stream_name: str) -> list[Measurement]:
    stream_directory, options = get_stream_directory(stream_name), REPLAY_OPTIONS[stream_name]
    slice_seconds = int(Duration.parse(options[options.index("--slice") + 1]).seconds)
    peer_model = snapml_trees.train_model(stream_directory, slice_seconds)
    with TemporaryDirectory() as directory:
        model_directory, output_directory = Path(directory, "models"), Path(directory, "run")
        result = run_egowatch(
            "replay", stream_directory, "--out", model_directory, "--device", "cpu", *options
        )
        workload = f"replay with training, {stream_name}"
        measurements = [Measurement(workload, "seconds", result.wall_seconds, target="180")]
        tiled_directory = tile_stream(stream_directory, Path(directory, "tiled"), sequential=True)
        model_options = ("--model", model_directory, "--no-train", "--overwrite", "--device", "cpu")
        model_options += ("--max-future", "36500d")  # the later copies are dated in the future
        for source_name, source_directory, target in (
            (stream_name, stream_directory, ""),
            (f"{stream_name} x 10", tiled_directory, "2x"),
        ):
            edge_count = pq.read_metadata(source_directory / "edges.parquet").num_rows
            result = run_egowatch(
                "replay", source_directory, "--out", output_directory, *model_options
            )
            peer_seconds = measure_cpu_seconds(
                partial(snapml_trees.score_stream, source_directory, slice_seconds, peer_model)
            )
            workload = f"replay --no-train, {source_name}"
            rate, peer_rate = edge_count / result.cpu_seconds, edge_count / peer_seconds
            measurements += [
                Measurement(workload, "edges per CPU-second", rate, peer_rate, PEER_NAME, target),
                Measurement(workload, "seconds", result.wall_seconds),
            ]
    return measurements
