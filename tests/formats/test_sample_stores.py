"""The sample store of every format version is readable, and a pipeline resumes from it."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.catalogue.tables import FORMAT_VERSION, verdicts
from egowatch.snapshots.store.data_files import SLICED_KINDS
from egowatch.snapshots.store.repositories.alerts import read_alerts
from egowatch.snapshots.store.repositories.spans import get_event_totals
from egowatch.stream.alerting.alert import decode_alert
from egowatch.stream.alerting.recompute import recompute_alert
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.pipeline import Pipeline
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from tests.formats.recordings import read_stored_table
from tests.streams import build_edge_events, read_exported_alerts, read_scores


@pytest.fixture(params=range(1, FORMAT_VERSION + 1), ids="version-{}".format)
def store_path(request, tmp_path):
    shutil.unpack_archive(Path(__file__).with_name(f"store-{request.param}.zip"), tmp_path)
    return tmp_path


def test_content_is_readable_and_models_reproduce_alert_scores(store_path):
    expected_totals = json.loads((store_path / "totals.json").read_text())
    expected_ids = [alert["alert_id"] for alert in read_exported_alerts(store_path)]
    with Store(store_path) as store:
        assert get_event_totals(store) == expected_totals
        assert len(store.files.read_slices("edges")) == expected_totals["edges"]
        assert all(len(read_stored_table(store, kind)) for kind in SLICED_KINDS)
        assert [row.note for row in store.fetch_rows(verdicts.select())] == ["a note"]
        alerts = [decode_alert(alert.payload) for alert in read_alerts(store)]
        assert [alert.alert_id for alert in alerts] == expected_ids
        alert_by_model = {alert.model_version: alert for alert in alerts}
        assert {alert.detector for alert in alert_by_model.values()} == {"graph", "tabular"}
        for alert in alert_by_model.values():
            expected_score = pytest.approx(alert.score, rel=1e-3, abs=1e-4)
            assert recompute_alert(store, alert).score == expected_score


def test_pipeline_resumes_from_checkpoint_and_reproduces_provisional_scores(store_path):
    original_scores = read_scores(store_path)
    with Store(store_path) as store:
        assert store.files.list_files("checkpoints")
        settings = store.get_settings({"device": "cpu"})
        events = build_edge_events(("acct-0001", "new", 9.5))
        EventBuffer(store, settings.pipeline).add_events(events)
        snapshot_writer = SnapshotWriter(store, settings)
        pipeline = Pipeline(store, settings, live=True, wait_for_training=True)
        while snapshot_writer.close_slices(10):
            pipeline.process_closed_spans()
    scores = read_scores(store_path)
    pd.testing.assert_frame_equal(scores.query("slice < 9"), original_scores, atol=1e-3)
    assert scores.query("slice == 9").score.notna().tolist() == [True, True]
