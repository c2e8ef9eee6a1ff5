import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from egowatch.config.detector import AugmentName, DetectorSettings
from egowatch.errors import EgowatchError
from egowatch.evaluation.metrics import compute_metrics
from egowatch.models.baed import schedule
from egowatch.models.baed.training import BaedTrainer
from egowatch.models.detectors.graph.fitting import fit_supervised_model
from egowatch.models.serialisation import serialise_model
from tests.models.baed.graphs import build_ego_graphs, generate_examples

TRAIN_SET, TEST_SET = generate_examples(400), generate_examples(400, seed=1)


def build_settings(**overrides):
    return DetectorSettings(device="cpu", **overrides)


def compute_auroc(scores):
    return compute_metrics(TEST_SET.labels, scores)["auroc"]


def compute_network_auroc(model, graphs=TEST_SET.graphs):
    return compute_auroc(model.baed.network.compute_margins(graphs))


@pytest.fixture(scope="module")
def training_result():
    return fit_supervised_model(TRAIN_SET, build_settings())


@pytest.fixture
def short_schedule(monkeypatch):
    monkeypatch.setattr(schedule, "MIN_STEPS", 40)
    monkeypatch.setattr(schedule, "MAX_STEPS", 40)


def test_scores_are_calibrated_and_rank_injected_anomalies(training_result):
    scores = training_result.model.score_batch(TEST_SET.graphs)
    assert compute_auroc(scores.score) > 0.98
    assert compute_auroc(scores.trees) > 0.98
    assert scores.score.dtype == np.float32
    assert scores.score.mean() == pytest.approx(TEST_SET.labels.mean(), abs=0.03)
    assert training_result.holdout_indices.tolist() == list(range(320, 400))
    holdout_labels = TRAIN_SET.labels[training_result.holdout_indices]
    assert compute_metrics(holdout_labels, training_result.holdout_scores)["auroc"] > 0.95
    network_summary = json.loads(json.dumps(training_result.summary, allow_nan=False))["network"]
    assert network_summary["loss"][-1] < network_summary["loss"][0]


def test_summary_has_public_keys(training_result):
    summary = training_result.summary
    assert summary.keys() == {"holdout", "blend", "network", "seconds"}
    assert summary["blend"].keys() == {"share", "slope", "offset"}
    assert summary["seconds"].keys() == {"trees", "network"}
    assert summary["network"].keys() == {
        "warm_start",
        "steps",
        "batch",
        "generated",
        "loss",
        "holdout_loss",
        "pretrain_loss",
        "denoiser_loss",
        "refit_loss",
    }


