"""Linked entities are neighbours, and change no edge feature."""

import networkx as nx
import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from egowatch.snapshots.graph import TemporalGraph
from tests.snapshots.graph.builders import (
    DAY,
    build_edge,
    build_events,
    extract_centre_features,
    extract_ego_graph,
    filter_events,
    generate_random_stream,
    get_member_ids,
    query_slices,
    serialise_graph,
)


def build_linked_graph(retention=None, **tables):
    graph = TemporalGraph(DAY, retention, ("card", "device"), has_links=True)
    graph.append_events(build_events(**tables))
    return graph


def generate_linked_stream(seed):
    """Some links name a node that also has edges, so that one pair can have both."""
    stream, rng = generate_random_stream(seed), np.random.default_rng(seed)
    for row in (*stream["edges"], *stream["nodes"]):
        for column in ("entity_device", "entity_ip"):
            row[column] = rng.choice([None, "device:1", "device:2", "n0", "n1", "n2"])
    return stream


def list_connections(stream, as_of, retention):
    """Return the edges and the links of the window that ends with `as_of`."""
    first_slice = as_of - retention + 1 if retention else -99
    rows = [
        row for row in (*stream["edges"], *stream["nodes"]) if first_slice <= row["slice"] <= as_of
    ]
    links = {
        (row.get("src") or row["id"], row[column])
        for row in rows
        for column in ("entity_device", "entity_ip")
        if row[column]
    }
    edges = {(row["src"], row["dst"]) for row in rows if "src" in row}
    return ({pair for pair in pairs if pair[0] != pair[1]} for pairs in (edges, links))


def test_cards_that_share_a_device_are_two_hops_apart():
    payments = [
        build_edge(f"card:{index}", f"shop{index}", num_amount=5.0, entity_device="device:1")
        for index in range(3)
    ]
    graph = build_linked_graph(edges=payments)
    ego_graph = extract_ego_graph(graph, "card:0", 0)
    hops = dict(zip(get_member_ids(graph, ego_graph), ego_graph.hop.tolist(), strict=True))
    assert hops == {"card:0": 0, "shop0": 1, "device:1": 1, "card:1": 2, "card:2": 2}
    card, device = (extract_centre_features(graph, node, 0) for node in ("card:0", "device:1"))
    assert (card["edges out"], card["total amount out"], card["linked entities"]) == (1, 5, 1)
    assert (device["edges in"], device["linking entities"]) == (0, 3)
    assert np.isnan(device["total amount in"])
    assert (card["entity kind=card"], card["entity kind=device"]) == (1, 0)
    assert (device["entity kind=card"], device["entity kind=device"]) == (0, 1)


def test_link_between_two_hubs_is_in_the_ego_graph():
    edges = [build_edge("card:0", "shop", entity_device="device:0")]
    for index in range(1, 200):
        edges.append(build_edge("card:0", "shop", entity_device=f"device:{index}"))
        edges.append(build_edge(f"card:{index}", "shop", entity_device="device:0"))
    edges += [build_edge("x", "card:0", entity_device="device:0")]
    graph = build_linked_graph(edges=edges)
    ego_graph = extract_ego_graph(graph, "x", 0)
    pairs = np.array(get_member_ids(graph, ego_graph))[ego_graph.edge_index].T.tolist()
    assert ["card:0", "device:0"] in pairs


@settings(max_examples=15)
@given(st.integers(0, 10**6), st.sampled_from([None, 2, 5]))
def test_links_add_neighbours_and_leave_edge_features_unchanged(seed, retention):
    stream = generate_linked_stream(seed)
    graph, plain_graph = build_linked_graph(retention, **stream), TemporalGraph(DAY, retention)
    nodes, slices = plain_graph.append_events(build_events(**stream))
    # A link keeps its node's state from expiring, which the other features depend on.
    edge_words = ("edge", "counterpart", " v ", "stream", "self-loops")
    keys = tuple(
        key for key in plain_graph.get_feature_keys(99) if any(map(key.__contains__, edge_words))
    )
    ids = plain_graph.ids.get_ids(nodes)
    np.testing.assert_allclose(
        graph.extract(graph.ids.find_indices(ids), slices, keys).centre_inputs,
        plain_graph.extract(nodes, slices, keys).centre_inputs,
        rtol=1e-3,
        atol=1e-5,
    )
    for entity_id, as_of in list(zip(ids.to_pylist(), slices.tolist(), strict=True))[::5]:
        edges, links = list_connections(stream, as_of, retention)
        network = nx.DiGraph(edges | links)
        network.add_node(entity_id)
        expected = nx.ego_graph(network, entity_id, radius=2, undirected=True)
        ego_graph = extract_ego_graph(graph, entity_id, as_of)
        pairs = np.array(get_member_ids(graph, ego_graph))[ego_graph.edge_index].T.tolist()
        assert set(map(tuple, pairs)) == set(expected.edges)
        features = extract_centre_features(graph, entity_id, as_of)
        assert features["linked entities"] == sum(src == entity_id for src, _ in links)
        assert features["linking entities"] == sum(dst == entity_id for _, dst in links)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from([None, 2]))
def test_links_are_independent_of_batching_releases_and_reloads(seed, retention):
    stream = generate_linked_stream(seed)
    full_graph, graph = build_linked_graph(retention, **stream), build_linked_graph(retention)
    keys, events = full_graph.get_feature_keys(99), build_events(**stream)
    for as_of in range(-2, 10):
        graph.append_events(filter_events(events, as_of, as_of))
        if graph.latest_slice == as_of:
            graph.release_slices(as_of)
            graph = TemporalGraph.load_checkpoint(pa.py_buffer(serialise_graph(graph)))
            expected = query_slices(full_graph, as_of, as_of, keys)
            assert query_slices(graph, as_of, as_of, keys) == expected
