"""Handlers for an entity's page and for its history panels, which the browser loads separately."""

import math
from collections.abc import Container
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from aiohttp import web

from egowatch.config.detector_names import GRAPH_DETECTOR, UNSUPERVISED_METHOD
from egowatch.config.entities import KIND_SEPARATOR
from egowatch.console.alert_entries import MAX_LISTED_ALERTS, find_entries, list_entity_entries
from egowatch.console.charts import Chart, build_chart
from egowatch.console.entity_history import (
    EventSelection,
    HistoryPage,
    PageCursor,
    find_entities,
    read_event_page,
    read_score_page,
)
from egowatch.console.formatting import format_time
from egowatch.console.reason_events import select_reason_events
from egowatch.console.request_context import RequestContext
from egowatch.snapshots.amounts import find_amount_column
from egowatch.snapshots.events import (
    ENTITY_PREFIX,
    EXTRA_PREFIXES,
    NUMBER_PREFIX,
    TableName,
    list_entity_columns,
)
from egowatch.snapshots.slices import MAX_SLICE
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.alert_queue import BoundedInt
from egowatch.snapshots.store.repositories.cases import find_alerted_slices
from egowatch.snapshots.store.repositories.models import list_models
from egowatch.stream.alerting.sentences import ReasonText

# templates/events_panel.html renders these itself.
_FIXED_COLUMNS = ("id", "src", "dst", "ts", "slice", "label", "known_at", "effective_time")
_MAX_HIGHLIGHTED_ROWS = 2_000


class _HistoryQuery(msgspec.Struct):
    """The URL query parameters. `alert_slice` is the slice of the alert on the enclosing page."""

    entity: str = msgspec.field(name="id")
    table: TableName = "edges"
    last_slice: BoundedInt | None = msgspec.field(default=None, name="through")
    offset: BoundedInt = msgspec.field(default=0, name="skip")
    alert_slice: BoundedInt | None = msgspec.field(default=None, name="focus")

    @property
    def page_cursor(self) -> PageCursor:
        candidates = (self.last_slice, self.alert_slice, MAX_SLICE)
        last_slice = next(candidate for candidate in candidates if candidate is not None)
        return PageCursor(last_slice, max(0, self.offset))


class _LookupQuery(_HistoryQuery):
    is_quiet: bool = msgspec.field(default=False, name="quiet")  # an unknown id is not reported
    is_on_entity_page: bool = msgspec.field(default=False, name="here")


class _EventsQuery(_HistoryQuery):
    alert_id: str | None = msgspec.field(default=None, name="alert")
    reason_index: BoundedInt | None = msgspec.field(default=None, name="reason")


def render_lookup_panel(context: RequestContext) -> web.Response:
    """Search one page of the history for the id, as given and with each kind as its prefix."""
    query = context.parse_fields(_LookupQuery)
    typed_ids = (f"{kind}{KIND_SEPARATOR}{query.entity}" for kind in context.entity_kinds)
    entities, next_slice = find_entities(
        context.store, [query.entity, *typed_ids], query.page_cursor.last_slice
    )
    return context.render_page(
        "lookup_panel.html", query=query, entities=entities, next_slice=next_slice
    )


def render_entity_page(context: RequestContext) -> web.Response:
    entity = context.parse_fields(_HistoryQuery).entity
    return context.render_page(
        "entity.html",
        entity=entity,
        entries=list_entity_entries(context.store, entity),
        max_listed_alerts=MAX_LISTED_ALERTS,
    )


def render_events_panel(context: RequestContext) -> web.Response:
    """Render a page of an entity's events, or of those that one of an alert's reasons is about."""
    query = context.parse_fields(_EventsQuery)
    reason, selection = _find_reason(context, query)
    entity, table_name, cursor = query.entity, query.table, query.page_cursor
    if selection:
        entity, table_name = selection.entity, selection.table_name
        cursor = replace(cursor, last_slice=min(cursor.last_slice, selection.last_slice))
    page = read_event_page(context.store, table_name, entity, cursor, selection)
    column_titles = {
        name: name.partition("_")[2] if name.startswith((*EXTRA_PREFIXES, ENTITY_PREFIX)) else name
        for name in page.rows.column_names
        if name not in _FIXED_COLUMNS and page.rows[name].null_count < len(page.rows)
    }
    return context.render_page(
        "events_panel.html",
        query=query,
        entity=entity,
        table_name=table_name,
        page=page,
        rows=page.rows.to_pylist(),
        column_titles=column_titles,
        max_slice=MAX_SLICE,
        reason=reason,
        selection=selection,
        totals=_sum_selected_rows(page, selection),
        pairs=_list_pairs(page) if selection and table_name == "edges" else [],
    )