@pytest.mark.usefixtures("short_schedule")
class TestShortSchedule:
    @pytest.mark.parametrize(
        "overrides",
        [{"augment": augment} for augment in get_args(AugmentName)[:-1]]
        + [{"backbone": name, "pretrain": True} for name in ("gcn", "bwgnn", "bernnet")],
        ids=lambda overrides: next(iter(overrides.values())),
    )
    def test_every_augment_mode_and_backbone_learns(self, overrides):
        result = fit_supervised_model(TRAIN_SET, build_settings(detector="baed", **overrides))
        assert result.model.blend.network_weight == 1
        assert compute_network_auroc(result.model) > 0.93
        if overrides.get("pretrain"):
            loss_curve = result.summary["network"]["pretrain_loss"]
            assert loss_curve[-1] < loss_curve[0]

    def test_model_depends_on_seed_but_not_on_threads_or_global_rng(self):
        def fit_and_serialise(seed, thread_count):
            torch.set_num_threads(thread_count)
            settings = build_settings(seed=seed, pretrain=True)
            return fit_supervised_model(TRAIN_SET, settings).model.to_bytes()

        def get_global_rng_states():
            return torch.get_rng_state().tolist(), np.random.get_state()[1:3], random.getstate()

        initial_thread_count, initial_states = torch.get_num_threads(), get_global_rng_states()
        try:
            expected_bytes = fit_and_serialise(0, 1)
            np.testing.assert_equal(get_global_rng_states(), initial_states)
            torch.manual_seed(99)
            with ThreadPoolExecutor(2) as pool:
                same_seed_bytes, other_seed_bytes = pool.map(fit_and_serialise, [0, 1], [3, 2])
        finally:
            torch.set_num_threads(initial_thread_count)
        assert expected_bytes == same_seed_bytes != other_seed_bytes

    def test_holdout_labels_affect_network_only_in_refit(self):
        flipped_labels = np.r_[TRAIN_SET.labels[:320], 1 - TRAIN_SET.labels[320:]]
        baed_trainers = [
            BaedTrainer(examples, np.arange(320, 400), build_settings(), None)
            for examples in (TRAIN_SET, replace(TRAIN_SET, labels=flipped_labels))
        ]

        def count_distinct_models():
            return len(
                {
                    serialise_model(baed_trainer.current_model.to_tensors(), {})
                    for baed_trainer in baed_trainers
                }
            )

        for baed_trainer in baed_trainers:
            baed_trainer.train_without_holdout(lambda progress: None)
        assert count_distinct_models() == 1
        for baed_trainer in baed_trainers:
            baed_trainer.refit_with_holdout(lambda progress: None)
        assert count_distinct_models() == 2

    def test_warm_start_matches_features_by_key(self, training_result):
        def reorder_features(graphs):
            features = np.c_[graphs.features[:, 2], graphs.features[:, 1], graphs.features[:, 0]]
            return replace(graphs, feature_keys=("new", "b", "a"), features=features)

        previous_model = training_result.model
        previous_bytes = previous_model.to_bytes()
        examples = replace(
            TRAIN_SET, graphs=reorder_features(TRAIN_SET.graphs), is_new=np.zeros(400, bool)
        )
        baed_trainer = BaedTrainer(
            examples, np.zeros(0, int), build_settings(), previous_model.baed
        )
        assert (
            compute_auroc(baed_trainer.network.compute_margins(reorder_features(TEST_SET.graphs)))
            > 0.98
        )
        result = fit_supervised_model(examples, build_settings(), previous_model)
        assert result.summary["network"]["warm_start"]
        assert len(result.holdout_indices) == len(result.holdout_scores) == 0
        assert previous_model.to_bytes() == previous_bytes
        for supervised_model in (previous_model, result.model):
            for graphs in (TEST_SET.graphs, reorder_features(TEST_SET.graphs)):
                assert compute_auroc(supervised_model.score_batch(graphs).score) > 0.98

    @pytest.mark.parametrize(("backbone", "feature_keys"), [("gcn", "abc"), ("sage", "xyz")])
    def test_incompatible_previous_network_is_ignored(
        self, training_result, backbone, feature_keys
    ):
        graphs = replace(TRAIN_SET.graphs, feature_keys=tuple(feature_keys))
        examples, settings = replace(TRAIN_SET, graphs=graphs), build_settings(backbone=backbone)
        result = fit_supervised_model(examples, settings, training_result.model)
        assert not result.summary["network"]["warm_start"]
        assert compute_network_auroc(result.model) > 0.93

    def test_training_is_robust_to_missing_constant_and_extreme_features(self):
        def distort_features(graphs):
            a, b, c = graphs.features.T
            columns = [a * 1e25, b * 1e-20, np.where(c > 0, np.nan, c), c * 0 + 7, c * np.nan]
            return replace(
                graphs, feature_keys=tuple("abcde"), features=np.float32(columns).T.copy()
            )

        examples = replace(TRAIN_SET, graphs=distort_features(TRAIN_SET.graphs))
        supervised_model = fit_supervised_model(examples, build_settings()).model
        test_graphs = distort_features(TEST_SET.graphs)
        assert compute_network_auroc(supervised_model, test_graphs) > 0.95
        assert np.isfinite(supervised_model.explain_batch(test_graphs).weight).all()

    def test_training_on_two_isolated_nodes_succeeds(self):
        graphs = build_ego_graphs([[], []])
        examples = replace(generate_examples(2), graphs=graphs, labels=np.int8([0, 1]))
        progress_values = []
        result = fit_supervised_model(
            examples, build_settings(pretrain=True), None, progress_values.append
        )
        scores = result.model.score_batch(graphs)
        assert scores.score[0] < scores.score[1]
        assert progress_values == sorted(progress_values)
        assert progress_values[-1] == 1

    def test_divergence_raises_error(self, monkeypatch):
        monkeypatch.setattr("egowatch.models.baed.training.LEARNING_RATE", 1e12)
        with pytest.raises(EgowatchError, match="diverged"):
            fit_supervised_model(TRAIN_SET, build_settings())

    def test_single_class_raises_error(self):
        with pytest.raises(EgowatchError, match="0 anomalous"):
            fit_supervised_model(replace(TRAIN_SET, labels=TRAIN_SET.labels * 0), build_settings())
