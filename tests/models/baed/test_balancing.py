from typing import get_args

import numpy as np
import pytest

from egowatch.config.detector import AugmentName
from egowatch.models.baed.balancing import ClassBalancer
from egowatch.models.baed.curriculum import GENERATIVE_MODES

LABELS = (np.arange(1000) % 10 == 0).astype(np.int8)


@pytest.mark.parametrize("augment", get_args(AugmentName))
def test_all_modes_except_none_weight_classes_equally(augment):
    balancer = ClassBalancer(LABELS, 1.0 * (np.arange(1000) < 500), augment, 1)
    sample = balancer.sample_batch(2000, range(1000, 1100), np.random.default_rng(0))
    real_indices, generated_indices = np.split(
        sample.graph_indices, [2000 - sample.generated_count]
    )
    assert (real_indices < 500).all()
    assert (generated_indices >= 1000).all()
    real_anomaly_count = len(real_indices) - sample.normal_count
    assert LABELS[real_indices].tolist() == [0] * sample.normal_count + [1] * real_anomaly_count
    assert bool(sample.generated_count) == (augment in GENERATIVE_MODES)
    odds = balancer.anomaly_weight * (2000 - sample.normal_count) / sample.normal_count
    assert odds == pytest.approx(1 / 9 if augment == "none" else 1, rel=0.01)
    assert odds / np.exp(balancer.margin_offset) == pytest.approx(1 / 9, rel=0.01)


@pytest.mark.parametrize("augment", ["weights", "duplicate", "curriculum"])
@pytest.mark.parametrize(
    ("anomaly_interval", "strength", "expected_odds"),
    [(10, 0.5, 1 / 3), (10, 0, 1 / 9), (1000, 0, 0.02)],
)
def test_lower_strength_approaches_observed_odds_down_to_minimum(
    augment, anomaly_interval, strength, expected_odds
):
    labels = (np.arange(1000) % anomaly_interval == 0).astype(np.int8)
    balancer = ClassBalancer(labels, np.ones(1000), augment, strength)
    sample = balancer.sample_batch(200_000, range(1000, 1100), np.random.default_rng(0))
    odds = balancer.anomaly_weight * (200_000 - sample.normal_count) / sample.normal_count
    assert odds == pytest.approx(expected_odds, rel=0.01)
    observed_odds = 1 / (anomaly_interval - 1)
    assert odds / np.exp(balancer.margin_offset) == pytest.approx(observed_odds, rel=0.01)
    assert bool(sample.generated_count) == (augment == "curriculum" and strength > 0)


def test_no_graphs_are_generated_if_anomalies_are_majority():
    assert ClassBalancer(1 - LABELS, np.ones(1000), "curriculum", 1).generated_fraction == 0
