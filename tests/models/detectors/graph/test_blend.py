import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egowatch.models.detectors.graph.blend import Blend, BlendCalibrator


def build_calibrator(labels, weights=None, prior_offset=0.0):
    weights = np.ones(len(labels)) if weights is None else weights
    return BlendCalibrator(np.asarray(labels, np.int8), weights, prior_offset)


@pytest.fixture
def ground_truth():
    """True log-odds, and labels sampled from them."""
    rng = np.random.default_rng(0)
    log_odds = rng.normal(-3, 2, 20_000).astype(np.float32)
    return log_odds, rng.random(20_000) < 1 / (1 + np.exp(-log_odds))


def test_calibration_recovers_true_log_odds(ground_truth):
    log_odds, labels = ground_truth
    blend = build_calibrator(labels).fit(None, 2 * log_odds + 4, 0.0)
    assert (blend.slope, blend.offset) == pytest.approx((0.5, -2), abs=0.06)


def test_sampling_weights_correct_for_subsampled_normal_labels(ground_truth):
    log_odds, labels = ground_truth
    is_sampled = labels | (np.arange(len(labels)) % 5 == 0)
    weights = np.where(labels, 1.0, 5.0)
    calibrator = build_calibrator(labels[is_sampled], weights[is_sampled], -np.log(5))
    blend = calibrator.fit(None, log_odds[is_sampled] + np.log(5), 0.0)
    probabilities = blend.compute_probabilities(None, log_odds + np.log(5))
    assert probabilities.mean() == pytest.approx(labels.mean(), 0.05)


def test_weight_of_better_model_grows_with_holdout_size(ground_truth):
    log_odds, labels = ground_truth
    noise = np.random.default_rng(1).permutation(log_odds)
    weight_by_size = {
        size: build_calibrator(labels[:size])
        .fit(log_odds[:size], noise[:size], None)
        .network_weight
        for size in (0, 40, 20_000)
    }
    assert weight_by_size[0] == 0.5 <= weight_by_size[40] < weight_by_size[20_000]
    assert weight_by_size[40] <= 0.65
    assert weight_by_size[20_000] == 0.7  # the maximum, so the trees stay in the blend


@given(st.lists(st.tuples(st.booleans(), *[st.floats(-1e4, 1e4, width=32)] * 2), max_size=30))
def test_calibration_is_strictly_increasing_for_any_holdout(rows):
    labels, network_margins, tree_margins = np.array(rows, np.float32).reshape(-1, 3).T
    blend = build_calibrator(labels).fit(network_margins, tree_margins, None)
    margins = np.linspace(-30, 30, 61, dtype=np.float32)
    probabilities = blend.compute_probabilities(margins, margins)
    assert (np.diff(probabilities) > 0).all()
    assert 0 < probabilities[0] < probabilities[-1] < 1


def test_extreme_margins_keep_their_order_in_float32():
    margins = np.array([-900, -200, -90, 17, 17.1, 40, 41, 200, 900], np.float32)
    assert (np.diff(Blend(0, 1, 0).compute_probabilities(None, margins)) > 0).all()


@pytest.mark.parametrize("label", [0, 1])
def test_single_class_holdout_keeps_prior_weight_and_slope(label):
    network_margins, tree_margins = (
        np.random.default_rng(0).normal(size=(2, 500)).astype(np.float32)
    )
    blend = build_calibrator([label] * 500).fit(network_margins, tree_margins - 3, None)
    assert (blend.network_weight, blend.slope) == pytest.approx((0.5, 1), abs=1e-3)


def test_stored_keys_match_file_format():
    blend = Blend(network_weight=0.3, slope=1.5, offset=-2.0)
    stored_values = {"share": 0.3, "slope": 1.5, "offset": -2.0}
    assert blend.to_dict() == stored_values
    assert Blend.from_dict(stored_values) == blend


def test_few_anomalies_still_calibrate_when_normal_labels_are_heavily_sampled():
    rng = np.random.default_rng(0)
    log_odds = rng.normal(-11, 2, 1_000_000)
    labels = rng.random(len(log_odds)) < 1 / (1 + np.exp(-log_odds))
    is_sampled = labels | (np.arange(len(labels)) % 1000 == 0)
    margins = (log_odds + np.log(1000) - 2).astype(np.float32)  # too low by 2
    weights = np.where(labels, 1.0, 1000.0)[is_sampled]
    calibrator = build_calibrator(labels[is_sampled], weights, -np.log(1000))
    probabilities = calibrator.fit(None, margins[is_sampled], 0.0).compute_probabilities(
        None, margins
    )
    assert probabilities.sum() == pytest.approx(labels.sum(), rel=0.3)
