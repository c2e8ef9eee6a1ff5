"""The handler for the health page: throughput, lag, drift and model history."""

import time

import numpy as np
from aiohttp import web

from egowatch.console.charts import Chart, build_chart
from egowatch.console.drift_charts import build_drift_charts
from egowatch.console.formatting import format_time
from egowatch.console.model_history import read_model_history
from egowatch.console.request_context import RequestContext
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.statistics import SpanTotals, list_recent_span_totals
from egowatch.snapshots.times import get_slice_start
from egowatch.stream.monitoring.status import get_store_status

_MAX_SPAN_COUNT = 1000
_MAX_BAR_COUNT = 40


def render_health_page(context: RequestContext) -> web.Response:
    store = context.store
    slice_width = store.get_settings().pipeline.slice
    return context.render_page(
        "health.html",
        read_at=time.time(),
        store_status=get_store_status(store),
        throughput_charts=_build_throughput_charts(store, slice_width),
        drift_charts=build_drift_charts(store, slice_width),
        model_history=read_model_history(store, slice_width),
    )


def _build_throughput_charts(store: Store, slice_width: int) -> dict[str, Chart]:
    """Return charts of the newest spans' event rate, in wall-clock and in event time, by title."""
    spans = list_recent_span_totals(store, _MAX_SPAN_COUNT)
    if not spans:
        return {}
    end_time = format_time(max(span.closed_at for span in spans))
    event_time_chart = _build_event_time_chart(spans, slice_width)
    return {
        f"Events per second, by the clock, until {end_time} UTC": _build_wall_clock_chart(spans),
        "Events per slice, averaged over each run of slices": event_time_chart,
    }


def _build_wall_clock_chart(spans: list[SpanTotals]) -> Chart:
    close_times = np.array([span.closed_at for span in spans])
    event_counts = np.array([span.event_count for span in spans])
    start_time = close_times.min()
    bin_seconds = np.ceil((np.ptp(close_times) + 1e-3) / _MAX_BAR_COUNT)
    bin_indices = ((close_times - start_time) // bin_seconds).astype(int)
    events_per_second = np.bincount(bin_indices, event_counts) / bin_seconds
    time_format = "%H:%M:%S" if bin_seconds * _MAX_BAR_COUNT < 86_400 else "%m-%d %H:%M"
    bin_starts = start_time + bin_seconds * np.arange(len(events_per_second))
    labels = [time.strftime(time_format, time.gmtime(start)) for start in bin_starts.tolist()]
    return build_chart(labels, [("Events", "primary bars", events_per_second.tolist())])


def _build_event_time_chart(spans: list[SpanTotals], slice_width: int) -> Chart:
    start_slices = np.array([span.first_slice for span in spans])
    end_slices = np.array([span.last_slice + 1 for span in spans])
    event_counts = np.array([span.event_count for span in spans])
    slices_per_bin = -(-(end_slices[-1] - start_slices[0]) // _MAX_BAR_COUNT)
    bin_edges = np.arange(start_slices[0], end_slices[-1] + slices_per_bin, slices_per_bin)
    # A span may cover many slices, so the cumulative count is interpolated linearly within it.
    cumulative_counts = np.cumsum(event_counts)
    counts_at_edges = np.interp(
        bin_edges,
        np.column_stack([start_slices, end_slices]).ravel(),
        np.column_stack([cumulative_counts - event_counts, cumulative_counts]).ravel(),
    )
    events_per_slice = np.diff(counts_at_edges) / np.diff(bin_edges.clip(max=end_slices[-1]))
    labels = [format_time(get_slice_start(start, slice_width)) for start in bin_edges[:-1].tolist()]
    return build_chart(labels, [("Events", "primary bars", events_per_slice.tolist())])
