"""Builds the alerts for the selected rows."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.entities import KIND_SEPARATOR
from egowatch.config.settings import Settings
from egowatch.models.protocol import Detector
from egowatch.snapshots.events import concat_tables
from egowatch.snapshots.graph_loader import GraphLoader
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.slices import get_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.alerts import ALERT_SUMMARY_SCHEMA
from egowatch.snapshots.store.repositories.event_batches import BatchRecord
from egowatch.stream.alerting.alert import SCHEMA_VERSION, Alert
from egowatch.stream.alerting.cases import CaseLinks, assign_cases
from egowatch.stream.alerting.event_records import convert_to_datetimes
from egowatch.stream.alerting.explanations import ExplainedAlerts, Explainer
from egowatch.stream.alerting.recent import ALERT_ID_LENGTH, RecentAlerts, build_alert_keys
from egowatch.stream.alerting.selector import Selection
from egowatch.stream.scoring.event_batches import BatchLoader
from egowatch.stream.scoring.thread_pool import ThreadPool


@dataclass(frozen=True)
class AlertBatch:
    rows: pa.Table
    """The catalogue's columns."""
    payloads: list[str]
    inputs: list[pa.Table]
    """An `alert_inputs` table for each detector that has alerts."""


class AlertBuilder:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        graph_loader: GraphLoader,
        batch_loader: BatchLoader,
        case_window_slices: int,
    ) -> None:
        self._store = store
        self._settings = settings.pipeline
        self._kinds = pa.array(settings.reading.entity_kinds.names, pa.string())
        self._graph_loader = graph_loader
        self._batch_loader = batch_loader
        self._case_window_slices = case_window_slices
        self._thread_pool = ThreadPool()

    def build_alerts(
        self,
        selection: Selection,
        ids: IdIndex,
        models: Mapping[str, Detector[Any] | None],
        batch: BatchRecord | None,
        recent: RecentAlerts,
    ) -> AlertBatch:
        """`selection.alerts` has indices into `ids` and `models`. `batch` has their events."""
        selected = selection.alerts
        if not len(selected):
            return AlertBatch(ALERT_SUMMARY_SCHEMA.empty_table(), [], [])
        entities = ids.get_ids(selected["entity"])
        table = pa.table(
            {
                "entity": entities,
                "entity_kind": self._get_kinds(entities),
                "detector": pa.array(list(models)).take(selected["detector"]),
                "slice": selected["slice"],
                "model_version": selected["model_version"],
                "score": selected["score"].astype(np.float64),
                "threshold_margin": selected["priority"],
                "explore": selected["explore"],
            }
        )
        # An event's evidence is as of the slice before its own. Events have even ticks.
        as_of = selected["slice"] - (selected["tick"] % 2 == 0)
        graph = self._graph_loader.load_slices(int(as_of.min()), int(as_of.max()))
        keyed_table = table.append_column("key", [selected["key"]])
        explainer = Explainer(graph, keyed_table, self._settings.ego_nodes)
        by_detector = [
            list(self._explain_alerts(explainer, model, batch, selected["slice"], alert_indices))
            for index, model in enumerate(models.values())
            if model and len(alert_indices := np.flatnonzero(selected["detector"] == index))
        ]
        explained = list(chain.from_iterable(by_detector))
        order = np.argsort(np.concatenate([part.alert_indices for part in explained]))
        alert_ids = _compute_alert_ids(self._settings.name, table, recent)
        links = CaseLinks.concat([part.links for part in explained])
        case_ids = assign_cases(alert_ids, selected, links, recent, self._case_window_slices)
        amounts = np.concatenate([part.amounts for part in explained])[order]
        table = table.append_column("alert_id", [alert_ids]).append_column("case_id", case_ids)
        table = table.append_column("amount", pa.array(amounts, from_pandas=True))
        payloads = self._encode_alerts(table, selection, explained, order.tolist())
        return AlertBatch(
            table,
            payloads,
            [_concat_inputs(parts, table) for parts in by_detector],
        )

    def _get_kinds(self, entities: pa.Array) -> pa.Array:
        prefixes = pc.extract_regex(entities, f"^(?P<kind>[^{KIND_SEPARATOR}]*){KIND_SEPARATOR}")
        return self._kinds.take(pc.index_in(prefixes.flatten()[0], self._kinds))

    def _explain_alerts(
        self,
        explainer: Explainer,
        model: Detector[Any],
        batch: BatchRecord | None,
        slices: Array,
        alert_indices: Array,
    ) -> Iterator[ExplainedAlerts]:
        if model.subject == "node":
            edges = self._store.files.read_slices("edges", int(slices[0]), int(slices[-1]))
            yield from explainer.explain_nodes(model, edges, alert_indices, self._thread_pool)
        elif batch:
            for events in self._batch_loader.load_batch(batch, model).values():
                yield from explainer.explain_events(model, events, alert_indices)

    def _encode_alerts(
        self,
        table: pa.Table,
        selection: Selection,
        explained: list[ExplainedAlerts],
        order: list[int],
    ) -> list[str]:
        """`order` gives each alert's index among the rows of `explained`."""
        reasons = list(chain.from_iterable(part.reasons for part in explained))
        evidence = list(chain.from_iterable(part.evidence for part in explained))
        is_probability = selection.alerts["is_probability"]
        fields: dict[str, Any] = {
            "schema_version": repeat(SCHEMA_VERSION),
            "slice_start": convert_to_datetimes(
                get_slice_numbers(table) * int(self._settings.slice)
            ),
            "threshold": selection.thresholds.tolist(),
            # NaN is encoded as null.
            "probability": np.where(is_probability, np.asarray(table["score"]), np.nan).tolist(),
            "reasons": map(reasons.__getitem__, order),
            "evidence": map(evidence.__getitem__, order),
            "truncated": repeat(msgspec.UNSET),
        }
        columns = (
            fields[name] if name in fields else np.asarray(table[name]).tolist()
            for name in Alert.__struct_fields__
        )
        return list(map(bytes.decode, map(msgspec.json.Encoder().encode, map(Alert, *columns))))


def _concat_inputs(explained: list[ExplainedAlerts], alerts: pa.Table) -> pa.Table:
    """Sorted by slice. Ego-graph batches already are, which avoids copying their large values."""
    inputs = concat_tables(batch.inputs for batch in explained)
    indices = np.concatenate([batch.alert_indices for batch in explained])
    for name in ("alert_id", "slice"):
        inputs = inputs.append_column(name, alerts[name].take(indices))
    return inputs.take(np.argsort(indices)) if (np.diff(indices) < 0).any() else inputs


def _compute_alert_ids(stream_name: str, alerts: pa.Table, recent: RecentAlerts) -> list[str]:
    """An id is a prefix of the SHA-256 of the NUL-separated name, detector, slice and entity.

    Further alerts with the same four add their number, from 2.
    """
    prefix, alert_ids = f"{stream_name}\0".encode(), []
    counts: Counter[bytes] = Counter()
    for key in build_alert_keys(alerts):
        counts[key] += 1
        number = counts[key] + recent.last_slice_counts[key]
        suffix = b"\0%d" % number if number > 1 else b""
        alert_ids.append(hashlib.sha256(prefix + key + suffix).hexdigest()[:ALERT_ID_LENGTH])
    return alert_ids
