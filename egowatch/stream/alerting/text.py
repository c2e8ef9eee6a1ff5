"""Formats alerts as plain text."""

from egowatch.stream.alerting.alert import Alert, Event, Neighbour
from egowatch.stream.alerting.quantities import Quantity

_LABEL_SUFFIXES = {None: "", 0: ", labelled normal", 1: ", labelled anomalous"}
_MAX_FIELDS = 8


def render_alert(alert: Alert) -> str:
    """Control characters in ids and fields are escaped."""
    # It imports numba, which the other users of this module do not need.
    from egowatch.stream.alerting.sentences import describe_reasons

    scale = "score" if alert.probability is None else "probability"
    explore_note = ", drawn at random" if alert.explore else ""
    start = alert.slice_start.replace(tzinfo=None).isoformat(" ").removesuffix(" 00:00:00")
    lines = [
        f"{alert.entity} on {start}: {alert.detector} {scale} {_format_score(alert.score)} "
        f"(threshold {_format_score(alert.threshold)}{explore_note})",
        f"  alert {alert.alert_id}, case {alert.case_id}, model {alert.model_version}",
        *(f"  - {text}" for text in describe_reasons(alert)),
    ]
    evidence = alert.evidence
    if evidence.event:
        lines.append(f"  event: {_format_event(evidence.event)}")
    elif evidence.neighbours:
        lines.append(f"  neighbours: {', '.join(map(_format_neighbour, evidence.neighbours))}")
        lines.append(
            f"  edges: {', '.join(f'{link.src} -> {link.dst}' for link in evidence.edges[:5])}"
        )
    return "\n".join(map(escape_unprintable, lines))


def escape_unprintable(line: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


def _format_score(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def _format_neighbour(neighbour: Neighbour) -> str:
    notes = (", 2 hops" if neighbour.hop == 2 else "") + _LABEL_SUFFIXES[neighbour.label]
    return f"{neighbour.id} ({notes[2:]})" if notes else neighbour.id


def _format_event(event: Event) -> str:
    endpoints = f"{event.src} -> {event.dst}" if event.table == "edges" else None
    heading = (event.event_id, event.kind, endpoints, f"at {event.ts:%Y-%m-%d %H:%M:%S}")
    fields = [f"{name} {Quantity(value, is_exact=True)}" for name, value in event.fields.items()]
    ellipsis = ["..."] if len(fields) > _MAX_FIELDS else []
    return ", ".join([" ".join(filter(None, heading)), *fields[:_MAX_FIELDS], *ellipsis])
