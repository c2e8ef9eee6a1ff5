"""The evidence graph of an alert or a case, for display and for GraphML export."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from egowatch.console.alert_entries import AlertEntry
from egowatch.console.formatting import format_iso_time
from egowatch.snapshots.amounts import find_amount_column
from egowatch.snapshots.events import NUMBER_PREFIX
from egowatch.stream.alerting.alert import ERASED, Alert, EgoGraph

_MAX_DISPLAYED_NODES = 50

Attributes = dict[str, Any]


@dataclass
class EvidenceGraph:
    """Node attributes by id, and edge attributes by (src, dst). The attribute names are public."""

    nodes: dict[str, Attributes] = field(default_factory=dict)
    edges: dict[tuple[str, str], Attributes] = field(default_factory=dict)

    def add_node(self, name: str, hop: int, weight: float = 0.0, label: int | None = None) -> None:
        node = self.nodes.setdefault(name, {"hop": hop, "weight": weight, "alerted": False})
        node |= {"hop": min(hop, node["hop"]), "weight": max(weight, node["weight"])}
        if label is not None:
            node.setdefault("known_label", label)

    def add_edge(self, src: str, dst: str, is_important: bool) -> None:
        self.edges.setdefault((src, dst), {"mattered": False})["mattered"] |= is_important

    def add_alert(self, alert: Alert, max_hops: int = 2) -> None:
        evidence, event = alert.evidence, alert.evidence.event
        important_edges = set() if event else {(edge.src, edge.dst) for edge in evidence.edges}
        self._add_ego_graph(evidence.ego_graph, important_edges, max_hops)
        # The ego-graph's node limit may have excluded the edge that an event alert is about.
        if event and event.dst and event.dst != ERASED:
            self.add_node(event.dst, 1)
            self.add_edge(alert.entity, event.dst, is_important=True)
        for link in evidence.edges:
            if link.ts and (edge := self.edges.get((link.src, link.dst))):
                edge |= {"event_count": link.event_count, "ts": format_iso_time(link.ts)}
                edge |= {"event_id": link.event_id or ""}
                if column := find_amount_column(NUMBER_PREFIX + name for name in link.fields):
                    edge["amount"] = link.fields[column.removeprefix(NUMBER_PREFIX)]

    def mark_alerted_nodes(self, case_entries: list[AlertEntry]) -> None:
        """Set `alerted` on each entry's entity, with the `alert_id` of its first entry."""
        for entry in reversed(case_entries):
            if node := self.nodes.get(entry.alert.entity):
                node |= {"alerted": True, "alert_id": entry.alert.alert_id}

    def prune_nodes(self, max_node_count: int) -> None:
        """Keep every alerted node, then up to `max_node_count` in all by alerted neighbours."""
        alerted_names = {name for name, node in self.nodes.items() if node["alerted"]}
        adjacent_pairs = {pair for src, dst in self.edges for pair in ((src, dst), (dst, src))}
        alerted_neighbour_counts = Counter(
            name for name, neighbour in adjacent_pairs if neighbour in alerted_names
        )
        ranked_names = sorted(
            self.nodes,
            key=lambda name: (name not in alerted_names, -alerted_neighbour_counts[name]),
        )
        retained_names = set(ranked_names[: max(max_node_count, len(alerted_names))])
        self.nodes = {name: node for name, node in self.nodes.items() if name in retained_names}
        self.edges = {
            endpoints: edge
            for endpoints, edge in self.edges.items()
            if retained_names.issuperset(endpoints)
        }

    def to_json(self) -> dict[str, list[Attributes]]:
        """Edges refer to nodes by index, so Cytoscape never parses an entity id as a selector."""
        node_indices = {name: index for index, name in enumerate(self.nodes)}
        return {
            "nodes": [{"name": name, **node} for name, node in self.nodes.items()],
            "edges": [
                {"source": node_indices[src], "target": node_indices[dst], **edge}
                for (src, dst), edge in self.edges.items()
            ],
        }

    def _add_ego_graph(
        self, ego_graph: EgoGraph, important_edges: set[tuple[str, str]], max_hops: int
    ) -> None:
        # All erased entities have the same placeholder id, so a suffix keeps their nodes distinct.
        names = [
            f"{name} {len(self.nodes) + index}" if name == ERASED else name
            for index, name in enumerate(ego_graph.nodes)
        ]
        for name, hop, weight, label in zip(
            names, ego_graph.hops, ego_graph.weights, ego_graph.labels, strict=True
        ):
            if hop <= max_hops:
                self.add_node(name, hop, weight, label)
        for src_index, dst_index in ego_graph.edges:
            if max(ego_graph.hops[src_index], ego_graph.hops[dst_index]) <= max_hops:
                src, dst = names[src_index], names[dst_index]
                self.add_edge(src, dst, is_important=(src, dst) in important_edges)


def build_alert_graph(entry: AlertEntry, case_entries: list[AlertEntry]) -> EvidenceGraph:
    graph = EvidenceGraph()
    graph.add_alert(entry.alert)
    graph.mark_alerted_nodes(case_entries)
    return graph


def build_case_graph(case_entries: list[AlertEntry], *, for_display: bool) -> EvidenceGraph:
    """Merge the ego-graphs of `case_entries`. With `for_display`, keep one hop and prune it."""
    graph = EvidenceGraph()
    for entry in case_entries:
        graph.add_alert(entry.alert, max_hops=1 if for_display else 2)
    graph.mark_alerted_nodes(case_entries)
    if for_display:
        graph.prune_nodes(_MAX_DISPLAYED_NODES)
    return graph
