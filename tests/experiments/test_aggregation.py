import pytest

from egowatch.experiments.aggregation import Estimate, estimate_metric


def test_estimate_excludes_a_seed_with_missing_records():
    records = [{"seed": seed, "x": x} for seed, x in [(1, 0), (1, 2), (2, 2), (2, 4), (3, 99)]]
    assert estimate_metric(records, "x") == Estimate(2, pytest.approx(2**0.5), 2)
    assert estimate_metric([{"seed": 1, "x": None}], "x") is None
