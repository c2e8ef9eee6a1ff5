"""Replays of valid data with degenerate graphs, extreme values or one-sided labels."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.training_jobs import list_training_jobs
from egowatch.stream.training.registry import ModelRegistry
from tests.streams import (
    DAY_SECONDS,
    find_recipients,
    generate_transfers,
    read_exported_alerts,
    read_scores,
    replay_frames,
    skip_training,
)


def read_graph_methods(run):
    with Store(run) as store:
        records = ModelRegistry(store).list_records()
    return [record.method for record in records if record.detector == "graph"]


def read_job_notes(run):
    with Store(run) as store:
        return " ".join(job.note for job in list_training_jobs(store))


def read_alerted_entities(run):
    return {alert["entity"] for alert in read_exported_alerts(run)}


def generate_disjoint_payments(days=16, per_day=100):
    """Every account has one edge, so the graph's structure carries no information."""
    rng, edge_count = np.random.default_rng(0), days * per_day
    return pd.DataFrame(
        {
            "src": [f"p{index}" for index in range(edge_count)],
            "dst": [f"q{index}" for index in range(edge_count)],
            "ts": np.arange(edge_count) * DAY_SECONDS // per_day,
            "amount": rng.lognormal(3, 0.5, edge_count),
            "channel": rng.choice(["card", "web", "app"], edge_count),
        }
    )


@pytest.mark.parametrize(("column", "fraud_value"), [("amount", 2500.0), ("channel", "wire")])
def test_fraud_visible_in_one_field_is_detected_with_and_without_labels(
    tmp_path, monkeypatch, column, fraud_value
):
    edges = generate_disjoint_payments()
    is_fraud = np.arange(len(edges)) % 50 == 7
    edges.loc[is_fraud, column] = fraud_value
    run = replay_frames(tmp_path / "unlabelled", edges)
    if column == "amount":
        detected_entities = read_alerted_entities(run)
    else:  # a category of 2% of the rows scores highest, but is too ordinary to alert
        event_scores = pd.read_parquet(run / "event_scores.parquet")
        detected_entities = event_scores.nlargest(len(edges) // 20, "score").src
    fraud_sources = edges.src[is_fraud & (edges.ts > 3 * DAY_SECONDS)]
    assert fraud_sources.isin(detected_entities).mean() > 0.7

    skip_training(monkeypatch, "tabular", "unsupervised")
    edges = edges.assign(is_fraud=is_fraud)
    run = replay_frames(
        tmp_path / "labelled", edges, map={"label": "is_fraud"}, segment="8d", detector="blend"
    )
    scores = read_scores(run).query("segment == 1").merge(edges, left_on="id", right_on="src")
    assert roc_auc_score(scores.is_fraud, scores.score) > 0.97


def test_combined_edge_cases_give_finite_scores_that_detect_fraud(tmp_path):
    edges, labels = generate_transfers()
    rng = np.random.default_rng(1)
    edges = edges.assign(
        constant=1.0,
        missing=np.nan,
        huge=rng.choice([1e300, -1e300, 1.0], len(edges)),
        non_finite=rng.choice([np.inf, -np.inf, np.nan, 2.0], len(edges)),
        kind=rng.choice(["pays", "refunds", None], len(edges)),
    )
    self_loops, duplicates = edges.head(30).assign(dst=edges.src.head(30)), edges.head(40)
    edges = pd.concat([edges, self_loops, duplicates, duplicates])
    ids = edges.src.unique()
    kinds = np.resize(["person", "shop", "bare"], len(ids))
    nodes = pd.DataFrame({"id": ids, "ts": 0, "kind": kinds})
    nodes["age"] = np.where(kinds == "person", rng.integers(18, 90, len(ids)), np.nan)
    nodes["trade"] = np.where(kinds == "shop", rng.choice(["food", "fuel"], len(ids)), None)
    # Segment 1 has no anomalous labels, and one label names a node that has no events.
    is_dropped = labels.ts.between(8 * DAY_SECONDS, 16 * DAY_SECONDS) & (labels.label == 1)
    unknown_node_label = pd.DataFrame({"id": ["never seen"], "ts": [5], "label": [1]})
    labels = pd.concat([labels[~is_dropped], unknown_node_label])
    gap_seconds = 17_536 * DAY_SECONDS  # 48 years
    for frame in (edges, labels):
        frame["ts"] += np.where(frame.ts >= 16 * DAY_SECONDS, gap_seconds, 0)

    run = replay_frames(tmp_path, edges, labels, nodes, segment="8d", detector="blend")
    scores = read_scores(run)
    assert scores.segment.unique().tolist() == [0, 1, 2]
    assert np.isfinite(scores[find_recipients(scores, edges)].query("slice > 0").score).all()
    labelled = scores.query("segment == 2").merge(labels.assign(slice=labels.ts // DAY_SECONDS))
    assert roc_auc_score(labelled.label, labelled.score) > 0.85
    assert "skipped 1 labels" in read_job_notes(run)


def test_only_anomalous_labels_train_a_model_only_with_assume_normal_after(tmp_path, monkeypatch):
    skip_training(monkeypatch, "tabular")
    edges, labels = generate_transfers()
    edges["event_id"] = [f"t{index}" for index in range(len(edges))]
    fraud = edges[edges.dst.isin(labels.id[labels.label == 1])].drop_duplicates("dst")
    chargebacks = pd.DataFrame(
        {"event_id": fraud.event_id, "ts": fraud.ts + DAY_SECONDS, "label": 1}
    )
    options = {"label_side": "dst", "segment": "12d"}

    run = replay_frames(tmp_path / "default", edges, chargebacks, **options)
    assert set(read_graph_methods(run)) == {"adaen"}
    notes = read_job_notes(run)
    assert "training waits" in notes and "--assume-normal-after" in notes

    options["assume_normal_after"] = "3d"
    run = replay_frames(tmp_path / "assumed", edges, chargebacks, **options)
    scores = read_scores(run).query("segment == 1")
    assert read_graph_methods(run)[-1] == "trees"
    assert roc_auc_score(scores.id.isin(fraud.dst), scores.score) > 0.97


def test_slice_of_mostly_anomalous_events_scores_high_and_raises_alerts(tmp_path):
    edges = generate_disjoint_payments()
    is_anomalous = (edges.ts // DAY_SECONDS == 12) & (np.arange(len(edges)) % 10 > 0)
    edges.loc[is_anomalous, "amount"] *= 200
    run = replay_frames(tmp_path, edges)
    with Store(run) as store:
        scores = store.files.read_slices("event_scores", detector="tabular").to_pandas()
    max_normal_score = scores.query("slice != 12").score.max()
    assert (scores.query("slice == 12").score > max_normal_score).mean() > 0.85
    assert read_alerted_entities(run) & set(edges.src[is_anomalous])
