"""Selects the events that a reason is about, so that the case page can highlight them."""

from egowatch.console.entity_history import EventSelection
from egowatch.snapshots.events import ENTITY_PREFIX, NUMBER_PREFIX, TEXT_PREFIX
from egowatch.snapshots.features.behaviour.declarations import BehaviourFeature
from egowatch.snapshots.features.behaviour.scopes import ScopeType
from egowatch.snapshots.slices import MIN_SLICE
from egowatch.snapshots.times import EPOCH
from egowatch.stream.alerting.alert import Alert, Event
from egowatch.stream.alerting.sentences import NEIGHBOURS_ROLE, Basis

_OPPOSITE_ENDS = {"src": "dst", "dst": "src"}


def select_reason_events(
    alert: Alert, basis: Basis, alert_slice: int, slice_width: int
) -> EventSelection | None:
    """Return None for a reason that is not computed from events, such as a graph score."""
    if basis.wording.table_name is None:
        return None
    if event := alert.evidence.event:
        return _select_for_event(alert.entity, event, basis, alert_slice, slice_width)
    if basis.role is None and basis.wording.table_name != "edges":
        # A score uses the labels that were known before its slice.
        last_slice = alert_slice - (basis.wording.table_name == "labels")
        return EventSelection(alert.entity, basis.wording.table_name, last_slice)
    values, total_column = {}, None
    if basis.role:
        values = _select_role_edges(alert, basis.role)
    elif direction := basis.wording.direction:
        values = {"src" if direction == "out" else "dst": [alert.entity]}
    if basis.field and basis.category is not None:
        values["kind" if basis.field == "kind" else TEXT_PREFIX + basis.field] = [basis.category]
    elif basis.field:
        total_column = NUMBER_PREFIX + basis.field
    is_of_slice = " this slice" in basis.feature.key and "before this" not in basis.feature.key
    first_slice = alert_slice if is_of_slice else MIN_SLICE
    return EventSelection(
        alert.entity, "edges", alert_slice, first_slice, values=values, total_column=total_column
    )


def _select_role_edges(alert: Alert, role: str) -> dict[str, list[str]]:
    """Select the entity's edges with the ego-graph's members in `role`, or that lead to them."""
    graph = alert.evidence.ego_graph
    if role == NEIGHBOURS_ROLE:
        return {"src": graph.nodes, "dst": graph.nodes}
    # A role's first noun is its first hop: "receivers' other senders" are reached by sending.
    is_outgoing = role.removeprefix("the latest ").startswith("receiver")
    pairs = graph.edges if is_outgoing else [(dst, src) for src, dst in graph.edges]
    # An ego-graph lists the entity's neighbours by their last edge, newest first.
    members = [graph.nodes[other] for own, other in sorted(pairs) if own == 0 and other]
    own_end = "src" if is_outgoing else "dst"
    selected_members = members[:1] if role.startswith("the latest ") else members
    return {own_end: [alert.entity], _OPPOSITE_ENDS[own_end]: selected_members}


def _select_for_event(
    entity: str, event: Event, basis: Basis, alert_slice: int, slice_width: int
) -> EventSelection:
    ends = {"src": event.src, "dst": event.dst} if event.table == "edges" else {"id": entity}
    ids = {name: value for name, value in ends.items() if value is not None}
    linked_ids = {ENTITY_PREFIX + name: value for name, value in (event.entities or {}).items()}
    feature = basis.feature
    if not (
        isinstance(feature, BehaviourFeature)
        and (scope := feature.scope)
        and scope.columns[0] in ids | linked_ids
    ):
        own_ids = {name: [value] for name, value in ids.items()}
        return EventSelection(
            entity, event.table, alert_slice, alert_slice, event.ts, event.ts, own_ids
        )
    texts = {TEXT_PREFIX + name: str(value) for name, value in event.fields.items()}
    event_values = texts | {"kind": event.kind or ""} | ids | linked_ids
    scope_entity = event_values[scope.columns[0]]
    if basis.wording.table_name == "labels":
        return EventSelection(scope_entity, "labels", alert_slice)
    renames = _OPPOSITE_ENDS if scope.type == ScopeType.REVERSE else {}
    values = {renames.get(name, name): [event_values.get(name, "")] for name in scope.columns}
    first_slice, first_time = MIN_SLICE, None
    if feature.statistic.endswith("_today"):
        first_time = event.ts.replace(hour=0, minute=0, second=0, microsecond=0)
        first_slice = int((first_time - EPOCH).total_seconds()) * 1_000_000 // slice_width
    return EventSelection(
        *(scope_entity, event.table, alert_slice, first_slice, first_time, event.ts),
        values=values,
        total_column=feature.number if first_time else None,
    )
