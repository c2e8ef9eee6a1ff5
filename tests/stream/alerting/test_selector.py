import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egowatch.stream.alerting.selector import compute_threshold
from tests.stream.alerting.selector_harness import (
    SelectorHarness,
    build_rows,
    generate_ordinary_scores,
    generate_probabilities,
    spread_days,
)


def select_alerts(*frames, **options):
    return SelectorHarness(**options).select_alerts(*frames)


def count_by_day(alerts, day_count):
    return np.bincount(alerts["day"].astype(int), minlength=day_count)


@pytest.mark.parametrize(
    ("detector", "slice_width", "budget", "day_count", "rows_per_day", "max_alerts"),
    [
        ("tabular", "1d", "50/1d", 10, 8_000, 500),
        ("tabular", "1s", "50/1d", 10, 8_000, 500),
        ("graph", "1d", "50/1d", 10, 8_000, 500),
        ("graph", "1h", "2/1d", 100, 500, 200),
        ("graph", "14d", "3/1d", 140, 500, 420),
        ("tabular", "7d", "10/2d", 70, 1_000, 350),
        ("graph", "1d", "3/7d", 700, 100, 300),
    ],
)
def test_budget_is_spent_on_highest_scores(
    detector, slice_width, budget, day_count, rows_per_day, max_alerts
):
    rows = generate_probabilities(detector, spread_days(day_count, rows_per_day))
    alerts = select_alerts(rows, slice=slice_width, alert_budget=budget)
    assert 0.8 * max_alerts <= len(alerts) <= max_alerts
    assert (alerts["score"] >= np.sort(rows["score"])[-2 * max_alerts]).mean() > 0.85
    assert (alerts["score"] >= alerts["threshold"]).all()


@pytest.mark.parametrize("base_rate", [0.001, 0.02, 0.4])
@pytest.mark.parametrize("detector", ["graph", "tabular"])
def test_probability_near_base_rate_raises_no_alert(detector, base_rate):
    days = spread_days(6, 1_000)
    scores = base_rate * np.random.default_rng(0).uniform(0.6, 1.4, len(days))
    alerts = select_alerts(
        build_rows(detector, days, scores), build_rows(detector, 5.5, 0.9, ["fraud"])
    )
    assert alerts.query("day > 0.1")["entity"].tolist() == ["fraud"]


@pytest.mark.parametrize("scale", [1e-4, 0.25, 1e6])
@pytest.mark.parametrize("detector", ["graph", "tabular"])
def test_unsupervised_score_alerts_only_if_unusual_at_any_scale(detector, scale):
    rows = generate_ordinary_scores(detector, spread_days(10, 1_000), scale=scale)
    outlier = build_rows(detector, 9.5, 30 * scale, ["outlier"], is_probability=False)
    alerts = select_alerts(rows, outlier).query("day > 1")
    assert len(alerts) <= 5
    assert alerts.loc[alerts["threshold_margin"].idxmax(), "entity"] == "outlier"


def test_equal_unsupervised_scores_raise_no_alert():
    assert select_alerts(
        build_rows("tabular", spread_days(3, 500), 0.7, is_probability=False)
    ).empty


@pytest.mark.parametrize("factor", [20, 0.05])
def test_history_follows_new_model_and_lasting_shift(factor):
    for second_version in (1, 2):
        harness = SelectorHarness()
        harness.select_alerts(generate_ordinary_scores("tabular", spread_days(3, 500)))
        rows = generate_ordinary_scores("tabular", spread_days(40, 500, 3), 1, 0.25 * factor)
        outlier = build_rows("tabular", 42.5, 8 * factor, ["outlier"], is_probability=False)
        alerts = harness.select_alerts(rows, outlier, model_version=second_version)
        assert len(alerts.query("day > 5")) < 30
        assert "outlier" in set(alerts["entity"])


