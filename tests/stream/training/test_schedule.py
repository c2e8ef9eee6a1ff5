import numpy as np
import pytest

from egowatch.snapshots.store.repositories.spans import list_spans
from egowatch.snapshots.store.repositories.training_jobs import list_training_jobs
from egowatch.stream.training.schedule import compute_boundaries
from tests.stream.slicing.harness import SlicingHarness


def test_first_job_is_scheduled_by_event_count_and_later_jobs_by_segment(tmp_path):
    harness = SlicingHarness(tmp_path, segment="10d")
    harness.add_edges(*(("a", "b", day) for day in (0, 1, 2, 3, 12, 17_532) for _ in range(70)))
    harness.writer.flush_slices()
    jobs = [
        (job.slice, job.segment, job.starts_segment) for job in list_training_jobs(harness.store)
    ]
    assert jobs == [(2, 0, False), (12, 1, True), (17_532, 2, True)]
    assert [span.first_slice for span in list_spans(harness.store)] == [0, 2, 12, 17_532]


@pytest.mark.parametrize("copy_count", [1, 3])
def test_duplicate_events_do_not_change_job_slices(tmp_path, copy_count):
    harness = SlicingHarness(tmp_path)
    for _ in range(copy_count):
        harness.add_edges(*(("a", "b", index // 50, f"t{index}") for index in range(1400)))
    harness.writer.flush_slices()
    assert [job.slice for job in list_training_jobs(harness.store)] == [3, 24]


def test_boundaries_give_segments_equal_example_counts():
    assert compute_boundaries(np.repeat([3, 4, 8, 9, 20], [10, 10, 20, 5, 15]), 3) == [8, 9]
