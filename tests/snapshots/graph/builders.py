"""Builds small event streams and graphs, and reads ego-graphs from them."""

import io
from dataclasses import fields

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.snapshots.events import EDGE_SCHEMA, LABEL_SCHEMA, NODE_SCHEMA, TABLES, Events
from egowatch.snapshots.graph import TemporalGraph

DAY = 86_400 * 10**6


def build_table(schema, rows):
    """`rows` are dicts with a `slice`. `ts` defaults to the slice's start plus the row's index."""
    rows = [{"ts": row["slice"] * DAY + index, **row} for index, row in enumerate(rows)]
    extra_columns = sorted({name for row in rows for name in row} - {*schema.names, "slice"})
    extra_fields = [
        (name, pa.float64() if name.startswith("num_") else pa.string()) for name in extra_columns
    ]
    return pa.Table.from_pylist(rows, pa.schema([*schema, *extra_fields, ("slice", pa.int64())]))


def build_events(edges=(), nodes=(), labels=()):
    return Events(
        build_table(EDGE_SCHEMA, edges),
        build_table(NODE_SCHEMA, nodes),
        build_table(LABEL_SCHEMA, labels),
    )


def build_edge(src, dst, slice_index=0, **extra_columns):
    return {"src": src, "dst": dst, "slice": slice_index, **extra_columns}


def build_graph(retention=None, **tables):
    graph = TemporalGraph(DAY, retention)
    graph.append_events(build_events(**tables))
    return graph


def filter_events(events, first_slice, last_slice):
    in_range = (pc.field("slice") >= first_slice) & (pc.field("slice") <= last_slice)
    return Events(*(events[name].filter(in_range) for name in TABLES))


def serialise_graph(graph):
    file = io.BytesIO()
    graph.save_checkpoint(file)
    return file.getvalue()


def extract_ego_graph(graph, entity_id, as_of, max_nodes=32, keys=None):
    nodes = graph.ids.find_indices(pa.array([entity_id]))
    return graph.extract(nodes, [as_of], keys or graph.get_feature_keys(as_of), max_nodes)


def extract_centre_features(graph, entity_id, as_of, keys=None):
    ego_graph = extract_ego_graph(graph, entity_id, as_of, keys=keys)
    return dict(zip(ego_graph.feature_keys, ego_graph.centre_inputs[0].tolist(), strict=True))


def get_member_ids(graph, ego_graphs):
    return graph.ids.get_ids(ego_graphs.node_index[ego_graphs.row_index]).to_pylist()


def normalise_ego_graphs(graph, ego_graphs):
    """Return `ego_graphs` in a form that is independent of node indices and of row sharing."""
    arrays = {field.name: getattr(ego_graphs, field.name) for field in fields(ego_graphs)}
    arrays["features"] = ego_graphs.features[ego_graphs.row_index]
    array_bytes = {name: np.asarray(value).tobytes() for name, value in arrays.items()}
    return array_bytes | {"node_index": get_member_ids(graph, ego_graphs), "row_index": None}


def query_slices(graph, first_slice, last_slice, keys):
    """Return the active nodes, feature keys and ego-graphs of a range of slices, for comparison."""
    nodes, slices = graph.get_active_nodes(first_slice, last_slice)
    return (
        graph.ids.get_ids(nodes).to_pylist(),
        slices.tolist(),
        [graph.get_feature_keys(as_of) for as_of in range(first_slice, last_slice + 1)],
        normalise_ego_graphs(graph, graph.extract(nodes, slices, keys, max_nodes=8)),
        normalise_ego_graphs(graph, graph.extract(nodes, np.full(len(nodes), last_slice), keys)),
    )


def generate_random_stream(seed, node_count=12, edge_count=60, slice_count=12):
    """Return rows by table name.

    They include hubs, parallel edges, self-loops, late events, updates, withdrawn labels and empty
    slices.
    """
    rng = np.random.default_rng(seed)
    nonempty_slices = rng.choice(
        np.arange(-2, slice_count - 2), max(2 * slice_count // 3, 1), replace=False
    )

    def sample_node():
        return f"n{int(node_count * rng.random() ** 2)}"

    def sample_number():
        return rng.choice([None, 1e300, -5.0, *rng.random(9)])

    def sample_text():
        return rng.choice([None, "a", "b", "c"])

    def sample_edge():
        endpoints = {"src": sample_node(), "dst": sample_node()}
        return endpoints | {"num_v": sample_number(), "kind": sample_text()}

    def sample_node_event():
        return {"id": sample_node(), "num_x": sample_number(), "text_t": sample_text()}

    def sample_label():
        key = {"id": sample_node(), "ts": int(rng.integers(3))}
        return key | {"event_id": rng.choice(["x", "y", None]), "label": rng.choice([0, 1, None])}

    def sample_rows(row_count, sample_columns):
        slices = np.sort(rng.choice(nonempty_slices, row_count))
        lateness = DAY * (rng.random(row_count) < 0.1)
        times = slices * DAY + rng.choice(10**6, row_count, replace=False) - lateness
        rows = [
            {"slice": int(slice_index), "ts": int(ts), **sample_columns()}
            for slice_index, ts in zip(slices, times, strict=True)
        ]
        return sorted(rows, key=lambda row: (row["slice"], row["ts"]))

    return {
        "edges": sample_rows(edge_count, sample_edge),
        "nodes": sample_rows(edge_count // 4, sample_node_event),
        "labels": sample_rows(edge_count // 2, sample_label),
    }
