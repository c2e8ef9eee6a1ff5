"""Races in which another process commits between two reads of a stage."""

import numpy as np
import pyarrow as pa
import pytest

from egowatch.errors import FencedError
from egowatch.snapshots import graph_loader
from egowatch.snapshots.graph_loader import EXPIRED_THROUGH, GraphLoader
from egowatch.snapshots.store.repositories.cursors import (
    ALERT_STAGE,
    advance_cursors,
    get_completed_slice,
)
from egowatch.snapshots.store.repositories.spans import get_last_span, list_spans
from egowatch.stream.alerting import worker
from egowatch.stream.maintenance.compaction import compact_store
from egowatch.stream.pipeline import Pipeline
from egowatch.stream.slicing import span_planning
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from tests.streams import buffer_events, build_edge_events, create_store


def write_snapshots(store, *days):
    """Store one edge to `b` at each of `days`. The last slice is closed provisionally."""
    buffer_events(store, build_edge_events(*((f"payer {day}", "b", day) for day in days)))
    SnapshotWriter(store, store.get_settings()).flush_slices()


def complete_alert_stage(store, span):
    with store.commit() as commit:
        advance_cursors(commit, ALERT_STAGE, span)


def test_cursor_cannot_skip_a_replaced_provisional_span(tmp_path):
    store, _ = create_store(tmp_path)
    write_snapshots(store, 1)
    complete_alert_stage(store, get_last_span(store))
    write_snapshots(store, 1.5, 2)
    replacement_span, next_span = list_spans(store)
    with pytest.raises(FencedError):
        complete_alert_stage(store, next_span)
    complete_alert_stage(store, replacement_span)
    complete_alert_stage(store, next_span)


def test_replaced_provisional_span_raises_no_alerts_until_it_is_scored(tmp_path, monkeypatch):
    store, settings = create_store(tmp_path, device="cpu")
    pipeline = Pipeline(store, settings, live=True, wait_for_training=False)
    write_snapshots(store, 1)
    for scoring_worker in pipeline.scoring_workers.values():
        assert scoring_worker.run_step()
    assert pipeline.alert_worker.run_step()  # for the event batch

    def read_cursor_and_replace_span(*arguments):
        completed_slice = get_completed_slice(*arguments)
        write_snapshots(store, 1.5)
        return completed_slice

    monkeypatch.setattr(worker, "get_completed_slice", read_cursor_and_replace_span)
    with pytest.raises(FencedError):
        pipeline.alert_worker.run_step()
    assert get_completed_slice(store, ALERT_STAGE) < 1


def test_standby_graph_loader_misses_no_events_when_snapshots_expire(tmp_path, monkeypatch):
    monkeypatch.setattr(span_planning, "MAX_SPAN_EVENTS", 1)
    monkeypatch.setattr(graph_loader, "_MIN_CHECKPOINT_EVENTS", 1)
    store, settings = create_store(tmp_path, retention="8d", disk_retention="8d", segment="100d")
    write_snapshots(store, *range(30))
    standby_loader, active_loader = (GraphLoader(store, settings.pipeline) for _ in range(2))
    spans = list_spans(store)
    standby_loader.load_span(spans[0])
    for span in spans:
        active_loader.load_span(span)
        active_loader.save_checkpoint_if_needed()
        complete_alert_stage(store, span)
    compact_store(store, settings.pipeline)
    assert store.get_metadata(EXPIRED_THROUGH) > 8

    def extract_features(loader):
        graph = loader.load_span(spans[-1])
        centre = graph.ids.find_indices(pa.array(["b"]))
        return graph.extract(centre, [29], graph.get_feature_keys(29)).centre_inputs

    np.testing.assert_array_equal(extract_features(standby_loader), extract_features(active_loader))
