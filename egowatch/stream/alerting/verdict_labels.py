"""Builds the label of a verdict: on the alert's event if it has one, or on its entity and slice."""

from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import NamedTuple

import msgspec
import pyarrow as pa

from egowatch.config.settings import Settings
from egowatch.snapshots.events import ENTITY_PREFIX, LABEL_SCHEMA, TIME_TYPE
from egowatch.snapshots.labels import NODE_VERDICT_ID
from egowatch.snapshots.store.repositories.verdicts import AlertSubject, LoggedVerdict

_LABEL_BY_VERDICT = {"confirmed": 1, "dismissed": 0}


class _Event(msgspec.Struct):
    src: str | None
    dst: str | None
    ts: datetime
    event_id: str | None
    entities: dict[str, str] | None = None


class _Evidence(msgspec.Struct):
    event: _Event | None


class _Alert(msgspec.Struct):
    evidence: _Evidence


class _Target(NamedTuple):
    """What a label describes. The alerts with equal targets share one label."""

    ids: tuple[str, ...]
    ts: int
    event_id: str
    entity_columns: tuple[tuple[str, str], ...] = ()


def build_verdict_labels(
    subjects: dict[str, AlertSubject],
    verdicts: Mapping[str, str],
    earlier: list[LoggedVerdict],
    settings: Settings,
    open_slice: int | None,
) -> tuple[pa.Table, dict[str, int]]:
    """Return the labels of `verdicts`, and their `known_at`. All mappings are by alert id.

    A label is 1 if any alert with its target is confirmed. Event time may be years behind the wall
    clock, so `known_at` is the start of the open slice, and at least a microsecond after any
    verdict that the label replaces.
    """
    histories: defaultdict[_Target, list[LoggedVerdict]] = defaultdict(list)
    for logged in earlier:
        histories[_find_target(logged.subject, settings)].append(logged)
    ids_by_target = defaultdict(list)
    for alert_id, subject in subjects.items():
        ids_by_target[_find_target(subject, settings)].append(alert_id)
    rows = []
    known_at_by_alert: dict[str, int] = {}
    for target, alert_ids in ids_by_target.items():
        history = histories[target]
        current = {row.alert_id: row.verdict for row in history}
        current |= {alert_id: verdicts[alert_id] for alert_id in alert_ids}
        labels = (_LABEL_BY_VERDICT[name] for name in current.values() if name in _LABEL_BY_VERDICT)
        alert_slice = max(subjects[alert_id].slice for alert_id in alert_ids)
        known_slice = alert_slice if open_slice is None else max(alert_slice, open_slice)
        known_at = max(
            target.ts, known_slice * settings.pipeline.slice, *(row.known_at + 1 for row in history)
        )
        rows += _build_rows(target, max(labels, default=None), known_at)
        known_at_by_alert |= dict.fromkeys(alert_ids, known_at)
    entity_columns = sorted({name for target in ids_by_target for name, _ in target.entity_columns})
    schema = pa.schema([*LABEL_SCHEMA, *((name, pa.string()) for name in entity_columns)])
    return pa.Table.from_pylist(rows, schema), known_at_by_alert


def _find_target(subject: AlertSubject, settings: Settings) -> _Target:
    event = msgspec.json.decode(subject.payload, type=_Alert).evidence.event
    # An alert from store format 2 has no `entities`, and its verdicts have labelled its slice.
    if event is None or event.event_id is None or event.entities is None:
        return _Target((subject.entity,), subject.slice * settings.pipeline.slice, NODE_VERDICT_ID)
    ts = pa.scalar(event.ts, TIME_TYPE).value
    if event.src is None or event.dst is None:
        return _Target((subject.entity,), ts, event.event_id)
    entities = {"src": event.src, "dst": event.dst} | event.entities
    side = settings.reading.label_side
    ids = (event.src, event.dst) if side == "both" else (entities[side],)
    columns = tuple((ENTITY_PREFIX + name, entity) for name, entity in sorted(entities.items()))
    return _Target(ids, ts, event.event_id, columns)


def _build_rows(target: _Target, label: int | None, known_at: int) -> list[dict[str, object]]:
    row = {"ts": target.ts, "label": label, "known_at": known_at, "event_id": target.event_id}
    return [{**row, **dict(target.entity_columns), "id": node} for node in target.ids]
