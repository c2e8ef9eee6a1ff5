"""The event model on generated card payments, with their behaviour features."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from egowatch.models.detectors.tabular.model import EventModel
from egowatch.models.protocol import EventBatch
from egowatch.snapshots.features.behaviour.encoding import StreamUpdates
from egowatch.snapshots.features.behaviour.state import BehaviourState
from egowatch.stream.alerting.reasons import select_top_reasons
from tests.event_models import compute_batch, train_on_batch

SECOND = 10**6
DAY = 86_400 * SECOND
ROW_COUNT, TRAINING_COUNT = 6000, 4000
TRAINING, TEST = np.arange(TRAINING_COUNT), np.arange(TRAINING_COUNT, ROW_COUNT)


def generate_payments(seed=0, fraud_rate=0.03):
    """Return 30 days of payments and their labels. A fraud is 6 times the usual amount."""
    rng = np.random.default_rng(seed)
    cards, labels = rng.integers(100, size=ROW_COUNT), rng.random(ROW_COUNT) < fraud_rate
    amounts = rng.lognormal(3, 1, 100)[cards] * rng.lognormal(0, 0.2, ROW_COUNT) * (1 + 5 * labels)
    columns = {
        "src": [f"card:{card}" for card in cards],
        "dst": [f"shop:{shop}" for shop in rng.integers(40, size=ROW_COUNT)],
        "ts": np.sort(rng.integers(30 * DAY - 1000 * SECOND, size=ROW_COUNT)),
        "kind": "payment",
        "num_amount": amounts.round(2),
        "text_channel": rng.choice(["shop", "web"], ROW_COUNT, p=[0.8, 0.2]),
    }
    return pd.DataFrame(columns), labels.astype(np.int8)


def convert_frame(frame):
    table = pa.Table.from_pandas(frame, preserve_index=False)
    types = [
        pa.string() if pa.types.is_large_string(type_) else type_ for type_ in table.schema.types
    ]
    return table.cast(pa.schema(zip(table.column_names, types, strict=True)))


def train_model(frame, labels=None, **options):
    """Return the model of the first `TRAINING_COUNT` rows, and the batch of all rows."""
    layout, batch = compute_batch(convert_frame(frame))
    labels = None if labels is None else labels[TRAINING]
    result = train_on_batch(layout, batch.take(TRAINING), labels, **options)
    return EventModel.from_bytes(result.model.to_bytes(), "cpu"), batch


def append_events(model, frame, count=1, **changes):
    """Return the batch of `count` more events, a second apart, like the last but for `changes`."""
    times = frame.ts.max() + SECOND * np.arange(1, count + 1)
    added = frame.iloc[[-1] * count].assign(ts=times, **changes)
    edges = convert_frame(pd.concat([frame, added]))
    features = BehaviourState(model.behaviour_layout).apply_updates(StreamUpdates(edges))["edges"]
    return EventBatch("edges", edges, features).take(np.arange(len(frame), len(edges)))


def get_top_reason(model, batch):
    return select_top_reasons(model.explain_batch(batch))[-1][0]


@pytest.fixture(scope="module")
def payments():
    return generate_payments()


@pytest.fixture(scope="module")
def supervised(payments):
    return train_model(*payments)


@pytest.fixture(scope="module")
def normal_payments():
    return generate_payments(fraud_rate=0)[0]


@pytest.fixture(scope="module")
def unsupervised(normal_payments):
    return train_model(normal_payments)


def test_trees_give_calibrated_probabilities_from_each_cards_history(payments, supervised):
    (model, batch), labels = supervised, payments[1][TEST]
    scores = model.score_batch(batch.take(TEST))
    assert model.is_calibrated
    assert scores.is_probability.all()
    assert average_precision_score(labels, scores.score) > 0.9
    assert scores.score.mean() == pytest.approx(labels.mean(), rel=0.25)
    fields_only, _ = train_model(*payments, excluded_groups={"behaviour", "adaen"})
    assert average_precision_score(labels, fields_only.score_batch(batch.take(TEST)).score) < 0.5


@pytest.mark.parametrize("fixture_name", ["supervised", "unsupervised"])
def test_one_event_equals_its_row_of_a_batch(fixture_name, request):
    model, batch = request.getfixturevalue(fixture_name)
    scores = model.score_batch(batch).score
    indices = np.argsort(-scores)[[0, 10, 3000]]
    for index, reasons in zip(
        indices, select_top_reasons(model.explain_batch(batch.take(indices))), strict=True
    ):
        row = batch.take([index])
        event_scores, attribution = model.score_event(
            "edges", row.rows.to_pylist()[0], row.behaviour
        )
        assert event_scores.score[0] == scores[index]
        assert select_top_reasons(attribution) == [reasons]
    assert model.score_event("edges", {"kind": "login"}, row.behaviour) is None


def test_reason_compares_exact_amount_with_cards_own_mean(payments, supervised):
    frame, model = payments[0], supervised[0]
    batch = append_events(model, frame, src="card:7", num_amount=1_234_567.89)
    reason = get_top_reason(model, batch)
    assert (reason.feature, reason.value, reason.usual_for) == ("amount", 1_234_567.89, "this card")
    assert reason.usual == pytest.approx(frame.num_amount[frame.src == "card:7"].mean(), rel=1e-3)


def test_reason_of_entities_without_history_has_median(normal_payments, unsupervised):
    batch = append_events(
        unsupervised[0], normal_payments, src="card:new", dst="shop:new", num_amount=9e6
    )
    reason = get_top_reason(unsupervised[0], batch)
    assert (reason.feature, reason.usual_for) == ("amount", None)
    assert reason.usual == pytest.approx(normal_payments.num_amount.median(), rel=0.1)


def test_event_far_outside_labelled_range_has_high_probability(normal_payments):
    labels = (normal_payments.text_channel == "web") & (normal_payments.num_amount < 10)
    model, batch = train_model(normal_payments, labels.to_numpy(np.int8))
    assert model.score_batch(batch.take(TEST)).score[~labels[TEST]].mean() < 0.01
    huge = append_events(model, normal_payments, num_amount=9e6, text_channel="shop")
    assert model.score_batch(huge).score[0] > 0.99
    assert get_top_reason(model, huge).feature == "amount"


def test_burst_and_large_amount_stand_far_above_normal_maximum(normal_payments, unsupervised):
    model, batch = unsupervised
    normal_maximum = model.score_batch(batch.take(TEST)).score.max()
    burst, large = (
        append_events(model, normal_payments, **c) for c in ({"count": 200}, {"num_amount": 5e4})
    )
    assert model.score_batch(burst).score[-1] > 2 * normal_maximum
    assert model.score_batch(large).score[-1] > 2 * normal_maximum
    card = normal_payments.src.iloc[-1]
    days = normal_payments.ts[normal_payments.src == card] // DAY
    reasons = select_top_reasons(model.explain_batch(burst))[-1]
    [reason] = [reason for reason in reasons if reason.feature == "card: events today"]
    assert reason.value == 200 + (days == 29).sum()
    assert reason.usual == pytest.approx((days < 29).sum() / (29 - days.min()), rel=1e-3)


@pytest.mark.parametrize(("bursting_count", "is_anomalous"), [(2, True), (20, False)])
def test_burst_is_ordinary_only_if_many_entities_make_one(
    normal_payments, bursting_count, is_anomalous
):
    frame = normal_payments[["src", "dst", "ts", "kind"]]
    firsts = frame.iloc[np.linspace(1000, 3000, bursting_count).astype(int)]
    frame = pd.concat([frame, *[firsts] * 40]).sort_values("ts", kind="stable")
    model, _ = train_model(frame)
    assert (model.score_batch(append_events(model, frame, count=40)).score[-1] > 2) == is_anomalous


def test_kind_without_labels_keeps_adaen(payments):
    frame, labels = payments[0].copy(), payments[1].copy()
    is_login = np.arange(ROW_COUNT) % 4 == 0
    frame.loc[is_login, "kind"], labels[is_login] = "login", -1
    model, batch = train_model(frame, labels)
    scores = model.score_batch(batch)
    np.testing.assert_array_equal(scores.is_probability, ~is_login)
    assert scores.score[is_login].max() > 1 >= scores.score[~is_login].max()


def test_text_field_with_thousands_of_values_is_learned(normal_payments):
    rng = np.random.default_rng(0)
    codes = np.where(
        rng.random(ROW_COUNT) < 0.03,
        rng.integers(10, size=ROW_COUNT),
        rng.integers(10, 3000, ROW_COUNT),
    )
    model, batch = train_model(
        normal_payments.assign(text_code=codes.astype(str)), np.int8(codes < 10)
    )
    assert (
        average_precision_score(codes[TEST] < 10, model.score_batch(batch.take(TEST)).score) > 0.9
    )
    reason = get_top_reason(model, batch.take(np.flatnonzero(codes == 4)[-1:]))
    assert (reason.feature, reason.value) == ("code", "4")


def test_verdicts_on_alerts_alone_give_ordinary_events_low_probability(payments):
    model, batch = train_model(payments[0])
    alerts = np.argsort(-model.score_batch(batch.take(TRAINING)).score)[:24]
    verdicts = np.full(ROW_COUNT, -1)
    verdicts[alerts] = np.arange(24) % 2
    scores = train_model(payments[0], verdicts)[0].score_batch(batch.take(TEST)).score
    assert np.median(scores) < 0.01
    assert roc_auc_score(payments[1][TEST], scores) > 0.9


def test_chargebacks_newer_than_all_normal_labels_do_not_make_new_events_fraud(payments):
    labels = payments[1].copy()
    labels[2500:][labels[2500:] == 0] = -1
    model, batch = train_model(payments[0], labels)
    assert model.score_batch(batch.take(TEST)).score[payments[1][TEST] == 0].mean() < 0.01


def test_drifting_field_does_not_raise_probabilities(payments):
    model, batch = train_model(
        payments[0].assign(num_total=1.002 ** np.arange(ROW_COUNT)), payments[1]
    )
    assert model.score_batch(batch.take(TEST)).score[payments[1][TEST] == 0].mean() < 0.01


def test_graph_probability_informs_trees(normal_payments):
    rng = np.random.default_rng(0)
    days, cards = np.divmod(np.arange(30 * 100), 100)
    risks = rng.random(len(days)) ** 8
    scores = {
        "id": [f"card:{card}" for card in cards],
        "score": risks,
        "effective_time": days * DAY,
    }
    scores = pa.table(scores | {"is_probability": [True] * len(days)})
    labels = np.int8(
        risks[normal_payments.ts // DAY * 100 + normal_payments.src.str[5:].astype(int)] > 0.7
    )
    layout, batch = compute_batch(convert_frame(normal_payments), node_scores=scores)
    result = train_on_batch(layout, batch.take(TRAINING), labels[TRAINING])
    assert (
        average_precision_score(labels[TEST], result.model.score_batch(batch.take(TEST)).score)
        > 0.9
    )
    assert (
        get_top_reason(result.model, batch.take(np.flatnonzero(labels))).feature
        == "card: graph probability"
    )
    assert result.holdout.indices.tolist() == list(range(3200, TRAINING_COUNT))
    assert train_on_batch(layout, batch, previous=result.model) is None


def test_training_accepts_rows_that_lack_a_tracked_entity_and_field(normal_payments):
    frame = normal_payments[:300].assign(entity_device="device:1")
    layout, _ = compute_batch(convert_frame(frame))
    edges = convert_frame(frame.drop(columns=["entity_device", "num_amount"]))
    features = BehaviourState(layout).apply_updates(StreamUpdates(edges))["edges"]
    batch = EventBatch("edges", edges, features)
    model = train_on_batch(layout, batch).model
    assert np.isfinite(model.score_batch(batch).score).all()
    assert len(select_top_reasons(model.explain_batch(batch))) == len(batch)
