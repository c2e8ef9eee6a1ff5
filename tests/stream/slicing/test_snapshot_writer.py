import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egowatch.errors import FencedError
from egowatch.snapshots.store.repositories.spans import get_event_totals, list_spans
from egowatch.snapshots.store.repositories.training_jobs import list_training_jobs
from tests.stream.slicing.harness import SlicingHarness

EDGE_ROWS = st.tuples(
    st.sampled_from("abc"),
    st.sampled_from("abc"),
    st.integers(-2, 16).map(lambda half_days: half_days / 2),
    st.sampled_from([None, "x", "y", "z"]),
)


@settings(max_examples=15)
@given(st.lists(EDGE_ROWS, min_size=1, max_size=25), st.sets(st.integers(0, 8)), st.randoms())
def test_snapshots_are_independent_of_order_batching_and_restarts(rows, restart_slices, random):
    with tempfile.TemporaryDirectory() as directory:
        single, batched = (SlicingHarness(Path(directory, name), segment="3d") for name in "ab")
        single.add_edges(*rows)
        single.writer.flush_slices()
        random.shuffle(rows)
        for start in range(0, len(rows), 7):
            batched.add_edges(*rows[start : start + 7])
        last_day = max(day for _, _, day, _ in rows)
        for restart_slice in sorted(number for number in restart_slices if number <= last_day):
            batched.close_slices(restart_slice)
            batched.writer = batched.create_writer()
        batched.writer.flush_slices()
        expected_edges = single.store.files.read_slices("edges").to_pylist()
        assert batched.store.files.read_slices("edges").to_pylist() == expected_edges
        assert list_training_jobs(batched.store) == list_training_jobs(single.store)
        totals = get_event_totals(single.store)
        assert get_event_totals(batched.store) == totals
        assert totals["edges"] + totals["duplicates"] == len(rows)


def test_exact_repeat_is_dropped_only_within_dedupe_window(tmp_path):
    harness = SlicingHarness(tmp_path, dedupe_window="2d")
    harness.add_edges(("a", "b", 0), ("a", "b", 0), ("a", "b", 0, "t1"))
    for before_slice in range(1, 6):
        harness.add_edges(("a", "b", 0, "t1"))
        harness.close_slices(before_slice)
    expected = [(0, "t1"), (0, None), (0, None), (3, "t1")]
    assert harness.read_rows("edges", "slice", "event_id") == expected


def test_late_events_and_labels_are_stored_in_the_open_slice(tmp_path):
    harness = SlicingHarness(tmp_path, label_delay="2d")
    harness.add_edges(("a", "b", 1))
    harness.close_slices(5)
    harness.add_edges(("late", "b", 2))
    harness.add_labels(*({"id": "a", "ts": day, "label": 1} for day in (1, 4, 40)))
    harness.close_slices(9)
    assert harness.read_rows("edges", "src", "slice") == [("a", 1), ("late", 5)]
    assert harness.read_rows("labels", "slice") == [(5,), (6,)]
    assert get_event_totals(harness.store)["late"] == 2


def test_provisional_slice_is_rewritten_with_later_events(tmp_path):
    harness = SlicingHarness(tmp_path)
    harness.add_edges(("a", "b", 0), ("c", "d", 1.5, "t1"))
    harness.writer.flush_slices()
    assert [span.provisional for span in list_spans(harness.store)] == [False, True]
    harness.add_edges(("e", "f", 1.2), ("c", "d", 1.5, "t1"), ("g", "h", 2))
    harness.close_slices(3)
    assert harness.read_rows("edges", "src", "slice") == [("a", 0), ("e", 1), ("c", 1), ("g", 2)]
    expected_totals = {"edges": 4, "nodes": 0, "labels": 0, "late": 0, "duplicates": 1}
    assert get_event_totals(harness.store) == expected_totals
    assert not any(span.provisional for span in list_spans(harness.store))


@pytest.mark.parametrize(
    ("boundaries", "expected_segments"), [([30], [0, 1, 1, 2]), ([], [0, 0, 0, 1])]
)
@pytest.mark.parametrize("segment_length", ["30d", "50d"])
def test_provisional_slice_keeps_its_segment_when_rewritten(
    tmp_path, boundaries, expected_segments, segment_length
):
    harness = SlicingHarness(tmp_path, segment=segment_length)
    harness.add_edges(("a", "b", 29), ("a", "b", 30))
    harness.create_writer(boundaries).flush_slices()
    for day in (30.5, 31, 60):
        harness.add_edges(("c", "d", day))
        harness.close_slices(int(day) + 1)
    assert [span.segment for span in list_spans(harness.store)] == expected_segments


def test_only_one_of_two_concurrent_writers_commits_a_span(tmp_path, monkeypatch):
    harness = SlicingHarness(tmp_path)
    harness.add_edges(("a", "b", 0))
    stage_table = harness.store.files.stage_table

    def run_second_writer_and_stage(*arguments):
        monkeypatch.undo()
        harness.create_writer().close_slices(1)
        return stage_table(*arguments)

    monkeypatch.setattr(harness.store.files, "stage_table", run_second_writer_and_stage)
    with pytest.raises(FencedError):
        harness.writer.close_slices(1)
    assert len(harness.store.files.read_slices("edges")) == 1
