from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch

from egowatch.errors import EgowatchError
from egowatch.evaluation.metrics import compute_metrics
from egowatch.models.static import GraphDetector

NODE_COUNT = 600
TRAIN_MASK, VALIDATION_MASK, TEST_MASK = (
    np.isin(np.arange(NODE_COUNT) % 6, remainders) for remainders in ((0, 1, 2), 3, (4, 5))
)


def build_data(**overrides):
    """Build a graph whose anomalies have a high first feature and a high out-degree."""
    rng = np.random.default_rng(0)
    y = (rng.random(NODE_COUNT) < 0.15).astype(int)
    x = rng.normal(size=(NODE_COUNT, 3)) + np.outer(y, [4, 0, 0])
    source = np.repeat(np.arange(NODE_COUNT), 1 + 3 * y)
    edge_index = np.stack([source, rng.integers(NODE_COUNT, size=len(source))])
    return SimpleNamespace(**{"x": x, "edge_index": edge_index, "y": y} | overrides)


def test_labels_outside_masks_are_not_read():
    data = build_data()
    tensors = SimpleNamespace(**{name: torch.tensor(value) for name, value in vars(data).items()})
    detector = GraphDetector(device="cpu").fit(
        tensors, torch.tensor(TRAIN_MASK), torch.tensor(VALIDATION_MASK)
    )
    masked_data = build_data(y=np.where(TEST_MASK, np.nan, data.y))
    with torch.inference_mode():
        masked_detector = GraphDetector(device="cpu").fit(masked_data, TRAIN_MASK, VALIDATION_MASK)
    assert detector.detector_.to_bytes() == masked_detector.detector_.to_bytes()
    assert detector.summary_["holdout"] == VALIDATION_MASK.sum()
    scores = detector.decision_function(build_data(y=None))
    assert scores.shape == (NODE_COUNT,)
    assert compute_metrics(data.y[TEST_MASK], scores[TEST_MASK])["auroc"] > 0.98


@pytest.mark.parametrize("overrides", [{"x": None}, {"edge_index": np.zeros((2, 0), int)}])
def test_graph_without_features_or_without_edges_is_learned(overrides):
    data = build_data(**overrides)
    scores = GraphDetector(detector="trees").fit(data, TRAIN_MASK).decision_function(data)
    assert compute_metrics(data.y[TEST_MASK], scores[TEST_MASK])["auroc"] > 0.95


@pytest.mark.parametrize(
    ("data", "train_mask", "expected_message"),
    [
        (build_data(), np.flatnonzero(TRAIN_MASK), "train_mask must be 600 booleans"),
        (build_data(y=np.full(NODE_COUNT, 2)), TRAIN_MASK, "not 2"),
        (build_data(y=np.zeros(NODE_COUNT)), TRAIN_MASK, "both classes"),
        (build_data(), TRAIN_MASK & False, "both classes"),
        (build_data(x=np.full((NODE_COUNT, 1), "a")), TRAIN_MASK, "cannot read x as numbers"),
        (build_data(edge_index=np.zeros((2, 5))), TRAIN_MASK, "not float64"),
        (build_data(y=None), TRAIN_MASK, "one label for each"),
        (build_data(edge_index=np.zeros((5, 2), int)), TRAIN_MASK, r"shape \(2, E\)"),
        (build_data(edge_index=np.array([[0], [NODE_COUNT]])), TRAIN_MASK, "outside 0..599"),
    ],
)
def test_invalid_input_is_rejected(data, train_mask, expected_message):
    with pytest.raises(EgowatchError, match=expected_message):
        GraphDetector(detector="trees").fit(data, train_mask)


def test_invalid_settings_and_calls_are_rejected():
    with pytest.raises(EgowatchError, match="backbone"):
        GraphDetector(backbone="gat")
    with pytest.raises(EgowatchError, match="no setting epochs"):
        GraphDetector(epochs=3)
    detector = GraphDetector(detector="trees", seed=np.int64(1))
    with pytest.raises(EgowatchError, match="call fit"):
        detector.decision_function(build_data())
    detector.fit(build_data(), TRAIN_MASK)
    with pytest.raises(EgowatchError, match="2 columns, but the detector was fitted on 3"):
        detector.decision_function(build_data(x=np.zeros((NODE_COUNT, 2))))


def test_scores_are_independent_of_x_type_and_batch_size(monkeypatch):
    x = build_data().x
    x[::7, 1], x[0, 2] = np.nan, 1e300
    detector = GraphDetector(detector="trees").fit(build_data(x=x), TRAIN_MASK)
    expected = detector.decision_function(build_data(x=x))
    monkeypatch.setattr("egowatch.models.static.SCORING_BATCH_SIZE", 250)
    nullable_frame = pd.DataFrame(x).astype("Float64")
    for converted_x in (nullable_frame, scipy.sparse.csr_array(x), torch.tensor(x).to_sparse()):
        assert np.array_equal(detector.decision_function(build_data(x=converted_x)), expected)
