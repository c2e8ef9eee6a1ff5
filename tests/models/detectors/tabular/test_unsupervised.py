import numpy as np
import pyarrow as pa
import pytest

from egowatch.errors import EgowatchError
from egowatch.models.detectors.tabular.model import EventModel
from egowatch.models.protocol import EventBatch
from egowatch.snapshots.events import Events, concat_tables
from egowatch.stream.alerting.reasons import select_top_reasons
from tests.event_models import train_on_fields

RARE_ROW_COUNT = 5


def generate_edges(rows_per_kind, seed=0):
    """Return card payments, then wire transfers with a null kind, then rows of a rare kind."""
    rng = np.random.default_rng(seed)
    cards = {
        "kind": ["card"] * rows_per_kind,
        "num_amount": rng.lognormal(3, 0.5, rows_per_kind),
        "text_channel": rng.choice(["shop", "web"], rows_per_kind, p=[0.7, 0.3]),
        "text_memo": [f"note {index}" for index in range(rows_per_kind)],
        "context_country": rng.choice(["FR", "DE"], rows_per_kind),
    }
    wires = {
        "kind": pa.nulls(rows_per_kind, pa.string()),
        "num_amount": rng.normal(5000, 300, rows_per_kind),
        "num_fee": rng.poisson(3, rows_per_kind).astype(float),
    }
    rare_rows = {"kind": ["rare"] * RARE_ROW_COUNT, "num_amount": [1.0] * RARE_ROW_COUNT}
    return concat_tables(map(pa.table, [cards, wires, rare_rows]))


def score_rows(model, rows, table_name="edges"):
    return model.score_batch(EventBatch(table_name, rows)).score


def build_edge_batch(kind, amounts, channels):
    kinds = pa.array([kind] * len(amounts), pa.string())
    columns = {"kind": kinds, "num_amount": np.float64(amounts), "text_channel": channels}
    return EventBatch("edges", pa.table(columns))


@pytest.fixture(scope="module")
def fitted_model():
    return train_on_fields(generate_edges(600))


def test_features_are_selected_for_each_kind_with_enough_rows(fitted_model):
    assert {key: model.keys for key, model in fitted_model.kind_models.items()} == {
        ("edges", "card"): ("num_amount", "text_channel"),
        ("edges", None): ("num_amount", "num_fee"),
    }
    assert sorted(fitted_model.required_features) == ["num_amount", "num_fee", "text_channel"]


def test_fit_returns_none_without_features_or_enough_rows():
    assert train_on_fields(Events().edges) is None
    assert train_on_fields(generate_edges(20)) is None
    featureless_edges = generate_edges(200).select(["kind", "text_memo"])
    assert train_on_fields(featureless_edges) is None


def test_scores_are_comparable_across_kinds_and_nan_without_model(fitted_model):
    scores = score_rows(fitted_model, generate_edges(3000, seed=1))
    for kind_scores in scores[:-RARE_ROW_COUNT].reshape(2, -1):
        assert abs(np.median(kind_scores)) < 0.1
        assert 0.002 < np.mean(kind_scores > 1) < 0.03
    assert np.isnan(scores[-RARE_ROW_COUNT:]).all()
    assert np.isnan(score_rows(fitted_model, generate_edges(3), "nodes")).all()


def test_scoring_accepts_reordered_extra_and_missing_columns(fitted_model):
    rows = generate_edges(3, seed=1)
    wires = rows[3:6].select(["num_fee", "kind", "num_amount"])
    scores = score_rows(fitted_model, wires.append_column("num_new", [[1.0] * 3]))
    np.testing.assert_allclose(scores, score_rows(fitted_model, rows)[3:6], atol=1e-5)
    assert np.isfinite(score_rows(fitted_model, rows[:6].select(["kind"]))).all()
    assert len(score_rows(fitted_model, rows[:0])) == 0


def test_attribution_uses_field_names_input_units_and_model_of_batch_kind(fitted_model):
    cards = fitted_model.explain_batch(build_edge_batch("card", [5000, 20], ["shop", "fax"]))
    top_columns = cards.weight.argmax(axis=1)
    top_names = [cards.features[column].display_name for column in top_columns]
    assert top_names == ["amount", "channel=fax"]
    assert cards.value[range(2), top_columns].tolist() == [5000, 1]
    assert cards.baseline[range(2), top_columns] == pytest.approx([20, 0], rel=0.1)

    wires = fitted_model.explain_batch(build_edge_batch(None, [20], ["fax"]))
    assert [feature.display_name for feature in wires.features] == ["amount", "fee"]
    assert wires.weight[0].argmax() == 0
    assert wires.value[0, 0] == 20
    assert wires.baseline[0, 0] == pytest.approx(5000, rel=0.1)


def test_text_reason_has_mode_as_baseline_even_if_batch_lacks_it(fitted_model):
    attribution = fitted_model.explain_batch(build_edge_batch("card", [20, 20], ["fax", None]))
    top_reasons = [reasons[0] for reasons in select_top_reasons(attribution)]
    assert [(reason.feature, reason.value, reason.usual) for reason in top_reasons] == [
        ("channel", "fax", "shop"),
        ("channel", "(missing)", "shop"),
    ]


def test_refit_retains_model_of_absent_kind_and_adds_new_fields(fitted_model):
    cards = generate_edges(200, seed=2)[:200].append_column("num_new", [np.arange(200.0)])
    data = train_on_fields(cards, fitted_model).to_bytes()
    refitted_model, wires = EventModel.from_bytes(data), generate_edges(10)[10:20]
    assert "num_new" in refitted_model.kind_models["edges", "card"].keys
    np.testing.assert_array_equal(
        score_rows(refitted_model, wires), score_rows(fitted_model, wires)
    )
    with pytest.raises(EgowatchError, match="truncated"):
        EventModel.from_bytes(data[:-9])
