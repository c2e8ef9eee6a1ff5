"""A reference implementation, in networkx and plain Python, of the graph as of a slice."""

import math

import networkx as nx
import numpy as np

from egowatch.snapshots.events import TABLES
from tests.snapshots.graph.builders import DAY


def build_networkx_graph(stream, as_of, retention):
    edges = _select_window_edges(stream, as_of, retention)
    return nx.DiGraph((row["src"], row["dst"]) for row in edges if row["src"] != row["dst"])


def compute_expected_features(stream, entity_id, as_of, retention):
    edges = _select_window_edges(stream, as_of, retention)
    network = build_networkx_graph(stream, as_of, retention)
    network.add_node(entity_id)
    incident_edges = [row for row in edges if entity_id in (row["src"], row["dst"])]
    mutual_neighbours = set(network.succ[entity_id]) & set(network.pred[entity_id])
    expected = {
        "counterparties out": network.out_degree(entity_id),
        "counterparties in": network.in_degree(entity_id),
        "counterparties both ways": len(mutual_neighbours),
        "self-loops": sum(row["src"] == row["dst"] for row in incident_edges),
        "slices with edges": len({row["slice"] for row in incident_edges}),
    }
    for direction, endpoint in (("out", "src"), ("in", "dst")):
        rows = [row for row in edges if row[endpoint] == entity_id]
        expected |= _compute_edge_features(rows, direction, as_of)
    first_slice = _find_first_retained_slice(stream, entity_id, as_of, retention)

    def select_rows(table_name, last_slice):
        rows = (row for row in stream[table_name] if row["id"] == entity_id)
        return [row for row in rows if first_slice <= row["slice"] <= last_slice]

    updates = select_rows("nodes", as_of)
    attributes = {
        name: value for row in updates for name, value in row.items() if value is not None
    }
    expected["x"] = min(attributes.get("num_x", math.nan), 1e30)
    expected |= {f"t={text}": attributes.get("text_t") == text for text in "abc"}
    return expected | _compute_label_features(select_rows("labels", as_of - 1), retention)


def _select_window_edges(stream, as_of, retention):
    last_expired_slice = as_of - (retention or math.inf)
    return [row for row in stream["edges"] if last_expired_slice < row["slice"] <= as_of]


def _find_first_retained_slice(stream, entity_id, as_of, retention):
    """Return the slice of the node's first event since it was last idle for a whole window."""
    rows = [row for name in TABLES for row in stream[name] if row["slice"] <= as_of]
    event_slices = {row["slice"] for row in rows if entity_id in map(row.get, ("id", "src", "dst"))}
    first_slice, next_slice = math.inf, as_of + 1
    for slice_index in sorted(event_slices, reverse=True):
        if next_slice - slice_index > (retention or math.inf):
            break
        first_slice = next_slice = slice_index
    return first_slice


def _compute_edge_features(rows, direction, as_of):
    numeric_rows = [row for row in rows if row["num_v"] is not None]
    values = [min(row["num_v"], 1e30) for row in numeric_rows]
    slice_values = [min(row["num_v"], 1e30) for row in numeric_rows if row["slice"] == as_of]
    last_ts = max((row["ts"] for row in rows), default=math.nan)
    kinds = [row["kind"] for row in rows]
    return {
        f"edges {direction}": len(rows),
        f"edges {direction} this slice": sum(row["slice"] == as_of for row in rows),
        f"recent edges {direction}": sum(2 ** ((row["slice"] - as_of) / 8) for row in rows),
        f"days since last edge {direction}": as_of + 1 - last_ts / DAY,
        f"total v {direction}": min(sum(values), 1e30) if values else math.nan,
        f"total v {direction} this slice": min(sum(slice_values), 1e30) if values else math.nan,
        f"mean v {direction}": np.mean(values) if values else math.nan,
        f"largest v {direction}": max(values, default=math.nan),
        **{f"edges {direction} with kind={kind}": kinds.count(kind) for kind in "abc"},
    }


def _compute_label_features(labels, retention):
    if retention and labels and labels[-1]["slice"] - labels[0]["slice"] >= retention:
        return {}  # some labels are too old to withdraw, which a separate test covers
    effective_labels = {}
    for row in sorted(labels, key=lambda row: (row["slice"], row["ts"])):
        new_id = row.get("event_id")
        effective_labels = {
            (ts, old_id): label
            for (ts, old_id), label in effective_labels.items()
            if ts != row["ts"] or (old_id and new_id and old_id != new_id)
        } | {(row["ts"], new_id): row["label"]}
    values = [label for label in effective_labels.values() if label is not None]
    return {
        "last label anomalous": values[-1:] == [1],
        "last label normal": values[-1:] == [0],
        "anomalous labels": values.count(1),
        "normal labels": values.count(0),
    }
