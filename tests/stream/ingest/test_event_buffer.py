from egowatch.stream.ingest.event_buffer import REPLAYED_UNTIL
from tests.stream.slicing.harness import SlicingHarness
from tests.streams import DAY


def finish_replay(harness, last_day):
    harness.writer.flush_slices()
    with harness.store.commit() as commit:
        commit.set_metadata(REPLAYED_UNTIL, last_day * DAY)


def test_replayed_events_and_labels_are_skipped_but_new_labels_are_stored(tmp_path):
    harness = SlicingHarness(tmp_path)
    replayed_label, new_label = ({"id": node_id, "ts": 1, "label": 1} for node_id in "ab")
    harness.add_edges(("a", "b", 1), ("a", "b", 2))
    harness.add_labels(replayed_label)
    finish_replay(harness, last_day=2)
    harness.add_edges(("a", "b", 1), ("a", "b", 2), ("a", "b", 2.5))
    harness.add_labels(replayed_label, new_label)
    harness.close_slices(3)
    assert harness.read_rows("edges", "slice") == [(1,), (2,), (2,)]
    assert harness.read_rows("labels", "id", "slice") == [("a", 1), ("b", 2)]
    assert harness.store.get_counters()["skipped"] == 3


def test_label_in_the_replayed_range_can_be_reversed_twice_across_restarts(tmp_path):
    harness = SlicingHarness(tmp_path)
    harness.add_edges(("a", "b", 1), ("a", "b", 9))
    finish_replay(harness, last_day=9)
    for day, label in enumerate([1, 0, 1], 10):
        harness.add_labels({"id": "a", "ts": 1, "label": label})
        harness.create_writer().close_slices(day)
    assert harness.read_rows("labels", "label") == [(1,), (0,), (1,)]
