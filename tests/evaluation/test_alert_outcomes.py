import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

from benchmarks import alert_quality
from egowatch.evaluation.run import evaluate_store
from egowatch.snapshots.slices import set_slice_numbers
from egowatch.snapshots.times import EPOCH
from egowatch.stream.alerting.alert import Event
from tests.console.store_builders import add_alerts, add_data_file, add_labels, add_segment
from tests.streams import build_edge_events, read_report, replay_frames


def generate_payments(payment_count=3000, day_count=12):
    """Frauds tend to be large. Times are whole hours, and a fifth of the labels are missing."""
    rng = np.random.default_rng(0)
    is_fraud = rng.random(payment_count) < 0.06
    hours = np.sort(rng.integers(24 * day_count, size=payment_count))
    return pd.DataFrame(
        {
            "event_id": [f"pay-{index}" for index in range(payment_count)],
            "src": rng.integers(150, size=payment_count),
            "dst": rng.integers(40, size=payment_count),
            "ts": pd.to_datetime(hours, unit="h", utc=True),
            "amount": rng.lognormal(3 + 2 * is_fraud, 0.7).round(2),
            "label": pd.Series(is_fraud, dtype="Int8").mask(rng.random(payment_count) < 0.2),
        }
    )


def assert_equals_recount(figures, edges, alerts):
    recount = alert_quality.recount_alerts(edges, alerts)
    expected = {
        "count": recount["alerts"],
        "hits": recount["hits"],
        "precision": recount["share of alerts that hit"] if len(alerts) else None,
        "frauds_caught": recount["frauds caught"],
        "entities_caught": recount["payers with a fraud caught"],
        "amount_caught": recount["share of the amount caught"]
        * edges.amount[edges.label == 1].sum(),
    }
    if "frauds" in figures:
        expected |= {"frauds": recount["frauds"], "entities": recount["defrauded payers"]}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def test_report_equals_a_recount_from_the_input_and_the_exported_alerts(tmp_path):
    options = {"map": {"label": "label"}, "entity": ["card=src", "shop=dst"], "segment": "4d"}
    options |= {"label_delay": "1d", "alert_budget": "40/1d", "alert_share": 0.2}
    run = replay_frames(tmp_path, generate_payments(), **options)
    report, alerts = read_report(run), alert_quality.read_alerts(run)
    edges = alert_quality.read_edges(tmp_path / "stream").astype({"label": float})
    edges = edges.assign(src="card:" + edges.src, dst="shop:" + edges.dst)

    assert_equals_recount(report["alerts"], edges, alerts)
    assert 0 < report["alerts"]["hits"] < report["alerts"]["labelled"] < len(alerts)
    groups = alerts.groupby(["detector", alerts.entity.str.partition(":")[0]])
    assert set(alerts.detector) == {"graph", "tabular"}
    for figures, (key, group) in zip(report["alerts"]["groups"], groups, strict=True):
        assert (figures["detector"], figures["kind"]) == key
        assert_equals_recount(figures, edges, group)
    scores = pd.read_parquet(run / "event_scores.parquet", columns=["event_id", "score"])
    edges = edges.merge(scores, on="event_id")
    for segment in report["segments"]:
        condition = f"'{segment['start']}' <= slice_start < '{segment['end']}'"
        assert_equals_recount(segment["alerts"], edges.query(condition), alerts.query(condition))
        graded = edges.query(condition).dropna(subset=["label", "score"])
        expected_auprc = average_precision_score(graded.label, graded.score)
        assert segment["transactions"]["auprc"] == pytest.approx(expected_auprc)


def summarise_alerts(store, *names):
    alerts = evaluate_store(store, store.get_settings())["alerts"]
    return tuple(alerts[name] for name in names)


def test_precision_is_over_every_alert_of_every_detector(store):
    add_segment(store, 0, [(f"acct-{index}", 0, 0.5) for index in range(6)])
    add_labels(store, [(f"acct-{index}", 0, int(index != 1)) for index in range(5)])
    add_alerts(store, {}, {}, {"detector": "tabular"}, {"explore": True}, {"entity": "acct-5"})
    names = ("count", "graph", "hits", "unlabelled", "precision", "recall", "amount")
    assert summarise_alerts(store, *names) == (5, 3, 3, 1, 3 / 5, 3 / 4, None)


def test_alert_in_the_last_active_slice_catches_a_later_node_label(store):
    add_segment(store, 0, [("acct-0", 0, 0.5), ("acct-1", 0, 0.5), ("acct-1", 1, 0.5)])
    add_labels(store, [("acct-0", 3, 1), ("acct-1", 3, 1)])
    add_alerts(store, {}, {})
    assert summarise_alerts(store, "hits", "unlabelled", "frauds") == (1, 1, 2)


@pytest.mark.parametrize(
    ("alerted", "expected"),
    [
        ("fraud", (1, 0, 1)),
        ("normal", (0, 0, 0)),
        ("unlabelled", (0, 1, 0)),
        ("card", (1, 0, 2)),
        ("shop", (1, 0, 1)),
        ("device", (1, 0, 1)),
        ("bar", (0, 0, 0)),
    ],
)
def test_event_alert_is_graded_by_its_event_and_a_node_alert_by_any_event(store, alerted, expected):
    payees = {"fraud": "shop", "second fraud": "kiosk", "normal": "bar", "unlabelled": "bar"}
    edges = build_edge_events(*(("card", dst, 0, name) for name, dst in payees.items())).edges
    edges = edges.append_column("entity_device", [["device", None, None, None]])
    with store.commit() as commit:
        commit.add_files(
            [store.files.stage_table("edges", set_slice_numbers(edges, np.zeros(4, int)))]
        )
    add_segment(store, 0, [("card", 0, 0.5)])
    labels = {"fraud": 1, "second fraud": 1, "normal": 0}
    rows = [{"id": "card", "slice": 0, "event_id": key, "label": labels[key]} for key in labels]
    add_data_file(store, "labels", rows)
    if alerted in payees:
        event = Event("edges", "card", payees[alerted], EPOCH, None, alerted, {})
        add_alerts(store, {"detector": "tabular", "entity": "card", "event": event})
    else:
        add_alerts(store, {"entity": alerted})
    assert summarise_alerts(store, "hits", "unlabelled", "frauds_caught") == expected
    assert summarise_alerts(store, "frauds", "entities") == (2, 1)
