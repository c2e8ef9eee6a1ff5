"""Rates of ego-graph generation, network training and network scoring, on the CPU and on any GPU.

The graphs are the labelled ones of `elliptic_shape`. CPU rates are per CPU-second on one thread,
and GPU rates per wall-clock second.
"""

import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.measurement import Measurement
from benchmarks.real_streams import get_stream_directory
from egowatch.config.detector import DetectorSettings
from egowatch.models.baed.curriculum import sample_generation_requests
from egowatch.models.baed.diffusion import TIMESTEP_COUNT
from egowatch.models.baed.templates import Templates
from egowatch.models.baed.training import BaedTrainer
from egowatch.models.device import use_single_thread
from egowatch.models.examples import TrainingExamples
from egowatch.snapshots.graph import TemporalGraph
from egowatch.snapshots.ids import IdIndex

GRAPH_COUNT_BY_DEVICE = {"cpu": 10_000, "cuda": 200_000}
UNBATCHED_GRAPH_COUNT = 30

_GPU_TARGETS = {"generation": "20x", "training": "20x", "scoring": ""}


def run_benchmark() -> list[Measurement]:
    examples = _load_examples(get_stream_directory("elliptic_shape"))
    with use_single_thread():
        cpu_rates = _measure_rates(examples, "cpu")
        gpu_rates = _measure_rates(examples, "cuda") if torch.cuda.is_available() else {}
    unit = "graphs/CPU-s"
    measurements = [
        Measurement(
            "generation",
            unit,
            cpu_rates["generation"],
            cpu_rates["unbatched_generation"],
            "one graph at a time, 128 steps",
            "50x and 1,000",
        ),
        Measurement("network training, generation included", unit, cpu_rates["training"]),
        Measurement("network scoring", unit, cpu_rates["scoring"]),
    ]
    if gpu_rates:
        measurements += [
            Measurement(
                f"GPU {task}", "graphs/s", gpu_rates[task], cpu_rates[task], "one CPU core", target
            )
            for task, target in _GPU_TARGETS.items()
        ]
    return measurements


def _load_examples(stream_directory: Path) -> TrainingExamples:
    """Read the stream as one static graph. In `elliptic_shape`, no edge crosses a time step."""
    edges = pq.read_table(stream_directory / "edges.parquet")
    labels = pq.read_table(stream_directory / "labels.parquet")
    id_index = IdIndex()
    src, dst, nodes = (
        id_index.intern_ids(column.combine_chunks().cast(pa.string()))
        for column in (edges["src"], edges["dst"], labels["id"])
    )
    graph = TemporalGraph.from_static(None, np.stack([src, dst]))
    slices = np.zeros(len(nodes), np.int64)
    graphs = graph.extract(nodes, slices, graph.get_feature_keys(0))
    return TrainingExamples(graphs, labels["label"].to_numpy(), slices, np.ones(len(nodes), bool))


def _measure_rates(examples: TrainingExamples, device: str) -> dict[str, float]:
    """Return graphs per second on `device`, by task."""
    clock = time.process_time if device == "cpu" else time.perf_counter

    def measure_rate(graph_count: int, function: Callable[[], object]) -> float:
        start_time = clock()
        function()
        return graph_count / (clock() - start_time)

    # Warm-up on 1% of the examples, which loads the kernels.
    _create_trainer(examples, device, stride=100).train_without_holdout(_ignore_progress)
    trainer = _create_trainer(examples, device, stride=1)
    sampled_count = trainer.summary["steps"] * trainer.summary["batch"]
    training_rate = measure_rate(
        sampled_count, lambda: trainer.train_without_holdout(_ignore_progress)
    )
    network, generator = trainer.current_model.network, trainer.current_model.generator
    assert generator is not None
    scoring_rate = max(
        measure_rate(len(examples), lambda: network.compute_margins(examples.graphs))
        for _ in range(3)
    )

    templates = Templates(examples.graphs, np.flatnonzero(examples.labels), network.device)
    embeddings, rng = generator.embed_templates(templates), np.random.default_rng(0)

    def generate_graphs(graph_count: int, **options: int) -> object:
        weights = np.ones(len(templates))
        requests = sample_generation_requests("curriculum", weights, graph_count, rng)
        return generator.generate_graphs(templates, embeddings, requests, rng, **options)

    def generate_unbatched() -> None:
        for _ in range(UNBATCHED_GRAPH_COUNT):
            generate_graphs(1, reverse_step_count=TIMESTEP_COUNT)

    batched_count = GRAPH_COUNT_BY_DEVICE[device]
    return {
        "training": training_rate,
        "scoring": scoring_rate,
        "unbatched_generation": measure_rate(UNBATCHED_GRAPH_COUNT, generate_unbatched),
        "generation": measure_rate(batched_count, lambda: generate_graphs(batched_count)),
    }


def _create_trainer(examples: TrainingExamples, device: str, stride: int) -> BaedTrainer:
    """Return a trainer on every `stride`-th example, with an empty hold-out."""
    indices = np.arange(len(examples))[::stride]
    subset = TrainingExamples(
        examples.graphs.take(indices),
        examples.labels[::stride],
        examples.slices[::stride],
        examples.is_new[::stride],
    )
    return BaedTrainer(subset, indices[:0], DetectorSettings(device=device), None)


def _ignore_progress(progress: float) -> None:
    pass