def test_repeated_bursts_do_not_become_ordinary():
    hosts = {day: [f"host-{day}-{index}" for index in range(3)] for day in (3, 6, 9)}
    bursts = [
        build_rows("tabular", day + np.arange(600) / 1e4, 7, hosts[day] * 200, is_probability=False)
        for day in hosts
    ]
    alerts = select_alerts(generate_ordinary_scores("tabular", spread_days(10, 100)), *bursts)
    burst_alerts = alerts.query("score == 7")
    assert burst_alerts["entity"].tolist() == [host for day in hosts for host in hosts[day]]


def test_many_payers_of_one_node_do_not_hide_later_outlier():
    alerts = select_alerts(
        generate_ordinary_scores("tabular", spread_days(4, 500)),
        build_rows("tabular", 2 + np.arange(100) / 1e3, 9, is_probability=False).assign(dst="mule"),
        build_rows("tabular", 3.5, 9, ["later"], is_probability=False),
    )
    assert "later" in set(alerts["entity"])


@pytest.mark.parametrize(("daily_count", "expected_late_count"), [(15, 15), (80, 0)])
def test_outliers_alert_in_their_first_slice_and_become_ordinary_only_if_frequent(
    daily_count, expected_late_count
):
    alerts = select_alerts(
        generate_ordinary_scores("graph", spread_days(16, 1_000)),
        build_rows("graph", np.arange(4, 16).repeat(daily_count), 9, is_probability=False),
        alert_share=0.2,
    )
    daily_counts = count_by_day(alerts.query("score == 9"), 16)
    assert daily_counts[4] == daily_count
    assert (daily_counts[12:] == expected_late_count).all()


def test_huge_score_alerts_as_first_scored_event_of_tiny_stream():
    harness = SelectorHarness()
    unscored = build_rows("tabular", spread_days(1, 130), np.nan, ["a", "b"] * 65, False)
    harness.select_alerts(unscored, model_version=0)
    alerts = harness.select_alerts(build_rows("tabular", 1.1, 25, ["a"], is_probability=False))
    assert alerts["entity"].tolist() == ["a"]


def test_first_few_nodes_of_unknown_scale_raise_no_alert():
    rows = generate_ordinary_scores("graph", spread_days(3, 12), scale=3)
    assert select_alerts(rows.assign(score=rows["score"] + 8), alert_share=1).empty


def test_mild_events_leave_tokens_for_severe_event_and_for_nodes():
    alerts = select_alerts(
        build_rows("tabular", spread_days(1, 5_000) / 2, [0.001] * 4 + [0.3] + [0.001] * 4_995),
        build_rows("tabular", spread_days(1, 200) / 2, 0.3),
        build_rows("tabular", 0.9, 0.99, ["severe"]),
        build_rows("graph", [0] * 1_000, [0.9] * 4 + [0.001] * 996),
        alert_budget="20/1d",
    )
    assert (alerts["score"] < 0.5).sum() >= 10
    assert alerts.query("score > 0.5")["detector"].tolist() == ["tabular"] + ["graph"] * 4


@pytest.mark.parametrize(("strong", "weak"), [("graph", "tabular"), ("tabular", "graph")])
@pytest.mark.parametrize("is_weak_calibrated", [True, False])
def test_weak_detector_does_not_starve_strong_one(strong, weak, is_weak_calibrated):
    days = spread_days(12, 4_000)
    is_high = np.arange(len(days)) % 100 == 0
    weak_rows = build_rows(weak, days, np.where(is_high, 0.15, 0.001))
    if not is_weak_calibrated:
        weak_rows = generate_ordinary_scores(weak, days)
        weak_rows.loc[is_high, "score"] = 4
    strong_rows = build_rows(strong, days, np.where(np.arange(len(days)) % 250, 0.001, 0.5))
    alerts = select_alerts(weak_rows, strong_rows, alert_budget="20/1d").query("day >= 2")
    counts = alerts["detector"].value_counts()
    assert counts[strong] >= 0.9 * 16 * 10
    assert counts[weak] >= 0.5 * 4 * 10


def test_highest_of_simultaneous_events_go_first():
    rows = generate_probabilities("tabular", np.zeros(5_000))
    alerts = select_alerts(rows, alert_budget="10/1d")
    assert len(alerts) >= 7
    assert alerts["score"].tolist() == rows["score"].nlargest(len(alerts)).tolist()


