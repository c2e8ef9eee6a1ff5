"""The invariants of a replay. Those that depend on the model use the default, `blend`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import egowatch
from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.repositories.spans import list_spans
from egowatch.stream.scoring import nodes
from egowatch.stream.slicing import span_planning
from egowatch.stream.training.registry import ModelRegistry
from tests.streams import (
    DAY_SECONDS,
    find_recipients,
    generate_transfers,
    read_exported_alerts,
    read_scores,
    replay_frames,
    skip_training,
    write_stream,
)

pytestmark = pytest.mark.xdist_group("replay")

EDGES, LABELS = generate_transfers()
OPTIONS = {"segment": "8d", "detector": "blend", "label_delay": "1d"}


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return replay_frames(tmp_path_factory.mktemp("reference"), EDGES, LABELS, **OPTIONS)


def assert_scores_equal(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5, rtol=0)


def compute_auroc(run, labels):
    scores = read_scores(run).query("segment > 0")
    labelled = scores.merge(labels.assign(slice=labels.ts // DAY_SECONDS), on=["id", "slice"])
    return roc_auc_score(labelled.label, labelled.score)


def read_alert_ids(run):
    return [alert["alert_id"] for alert in read_exported_alerts(run)]


def count_spans(run):
    with Store(run) as store:
        return len(list_spans(store))


def test_every_active_node_is_scored_once_per_slice(reference_run):
    scores = read_scores(reference_run)
    endpoints = EDGES.melt("ts", ["src", "dst"], value_name="id")
    active_pairs = set(zip(endpoints.ts // DAY_SECONDS, endpoints.id, strict=True))
    assert sorted(zip(scores.slice, scores.id, strict=True)) == sorted(active_pairs)
    assert (scores.slice_start == pd.to_datetime(scores.slice, unit="D", utc=True)).all()
    assert (scores.segment == scores.slice // 8).all()
    assert (scores.model_version.isna() == (scores.slice < 2)).all()
    # Only recipients have labels, so the supervised models score no other node.
    is_unlearned = (scores.segment > 0) & ~find_recipients(scores, EDGES)
    assert (scores.score.isna() == (scores.model_version.isna() | is_unlearned)).all()


def test_injected_anomalies_are_detected_and_alert_ids_are_unique(reference_run):
    assert compute_auroc(reference_run, LABELS) > 0.95
    alert_ids = read_alert_ids(reference_run)
    assert len(set(alert_ids)) == len(alert_ids) > 0


def test_shuffled_labels_give_chance_auroc(tmp_path, monkeypatch):
    skip_training(monkeypatch, "tabular", "unsupervised")
    edges, labels = generate_transfers(day_count=60)
    labels["label"] = np.random.default_rng(0).permutation(labels.label)
    run = replay_frames(tmp_path, edges, labels, segment="20d", detector="blend")
    assert compute_auroc(run, labels) == pytest.approx(0.5, abs=0.07)


def test_truncating_the_stream_changes_no_earlier_score_or_alert(reference_run, tmp_path):
    end_time = 19 * DAY_SECONDS
    edges, labels = EDGES[EDGES.ts < end_time], LABELS[LABELS.ts < end_time]
    truncated_run = replay_frames(tmp_path, edges, labels, **OPTIONS)
    assert_scores_equal(read_scores(truncated_run), read_scores(reference_run).query("slice < 19"))
    alerts = read_exported_alerts(truncated_run)
    assert alerts == read_exported_alerts(reference_run)[: len(alerts)]


def test_later_labels_and_fields_change_no_earlier_score(reference_run, tmp_path):
    # With `label_delay`, a label for day 15 is known on day 16, and affects features from day 17.
    labels = LABELS.assign(label=LABELS.label ^ (LABELS.ts >= 15 * DAY_SECONDS))
    is_later = EDGES.ts >= 17 * DAY_SECONDS
    edges = EDGES.assign(fee=EDGES.amount.where(is_later), channel=np.where(is_later, "web", None))
    scores = read_scores(replay_frames(tmp_path, edges, labels, **OPTIONS))
    reference = read_scores(reference_run)
    assert_scores_equal(scores.query("slice < 17"), reference.query("slice < 17"))
    assert not np.allclose(scores.query("slice >= 17").score, reference.query("slice >= 17").score)


def test_results_are_independent_of_row_order_and_batch_sizes(reference_run, tmp_path, monkeypatch):
    monkeypatch.setattr(span_planning, "MAX_SPAN_EVENTS", 300)
    monkeypatch.setattr(nodes, "_GRAPHS_PER_BATCH", 61)
    shuffled_frames = (frame.sample(frac=1, random_state=1) for frame in (EDGES, LABELS))
    run = replay_frames(tmp_path, *shuffled_frames, **OPTIONS)
    assert count_spans(run) > count_spans(reference_run)
    assert_scores_equal(read_scores(run), read_scores(reference_run))
    assert read_alert_ids(run) == read_alert_ids(reference_run)


def test_replay_interrupted_at_every_commit_resumes_to_the_same_result(tmp_path, monkeypatch):
    options = {"segment": "8d", "detector": "trees"}
    edges, labels = generate_transfers(day_count=10)
    uninterrupted_run = replay_frames(tmp_path / "reference", edges, labels, **options)
    add_files, interrupted_keys = Commit.add_files, set()

    def add_files_and_interrupt_once(commit, files):
        files = list(filter(None, files))
        add_files(commit, files)
        if new_keys := {(file.kind, file.first_slice) for file in files} - interrupted_keys:
            interrupted_keys.update(new_keys)
            raise KeyboardInterrupt

    monkeypatch.setattr(Commit, "add_files", add_files_and_interrupt_once)
    for _ in range(40):
        try:
            egowatch.replay(tmp_path / "reference/stream", tmp_path / "run", **options)
            break
        except KeyboardInterrupt:
            continue
    assert len(interrupted_keys) > 20
    assert_scores_equal(read_scores(tmp_path / "run"), read_scores(uninterrupted_run))
    assert read_exported_alerts(tmp_path / "run") == read_exported_alerts(uninterrupted_run)


def test_imported_models_score_without_training(reference_run, tmp_path):
    run = replay_frames(tmp_path, EDGES, LABELS, model=reference_run, train=False, segment="8d")
    scores = read_scores(run)
    assert (scores.score.notna() == find_recipients(scores, EDGES)).all()
    expected = read_scores(reference_run).query("segment == 2").astype({"model_version": int})
    assert_scores_equal(scores.query("segment == 2"), expected)
    with Store(run) as store:
        assert len(ModelRegistry(store).list_records()) == 2


def test_replay_fails_only_if_most_records_are_rejected(tmp_path):
    source = tmp_path / "edges.csv"
    source.write_text("src,dst,ts,is_fraud\na,b,1,0\n,b,2,0\n,c,3,1\n")
    with pytest.raises(EgowatchError, match=r"2 of 3 records were rejected.*edges.csv.*src"):
        egowatch.replay(source, tmp_path / "run", map={"label": "is_fraud"})
    source.write_text("src,dst,ts\na,b,1\n,b,2\nb,c,3\n")
    egowatch.replay(source, tmp_path / "run")
    assert len((tmp_path / "run/rejects.jsonl").read_text().splitlines()) == 1
    assert read_scores(tmp_path / "run").id.tolist() == ["a", "b", "c"]


def test_labelled_stream_defaults_to_five_equal_segments(tmp_path, monkeypatch):
    skip_training(monkeypatch, "tabular", "unsupervised", "supervised")
    source = write_stream(tmp_path / "stream", *generate_transfers(day_count=20))
    egowatch.replay(source, tmp_path / "run", detector="trees")
    slice_counts = read_scores(tmp_path / "run").groupby("segment").slice.nunique()
    assert slice_counts.index.tolist() == [0, 1, 2, 3, 4]
    assert slice_counts.between(3, 5).all()


def test_unlabelled_segments_have_equal_event_counts(tmp_path):
    nodes = pd.DataFrame({"id": [7, 8, 9], "ts": np.array([-1, 0, 5]) * DAY_SECONDS})
    run = replay_frames(tmp_path, EDGES.head(0), nodes=nodes, segments=3)
    assert read_scores(run).segment.tolist() == [0, 1, 2]
