"""Charts of score drift, feature drift and alert precision, for the report and the health page."""

from collections.abc import Iterable, Mapping

from egowatch.console.charts import Chart, SeriesData, build_chart
from egowatch.console.detectors import read_detector_styles
from egowatch.console.formatting import format_time
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.drift import (
    DriftMetrics,
    QuantileSummary,
    read_measured_windows,
)
from egowatch.snapshots.times import get_slice_start

_MAX_WINDOW_COUNT = 80
_ROLLING_WINDOW_COUNT = 5


def build_drift_charts(store: Store, slice_width: int) -> dict[str, Chart]:
    """Return charts of the newest drift windows by title. Empty if no window has been measured."""
    windows = read_measured_windows(store, _MAX_WINDOW_COUNT)
    if not windows:
        return {}
    labels = [format_time(get_slice_start(window.last_slice, slice_width)) for window in windows]
    window_metrics = [window.metrics for window in windows]
    score_series = _build_score_series(window_metrics, read_detector_styles(store))
    series_by_title = {
        "Scores: distance from the nearest recent period": score_series,
        "Features: the largest such distance": _build_feature_series(window_metrics),
        "Precision of alerts, as their labels arrive": _build_precision_series(window_metrics),
    }
    return {
        title: build_chart(labels, series_data, y_max=1)
        for title, series_data in series_by_title.items()
    }


def _build_score_series(
    window_metrics: list[DriftMetrics], detector_styles: Mapping[str, str]
) -> list[SeriesData]:
    series_data: list[SeriesData] = []
    for detector, style in detector_styles.items():
        summaries = (metrics.scores.get(detector) for metrics in window_metrics)
        distances = [summary.distance if summary else None for summary in summaries]
        series_data.append((detector.capitalize(), style, distances))
    drifts = [_get_max_drift(metrics.scores.values()) for metrics in window_metrics]
    return [*series_data, ("Break", "danger markers", drifts)]


def _build_feature_series(window_metrics: list[DriftMetrics]) -> list[SeriesData]:
    distances = [_get_max_distance(metrics.features.values()) for metrics in window_metrics]
    drifts = [_get_max_drift(metrics.features.values()) for metrics in window_metrics]
    return [("Any feature", "primary", distances), ("Break", "danger markers", drifts)]


def _build_precision_series(window_metrics: list[DriftMetrics]) -> list[SeriesData]:
    rolling_precisions = [
        _compute_pooled_precision(window_metrics[: index + 1][-_ROLLING_WINDOW_COUNT:])
        for index in range(len(window_metrics))
    ]
    drops = [metrics.precision if metrics.precision_dropped else None for metrics in window_metrics]
    return [
        ("Each period", "reference", [metrics.precision for metrics in window_metrics]),
        (f"The last {_ROLLING_WINDOW_COUNT} together", "primary", rolling_precisions),
        ("Drop", "danger markers", drops),
    ]


def _get_max_distance(summaries: Iterable[QuantileSummary]) -> float | None:
    distances = (summary.distance for summary in summaries if summary.distance is not None)
    return max(distances, default=None)


def _get_max_drift(summaries: Iterable[QuantileSummary]) -> float | None:
    """Return the largest distance among the `summaries` that exceed their limit."""
    return _get_max_distance(summary for summary in summaries if summary.exceeds_limit)


def _compute_pooled_precision(window_metrics: list[DriftMetrics]) -> float | None:
    labelled_count = sum(metrics.labelled for metrics in window_metrics)
    confirmed_count = sum(metrics.confirmed for metrics in window_metrics)
    return confirmed_count / labelled_count if labelled_count else None
