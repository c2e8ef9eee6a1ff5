"""Counts the stored alerts that hit a fraud, and the frauds that they caught.

A fraud is an event that is labelled anomalous, or a node and slice whose anomalous label is not
that of one of its events.
"""

from collections.abc import Collection
from datetime import datetime
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.detector_names import GRAPH_DETECTOR
from egowatch.config.entities import KIND_SEPARATOR
from egowatch.evaluation.labelled_events import LabelledEvents
from egowatch.snapshots.events import TIME_TYPE, concat_tables
from egowatch.snapshots.labels import find_event_labels
from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE, get_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.statistics import iterate_alert_subjects

_ALERT_SCHEMA = pa.schema(
    [
        ("detector", pa.string()),
        ("entity", pa.string()),
        ("slice", pa.int64()),
        ("explore", pa.bool_()),
        ("event_id", pa.string()),
        ("ts", TIME_TYPE),  # null in an alert on a node
    ]
)
_NODE_KEYS = ["entity", "slice"]
_UNLABELLED = -1

_Mask = NDArray[np.bool_]


class _Event(msgspec.Struct):
    event_id: str | None = None
    ts: datetime | None = None


class _Evidence(msgspec.Struct):
    event: _Event | None


class _Alert(msgspec.Struct):
    evidence: _Evidence


class AlertOutcomes:
    """Every stored alert with its label, and the pairs of an alert and a fraud that it caught."""

    def __init__(self, store: Store, labelled: LabelledEvents, examples: pa.Table) -> None:
        """`examples` has the `id`, `slice` and `label` of each labelled node and slice."""
        alerts = _read_alerts(store)
        alerts = alerts.append_column("alert", [np.arange(len(alerts))])
        is_on_event = alerts["ts"].is_valid()
        event_alerts, node_alerts = (
            alerts.filter(is_on_event),
            alerts.filter(pc.invert(is_on_event)),
        )
        nodes = _select_node_labels(examples, labelled.links)
        nodes = nodes.append_column("node", [np.arange(len(nodes))])
        events = labelled.events.append_column("event", [np.arange(len(labelled.events))])

        label_indices = find_event_labels(labelled.labels, event_alerts)
        has_label = label_indices >= 0
        on_events = _join(node_alerts, labelled.links, _NODE_KEYS)
        # An event alert takes its entity's node label only if its event has no label.
        on_nodes = _join(
            concat_tables([node_alerts, event_alerts.filter(~has_label)]), nodes, _NODE_KEYS
        )
        self._labels = np.full(len(alerts), _UNLABELLED, np.int8)
        self._labels[np.asarray(event_alerts["alert"])[has_label]] = labelled.labels["label"].take(
            label_indices[has_label]
        )
        for matches in (on_events, on_nodes):
            np.maximum.at(self._labels, np.asarray(matches["alert"]), np.asarray(matches["label"]))

        is_anomalous = pc.field("label") == 1
        fraud_events, fraud_nodes = events.filter(is_anomalous), nodes.filter(is_anomalous)
        event_pairs = concat_tables(
            matches.filter(is_anomalous).select(["alert", "event"])
            for matches in (on_events, _join(event_alerts, fraud_events, ["event_id", "ts"]))
        )
        node_pairs = on_nodes.filter(is_anomalous)
        self._frauds = concat_tables(
            [
                fraud_events.select(["id", "slice", "amount"]),
                fraud_nodes.select(_NODE_KEYS).rename_columns(["id", "slice"]),
            ]
        )
        self._pair_alerts = np.r_[event_pairs["alert"], node_pairs["alert"]]
        self._pair_frauds = np.r_[
            np.searchsorted(fraud_events["event"], event_pairs["event"]),
            np.searchsorted(fraud_nodes["node"], node_pairs["node"]) + len(fraud_events),
        ]
        self._alerts, self._has_labels = alerts, bool(len(examples))
        self._slices = get_slice_numbers(alerts)
        self._is_graph_selection = np.asarray(
            pc.and_not(pc.equal(alerts["detector"], GRAPH_DETECTOR), alerts["explore"]), np.bool_
        )

    def summarise_slices(self, first: int = MIN_SLICE, last: int = MAX_SLICE) -> dict[str, Any]:
        """Return the figures of the alerts and frauds of slices `first` to `last`."""
        is_selected = (self._slices >= first) & (self._slices <= last)
        frauds = self._frauds.filter((pc.field("slice") >= first) & (pc.field("slice") <= last))
        figures, totals = self._summarise_alerts(is_selected), self._summarise_frauds(frauds)
        return {
            **figures,
            "graph": int(self._is_graph_selection[is_selected].sum()),
            **totals,
            "recall": figures["frauds_caught"] / len(frauds) if len(frauds) else None,
        }

    def summarise_groups(self, kinds: Collection[str]) -> list[dict[str, Any]]:
        """Return the figures per detector and entity kind. Other prefixes than `kinds` are None."""
        alert_kinds = pa.nulls(len(self._alerts), pa.string())
        for kind in kinds:
            has_kind = pc.starts_with(self._alerts["entity"], kind + KIND_SEPARATOR)
            alert_kinds = pc.if_else(has_kind, kind, alert_kinds)
        groups = self._alerts.append_column("kind", alert_kinds).group_by(["detector", "kind"])
        groups = groups.aggregate([("alert", "list")]).sort_by(
            [("detector", "ascending"), ("kind", "ascending")]
        )
        summaries = []
        for detector, kind, alert_indices in zip(*groups.columns, strict=True):
            is_selected = np.zeros(len(self._alerts), np.bool_)
            is_selected[alert_indices.values] = True
            names = {"detector": detector.as_py(), "kind": kind.as_py()}
            summaries.append(names | self._summarise_alerts(is_selected))
        return summaries

    def _summarise_alerts(self, is_selected: _Mask) -> dict[str, Any]:
        labels = self._labels[is_selected]
        hit_count, labelled_count = int((labels == 1).sum()), int((labels != _UNLABELLED).sum())
        caught = self._frauds.take(np.unique(self._pair_frauds[is_selected[self._pair_alerts]]))
        return {
            "count": len(labels),
            "hits": hit_count,
            "labelled": labelled_count,
            "unlabelled": len(labels) - labelled_count,
            "precision": hit_count / len(labels) if len(labels) and self._has_labels else None,
            **{f"{name}_caught": value for name, value in self._summarise_frauds(caught).items()},
        }

    def _summarise_frauds(self, frauds: pa.Table) -> dict[str, Any]:
        has_amounts = self._frauds["amount"].null_count < len(self._frauds)
        return {
            "frauds": len(frauds),
            "entities": len(frauds["id"].unique()),
            "amount": pc.sum(pc.abs(frauds["amount"]), min_count=0).as_py()
            if has_amounts
            else None,
        }


