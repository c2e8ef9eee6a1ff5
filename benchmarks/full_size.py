"""Replay of T=1..4 with all training, on full-size generated stand-ins of Elliptic and DGraph."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measurement import Measurement
from benchmarks.subprocesses import run_egowatch
from benchmarks.synthetic_datasets import write_dgraph, write_elliptic

_DATASETS = (
    ("Elliptic", write_elliptic, "elliptic", "300", "3"),
    ("DGraph", write_dgraph, "dgraphfin.npz", "1,200", "6"),
)


def run_benchmark() -> list[Measurement]:
    measurements = []
    for dataset_name, write_dataset, source_name, target_seconds, target_gb in _DATASETS:
        with TemporaryDirectory() as directory:
            source_path = write_dataset(Path(directory, source_name))
            result = run_egowatch("replay", source_path, "--out", Path(directory, "run"))
        workload = f"replay with training, {dataset_name} stand-in"
        measurements += [
            Measurement(workload, "seconds", result.wall_seconds, target=target_seconds),
            Measurement(workload, "peak GB", result.peak_memory_gb, target=target_gb),
        ]
    return measurements
