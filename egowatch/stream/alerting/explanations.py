"""Computes the reasons, evidence, case links and model inputs of alerts, in batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.models.protocol import Detector, EventBatch
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.event_ids import get_event_ids
from egowatch.snapshots.graph import TemporalGraph
from egowatch.snapshots.slices import get_slice_numbers, select_slices
from egowatch.stream.alerting import cases, evidence
from egowatch.stream.alerting.alert import Evidence, Reason
from egowatch.stream.alerting.cases import CaseLinks, build_case_links
from egowatch.stream.alerting.event_evidence import build_event_evidence
from egowatch.stream.alerting.evidence import build_evidence
from egowatch.stream.alerting.model_inputs import encode_event_inputs, encode_graph_inputs
from egowatch.stream.alerting.reasons import select_top_reasons
from egowatch.stream.alerting.transactions import get_amounts, sum_node_amounts
from egowatch.stream.scoring.event_batches import KeyedEvents
from egowatch.stream.scoring.thread_pool import ThreadPool

_BATCH_SIZE = 1024

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class ExplainedAlerts:
    """`reasons` and `evidence` are already encoded as JSON, which takes less memory."""

    alert_indices: Indices
    reasons: list[msgspec.Raw]
    evidence: list[msgspec.Raw]
    links: CaseLinks
    amounts: NDArray[np.float64]
    inputs: pa.Table


class Explainer:
    """An alert index is a row of `alerts`, which has the columns `entity`, `slice` and `key`."""

    def __init__(self, graph: TemporalGraph, alerts: pa.Table, max_nodes: int) -> None:
        self._graph = graph
        self._alerts = alerts
        self._max_nodes = max_nodes

    def explain_nodes(
        self,
        model: Detector[EgoGraphs],
        edges: pa.Table,
        alert_indices: Indices,
        thread_pool: ThreadPool,
    ) -> Iterator[ExplainedAlerts]:
        """`edges` has those of the alerts' slices."""
        explain = partial(self._explain_node_batch, model, edges)
        return thread_pool.map(explain, _split_batches(alert_indices))

    def explain_events(
        self, model: Detector[EventBatch], events: KeyedEvents, alert_indices: Indices
    ) -> Iterator[ExplainedAlerts]:
        """Explain those of `alert_indices` whose event is among `events`."""
        alert_keys = self._alerts["key"].take(alert_indices)
        matches = pc.index_in(pa.array(events.keys), alert_keys)
        event_rows = np.flatnonzero(matches.is_valid())
        alert_indices = alert_indices[np.asarray(matches.drop_null())]
        kinds = events.batch.rows["kind"].take(event_rows).combine_chunks()
        kind_codes = np.asarray(kinds.dictionary_encode(null_encoding="encode").indices)
        for code in np.unique(kind_codes):
            for indices in _split_batches(np.flatnonzero(kind_codes == code)):
                batch = events.batch.take(event_rows[indices])
                event_ids = get_event_ids(batch.rows, events.keys[event_rows[indices]])
                evidence_records, links = build_event_evidence(
                    self._graph, batch, event_ids, alert_indices[indices], self._max_nodes
                )
                yield ExplainedAlerts(
                    alert_indices[indices],
                    _encode_items(select_top_reasons(model.explain_batch(batch))),
                    _encode_items(evidence_records),
                    links,
                    get_amounts(batch.rows),
                    encode_event_inputs(batch, model.required_features),
                )

    def _explain_node_batch(
        self, model: Detector[EgoGraphs], edges: pa.Table, alert_indices: Indices
    ) -> ExplainedAlerts:
        alerts, ids, keys = (
            self._alerts.take(alert_indices),
            self._graph.ids,
            model.required_features,
        )
        slices = get_slice_numbers(alerts)
        all_keys = tuple(dict.fromkeys(keys + cases.FEATURE_KEYS + evidence.FEATURE_KEYS))
        nodes = ids.find_indices(alerts["entity"])
        graphs = batch = self._graph.extract(nodes, slices, all_keys, self._max_nodes)
        if all_keys != keys:
            features = graphs.features[:, : len(keys)].copy()
            batch = replace(graphs, feature_keys=keys, features=features)
        attribution = model.explain_batch(batch)
        edges = select_slices(edges, slices[0], slices[-1])
        return ExplainedAlerts(
            alert_indices,
            _encode_items(select_top_reasons(attribution)),
            _encode_items(build_evidence(graphs, ids, attribution.member_weight, (edges, slices))),
            build_case_links(graphs, ids, alert_indices),
            sum_node_amounts(edges, alerts),
            encode_graph_inputs(batch),
        )


def _encode_items(items: Iterable[list[Reason] | Evidence]) -> list[msgspec.Raw]:
    return list(map(msgspec.Raw, map(msgspec.json.Encoder().encode, items)))


def _split_batches(indices: Indices) -> list[Indices]:
    return [indices[start : start + _BATCH_SIZE] for start in range(0, len(indices), _BATCH_SIZE)]
