import numpy as np
import pytest

from egowatch.models.relevance import compute_relevance


@pytest.mark.parametrize(
    "create_signal",
    [
        lambda noise, labels: noise + 2 * labels,
        lambda noise, labels: noise - 2 * labels,
        lambda noise, labels: np.where(labels, noise / 20, noise),
        lambda noise, labels: np.where(labels & (noise > 0), np.nan, noise),
        lambda noise, labels: labels & (noise > 1),
    ],
    ids=["high", "low", "narrow range", "missing", "rare flag"],
)
def test_a_signal_outranks_hundreds_of_noise_columns(create_signal):
    rng = np.random.default_rng(0)
    labels = (rng.random(2000) < 0.03).astype(np.int8)
    matrix = rng.normal(size=(2000, 300)).astype(np.float32)
    matrix[:, 0], matrix[:, 1] = np.nan, 7
    matrix[:, 280] = create_signal(matrix[:, 280], labels)
    relevance = compute_relevance(matrix, labels)
    assert relevance.argmax() == 280
    np.testing.assert_allclose(relevance[:2], 0, atol=1e-9)
