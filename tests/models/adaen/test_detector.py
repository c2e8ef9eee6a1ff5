import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from msgspec.structs import replace

from egowatch import ADAEN, EgowatchError
from egowatch.evaluation.metrics import compute_metrics
from egowatch.models.adaen.recipe import VARIANTS

SHORT_PAPER_RECIPE = replace(VARIANTS["paper"], most_steps=3)


def sample_normal_rows(row_count, column_count=5, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, column_count))


@pytest.fixture(scope="module")
def payment_table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "amount": rng.lognormal(3, 0.8, 1000),
            "hour": np.where(rng.random(1000) < 0.1, np.nan, rng.normal(14, 3, 1000)),
            "fee": 0.1,
            "verified": rng.random(1000) < 0.8,
            "channel": ["fax", *rng.choice(["card", "web", None], 999, p=[0.6, 0.3, 0.1])],
            "timestamp": pd.Timestamp("2025-01-01")
            + pd.to_timedelta(rng.integers(9999, size=1000), "s"),
        }
    )


@pytest.fixture(scope="module")
def fitted_model(payment_table):
    return ADAEN(contamination=0.01).fit(payment_table)


@pytest.fixture
def typical_row(payment_table):
    values = {"amount": 20.0, "hour": 14.0, "verified": True, "channel": "card"}
    return payment_table[:1].assign(**values, timestamp=payment_table["timestamp"].median())


@pytest.mark.parametrize(
    "column, value",
    [
        ("amount", 2000),
        ("hour", -10),
        ("fee", 0.11),
        ("channel", "fax"),
        ("channel", "never seen"),
        ("timestamp", pd.Timestamp("2025-01-02")),
    ],
)
def test_single_outlier_value_is_flagged_and_attributed_to_its_column(
    fitted_model, typical_row, column, value
):
    rows = pd.concat([typical_row, typical_row.assign(**{column: value})])
    assert fitted_model.predict(rows).tolist() == [0, 1]
    explanation = fitted_model.explain(rows)
    assert explanation.names[explanation.weight[1].argmax()] == column
    assert explanation.usual[0] == pytest.approx(20, rel=0.1)


def test_explanation_has_documented_attributes(fitted_model, payment_table):
    explanation = fitted_model.explain(payment_table[:2])
    assert explanation.names == tuple(payment_table.columns)
    assert explanation.value.shape == explanation.weight.shape == (2, 6)
    assert explanation.usual.shape == (6,)


@pytest.mark.parametrize("column", ["amount", "hour", "fee"])
@pytest.mark.parametrize("sign", [1, -1])
def test_score_increases_strictly_with_deviation(fitted_model, typical_row, column, sign):
    values = sign * np.array([1e3, 1e4, 1e6, 1e12, 1e20, 1e30, np.inf])
    scores = fitted_model.decision_function(pd.concat([typical_row] * 7).assign(**{column: values}))
    assert np.isfinite(scores).all() and (np.diff(scores) > 0).all()


def test_scores_are_independent_of_dtypes_column_order_and_extra_columns(
    fitted_model, payment_table
):
    converted_table = payment_table.astype(
        {
            "channel": "category",
            "fee": np.float32,
            "verified": "Int64",
            "timestamp": "datetime64[ms]",
        }
    )
    converted_table = (
        converted_table.assign(extra="x").iloc[:, ::-1].set_index(payment_table.index * 2)
    )
    np.testing.assert_allclose(
        fitted_model.decision_function(converted_table), fitted_model.decision_scores_, atol=1e-4
    )


def test_lists_tensors_and_non_contiguous_arrays_give_equal_scores():
    rows = sample_normal_rows(60)
    model = ADAEN().fit(rows.tolist())
    readonly_rows = np.asfortranarray(rows[::-1])
    readonly_rows.flags.writeable = False
    for equivalent_table in (readonly_rows[::-1], pd.DataFrame(rows), torch.tensor(rows)):
        np.testing.assert_array_equal(
            model.decision_function(equivalent_table), model.decision_scores_
        )
    assert model.decision_function(rows[:0]).shape == (0,)
    assert np.isfinite(model.decision_function([[None] * 5]))


@pytest.mark.parametrize("variant", ["default", SHORT_PAPER_RECIPE])
def test_score_is_independent_of_batch_and_serialisation(variant):
    model = ADAEN(variant).fit(sample_normal_rows(200, 40))
    rows = 2 * sample_normal_rows(5000, 40, seed=1)
    batch_scores = model.decision_function(rows)
    loaded_model = ADAEN.from_bytes(model.to_bytes())
    single_row_scores = [loaded_model.decision_function([row])[0] for row in rows[::250]]
    np.testing.assert_allclose(single_row_scores, batch_scores[::250], atol=1e-4)
    assert loaded_model.threshold_ == model.threshold_


