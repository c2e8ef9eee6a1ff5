import numpy as np
import pytest

from egowatch.models.baed.schedule import TrainingSchedule
from tests.models.baed.graphs import generate_examples


def count_samples(example_count, new_example_count=None):
    graphs = generate_examples(50).graphs.take(np.arange(example_count) % 50)
    schedule = TrainingSchedule.from_graphs(graphs, new_example_count, "cpu")
    return schedule.step_count * schedule.batch_size


def test_sample_count_grows_with_example_count_up_to_maximum():
    assert count_samples(500) < count_samples(5_000) < count_samples(200_000)
    assert count_samples(200_000) == pytest.approx(count_samples(400_000), rel=0.01)


def test_warm_start_sample_count_grows_with_new_example_count():
    assert count_samples(5_000, 0) < count_samples(5_000, 1_000) < count_samples(5_000)