def _read_alerts(store: Store) -> pa.Table:
    decoder, batches = msgspec.json.Decoder(_Alert), []
    for rows in iterate_alert_subjects(store, node_detector=GRAPH_DETECTOR):
        *columns, payloads = zip(*rows, strict=True)
        events = [(text and decoder.decode(text).evidence.event) or _Event() for text in payloads]
        event_columns = [event.event_id for event in events], [event.ts for event in events]
        batches.append(pa.record_batch([*columns, *event_columns], schema=_ALERT_SCHEMA))
    return pa.Table.from_batches(batches, _ALERT_SCHEMA).combine_chunks()


def _select_node_labels(examples: pa.Table, links: pa.Table) -> pa.Table:
    """Return the `examples` whose label is higher than that of each of their node's events."""
    nodes = examples.select(["id", "slice", "label"]).rename_columns({"id": "entity"})
    highest = links.group_by(_NODE_KEYS, use_threads=False).aggregate([("label", "max")])
    nodes = nodes.join(highest, _NODE_KEYS, use_threads=False)
    is_highest = pc.greater(nodes["label"], nodes["label_max"].fill_null(_UNLABELLED))
    return nodes.filter(is_highest).drop_columns("label_max")


def _join(alerts: pa.Table, rows: pa.Table, keys: list[str]) -> pa.Table:
    """Return each pair of one of `rows` and the index of an alert with the same `keys`."""
    return rows.join(alerts.select([*keys, "alert"]), keys, join_type="inner", use_threads=False)