@pytest.mark.parametrize("variant", ["default", SHORT_PAPER_RECIPE])
def test_fit_neither_reads_nor_modifies_global_torch_state(variant):
    rows = sample_normal_rows(100)
    first_bytes = ADAEN(variant, seed=3).fit(rows).to_bytes()
    rng_state = torch.manual_seed(99).get_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            second_model = ADAEN(variant, seed=3).fit(rows)
            assert second_model.explain(rows).weight.any()
    finally:
        torch.set_default_dtype(torch.float32)
    assert second_model.to_bytes() == first_bytes != ADAEN(variant, seed=4).fit(rows).to_bytes()
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_warm_start_uses_previous_weights_only_if_columns_match():
    previous, rows = ADAEN().fit(sample_normal_rows(100)), sample_normal_rows(100, seed=1) + 50
    previous_bytes = previous.to_bytes()
    warm_model = ADAEN().fit(rows, previous=previous)
    assert previous.to_bytes() == previous_bytes
    assert (
        warm_model.to_bytes()
        == ADAEN().fit(rows, previous=ADAEN.from_bytes(previous_bytes)).to_bytes()
    )
    assert warm_model.to_bytes() != ADAEN().fit(rows).to_bytes()
    assert warm_model.predict([[50] * 5, [0] * 5]).tolist() == [0, 1]
    narrow_rows = rows[:, :3]
    assert (
        ADAEN().fit(narrow_rows, previous=previous).to_bytes()
        == ADAEN().fit(narrow_rows).to_bytes()
    )


@pytest.mark.parametrize("shape", [(150, 60), (1000, 3)])
def test_flagged_fraction_of_new_rows_matches_contamination(shape):
    model = ADAEN(contamination=0.1).fit(sample_normal_rows(*shape))
    assert 0.04 < model.predict(sample_normal_rows(5000, shape[1], seed=1)).mean() < 0.16


def test_unseen_values_in_id_column_are_not_flagged():
    rows = pd.DataFrame(sample_normal_rows(400)).assign(
        id=[f"user {index}" for index in range(400)]
    )
    assert ADAEN().fit(rows[:200]).predict(rows[200:]).mean() < 0.2


def test_sentinel_values_in_training_rows_do_not_mask_anomalies():
    rows = sample_normal_rows(500)
    rows[0, 0], rows[1, 0] = 1e12, np.inf
    assert ADAEN().fit(rows).predict([[0] * 5, [6, 0, 0, 0, 0]]).tolist() == [0, 1]


def test_correlation_violation_and_low_density_interior_are_flagged():
    noise = sample_normal_rows(1000, 2)
    correlated_rows = noise[:, :1] + 0.1 * noise
    assert ADAEN().fit(correlated_rows).predict([[1, 1], [0.7, -0.7]]).tolist() == [0, 1]
    circle_rows = noise / np.linalg.norm(noise, axis=1, keepdims=True)
    assert ADAEN().fit(circle_rows).predict([[0.7, 0.7], [0, 0]]).tolist() == [0, 1]


def test_identical_rows_are_not_flagged():
    model = ADAEN().fit(np.ones((50, 3)))
    assert not model.labels_.any()
    assert model.predict([[1, 1, 1], [1, 1, 2]]).tolist() == [0, 1]


@settings(max_examples=25)
@given(numpy_strategies.arrays(float, st.tuples(st.integers(2, 6), st.integers(1, 3))), st.floats())
def test_arbitrary_floats_give_finite_scores(rows, value):
    for variant in (
        replace(VARIANTS["default"], most_steps=2),
        replace(SHORT_PAPER_RECIPE, encoder_layers=0),
    ):
        model = ADAEN(variant).fit(rows)
        new_row = np.full((1, rows.shape[1]), value)
        outputs = model.decision_scores_, model.threshold_, model.decision_function(new_row)
        assert np.isfinite(np.hstack([*outputs, model.explain(new_row).weight[0]])).all()


@pytest.mark.parametrize(
    "call, expected_message",
    [
        (lambda model: ADAEN().fit([1, 2, 3]), "rows by columns"),
        (lambda model: ADAEN().fit([[1, 2]]), "at least 2 rows"),
        (lambda model: ADAEN().fit([[1, 2], [3]]), "rows of equal length"),
        (lambda model: ADAEN().fit([["a"], ["b"]]), "data frame"),
        (lambda model: ADAEN().fit(pd.DataFrame({"tags": [[1], [2]]})), "column 'tags'"),
        (lambda model: ADAEN().predict([[1]]), "not fitted"),
        (lambda model: ADAEN("papers"), "variant"),
        (lambda model: ADAEN(contamination=10), "contamination"),
        (lambda model: ADAEN(seed=-1), "seed"),
        (lambda model: model.predict([[1, 2]]), "must have 6 columns"),
        (lambda model: model.predict([[1] * 6]), "text columns"),
        (lambda model: model.predict(pd.DataFrame({"amount": [1]})), "missing columns.*hour"),
    ],
)
def test_invalid_argument_raises_descriptive_value_error(fitted_model, call, expected_message):
    with pytest.raises(EgowatchError, match=expected_message) as error_info:
        call(fitted_model)
    assert isinstance(error_info.value, ValueError)


def test_auroc_on_annthyroid_exceeds_minimum(data_directory):
    table = np.load(data_directory / "tabular" / "Annthyroid.npz")
    assert compute_metrics(table["y"], ADAEN().fit(table["X"]).decision_scores_)["auroc"] > 0.8
