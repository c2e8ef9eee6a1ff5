"""Wall-clock time of interactive commands and short Python scripts, start-up included."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.measurement import Measurement
from benchmarks.subprocesses import run_egowatch, run_python

_ADAEN_SCRIPT = """
import numpy as np, egowatch
x = np.random.default_rng(0).normal(size=(10_000, 30))
egowatch.ADAEN(seed=0).fit(x).decision_function(x)
"""
_GRAPH_DETECTOR_SCRIPT = """
import torch, egowatch
from torch_geometric.data import Data
x, split_values = torch.randn(10_000, 30), torch.rand(10_000)
data = Data(x, torch.randint(10_000, (2, 40_000)), y=(x[:, 0] > 1.8).long())
train_mask, validation_mask = split_values < 0.7, split_values > 0.85
egowatch.GraphDetector(seed=0).fit(data, train_mask, validation_mask).decision_function(data)
"""


def run_benchmark() -> list[Measurement]:
    with TemporaryDirectory() as directory:
        output_directory = Path(directory, "run")
        # The kernel cache starts empty, so the first demo includes compilation.
        environment = {"NUMBA_CACHE_DIR": str(Path(directory, "kernels"))}
        first_demo_result, demo_result = (
            run_egowatch("demo", "--out", output_directory, "--overwrite", **environment)
            for _ in range(2)
        )
        alerts = map(json.loads, (output_directory / "alerts.jsonl").read_text().splitlines())
        alert_id = [alert["alert_id"] for alert in alerts if alert["detector"] == "graph"][-1]
        help_results = [run_egowatch("--help") for _ in range(5)]
        explain_result = run_egowatch(
            "explain", alert_id, "--store", output_directory, **environment
        )
        status_result = run_egowatch("status", "--store", output_directory)
        adaen_result = run_python("-c", _ADAEN_SCRIPT, **environment)
        graph_detector_result = run_python("-c", _GRAPH_DETECTOR_SCRIPT, **environment)
    return [
        Measurement(workload, "seconds", result.wall_seconds, target=target)
        for workload, result, target in (
            ("egowatch --help", min(help_results, key=lambda result: result.wall_seconds), "0.3"),
            ("egowatch demo, first run after installing", first_demo_result, ""),
            ("egowatch demo", demo_result, "60"),
            ("egowatch explain", explain_result, ""),
            ("egowatch status", status_result, ""),
            ("ADAEN, fit and score 10,000 x 30", adaen_result, ""),
            ("GraphDetector, 10,000 nodes", graph_detector_result, ""),
        )
    ]
