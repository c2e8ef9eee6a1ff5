from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egowatch.snapshots.event_reader import read_ordered_events
from egowatch.snapshots.events import Events
from egowatch.snapshots.store.repositories.event_batches import list_batches
from egowatch.snapshots.store.repositories.spans import get_event_totals, list_spans
from egowatch.snapshots.store.repositories.training_jobs import list_training_jobs
from egowatch.stream.maintenance.compaction import compact_buffer
from tests.stream.slicing.harness import SlicingHarness
from tests.streams import DAY, buffer_events, build_edge_events, build_label_events


@pytest.fixture
def harness(tmp_path):
    return SlicingHarness(tmp_path)


def advance_watermark(harness, day):
    harness.close_slices(int(day))
    return harness.writer.write_batch(int(day * DAY))


def read_batch_sources(harness):
    """Return the `src` values of each batch's edges."""
    return [
        read_ordered_events(harness.store, DAY, batch.start_time, batch.stop_time)
        .edges["src"]
        .to_pylist()
        for batch in list_batches(harness.store)
    ]


def test_batches_follow_watermark_inside_open_slice(harness):
    harness.add_edges(("c", "x", 0.5), ("a", "x", 0.1), ("b", "x", 0.25), ("d", "x", 1.5))
    assert not advance_watermark(harness, 0.1)
    assert advance_watermark(harness, 0.3)
    assert not advance_watermark(harness, 0.4)
    assert read_batch_sources(harness) == [["a", "b"]]
    assert not list_spans(harness.store)

    advance_watermark(harness, 1.6)
    assert read_batch_sources(harness) == [["a", "b"], ["c"], ["d"]]
    assert harness.read_rows("edges", "src") == [("a",), ("b",), ("c",)]
    assert "effective_time" not in harness.store.files.read_slices("edges").column_names


def test_event_behind_watermark_joins_next_batch_and_keeps_its_snapshot_position(harness):
    harness.add_edges(("b", "x", 0.5))
    advance_watermark(harness, 0.6)
    harness.add_edges(("a", "x", 0.2), ("c", "x", 0.55))
    advance_watermark(harness, 0.6)
    assert read_batch_sources(harness) == [["b"], ["a", "c"]]

    harness.close_slices(1)
    assert read_batch_sources(harness) == [["b"], ["a", "c"]]
    assert harness.read_rows("edges", "src") == [("a",), ("b",), ("c",)]


def test_repeat_of_batched_event_is_dropped_after_restart(harness):
    for _ in range(3):
        harness.add_edges(("a", "x", 0.5, "pay-1"))
        harness.writer = harness.create_writer()
        advance_watermark(harness, 0.6)
    harness.close_slices(1)
    assert list(chain(*read_batch_sources(harness))) == ["a"]
    totals = get_event_totals(harness.store)
    assert (totals["edges"], totals["duplicates"]) == (1, 2)


@pytest.mark.parametrize("watermark_day", [0.8, 1.0])
def test_label_never_precedes_late_event_that_was_ingested_with_it(
    harness, monkeypatch, watermark_day
):
    harness.add_edges(("a", "x", 0.5), ("b", "x", 0.7))
    advance_watermark(harness, 0.6)
    label = build_label_events({"id": "late", "ts": 0.2, "known_at": 0.2, "label": 1})
    uningested = [Events.concat([build_edge_events(("late", "x", 0.2)), label])]
    list_files = harness.store.files.list_files

    def ingest_and_list_files(kind, *args, **kwargs):
        if kind == "inbox_labels" and uningested:
            buffer_events(harness.store, uningested.pop())
        return list_files(kind, *args, **kwargs)

    monkeypatch.setattr(harness.store.files, "list_files", ingest_and_list_files)
    advance_watermark(harness, watermark_day)
    harness.close_slices(2)
    events = read_ordered_events(harness.store, DAY, 0, 2 * DAY)
    edge_times = events.edges.to_pandas().set_index("src").effective_time
    assert events.labels["effective_time"].to_pylist() == [edge_times["late"]]


def test_first_batch_of_segment_creates_its_training_job_once(harness):
    harness.add_edges(("a", "x", 0.5), ("b", "x", 30.1), ("c", "x", 30.3))
    for day in (30.2, 30.4, 31):
        advance_watermark(harness, day)
        assert [(job.slice, job.segment) for job in list_training_jobs(harness.store)] == [(30, 1)]


def test_end_of_input_batches_event_in_last_microsecond(harness):
    harness.add_edges(("a", "x", 0.5), ("b", "x", (DAY - 0.5) / DAY))
    harness.writer.flush_slices()
    assert read_batch_sources(harness) == [["a", "b"]]


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(st.tuples(st.lists(st.integers(0, 29), max_size=4), st.booleans()), max_size=20),
)
def test_each_event_is_in_one_batch_whose_order_never_changes(tmp_path_factory, steps):
    harness = SlicingHarness(tmp_path_factory.mktemp("store"))
    added, first_reads = [], []
    for index, (times, is_end_of_input) in enumerate(steps):
        rows = [(f"{index}-{row}", "x", time / 10) for row, time in enumerate(times)]
        added += [src for src, _, _ in rows]
        harness.add_edges(*rows)
        if is_end_of_input and index % 4 == 0:
            harness.writer.flush_slices(last=index * 3 // 20)
        advance_watermark(harness, index * 3 / 20)
        compact_buffer(harness.store)
        first_reads += read_batch_sources(harness)[len(first_reads) :]
    harness.close_slices(4)

    batches = read_batch_sources(harness)
    assert batches[: len(first_reads)] == first_reads
    assert sorted(chain(*batches)) == sorted(added)
    assert sorted(src for (src,) in harness.read_rows("edges", "src")) == sorted(added)
    bounds = [(batch.start_time, batch.stop_time) for batch in list_batches(harness.store)]
    assert (np.diff(np.ravel(bounds)) >= 0).all()
