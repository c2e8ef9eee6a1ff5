"""Builds the evidence and the case links of alerts on events.

An event is alerted on before its slice closes. So its ego-graph is that of its entity at the end of
the previous slice, if the entity existed then, plus the event's own links.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.models.protocol import EventBatch
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.events import list_entity_columns
from egowatch.snapshots.graph import TemporalGraph
from egowatch.snapshots.slices import MIN_SLICE, get_slice_numbers
from egowatch.stream.alerting import cases, evidence
from egowatch.stream.alerting.alert import EgoGraph, Event, Evidence, Link, Neighbour
from egowatch.stream.alerting.cases import CaseLinks, build_case_links, find_hubs
from egowatch.stream.alerting.event_records import build_event_records
from egowatch.stream.alerting.evidence import MAX_LINKS, MAX_NEIGHBOURS, build_evidence, get_labels
from egowatch.stream.alerting.transactions import LinkDetails, iterate_link_details

_FEATURE_KEYS = cases.FEATURE_KEYS + evidence.FEATURE_KEYS

Indices = NDArray[np.int64]


class _EarlierNodes(NamedTuple):
    """One id column's entities as of the previous slice. `graphs` has those at `rows`."""

    ids: list[str | None]
    labels: list[int | None]
    is_hub: NDArray[np.bool_]
    rows: Indices
    graphs: EgoGraphs


def build_event_evidence(
    graph: TemporalGraph,
    batch: EventBatch,
    event_ids: pa.Array,
    alert_indices: Indices,
    max_nodes: int,
) -> tuple[Iterator[Evidence], CaseLinks]:
    events, as_of = batch.rows, get_slice_numbers(batch.rows) - 1
    entity_column, *linked_columns = list_entity_columns(batch.table_name, events.column_names)
    centres = _extract_nodes(graph, events[entity_column], as_of, max_nodes)
    linked = [_extract_nodes(graph, events[name], as_of, 2) for name in linked_columns]

    earlier_evidence = build_evidence(centres.graphs, graph.ids)
    earlier = dict(zip(centres.rows.tolist(), earlier_evidence, strict=True))
    records = build_event_records(batch, event_ids)
    evidence_records = (
        _add_event(
            earlier.get(row) or _build_isolated_evidence(str(centres.ids[row])),
            records[row],
            {node: nodes.labels[row] for nodes in linked if (node := nodes.ids[row]) is not None},
            details,
        )
        for row, details in enumerate(iterate_link_details(events, event_ids))
    )

    links = [CaseLinks(alert_indices, np.array(centres.ids, object), np.ones(len(events), bool))]
    for name, nodes in zip(linked_columns, linked, strict=True):
        rows = np.flatnonzero(np.asarray(events[name].is_valid()) & ~nodes.is_hub & ~centres.is_hub)
        node_ids = np.array(nodes.ids, object)[rows]
        links.append(CaseLinks(alert_indices[rows], node_ids, np.ones(len(rows), bool)))
    earlier_alerts = alert_indices[centres.rows]
    links.append(build_case_links(centres.graphs, graph.ids, earlier_alerts, is_earlier=True))
    return evidence_records, CaseLinks.concat(links)


def _extract_nodes(
    graph: TemporalGraph, ids: pa.ChunkedArray, as_of: Indices, max_nodes: int
) -> _EarlierNodes:
    """In a replay the graph already has later slices, so having an index is not enough."""
    nodes = graph.ids.find_indices(ids)
    last_expired_slices = as_of - graph.retention if graph.retention else MIN_SLICE
    rows = np.flatnonzero(graph.find_last_active(nodes, as_of) > last_expired_slices)
    graphs = graph.extract(nodes[rows], as_of[rows], _FEATURE_KEYS, max_nodes)
    labels, is_hub = np.full(len(ids), None), np.zeros(len(ids), np.bool_)
    centres = graphs.member_ptr[:-1]
    labels[rows], is_hub[rows] = get_labels(graphs)[centres], find_hubs(graphs)[centres]
    return _EarlierNodes(ids.to_pylist(), labels.tolist(), is_hub, rows, graphs)


def _build_isolated_evidence(entity: str) -> Evidence:
    return Evidence([], [], EgoGraph([entity], [0], [0.0], [None], []), None)


def _add_event(
    earlier: Evidence, event: Event, linked_labels: dict[str, int | None], details: LinkDetails
) -> Evidence:
    """Put the event's links first. This extends the lists of `earlier.ego_graph`."""
    ego_graph, neighbours = earlier.ego_graph, []
    entity = ego_graph.nodes[0]
    for node, label in linked_labels.items():
        if node == entity:
            continue
        if node not in ego_graph.nodes:
            ego_graph.nodes.append(node)
            ego_graph.hops.append(1)
            ego_graph.weights.append(0.0)
            ego_graph.labels.append(label)
        index = ego_graph.nodes.index(node)
        ego_graph.hops[index] = 1
        if (0, index) not in ego_graph.edges:
            ego_graph.edges.append((0, index))
        neighbours.append(Neighbour(node, 1, 0.0, label))
    neighbours += (other for other in earlier.neighbours if other.id not in linked_labels)
    links = [Link(entity, node, 1, *details) for node in linked_labels]
    links += (link for link in earlier.edges if link.src != entity or link.dst not in linked_labels)
    return Evidence(neighbours[:MAX_NEIGHBOURS], links[:MAX_LINKS], ego_graph, event)
