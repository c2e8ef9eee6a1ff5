"""Invalid arguments to `egowatch.replay` raise `EgowatchError`, and delete no existing data."""

from pathlib import Path

import pytest

import egowatch
from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.stream.training.registry import ModelRegistry
from tests.streams import generate_transfers, read_scores, replay_frames

EDGES = generate_transfers(day_count=1)[0].head(5)


@pytest.mark.parametrize(
    ("invalid_options", "expected_message"),
    [
        ({"device": "gpu"}, "--device must be"),
        ({"model": "~/other/run"}, "has no model"),
        ({"model": "~/run"}, "must be different runs"),
        ({"out": Path("s3://bucket/run")}, "--out must be a local directory"),
    ],
)
def test_invalid_option_is_rejected_before_the_run_is_overwritten(
    tmp_path, monkeypatch, invalid_options, expected_message
):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    scores = read_scores(replay_frames(tmp_path, EDGES))
    replay_frames(tmp_path / "other", EDGES)
    with pytest.raises(EgowatchError, match=expected_message):
        egowatch.replay("stream", **{"out": "~/run", "overwrite": True} | invalid_options)
    assert read_scores(tmp_path / "run").equals(scores)


def test_model_run_with_only_an_event_model_is_rejected(tmp_path):
    # Two accounts are too few for a node model, but their events are enough for an event model.
    edges = generate_transfers(day_count=3)[0].assign(src="a", dst="b")
    model_run = replay_frames(tmp_path / "model", edges)
    with Store(model_run) as store:
        assert [record.detector for record in ModelRegistry(store).list_records()] == ["tabular"]
    with pytest.raises(EgowatchError, match="has no model"):
        replay_frames(tmp_path, EDGES, model=model_run)


def test_data_frame_source_is_rejected_with_advice(tmp_path):
    with pytest.raises(EgowatchError, match="not a DataFrame: save a table with to_parquet"):
        egowatch.replay(EDGES, tmp_path)
