"""Handlers for the queue, the case page and downloads."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec
from aiohttp import web

from egowatch.console.alert_entries import (
    MAX_LISTED_ALERTS,
    AlertEntry,
    find_entries,
    list_case_entries,
)
from egowatch.console.csv_export import generate_csv_chunks
from egowatch.console.evidence_graph import EvidenceGraph, build_alert_graph, build_case_graph
from egowatch.console.graphml_export import encode_graphml
from egowatch.console.queue import EXPLORE_FILTER, format_cursor
from egowatch.console.request_context import (
    RequestContext,
    build_redirect,
    convert_input,
    read_request_context,
)
from egowatch.errors import InfrastructureError
from egowatch.snapshots.store.repositories.alert_queue import BoundedInt, SortKey
from egowatch.snapshots.store.repositories.audit_log import append_entry
from egowatch.snapshots.store.repositories.case_actions import (
    CaseAction,
    find_action,
    list_case_actions,
)
from egowatch.snapshots.store.repositories.cases import (
    VerdictRecord,
    get_last_verdict_seq,
    list_verdicts,
)
from egowatch.stream.alerting.casework import MAX_ANALYST_LENGTH, MAX_NOTE_LENGTH

_MAX_LISTED_ACTIONS = 100
_MAX_LISTED_CONFLICTS = 10

_logger = logging.getLogger(__name__)


class _GraphQuery(msgspec.Struct):
    scope: Literal["alert", "case"] = "alert"


class _BannerQuery(msgspec.Struct):
    decided: BoundedInt | None = None  # the `seq` of the action that led to this page


def render_queue_page(context: RequestContext) -> web.Response:
    queue, backward = context.create_queue(), "before" in context.fields
    cursor_text = context.fields.get("before" if backward else "after")
    cursor = convert_input(cursor_text.split("_"), SortKey) if cursor_text else None
    page = queue.read_page(cursor, backward=backward)
    return context.render_page(
        "queue.html",
        query=queue.query,
        page=page,
        format_cursor=format_cursor,
        detector_options={
            "": "Any detector",
            **{name: name.capitalize() for name in context.detector_styles},
            EXPLORE_FILTER: "Random draw",
        },
        kind_options={"": "Any kind"} | {kind: kind for kind in context.entity_kinds},
        match_count=queue.count_matches(page),
        max_match_count=queue.max_match_count,
        **_read_banner(context),
    )


def render_case_page(
    context: RequestContext,
    *,
    status: int = 200,
    error_message: str = "",
    conflicts: Sequence[VerdictRecord] = (),
) -> web.Response:
    store = context.store
    # Read first, so that any verdict that this page does not show will cause a conflict.
    last_verdict_seq = get_last_verdict_seq(store)
    entry = get_requested_entry(context)
    actions = list_case_actions(store, entry.alert.case_id, _MAX_LISTED_ACTIONS)
    listed_conflicts = conflicts[:_MAX_LISTED_CONFLICTS]
    records: list[CaseAction | VerdictRecord] = [*actions, *listed_conflicts]
    named_entries = find_entries(store, {record.alert_id for record in records if record.alert_id})
    verdicts = list_verdicts(store, [entry.alert.alert_id])
    return context.render_page(
        "case.html",
        status=status,
        entry=entry,
        alert=entry.alert,
        case=entry.case,
        case_entries=list_case_entries(store, entry),
        current_verdict=verdicts[-1] if verdicts and entry.status != "open" else None,
        actions=actions,
        alerts_by_id={named.alert.alert_id: named.alert for named in named_entries},
        last_verdict_seq=last_verdict_seq,
        error_message=error_message,
        conflicts=listed_conflicts,
        conflict_count=len(conflicts),
        max_listed_alerts=MAX_LISTED_ALERTS,
        max_listed_actions=_MAX_LISTED_ACTIONS,
        max_note_length=MAX_NOTE_LENGTH,
        max_analyst_length=MAX_ANALYST_LENGTH,
        **_read_banner(context),
    )


def redirect_to_adjacent_alert(context: RequestContext) -> web.Response:
    """Redirect to the next or previous row of the queue, or to the queue if there is none."""
    backward = context.request.match_info["direction"] == "previous"
    entry = context.create_queue().find_adjacent_entry(
        get_requested_entry(context), backward=backward
    )
    path = f"/alerts/{entry.alert.alert_id}" if entry else "/"
    return build_redirect(context.build_filtered_url(path))


def render_graph_json(context: RequestContext) -> web.Response:
    content = msgspec.json.encode(_build_evidence_graph(context, for_display=True).to_json())
    return web.Response(body=content, content_type="application/json")


def export_graphml(context: RequestContext) -> web.Response:
    alert, scope = get_requested_entry(context).alert, context.parse_fields(_GraphQuery).scope
    filename = f"{scope}-{alert.case_id if scope == 'case' else alert.alert_id}.graphml"
    _authorise_export(context, format="graphml", scope=scope, alert_id=alert.alert_id)
    content = encode_graphml(_build_evidence_graph(context, for_display=False))
    headers = _build_download_headers(filename, "application/graphml+xml")
    return web.Response(body=content, headers=headers)


async def export_csv(request: web.Request) -> web.StreamResponse:
    """Stream the matching alerts, so that memory use does not depend on their number."""
    context = await read_request_context(request)
    chunks = generate_csv_chunks(context.store, await asyncio.to_thread(context.create_queue))
    filters = msgspec.to_builtins(context.queue_filters)
    # The search text may be an entity's id, which the audit log must not keep.
    has_search = bool(filters.pop("search", ""))
    await asyncio.to_thread(
        _authorise_export, context, format="csv", filters=filters, has_search=has_search
    )
    headers = _build_download_headers("alerts.csv", "text/csv; charset=utf-8")
    response = web.StreamResponse(headers=headers)
    with suppress(ConnectionError):  # the client cancelled the download
        await response.prepare(request)
        while (chunk := await asyncio.to_thread(lambda: next(chunks, None))) is not None:
            await response.write(chunk)
    return response


def get_requested_entry(context: RequestContext) -> AlertEntry:
    alert_id = context.request.match_info["alert_id"]
    entries = find_entries(context.store, [alert_id])
    if not entries:
        raise web.HTTPNotFound(text=f"This store has no alert with id {alert_id!r}.")
    return entries[0]


def _read_banner(context: RequestContext) -> dict[str, Any]:
    """Return the verdict in the `decided` parameter and its first alert, if it is the analyst's."""
    action_seq = context.parse_fields(_BannerQuery).decided
    action = find_action(context.store, action_seq) if action_seq else None
    if not (action and action.alert_id and action.analyst == context.analyst_name):
        return {"decided_action": None, "decided_alert": None}
    alerts = (entry.alert for entry in find_entries(context.store, [action.alert_id]))
    return {"decided_action": action, "decided_alert": next(alerts, None)}


def _build_evidence_graph(context: RequestContext, *, for_display: bool) -> EvidenceGraph:
    entry = get_requested_entry(context)
    case_entries = list_case_entries(context.store, entry)
    if context.parse_fields(_GraphQuery).scope == "case":
        return build_case_graph(case_entries, for_display=for_display)
    return build_alert_graph(entry, case_entries)


def _authorise_export(context: RequestContext, **details: Any) -> None:
    """Check the user's role and commit the audit entry, before any data is sent."""
    context.require_analyst_role()
    try:
        with context.store.commit() as commit:
            append_entry(commit, context.actor, "export", address=context.request.remote, **details)
    except InfrastructureError as error:
        if context.authenticator.requires_sign_in:
            raise
        # Without sign-in, the console also serves a store that it cannot write to.
        _logger.warning("an export is missing from the audit log: %s", error)


def _build_download_headers(filename: str, content_type: str) -> dict[str, str]:
    disposition = f'attachment; filename="{filename}"'
    return {"Content-Type": content_type, "Content-Disposition": disposition}
