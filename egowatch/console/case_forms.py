"""The handler of the case page's forms: verdicts, undos, comments and assignments."""

from urllib.parse import quote

import msgspec
from aiohttp import web

from egowatch.console.alert_entries import MAX_LISTED_ALERTS, AlertEntry, find_entries
from egowatch.console.alert_pages import get_requested_entry, render_case_page
from egowatch.console.queue import AlertQueue, QueueFilters
from egowatch.console.request_context import ANALYST_COOKIE, RequestContext, build_redirect
from egowatch.errors import EgowatchError, InfrastructureError
from egowatch.snapshots.store.repositories.alert_queue import BoundedInt
from egowatch.snapshots.store.repositories.cases import list_open_alert_ids
from egowatch.stream.alerting.casework import ConflictError, add_comment, assign_case
from egowatch.stream.alerting.verdicts import (
    Verdict,
    VerdictConflictError,
    record_verdict,
    undo_verdict,
)

_ANALYST_COOKIE_LIFETIME_SECONDS = 365 * 86_400


class _CaseForm(msgspec.Struct):
    """The pressed button sets one of the first four fields."""

    verdict: Verdict | None = None
    undo: BoundedInt | None = None  # the `seq` of the verdict's action
    comment: bool = False
    assign: bool = False
    note: str = ""
    assignee: str = ""
    # The store's state when the form was rendered, for optimistic concurrency control.
    last_verdict_seq: BoundedInt | None = msgspec.field(default=None, name="seen")
    expected_assignee: str = ""
    # If set, the verdict also covers the case's open alerts up to this `seq`.
    last_alert_seq: BoundedInt | None = msgspec.field(default=None, name="whole_case")


def submit_case_form(context: RequestContext) -> web.Response:
    """Apply the form and redirect, or render the case page with the reason for rejecting it."""
    # All input is parsed before the commit, so that a 4xx status means that nothing was recorded.
    entry, form = get_requested_entry(context), context.parse_fields(_CaseForm)
    location = context.build_filtered_url(f"/alerts/{entry.alert.alert_id}")
    store, case_id = context.store, entry.alert.case_id
    analyst, authentication = context.actor
    note = form.note.replace("\r\n", "\n").strip()
    try:
        if form.verdict:
            alert_ids = _list_covered_alerts(context, entry, form)
            (action_seq,) = record_verdict(
                store,
                alert_ids,
                form.verdict,
                analyst,
                note,
                after_seq=form.last_verdict_seq,
                authentication=authentication,
            )
            path = _find_next_path(context, entry) if form.verdict != "withdrawn" else None
            location = context.build_filtered_url(path or context.request.path, decided=action_seq)
        elif form.undo is not None:
            undo_verdict(store, form.undo, analyst, authentication=authentication)
        elif form.comment:
            add_comment(store, case_id, analyst, note)
        elif form.assign:
            assign_case(store, case_id, analyst, form.assignee.strip(), form.expected_assignee)
        else:
            raise web.HTTPBadRequest(text="The form needs verdict, undo, comment or assign.")
    except InfrastructureError:
        raise
    except EgowatchError as error:
        return render_case_page(
            context,
            status=409 if isinstance(error, ConflictError) else 422,
            error_message=str(error),
            conflicts=error.verdicts if isinstance(error, VerdictConflictError) else (),
        )
    response = build_redirect(location)
    if not context.session_name:
        context.set_cookie(
            response, ANALYST_COOKIE, quote(analyst, safe=""), _ANALYST_COOKIE_LIFETIME_SECONDS
        )
    return response


def _list_covered_alerts(context: RequestContext, entry: AlertEntry, form: _CaseForm) -> list[str]:
    """Return the `alert` fields, or else the alert in the path, and any that `whole_case` adds."""
    store, case_id = context.store, entry.alert.case_id
    alert_ids = list(dict.fromkeys(context.fields.getall("alert", [entry.alert.alert_id])))
    entries = find_entries(store, alert_ids[:MAX_LISTED_ALERTS])
    if sum(other.alert.case_id == case_id for other in entries) < len(alert_ids):
        raise web.HTTPBadRequest(
            text=f"The alert fields must name at most {MAX_LISTED_ALERTS} alerts, all of case "
            f"{case_id}; got {len(alert_ids)}."
        )
    if form.last_alert_seq is not None:
        alert_ids += list_open_alert_ids(store, case_id, form.last_alert_seq, form.last_verdict_seq)
    return alert_ids


def _find_next_path(context: RequestContext, entry: AlertEntry) -> str:
    """Return the case's next open alert, or the next row that no colleague has, or the queue."""
    queue, next_entry = context.create_queue(), None
    if queue.query.unit == "case":
        case_filters = QueueFilters(status="open", search=entry.alert.case_id)
        open_entries = AlertQueue(context.store, case_filters).read_page(size=1).entries
        next_entry = next(iter(open_entries), None)
    next_entry = next_entry or queue.find_adjacent_entry(entry, skip_colleagues=True)
    return f"/alerts/{next_entry.alert.alert_id}" if next_entry else "/"
