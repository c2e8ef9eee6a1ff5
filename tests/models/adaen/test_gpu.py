import numpy as np
import pyarrow as pa
import pytest
import torch

from egowatch.evaluation.metrics import compute_metrics
from egowatch.models.adaen import ADAEN
from egowatch.models.adaen.recipe import VARIANTS
from egowatch.models.adaen.score_model import ScoreModel
from egowatch.models.adaen.training import train_networks

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def mixed_table():
    """Has more columns than principal axes, missing values and text. Rows 0-39 are anomalous."""
    rng = np.random.default_rng(0)
    numbers = rng.normal(size=(2000, 40))
    numbers[:40, :10] += 3
    numbers[::7, 20] = np.nan
    numbers[:, 21] = 5
    columns = {f"x{index}": column for index, column in enumerate(numbers.T)}
    return pa.table(columns | {"channel": rng.choice(["web", "shop"], 2000)})


def test_scores_and_explanations_match_on_gpu_and_cpu(mixed_table):
    gpu_model = ADAEN(device="cuda").fit(mixed_table)
    cpu_model = ADAEN.from_bytes(gpu_model.to_bytes(), device="cpu")
    np.testing.assert_allclose(
        cpu_model.decision_function(mixed_table), gpu_model.decision_scores_, atol=2e-3
    )
    rows = mixed_table[:20]
    np.testing.assert_allclose(
        cpu_model.explain(rows).weight, gpu_model.explain(rows).weight, atol=0.02
    )
    assert compute_metrics(np.arange(2000) < 40, gpu_model.decision_scores_)["auroc"] > 0.99


def test_warm_start_from_cpu_model_is_reproducible(mixed_table):
    previous = ADAEN(device="cpu").fit(mixed_table)
    first_model, second_model = (
        ADAEN(device="cuda").fit(mixed_table, previous=previous) for _ in range(2)
    )
    np.testing.assert_allclose(
        first_model.decision_scores_, second_model.decision_scores_, atol=1e-4
    )
    assert np.corrcoef(first_model.decision_scores_, previous.decision_scores_)[0, 1] > 0.95


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_never_synchronises_with_the_gpu(variant):
    rng = torch.Generator("cuda").manual_seed(0)
    rows = torch.randn(50, 6, device="cuda", generator=rng)
    model = ScoreModel(6, VARIANTS[variant], rng)
    initial_weight = model.discriminator.first_layer.weight.clone()
    torch.cuda.set_sync_debug_mode("error")
    try:
        train_networks(model, rows, rng, warm_start=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not torch.equal(initial_weight, model.discriminator.first_layer.weight)
