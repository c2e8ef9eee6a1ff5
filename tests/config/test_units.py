import pytest
from hypothesis import given
from hypothesis import strategies as st

from egowatch.config.units import Budget, Duration


@given(st.integers(0, 10**15))
def test_duration_round_trips_through_str(microseconds):
    assert Duration.parse(str(Duration(microseconds))) == microseconds


@pytest.mark.parametrize(
    ("text", "alert_count", "seconds"),
    [("200/1d", 200, 86400), ("5/h", 5, 3600), ("1/1.5m", 1, 90)],
)
def test_budget_is_parsed_into_count_and_period(text, alert_count, seconds):
    budget = Budget.parse(text)
    assert (budget.alert_count, budget.period.seconds) == (alert_count, seconds)
