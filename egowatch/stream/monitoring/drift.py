"""Compares each window with the recent ones, and raises health events.

A distribution has drifted when it differs from every recent window. So a weekend, a retrain or a
slow trend raises no event, and a lasting change raises one.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from statistics import median

import msgspec
import numpy as np

from egowatch.models.protocol import Subject
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.drift import (
    DriftMetrics,
    HealthEvent,
    HealthKind,
    MeasuredWindow,
    QuantileSummary,
    insert_health_events,
    read_measured_windows,
    read_unmeasured_windows,
    save_metrics,
)
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.stream.monitoring.measurement import QUANTILE_COUNT, measure_windows

_RECENT_WINDOW_COUNT = 14
_MIN_FEATURE_WINDOWS = 7
_MIN_WINDOWS_PER_MODEL = 3
_MIN_DISTANCE_LIMIT = 0.25
_MEDIAN_DISTANCE_FACTOR = 3
_MAX_POOLED_WINDOWS = 3  # the newest windows whose labels are tested together
_MIN_LABELLED_ALERTS = 10
_MAX_P_VALUE = 0.0001  # low, since each window is tested up to `_MAX_POOLED_WINDOWS` times
_MAX_NAMED_FEATURES = 5


def check_pending_windows(
    store: Store, subjects: Mapping[str, Subject], slice_width: int, *leases: Lease
) -> None:
    """Measure the closed windows that have no metrics, and commit their health events."""
    pending = read_unmeasured_windows(store)
    if not pending:
        return
    start_time = time.perf_counter()
    windows, events = read_measured_windows(store, _RECENT_WINDOW_COUNT), list[HealthEvent]()
    for measured in measure_windows(store, pending, subjects, slice_width):
        window, new_events = detect_drift(measured, windows)
        windows.append(window)
        events += new_events
    with store.commit(*leases) as commit:
        for window in windows[-len(pending) :]:
            save_metrics(commit, window)
        insert_health_events(commit, events)
        commit.increment_counters(seconds_alerts=time.perf_counter() - start_time)


def detect_drift(
    window: MeasuredWindow, earlier: Sequence[MeasuredWindow]
) -> tuple[MeasuredWindow, list[HealthEvent]]:
    """Return `window` with its distances and limits filled in, and its health events."""
    recent, current = earlier[-_RECENT_WINDOW_COUNT:], window.metrics
    scores = {}
    for detector, summary in current.scores.items():
        scored = [other for other in recent if detector in other.metrics.scores]
        version = window.model_versions.get(detector)
        same_model_count = sum(other.model_versions.get(detector) == version for other in scored)
        references = [other.metrics.scores[detector] for other in scored]
        has_limit = same_model_count >= _MIN_WINDOWS_PER_MODEL
        scores[detector] = _compare_summaries(summary, references, has_limit)
    features = {}
    for name, summary in (_find_missing_fields(current, recent) | current.features).items():
        references = [
            other.metrics.features[name] for other in recent if name in other.metrics.features
        ]
        has_limit = len(references) >= _MIN_FEATURE_WINDOWS
        features[name] = _compare_summaries(summary, references, has_limit)
    drop_message = _detect_precision_drop([*(other.metrics for other in recent), current])
    metrics = DriftMetrics(
        scores, features, current.labelled, current.confirmed, bool(drop_message)
    )
    findings = list(_describe_drift(metrics))
    if drop_message:
        findings.append(("precision_drop", "alerts", drop_message))
    events = [HealthEvent(window.last_slice, *finding, time.time()) for finding in findings]
    return msgspec.structs.replace(window, metrics=metrics), events


def _find_missing_fields(
    current: DriftMetrics, recent: Sequence[MeasuredWindow]
) -> dict[str, QuantileSummary]:
    """Return an all-missing summary for each field of the previous window whose table has rows."""
    table_prefixes = tuple({name.partition(".")[0] + "." for name in current.features})
    previous = recent[-1].metrics.features if recent else {}
    return {
        name: QuantileSummary([None] * QUANTILE_COUNT)
        for name, summary in previous.items()
        if name.startswith(table_prefixes) and summary.quantiles[0] is not None
    }


def _compare_summaries(
    summary: QuantileSummary, references: list[QuantileSummary], has_limit: bool
) -> QuantileSummary:
    """Add the Kolmogorov-Smirnov distance to the nearest of `references`, and its limit."""
    if not references:
        return summary
    quantiles = np.array([item.quantiles for item in (summary, *references)], np.float64)
    quantiles[np.isnan(quantiles)] = np.inf
    current, others = quantiles[0], quantiles[1:]
    points = np.hstack([np.broadcast_to(current, others.shape), others])
    other_ranks = (others[:, None, :] <= points[:, :, None]).sum(axis=2)
    max_gaps = np.abs(other_ranks - current.searchsorted(points, "right")).max(axis=1)
    distance = round(float(max_gaps.min() / QUANTILE_COUNT), 3)
    median_distance = median(
        [item.distance for item in references if item.distance is not None] or [0]
    )
    limit = round(max(_MIN_DISTANCE_LIMIT, _MEDIAN_DISTANCE_FACTOR * median_distance), 3)
    return QuantileSummary(summary.quantiles, distance, limit if has_limit else None)


def _describe_drift(metrics: DriftMetrics) -> Iterator[tuple[HealthKind, str, str]]:
    for detector, summary in metrics.scores.items():
        if summary.exceeds_limit:
            message = f"{detector} scores are unlike those of any recent period"
            yield "score_drift", detector, f"{message} (distance {summary.distance:.2f})"
    drifted = sorted(
        (-(summary.distance or 0), name)
        for name, summary in metrics.features.items()
        if summary.exceeds_limit
    )
    if drifted:
        named = [f"{name} (distance {-key:.2f})" for key, name in drifted[:_MAX_NAMED_FEATURES]]
        suffix = f" and {len(drifted) - len(named)} more" if len(drifted) > len(named) else ""
        message = f"features unlike those of any recent period: {', '.join(named)}{suffix}"
        yield "feature_drift", drifted[0][1], message


def _detect_precision_drop(history: list[DriftMetrics]) -> str | None:
    """Return a message if precision has significantly halved, counting from the last such drop."""
    drops = (index for index, metrics in enumerate(history) if metrics.precision_dropped)
    since_drop = history[max(drops, default=0) :]
    counts = np.array([(metrics.labelled, metrics.confirmed) for metrics in since_drop])
    for pooled_count in range(1, min(_MAX_POOLED_WINDOWS, len(counts) - 1) + 1):
        labelled, confirmed = counts[-pooled_count:].sum(axis=0).tolist()
        earlier_labelled, earlier_confirmed = counts[:-pooled_count].sum(axis=0).tolist()
        if (
            min(labelled, earlier_labelled) >= _MIN_LABELLED_ALERTS
            and 2 * confirmed * earlier_labelled < earlier_confirmed * labelled
            and _compute_p_value(confirmed, labelled, earlier_confirmed, earlier_labelled)
            < _MAX_P_VALUE
        ):
            return (
                "the precision of labelled alerts fell from "
                f"{earlier_confirmed / earlier_labelled:.2f} to "
                f"{confirmed / labelled:.2f} ({confirmed} of {labelled})"
            )
    return None


def _compute_p_value(successes: int, trials: int, other_successes: int, other_trials: int) -> float:
    """Fisher's exact test, one-sided for at most `successes`. Importing SciPy takes a second."""

    def compute_log_binomial(n: int, k: int) -> float:
        return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)

    total = successes + other_successes
    log_denominator = compute_log_binomial(trials + other_trials, total)
    return sum(
        math.exp(
            compute_log_binomial(trials, k)
            + compute_log_binomial(other_trials, total - k)
            - log_denominator
        )
        for k in range(max(total - other_trials, 0), successes + 1)
    )
