import numpy as np
import pytest

from egowatch.snapshots.store.repositories.spans import list_spans
from egowatch.stream.slicing import span_planning
from egowatch.stream.slicing.span_planning import count_by_slice
from tests.stream.slicing.harness import SlicingHarness


def test_only_a_single_slice_span_exceeds_max_span_events(tmp_path, monkeypatch):
    monkeypatch.setattr(span_planning, "MAX_SPAN_EVENTS", 10)
    harness = SlicingHarness(tmp_path)
    harness.add_edges(*(("a", "b", day) for day in np.repeat(range(5), [4, 4, 4, 30, 1])))
    harness.close_slices(5)
    assert [span.edges for span in list_spans(harness.store)] == [8, 4, 30, 1]


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_planning_examines_a_bounded_number_of_buffered_rows(tmp_path, monkeypatch, is_shuffled):
    monkeypatch.setattr(span_planning, "MAX_SPAN_EVENTS", 30)
    harness, examined_counts = SlicingHarness(tmp_path, segment="9999d"), []
    days = np.random.default_rng(0).permutation(500) if is_shuffled else np.arange(500)
    for batch in days.reshape(20, 25):
        harness.add_edges(*(("a", "b", day) for day in batch))

    def count_and_record(tables, open_slice):
        slices, row_counts = count_by_slice(tables, open_slice)
        examined_counts.append(row_counts.sum())
        return slices, row_counts

    monkeypatch.setattr(span_planning, "count_by_slice", count_and_record)
    harness.close_slices(500)
    assert max(examined_counts) <= 60
    assert harness.read_rows("edges", "slice") == [(day,) for day in range(500)]
