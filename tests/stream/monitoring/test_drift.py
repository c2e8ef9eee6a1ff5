import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from egowatch.snapshots.events import Events
from egowatch.snapshots.store.repositories.drift import (
    DriftMetrics,
    MeasuredWindow,
    QuantileSummary,
    read_health_events,
    read_measured_windows,
)
from egowatch.stream.monitoring import measurement
from egowatch.stream.monitoring.drift import detect_drift
from egowatch.stream.monitoring.windows import MIN_WINDOW_ROWS
from tests.stream.event_builders import generate_background_events
from tests.stream.pipeline_harness import StubNodeModel
from tests.streams import build_label_events


def generate_daily_windows(days, seed=0):
    """Return events with enough rows for each day to be one drift window."""
    return generate_background_events(days, MIN_WINDOW_ROWS, account_count=5_000, seed=seed)


def transform_column(table, name, transform):
    return table.set_column(table.column_names.index(name), name, transform(table[name]))


def list_health_events(harness):
    return [(event.slice, event.kind, event.subject) for event in read_health_events(harness.store)]


def test_stationary_stream_and_model_change_raise_no_event(create_harness):
    harness = create_harness().add_events(generate_daily_windows(range(20)))
    harness.serve_model(StubNodeModel(bias=3), first_slice=10)
    harness.raise_alerts(10)
    harness.raise_alerts()
    assert list_health_events(harness) == []
    windows = read_measured_windows(harness.store)
    assert [window.last_slice for window in windows] == list(range(18))
    assert windows[10].metrics.scores["graph"].distance > 0.7
    assert windows[-1].metrics.scores["graph"].limit is not None


@pytest.mark.parametrize(
    ("column_name", "transform"),
    [
        ("num_amount", lambda amounts: pc.multiply(amounts, 100.0)),
        ("num_amount", lambda amounts: pa.nulls(len(amounts), pa.float64())),
        ("text_channel", lambda channels: pa.array(["web"] * len(channels))),
    ],
)
def test_feature_drift_is_reported_once(create_harness, column_name, transform):
    later_events = generate_daily_windows(range(8, 13), seed=1)
    drifted_edges = transform_column(later_events.edges, column_name, transform)
    harness = create_harness().add_events(
        generate_daily_windows(range(8)), Events(drifted_edges, later_events.nodes)
    )
    harness.raise_alerts()
    field = column_name.partition("_")[2]
    assert list_health_events(harness) == [(8, "feature_drift", f"edges.{field}")]


def test_score_drift_is_detected_from_sample_of_large_window(create_harness, monkeypatch):
    monkeypatch.setattr(measurement, "_MAX_READ_ROWS", 300)
    early_events, later_events = (
        generate_background_events(hours / 24 + 0.01, accounts_per_day=25)
        for hours in (np.arange(96), np.arange(96, 150))
    )
    drifted_nodes = transform_column(later_events.nodes, "num_risk", lambda risk: pc.add(risk, 2.0))
    harness = create_harness(slice="1h")
    harness.add_events(early_events, Events(later_events.edges, drifted_nodes)).raise_alerts()
    assert list_health_events(harness) == [(119, "score_drift", "graph")]


def test_delayed_labels_raise_precision_drop(create_harness):
    harness = create_harness(alert_budget="20/1d").add_events(generate_daily_windows(range(6)))
    labels = []
    for alert in harness.raise_alerts(6):
        day = alert.slice_start.day - 1
        labels.append(
            {"id": alert.entity, "ts": day + 0.5, "known_at": day + 6, "label": int(day < 3)}
        )
    harness.add_events(build_label_events(*labels), generate_daily_windows(range(6, 14), seed=1))
    harness.raise_alerts()
    assert list_health_events(harness) == [(9, "precision_drop", "alerts")]
    precisions = [window.metrics.precision for window in read_measured_windows(harness.store)]
    assert precisions == [None] * 6 + [1, 1, 1, 0, 0, 0]


def test_weekly_cycle_trend_and_sampling_noise_raise_no_event():
    rng = np.random.default_rng(0)

    def generate_summary(mean):
        quantiles = np.quantile(rng.normal(mean, 1, 500), np.arange(1, 42, 2) / 42)
        return QuantileSummary(quantiles.tolist())

    earlier_windows = []
    for day in range(200):
        features = {
            "weekly": generate_summary(3 * (day % 7 > 4)),
            "timestamp": generate_summary(9 * day),
        }
        scores = {"graph": generate_summary(day / 20)}
        metrics = DriftMetrics(scores, features, 30, int(rng.binomial(30, 0.4)))
        window = MeasuredWindow(day, day, 500, {"graph": 1}, metrics)
        compared_window, events = detect_drift(window, earlier_windows)
        assert events == []
        earlier_windows.append(compared_window)


def test_replaced_label_counts_once_per_window(create_harness):
    harness = create_harness(alert_budget="20/1d").add_events(generate_daily_windows([0]))
    first_entity, second_entity, *_ = (alert.entity for alert in harness.raise_alerts(1))
    labels = [
        {"id": entity, "ts": 0, "label": label, "known_at": known_at}
        for entity, label, known_at in [
            (first_entity, 1, 1.1),
            (first_entity, 0, 1.2),
            (second_entity, 1, 1.3),
            (second_entity, 0, 2.5),
            ("without-alert", 1, 1),
        ]
    ]
    harness.add_events(build_label_events(*labels), generate_daily_windows(range(1, 5), seed=1))
    harness.raise_alerts()
    windows = read_measured_windows(harness.store)
    counts = [(window.metrics.labelled, window.metrics.confirmed) for window in windows]
    assert counts == [(0, 0), (2, 1), (1, 0)]
