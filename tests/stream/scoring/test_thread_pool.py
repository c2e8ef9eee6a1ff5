import threading

import pyarrow as pa
import pytest

from egowatch.stream.alerting import explanations
from egowatch.stream.scoring import nodes
from egowatch.stream.scoring.thread_pool import ThreadPool
from tests.stream.event_builders import generate_background_events


def test_map_runs_concurrently_and_preserves_order(monkeypatch):
    monkeypatch.setattr(pa, "cpu_count", lambda: 2)
    barrier = threading.Barrier(2, timeout=30)

    def negate_after_barrier(number):
        barrier.wait()
        return -number

    assert list(ThreadPool().map(negate_after_barrier, range(6))) == [0, -1, -2, -3, -4, -5]


def test_map_propagates_exception(monkeypatch):
    monkeypatch.setattr(pa, "cpu_count", lambda: 2)
    with pytest.raises(ZeroDivisionError):
        list(ThreadPool().map(lambda number: 1 / number, [2, 1, 0]))


def test_scores_and_alerts_are_independent_of_core_count(create_harness, monkeypatch):
    monkeypatch.setattr(nodes, "_GRAPHS_PER_BATCH", 37)
    monkeypatch.setattr(explanations, "_BATCH_SIZE", 3)

    def run_pipeline(core_count):
        monkeypatch.setattr(pa, "cpu_count", lambda: core_count)
        harness = create_harness().add_events(generate_background_events(range(10)))
        return harness.raise_alerts(), harness.read_scores("graph")

    serial_alerts, serial_scores = run_pipeline(1)
    threaded_alerts, threaded_scores = run_pipeline(4)
    assert len(serial_alerts) > 20
    assert threaded_alerts == serial_alerts
    assert threaded_scores.equals(serial_scores)