def test_equal_high_probabilities_alert_at_budget_rate():
    days = spread_days(8, 2_000)
    rows = build_rows("tabular", days, np.where(np.arange(len(days)) % 20, 0.001, 0.6))
    daily_counts = count_by_day(select_alerts(rows, alert_budget="20/1d"), 8)
    assert all(18 <= count <= 22 for count in daily_counts[2:])


def test_unused_budget_carries_over_for_one_period_and_threshold_recovers_after_burst():
    harness = SelectorHarness(alert_budget="10/1d")
    harness.select_alerts(generate_probabilities("graph", spread_days(2, 2_000)))
    alerts = harness.select_alerts(
        generate_probabilities("graph", spread_days(8, 2_000, 100)),
        build_rows("graph", [100] * 200, 0.999),
    )
    daily_counts = count_by_day(alerts, 108)[100:]
    assert 10 < daily_counts[0] <= 20
    assert daily_counts[3:].sum() >= 40
    assert harness.suppressed_count >= 180


def test_zero_budget_raises_no_alert():
    rows = generate_probabilities("graph", spread_days(3, 1_000))
    assert select_alerts(rows, alert_budget="0/1d", explore=0.5).empty


def test_alert_share_counts_entities_and_not_their_events():
    days = spread_days(20, 1_000)
    scores = np.where(np.arange(len(days)) % 41, 0.001, 0.99)
    rows = build_rows("tabular", days, scores, (np.arange(len(days)) % 40).astype(str))
    assert 35 <= len(select_alerts(rows, cool_down="0")) <= 0.05 * 40 * 20 + 1


@pytest.mark.parametrize(
    ("cool_down", "expected_days"),
    [(None, [0, 3, 10]), ("2d", [0, 2, 3, 5, 7, 9, 11]), ("0", range(12))],
)
def test_cool_down_suppresses_alerts_unless_score_escalates(cool_down, expected_days):
    alerts = select_alerts(
        build_rows("graph", spread_days(12, 500), 0.001),
        build_rows("graph", range(12), [0.4, 0.5, 0.45, *[0.9] * 9], ["mule"] * 12),
        cool_down=cool_down,
    )
    assert alerts["slice"].tolist() == list(expected_days)


@pytest.mark.parametrize("cool_down", [None, "0"])
def test_only_much_worse_event_alerts_again_in_same_slice(cool_down):
    scores = [6, 6, 7, 5, 40, 40, 1e6]
    alerts = select_alerts(
        generate_ordinary_scores("tabular", spread_days(2, 500)),
        build_rows("tabular", np.linspace(1.1, 1.9, 7), scores, ["payer"] * 7, False),
        cool_down=cool_down,
    )
    assert alerts.query("entity == 'payer'")["score"].tolist() == [6, 40, 1e6]


def test_node_alert_does_not_repeat_event_alert_but_later_event_is_new():
    alerts = select_alerts(
        *(build_rows(name, spread_days(2, 500), 0.001) for name in ("graph", "tabular")),
        build_rows("tabular", [0.5, 0.6, 1.5], [0.8, 0.3, 0.7], ["same", "worse", "later"]),
        build_rows("graph", [0, 0, 0], [0.85, 0.9, 0.99], ["same", "worse", "later"]),
        build_rows("graph_2", 0, 0.98, ["later"]),
    )
    assert alerts.groupby("entity")["detector"].agg(list).to_dict() == {
        "same": ["tabular"],
        "worse": ["tabular", "graph"],
        "later": ["graph", "tabular"],
    }


def test_explore_share_is_sampled_uniformly_by_seed():
    rows = generate_probabilities("graph", spread_days(10, 4_000))
    options = {"alert_budget": "100/1d", "explore": 0.4}
    alerts = select_alerts(rows, **options)
    assert 900 <= len(alerts) <= 1_000
    assert alerts["explore"].sum() == pytest.approx(400, abs=2)
    ranks = np.searchsorted(np.sort(rows["score"]), alerts.query("explore")["score"])
    assert np.histogram(ranks / len(rows), 4, (0, 1))[0].min() > 70
    reseeded = select_alerts(rows, **options, seed=1).query("explore")
    assert reseeded["entity"].isin(alerts["entity"]).mean() <= 0.05


