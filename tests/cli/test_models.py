import json

import numpy as np
import pytest
from typer.testing import CliRunner

from egowatch.cli.app import app
from egowatch.errors import EgowatchError
from egowatch.models.detectors.graph import fitting
from egowatch.models.detectors.graph.fitting import fit_supervised_model
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.spans import get_last_span
from egowatch.stream.pipeline import Pipeline
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from tests.streams import (
    DAY_SECONDS,
    buffer_events,
    build_edge_events,
    generate_transfers,
    read_scores,
    replay_frames,
    skip_training,
)


@pytest.fixture(autouse=True)
def skip_tabular_training(monkeypatch):
    skip_training(monkeypatch, "tabular")


def run_models_command(run, *arguments):
    """Return the JSON rows of the graph detector's models."""
    command = ["models", *arguments, "--store", str(run), "--json"]
    output = CliRunner().invoke(app, command, catch_exceptions=False).output
    return [row for row in map(json.loads, output.splitlines()) if row["detector"] == "graph"]


def test_pin_unpin_rollback_and_promote_apply_to_a_running_pipeline(tmp_path):
    run = replay_frames(tmp_path, *generate_transfers(day_count=18), segment="8d")
    *_, previous_version, newest_version = (row["version"] for row in run_models_command(run))
    with Store(run) as store:
        settings = store.get_settings()
        pipeline = Pipeline(store, settings, live=True, wait_for_training=False)

        def score_day(day):
            """Return the version of the model that scored it."""
            buffer_events(store, build_edge_events(("a", "b", day + 0.5)))
            SnapshotWriter(store, settings).close_slices(day + 1)
            assert pipeline.scoring_workers["graph"].run_step()
            return get_last_span(store).model_versions["graph"]

        assert score_day(18) == newest_version
        assert run_models_command(run, "pin", str(previous_version))[-2]["state"] == "pinned"
        assert score_day(19) == previous_version
        run_models_command(run, "unpin")
        assert score_day(20) == newest_version
        assert run_models_command(run, "rollback")[-1]["state"] == "rolled back"
        assert score_day(21) == previous_version
        run_models_command(run, "promote", str(newest_version))
        assert score_day(22) == newest_version
    with pytest.raises(EgowatchError, match="no model 99"):
        run_models_command(run, "pin", "99")


def test_worse_model_is_listed_as_rejected_and_never_serves(tmp_path, monkeypatch):
    def fit_with_shuffled_holdout(examples, settings, previous_model, *arguments, **options):
        result = fit_supervised_model(examples, settings, previous_model, *arguments, **options)
        if previous_model:
            np.random.default_rng(0).shuffle(result.holdout_scores)
        return result

    monkeypatch.setattr(fitting, "fit_supervised_model", fit_with_shuffled_holdout)
    run = replay_frames(
        tmp_path, *generate_transfers(day_count=42, daily_edge_count=20), segment="20d"
    )
    *_, serving_row, rejected_row = run_models_command(run)
    assert (serving_row["state"], rejected_row["state"]) == ("serving", "rejected")
    assert rejected_row["decision"].startswith("worse on")
    assert read_scores(run).model_version.iloc[-1] == serving_row["version"]


def test_imported_model_is_compared_only_on_labels_after_its_training_data(tmp_path):
    edges, labels = generate_transfers(day_count=61, daily_edge_count=15)
    early_edges = edges[edges.ts < 31 * DAY_SECONDS]
    model_run = replay_frames(tmp_path / "model", early_edges, labels, segment="30d")
    run = replay_frames(tmp_path / "full", edges, labels, segment="30d", model=model_run)
    imported, on_same_labels, on_later_labels = (row["decision"] for row in run_models_command(run))
    assert imported == "from another run"
    assert on_same_labels == "too few labels to tell: 0 of 0 are anomalies"
    assert "held-out labels" in on_later_labels


def test_80_column_table_shows_the_time_of_day(tmp_path):
    run = replay_frames(tmp_path, *generate_transfers(day_count=4), slice="7h")
    times = [row["trained_before"].partition("T")[2] for row in run_models_command(run)]
    table = CliRunner().invoke(app, ["models", "--store", str(run)], env={"COLUMNS": "80"}).output
    assert any(times) and all(time in table for time in times)