def render_scores_panel(context: RequestContext) -> web.Response:
    store, query = context.store, context.parse_fields(_HistoryQuery)
    page = read_score_page(
        store, query.entity, query.page_cursor.last_slice, centred=query.last_slice is None
    )
    alerted_slices = find_alerted_slices(store, query.entity, GRAPH_DETECTOR)
    # The chart that contains the alert's slice comes first.
    score_groups = sorted(
        _group_scores_by_scale(store, page.rows).items(),
        key=lambda group: all(row["slice"] != query.alert_slice for row in group[1]),
    )
    charts = {
        title: _build_score_chart(rows, alerted_slices, query.alert_slice)
        for title, rows in score_groups
        if rows
    }
    return context.render_page(
        "scores_panel.html", query=query, page=page, charts=charts, max_slice=MAX_SLICE
    )


def _find_reason(
    context: RequestContext, query: _EventsQuery
) -> tuple[ReasonText | None, EventSelection | None]:
    if query.alert_id is None or query.reason_index is None:
        return None, None
    for entry in find_entries(context.store, [query.alert_id]):
        if 0 <= query.reason_index < len(entry.alert.reasons):
            reason = context.describe_reasons(entry.alert)[query.reason_index]
            slices = entry.sort_key.slice, context.settings.pipeline.slice
            return reason, select_reason_events(entry.alert, reason.basis, *slices)
    raise web.HTTPNotFound(text=f"Alert {query.alert_id!r} has no reason {query.reason_index}.")


def _sum_selected_rows(page: HistoryPage, selection: EventSelection | None) -> dict[str, float]:
    """Return the exact total of the reason's field, or else of the amount, by the field's name."""
    if not selection or (rows := page.selected_rows) is None:
        return {}
    column = selection.total_column
    column = column if column in rows.column_names else find_amount_column(rows.column_names)
    if column is None:
        return {}
    return {column.removeprefix(NUMBER_PREFIX): math.fsum(np.asarray(rows[column].drop_null()))}


def _list_pairs(page: HistoryPage) -> list[tuple[str, str]]:
    """Return the graph edges of the selected events, including those to linked entities."""
    rows = page.rows if page.selected_rows is None else page.selected_rows[:_MAX_HIGHLIGHTED_ROWS]
    sources, *targets = (
        rows[name].to_pylist() for name in list_entity_columns("edges", rows.column_names)
    )
    pairs = (pair for column in targets for pair in zip(sources, column, strict=True) if pair[1])
    return list(dict.fromkeys(pairs))


def _group_scores_by_scale(store: Store, scores: pa.Table) -> dict[str, list[dict[str, Any]]]:
    """Return rows by chart title: probabilities and unsupervised scores cannot share an axis."""
    unsupervised_versions = {
        record.version for record in list_models(store) if record.method == UNSUPERVISED_METHOD
    }
    rows = scores.to_pylist()
    return {
        "Probability, from the graph model": [
            row for row in rows if row["model_version"] not in unsupervised_versions
        ],
        "Anomaly score, from a graph model without labels": [
            row for row in rows if row["model_version"] in unsupervised_versions
        ],
    }


def _build_score_chart(
    rows: list[dict[str, Any]], alerted_slices: set[int], alert_slice: int | None
) -> Chart:
    def select_scores(slices: Container[Any]) -> list[float | None]:
        return [row["score"] if row["slice"] in slices else None for row in rows]

    series_data = [
        ("Score", "primary", [row["score"] for row in rows]),
        ("Alerted", "warning markers", select_scores({*alerted_slices} - {alert_slice})),
        ("The alert's slice", "danger markers", select_scores({alert_slice})),
    ]
    labels = [format_time(row["slice_start"]) for row in rows]
    slices = [row["slice"] for row in rows]
    return build_chart(labels, series_data, x_values=slices, size=(760, 170))
