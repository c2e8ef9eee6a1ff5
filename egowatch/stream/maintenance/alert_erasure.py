"""Erases an entity from alerts, their model inputs and verdicts. The budget's state has no ids."""

import re
from collections import Counter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from egowatch.snapshots.events import TEXT_PREFIX
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import DataFile
from egowatch.snapshots.store.repositories import alerts, case_actions, verdicts
from egowatch.stream.alerting.alert import ERASED, Alert, Link, Reason, decode_alert
from egowatch.stream.alerting.worker import invalidate_recent_alerts


def erase_from_alerts(store: Store, entity: str, value: str) -> Counter[str]:
    """Delete the alerts on `entity`, and redact its id and features from all other alerts.

    `value` is `entity` without its kind. It is redacted from texts, but not from other nodes' ids.
    """
    json_strings = [msgspec.json.encode(text).decode() for text in {entity, value}]
    affected, redacted_payloads, slices = {}, {}, set()
    # The second form is the id as a category in a feature's name.
    for slice_number, payload in alerts.search_payloads(
        store, [*json_strings, *(f"={text[1:-1]}" for text in json_strings)]
    ):
        alert = decode_alert(payload)
        if (redacted := _redact_alert(alert, entity, value)) != alert:
            affected[alert.alert_id] = alert
            slices.add(slice_number)
            if alert.entity != entity:
                redacted_payloads[alert.alert_id] = msgspec.json.encode(redacted).decode()
    old_files = {
        file for number in slices for file in store.files.list_files("alert_inputs", number, number)
    }
    new_files = [_redact_inputs(store, file, affected, entity, value) for file in old_files]

    with store.commit() as commit:
        commit.remove_files(old_files)
        commit.add_files(new_files)
        verdict_count = verdicts.delete_entity_verdicts(commit, entity)
        for seq, note in case_actions.search_notes(commit, value).items():
            pattern = rf"(?<!\w)(?:{re.escape(entity)}|{re.escape(value)})(?!\w)"
            redacted_note = re.sub(pattern, ERASED, note)
            case_actions.replace_note(commit, seq, redacted_note)
        alert_count = alerts.delete_entity_alerts(commit, entity)
        case_actions.delete_orphan_actions(commit)
        for alert_id, payload in redacted_payloads.items():
            alerts.replace_payload(commit, alert_id, payload)
        invalidate_recent_alerts(commit)
    mention_count = len(redacted_payloads)
    return Counter(
        {"alerts": alert_count, "verdicts": verdict_count, "mentions in alerts": mention_count}
    )


def _redact_alert(alert: Alert, entity: str, value: str) -> Alert:
    category_pattern = re.compile(rf"(?<==)(?:{re.escape(entity)}|{re.escape(value)})(?= |$)")

    def redact_id(node: Any) -> Any:
        return ERASED if node == entity else node

    def redact_value(cell: Any) -> Any:
        return ERASED if cell in (entity, value) else cell

    def redact_fields(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: redact_value(cell) for name, cell in fields.items()}

    def redact_reason(reason: Reason) -> Reason:
        feature = category_pattern.sub(ERASED, reason.feature)
        key = reason.key and category_pattern.sub(ERASED, reason.key)
        cell, usual = redact_value(reason.value), redact_value(reason.usual)
        return replace(reason, feature=feature, key=key, value=cell, usual=usual)

    evidence, ego_graph, event = alert.evidence, alert.evidence.ego_graph, alert.evidence.event
    if event:
        fields, entities = (
            redact_fields(event.fields),
            event.entities and redact_fields(event.entities),
        )
        event = replace(event, dst=redact_id(event.dst), fields=fields, entities=entities)
    labels = [
        None if node == entity else label
        for node, label in zip(ego_graph.nodes, ego_graph.labels, strict=True)
    ]
    evidence = replace(
        evidence,
        neighbours=[
            replace(neighbour, id=ERASED, label=None) if neighbour.id == entity else neighbour
            for neighbour in evidence.neighbours
        ],
        edges=[
            Link(redact_id(link.src), redact_id(link.dst))
            if entity in (link.src, link.dst)
            else replace(link, fields=link.fields and redact_fields(link.fields))
            for link in evidence.edges
        ],
        ego_graph=replace(ego_graph, nodes=list(map(redact_id, ego_graph.nodes)), labels=labels),
        event=event,
    )
    return replace(alert, reasons=list(map(redact_reason, alert.reasons)), evidence=evidence)


def _redact_inputs(
    store: Store, file: DataFile, affected: dict[str, Alert], entity: str, value: str
) -> DataFile | None:
    table = store.files.read_file(file)
    is_retained = np.ones(len(table), np.bool_)
    encoded = table["inputs"].to_pylist() if "inputs" in table.column_names else []
    for row in np.flatnonzero(pc.is_in(table["alert_id"], pa.array(list(affected)))).tolist():
        alert = affected[table["alert_id"][row].as_py()]
        is_retained[row] = alert.entity != entity
        if alert.evidence.event is None:
            nodes = np.array(alert.evidence.ego_graph.nodes, object)
            features = np.frombuffer(encoded[row], np.float32).reshape(len(nodes), -1).copy()
            features[nodes == entity] = np.nan
            encoded[row] = features.tobytes()
    columns = dict(zip(table.column_names, table.columns, strict=True))
    if encoded:
        columns["inputs"] = pa.array(encoded, pa.large_binary())
    for name in (name for name in table.column_names if name.startswith(TEXT_PREFIX)):
        columns[name] = pc.if_else(
            pc.is_in(columns[name], pa.array([entity, value])), None, columns[name]
        )
    return store.files.stage_replacement(file, pa.table(columns).filter(is_retained))
