import numpy as np

from egowatch.models.baed.curriculum import compute_curriculum_weights, sample_generation_requests


def test_curriculum_weights_shift_to_high_loss_anomalies_with_progress():
    losses = np.array([0.1, 0.2, 0.5, 3.0])
    initial_weights, midway_weights, final_weights = (
        compute_curriculum_weights(losses, progress) for progress in (0, 0.5, 1)
    )
    np.testing.assert_allclose(initial_weights, 0.25)
    assert initial_weights[-1] < midway_weights[-1] < final_weights[-1]
    sigmoid = 1 / (1 + np.exp(-(losses - np.median(losses)) / losses.std()))
    np.testing.assert_allclose(final_weights, sigmoid / sigmoid.sum())
    np.testing.assert_allclose(compute_curriculum_weights(np.ones(4), 1), 0.25)
    requests = sample_generation_requests(
        "curriculum", final_weights, 20_000, np.random.default_rng(0)
    )
    for indices in (requests.template_indices, requests.guide_indices.ravel()):
        np.testing.assert_allclose(np.bincount(indices) / len(indices), final_weights, atol=0.01)
