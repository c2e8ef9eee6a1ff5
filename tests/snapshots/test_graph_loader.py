"""Checkpoints and retention change no ego-graph and no score."""

import numpy as np
import pandas as pd
import pytest

from egowatch.snapshots.graph_loader import GraphLoader
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.training_jobs import list_training_jobs
from tests.streams import (
    DAY_SECONDS,
    generate_transfers,
    read_scores,
    replay_frames,
    skip_training,
    use_small_spans,
)

EDGES, LABELS = generate_transfers(day_count=40, daily_edge_count=30)


def extract_at_slice(store, ids, slice_number):
    loader = GraphLoader(store, store.get_settings().pipeline)
    feature_keys = loader.get_feature_keys(slice_number)
    return loader.extract_as_of(ids, np.full(len(ids), slice_number), feature_keys)


@pytest.mark.parametrize("retention", [None, "5d"])
def test_historical_ego_graphs_are_independent_of_later_events(tmp_path, monkeypatch, retention):
    use_small_spans(monkeypatch)
    skip_training(monkeypatch, "tabular", "unsupervised")
    options = {"segment": "100d", "retention": retention}
    long_run, short_run = (
        replay_frames(tmp_path / str(days), EDGES[EDGES.ts < days * DAY_SECONDS], LABELS, **options)
        for days in (20, 10)
    )
    with Store(long_run) as store:
        ids = store.files.read_slices("node_scores", 9, 9, detector="graph")["id"].combine_chunks()
        extracted = extract_at_slice(store, ids, 9)
    with Store(short_run) as store:
        expected = extract_at_slice(store, ids, 9).graphs
    assert len(extracted.request_indices) == len(ids)
    actual = extracted.graphs
    np.testing.assert_array_equal(actual.edge_index, expected.edge_index)
    np.testing.assert_array_equal(
        actual.features[actual.row_index], expected.features[expected.row_index]
    )


def test_scores_are_independent_of_checkpoint_and_expiry_timing(tmp_path, monkeypatch):
    skip_training(monkeypatch, "tabular")
    options = {"segment": "19d", "retention": "5d", "disk_retention": "14d", "label_delay": "6d"}
    reference_run = replay_frames(tmp_path / "reference", EDGES, LABELS, **options)
    use_small_spans(monkeypatch)
    run = replay_frames(tmp_path / "small_spans", EDGES, LABELS, **options)
    with Store(run) as store:
        oldest_slice = store.files.read_slices("edges")["slice"][0].as_py()
        assert 15 < oldest_slice <= 26
        assert len(store.files.list_files("checkpoints")) > 2
        last_note = list_training_jobs(store)[-1].note
    assert last_note == f"skipped {24 * 18} labels older than --disk-retention"
    expected = read_scores(reference_run).query("slice >= @oldest_slice").reset_index(drop=True)
    labelled = expected.merge(LABELS.assign(slice=LABELS.ts // DAY_SECONDS))
    assert labelled.query("segment > 0").trees_score.notna().all()
    pd.testing.assert_frame_equal(read_scores(run), expected, atol=1e-5, check_dtype=False)
