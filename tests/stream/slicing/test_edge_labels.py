from unittest.mock import Mock

import pytest

from egowatch.snapshots.event_ids import get_event_ids
from egowatch.snapshots.events import Events
from egowatch.snapshots.slices import MAX_SLICE
from egowatch.snapshots.store.repositories.rejects import iterate_rejects
from egowatch.stream.ingest.event_buffer import REPLAYED_UNTIL
from egowatch.stream.maintenance.compaction import compact_buffer
from egowatch.stream.slicing.edge_labels import EdgeLabelResolver
from tests.stream.slicing.harness import SlicingHarness
from tests.streams import DAY, DAY_SECONDS, buffer_events, build_edge_events


def add_chargebacks(harness, day, *event_ids):
    harness.add_labels(*({"event_id": event_id, "ts": day, "label": 1} for event_id in event_ids))


def list_rejects(harness):
    return [row.payload for row in iterate_rejects(harness.store)]


def test_label_gets_the_time_and_entities_of_every_edge_with_its_event_id(tmp_path):
    harness = SlicingHarness(tmp_path, label_side="dst")
    edges = build_edge_events(("a", "shop", 1.25, "t1"), ("x", "y", 2, "t2")).edges
    buffer_events(harness.store, Events(edges.append_column("entity_device", [["d1", "d2"]])))
    harness.close_slices(2)
    harness.add_edges(("b", "bar", 3, "t1"), ("b", "bar", 3, "t1"))
    harness.close_slices(30)
    add_chargebacks(harness, 50, "t1")
    harness.close_slices(51)
    columns = ("id", "event_id", "entity_src", "entity_dst", "entity_device", "slice")
    assert harness.read_rows("labels", *columns) == [
        ("shop", "t1", "a", "shop", "d1", 50),
        ("bar", "t1", "b", "bar", None, 50),
    ]
    assert [ts.timestamp() / DAY_SECONDS for (ts,) in harness.read_rows("labels", "ts")] == [
        1.25,
        3,
    ]


def test_label_may_name_a_generated_event_id(tmp_path):
    harness, events = SlicingHarness(tmp_path), build_edge_events(("a", "b", 0), ("c", "d", 0))
    buffer_events(harness.store, events)
    harness.close_slices(1)
    add_chargebacks(harness, 5, get_event_ids(events.edges)[1].as_py())
    harness.close_slices(6)
    assert harness.read_rows("labels", "id") == [("c",)]


@pytest.mark.parametrize("restarts", [False, True])
def test_early_label_waits_for_its_edge_or_is_rejected_after_seven_days(tmp_path, restarts):
    harness = SlicingHarness(tmp_path)
    add_chargebacks(harness, 0, "early", "corrected", "unknown")
    harness.add_labels({"event_id": "corrected", "ts": 1, "label": 0})
    for day in range(8):
        assert not list_rejects(harness)
        if day == 4:
            harness.add_edges(("a", "b", 4.5, "early"), ("c", "d", 4.75, "corrected"))
        if restarts:
            harness.writer = harness.create_writer()
            compact_buffer(harness.store)
        harness.close_slices(day + 1)
    labels = harness.read_rows("labels", "id", "label", "known_at")
    assert [(*row, known_at.timestamp() / DAY_SECONDS) for *row, known_at in labels] == [
        ("a", 1, 4.5),
        ("c", 0, 4.75),
    ]
    (reject,) = list_rejects(harness)
    assert "no edge has the event_id 'unknown' after a wait of" in reject
    assert not harness.store.files.list_files("inbox_edge_labels")


def test_no_label_waits_at_the_end_of_a_replay(tmp_path):
    harness = SlicingHarness(tmp_path)
    harness.add_edges(("a", "b", 40, "t1"))
    add_chargebacks(harness, 0, "t1", "unknown")
    EdgeLabelResolver(harness.store, harness.settings).resolve_labels(MAX_SLICE)
    harness.close_slices(41)
    assert harness.read_rows("labels", "id", "slice") == [("a", 40)]
    assert ["'unknown'" in reject for reject in list_rejects(harness)] == [True]


def test_waiting_labels_are_not_read_again_until_their_edge_is_buffered(tmp_path, monkeypatch):
    harness = SlicingHarness(tmp_path)
    resolver = EdgeLabelResolver(harness.store, harness.settings)
    add_chargebacks(harness, 0, "t1")
    resolver.resolve_labels(1)
    read_file = Mock(wraps=harness.store.files.read_file)
    monkeypatch.setattr(harness.store.files, "read_file", read_file)
    harness.add_edges(("x", "y", 0.25, "other"))
    for _ in range(3):
        resolver.resolve_labels(1)
    assert [call.args[0].kind for call in read_file.call_args_list] == ["inbox_edges"]
    harness.add_edges(("a", "b", 0.5, "t1"))
    resolver.resolve_labels(1)
    assert harness.read_rows("inbox_labels", "id") == [("a",)]


def test_replayed_label_is_skipped_only_for_its_own_event(tmp_path):
    harness, label = SlicingHarness(tmp_path), {"id": "a", "ts": 0, "label": 1}
    harness.add_labels(label | {"event_id": "t1"})
    with harness.store.commit() as commit:
        commit.set_metadata(REPLAYED_UNTIL, DAY)
    harness.add_labels(label | {"event_id": "t1"}, label | {"event_id": "t2"})
    assert sorted(harness.read_rows("inbox_labels", "event_id")) == [("t1",), ("t2",)]


def test_second_search_reads_only_the_files_that_contain_an_event_id(tmp_path, monkeypatch):
    harness = SlicingHarness(tmp_path)
    for day in range(8):
        harness.add_edges((f"payer {day}", "shop", day, f"t{day}" if day != 4 else None))
        harness.close_slices(day + 1)
    add_chargebacks(harness, 50, "unknown")
    harness.close_slices(51)
    read_file = Mock(wraps=harness.store.files.read_file)
    monkeypatch.setattr(harness.store.files, "read_file", read_file)
    add_chargebacks(harness, 51, "t2", "unknown")
    harness.close_slices(52)
    files = [call.args[0] for call in read_file.call_args_list]
    assert [file.first_slice for file in files if file.kind == "edges"] == [2]
    assert harness.read_rows("labels", "id") == [("payer 2",)]