@pytest.mark.parametrize("is_probability", [True, False])
def test_current_threshold_separates_next_alert_from_none(is_probability):
    generate_rows = generate_probabilities if is_probability else generate_ordinary_scores
    for factor, alert_count in ((0.9, 0), (1.1, 1)):
        harness = SelectorHarness(alert_budget="20/1d")
        harness.select_alerts(generate_rows("tabular", spread_days(2, 3_000)[:-1_000]))
        threshold = compute_threshold(harness.state, harness.limits, "tabular", is_probability)
        row = build_rows("tabular", 1.667, factor * threshold, is_probability=is_probability)
        assert len(harness.select_alerts(row)) == alert_count


@settings(max_examples=25)
@given(
    seed=st.integers(0, 10_000),
    alerts_per_period=st.sampled_from([1, 4, 50]),
    period_hours=st.sampled_from([1, 5, 24, 100]),
    alert_share=st.sampled_from([0.05, 1.0]),
    explore=st.sampled_from([0, 0.3, 1]),
)
def test_limits_hold_and_alerts_are_independent_of_steps_and_row_order(
    seed, alerts_per_period, period_hours, alert_share, explore
):
    rng = np.random.default_rng(seed)
    slice_numbers = np.cumsum(rng.choice([1, 1, 1, 7, 10_000], 40)) - 5_000
    row_counts, shifts = rng.choice([1, 5, 120], 40), rng.choice([0, 0, 0, 12, -40], 40)
    slices = np.repeat(slice_numbers, row_counts)
    nodes = np.concatenate([rng.permutation(150)[:count] for count in row_counts]).astype(str)
    log_odds = rng.normal(-3, 2, (2, len(slices))).round() + np.repeat(shifts, row_counts)
    probabilities, outlier_scores = (
        1 / (1 + np.exp(-log_odds)),
        rng.pareto(0.3, len(slices)).round(),
    )
    event_days, node_days = (slices + rng.integers(1, 4, len(slices)) / 5) / 12, (slices + 0.9) / 12
    is_probability = rng.random(len(slices)) < 0.5
    mixed_scores = np.where(is_probability, probabilities[1], outlier_scores)
    rows = pd.concat(
        [
            build_rows("graph", node_days, probabilities[0], nodes),
            build_rows("graph_2", node_days, outlier_scores, nodes, is_probability=False),
            build_rows("tabular", event_days, mixed_scores, nodes, is_probability),
        ]
    )
    options = {
        "slice": "2h",
        "alert_budget": f"{alerts_per_period}/{period_hours}h",
        "alert_share": alert_share,
        "explore": explore,
    }
    alerts = select_alerts(rows, **options)

    harness, shuffled = SelectorHarness(**options), rows.sample(frac=1, random_state=seed)
    steps = shuffled.groupby(np.sort(rng.choice(rows["day"], 4)).searchsorted(shuffled["day"]))
    stepwise = pd.concat([harness.select_alerts(step) for _, step in steps], ignore_index=True)
    pd.testing.assert_frame_equal(stepwise, alerts, check_exact=True, check_dtype=False)

    slice_counts = alerts["slice"].value_counts().reindex(slice_numbers, fill_value=0)
    assert (slice_counts.cumsum() <= alert_share * np.cumsum(row_counts) + 1 + 1e-9).all()
    period_counts = slice_counts.groupby(slice_numbers * 2 // max(period_hours, 2)).sum()
    period_budget = alerts_per_period * max(2 / period_hours, 1)
    assert period_counts.iloc[0] <= period_budget
    assert period_counts.max() <= period_budget + alerts_per_period
    adjacent = period_counts + period_counts.reindex(period_counts.index - 1, fill_value=0).values
    assert adjacent.max() <= 2 * period_budget + alerts_per_period
    assert np.isfinite(alerts[["threshold", "threshold_margin"]].to_numpy()).all()
