import warnings
from typing import get_args

import numpy as np
import pytest
import torch

from egowatch.config.detector import BackboneName, DetectorSettings
from egowatch.evaluation.metrics import compute_metrics
from egowatch.models.baed import schedule
from egowatch.models.baed.generator import generate_similar_graphs
from egowatch.models.baed.training import BaedTrainer
from egowatch.models.detectors.graph.fitting import fit_supervised_model
from egowatch.models.detectors.graph.supervised import SupervisedNodeModel
from tests.models.baed.graphs import generate_examples, generate_random_graphs

pytestmark = pytest.mark.gpu
TRAIN_SET, TEST_SET = generate_examples(400), generate_examples(400, seed=1)


@pytest.mark.parametrize("backbone", get_args(BackboneName))
def test_training_is_deterministic_and_inference_matches_cpu(backbone):
    settings = DetectorSettings(backbone=backbone, pretrain=True, device="cuda")
    gpu_model = fit_supervised_model(TRAIN_SET, settings).model
    assert gpu_model.to_bytes() == fit_supervised_model(TRAIN_SET, settings).model.to_bytes()
    margins = gpu_model.baed.network.compute_margins(TEST_SET.graphs)
    assert compute_metrics(TEST_SET.labels, margins)["auroc"] > 0.98
    cpu_model = SupervisedNodeModel.from_bytes(gpu_model.to_bytes(), "cpu")
    graphs = generate_random_graphs(200)
    np.testing.assert_allclose(
        gpu_model.score_batch(graphs).score, cpu_model.score_batch(graphs).score, atol=1e-5
    )
    difference = np.abs(
        gpu_model.explain_batch(graphs).weight - cpu_model.explain_batch(graphs).weight
    )
    assert np.quantile(difference, 0.99) < 1e-4


@pytest.mark.parametrize(("previous_device", "device"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_warm_start_from_another_device(previous_device, device):
    previous_settings = DetectorSettings(device=previous_device)
    previous_model = fit_supervised_model(TRAIN_SET, previous_settings).model
    result = fit_supervised_model(TRAIN_SET, DetectorSettings(device=device), previous_model)
    assert result.summary["network"]["warm_start"]
    scores = result.model.score_batch(TEST_SET.graphs).score
    assert compute_metrics(TEST_SET.labels, scores)["auroc"] > 0.98


def test_generated_edge_count_matches_cpu():
    real_graphs = generate_random_graphs(100, max_size=30)

    def measure_mean_edge_count(device):
        generated, _ = generate_similar_graphs(
            real_graphs, 3000, DetectorSettings(device=device), 50
        )
        return np.diff(generated.edge_ptr).mean()

    assert measure_mean_edge_count("cuda") == pytest.approx(measure_mean_edge_count("cpu"), rel=0.1)


def test_synchronisation_count_does_not_grow_with_step_count(monkeypatch):
    def count_synchronisations(step_count):
        monkeypatch.setattr(schedule, "MIN_STEPS", step_count)
        monkeypatch.setattr(schedule, "MAX_STEPS", step_count)
        settings = DetectorSettings(device="cuda", pretrain=True)
        trainer = BaedTrainer(TRAIN_SET, np.arange(320, 400), settings, None)
        with warnings.catch_warnings(record=True) as recorded_warnings:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trainer.train_without_holdout(lambda progress: None)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return len(recorded_warnings)

    assert 0 < count_synchronisations(160) <= count_synchronisations(40) + 2


def test_scoring_recovers_from_out_of_memory_errors():
    network = fit_supervised_model(TRAIN_SET, DetectorSettings(device="cuda")).model.baed.network
    graphs = TEST_SET.graphs.take(np.arange(400_000) % 400)
    expected = network.compute_margins(graphs)
    torch.cuda.empty_cache()
    total_bytes = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 100e6) / total_bytes)
    initial_oom_count = torch.cuda.memory_stats()["num_ooms"]
    try:
        np.testing.assert_allclose(network.compute_margins(graphs), expected, atol=1e-4)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > initial_oom_count
