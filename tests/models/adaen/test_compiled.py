import numpy as np
import pytest

from egowatch.models.adaen import ADAEN
from egowatch.models.adaen.compiled import CompiledAdaen


def generate_table(seed, width):
    rng = np.random.default_rng(seed)
    table = {f"x{index}": rng.lognormal(size=300) for index in range(width)}
    table["x0"][::7] = np.nan
    return table | {"constant": np.ones(300), "text": rng.choice(["a", "b", "c"], 300).tolist()}


@pytest.mark.parametrize("width", [2, 30])
def test_scores_and_contributions_equal_torch_and_do_not_depend_on_batch(width):
    model, table = ADAEN(device="cpu").fit(generate_table(0, width)), generate_table(1, width)
    table["x1"][:4], table["constant"][4], table["text"][5] = (
        [1e9, -np.inf, np.nan, 1e300],
        2,
        "new",
    )
    compiled, values = (
        CompiledAdaen.from_table_model(model.table_model),
        model.columns.encode_table(table),
    )
    scores = compiled.score_rows(values)
    np.testing.assert_allclose(scores, model.decision_function(table), rtol=1e-4, atol=1e-3)
    expected_weights = model.explain(table).weight
    np.testing.assert_allclose(
        compiled.explain_rows(values)[1], expected_weights, rtol=1e-3, atol=5e-3
    )
    np.testing.assert_array_equal(compiled.score_rows(values[17:18]), scores[17:18])


def test_minimum_scale_makes_a_small_change_in_a_constant_column_ordinary():
    table = generate_table(0, 2)
    changed = table | {"constant": np.full(300, 1.5)}
    assert ADAEN(device="cpu").fit(table).predict(changed).all()
    assert ADAEN(device="cpu").fit(table, min_scales={"constant": 1}).predict(changed).mean() < 0.3
