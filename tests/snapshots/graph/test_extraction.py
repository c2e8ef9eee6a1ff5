from concurrent.futures import ThreadPoolExecutor

import networkx as nx
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egowatch.snapshots.events import TIME_TYPE, Events
from egowatch.snapshots.graph import TemporalGraph
from tests.snapshots.graph.builders import (
    DAY,
    build_edge,
    build_events,
    build_graph,
    extract_ego_graph,
    generate_random_stream,
    get_member_ids,
    normalise_ego_graphs,
)
from tests.snapshots.graph.reference import build_networkx_graph


def assert_matches_networkx(graph, network, entity_id, as_of, max_nodes):
    ego_graph = extract_ego_graph(graph, entity_id, as_of, max_nodes)
    members = get_member_ids(graph, ego_graph)
    network.add_node(entity_id)
    hops = nx.single_source_shortest_path_length(network.to_undirected(as_view=True), entity_id, 2)
    assert members[0] == entity_id
    assert len(set(members)) == len(members) == min(len(hops), max_nodes)
    assert ego_graph.hop.tolist() == [hops[member] for member in members] == sorted(ego_graph.hop)
    edges = [(members[src], members[dst]) for src, dst in ego_graph.edge_index.T]
    assert sorted(edges) == sorted(network.subgraph(members).edges)
    assert nx.is_weakly_connected(network.subgraph(members))


@given(st.integers(0, 10**6), st.sampled_from([None, 1, 3]), st.sampled_from([2, 3, 6, 32]))
def test_small_graphs_match_networkx(seed, retention, max_nodes):
    stream = generate_random_stream(seed, node_count=25)
    graph = build_graph(retention, **stream)
    for as_of in range(-3, graph.latest_slice + 1, 2):
        network = build_networkx_graph(stream, as_of, retention)
        for entity_id in graph.ids.get_ids(np.arange(6)).to_pylist():
            assert_matches_networkx(graph, network, entity_id, as_of, max_nodes)


@pytest.mark.parametrize("retention", [None, 8])
def test_dense_graphs_with_hubs_match_networkx(retention):
    stream = generate_random_stream(0, node_count=150, edge_count=8000, slice_count=30)
    graph = build_graph(retention, edges=stream["edges"])
    for as_of in (0, 9, graph.latest_slice):
        network = build_networkx_graph(stream, as_of, retention)
        for index in (0, 1, 5, 40, 149):
            assert_matches_networkx(graph, network, f"n{index}", as_of, 64)


def test_selection_prefers_recent_neighbours_and_reserves_capacity_for_second_hop():
    edges = [
        build_edge(f"far{near}-{far}", f"near{near}", 0) for near in range(100) for far in range(3)
    ]
    edges += [build_edge(f"near{near}", "centre", 1 + near) for near in range(100)]
    graph = build_graph(edges=[*edges, build_edge("centre", "near7", 101)])
    assert get_member_ids(graph, extract_ego_graph(graph, "centre", 101, max_nodes=8)) == [
        *("centre", "near7", "near99", "near98", "near97"),
        *("far7-2", "far99-2", "far98-2"),
    ]
    earlier_members = get_member_ids(graph, extract_ego_graph(graph, "centre", 50, max_nodes=4))
    assert earlier_members[:3] == ["centre", "near49", "near48"]


def test_timestamp_ties_are_not_broken_by_id_order():
    graph = build_graph(edges=[build_edge(f"{index:03}", "hub", ts=0) for index in range(1000)])
    neighbour_ids = get_member_ids(graph, extract_ego_graph(graph, "hub", 0))[1:]
    assert 300 < np.mean([int(entity_id) for entity_id in neighbour_ids]) < 700


def build_graph_from_arrays(src, dst, slices):
    columns = {"src": pa.array(src).cast(pa.string()), "dst": pa.array(dst).cast(pa.string())}
    times = pa.array(slices * DAY + np.arange(len(slices))).cast(TIME_TYPE)
    graph = TemporalGraph(DAY)
    graph.append_events(Events(edges=pa.table(columns | {"ts": times, "slice": slices})))
    return graph


def count_reads(graph, entity_id, as_of):
    return graph.count_extraction_reads(graph.ids.find_indices(pa.array([entity_id])), [as_of])


def test_read_count_is_independent_of_degree():
    def count_star_reads(degree):
        star = build_graph_from_arrays(
            np.arange(1, degree + 1), np.zeros(degree, int), np.arange(degree) // 10
        )
        queries = (("0", degree // 10), ("0", degree // 20), (str(degree), degree // 10), ("51", 5))
        return np.array([count_reads(star, entity_id, as_of) for entity_id, as_of in queries])

    # Only the search for an old version grows, logarithmically in the number of versions.
    assert (count_star_reads(10**6) <= count_star_reads(100) + 50).all()


def test_parallel_edges_evict_no_neighbour_and_add_few_reads():
    edge_count = 10**6
    dst = np.r_[np.arange(3, 13), 1 + np.arange(edge_count - 10) % 2]
    graph = build_graph_from_arrays(np.zeros(edge_count, int), dst, np.arange(edge_count) // 10)
    for as_of in (edge_count // 10, edge_count // 30):
        for entity_id in ("0", "1", "5"):
            assert len(extract_ego_graph(graph, entity_id, as_of).row_index) == 13
            assert count_reads(graph, entity_id, as_of) < 250


def test_ego_graph_is_independent_of_batch_and_thread():
    graph = TemporalGraph(DAY)
    nodes, slices = graph.append_events(
        build_events(**generate_random_stream(3, node_count=40, edge_count=300))
    )
    keys = graph.get_feature_keys(99)
    full_batch = graph.extract(nodes, slices, keys)
    assert len(full_batch.node_index) < len(full_batch.row_index) / 2

    def matches_full_batch(seed):
        indices = np.random.default_rng(seed).choice(len(nodes), 1 + seed)
        subset = graph.extract(nodes[indices], slices[indices], keys)
        return normalise_ego_graphs(graph, subset) == normalise_ego_graphs(
            graph, full_batch.take(indices)
        )

    with ThreadPoolExecutor(2) as executor:
        assert all(executor.map(matches_full_batch, range(40)))


def test_from_static_preserves_node_indices_and_features():
    x = np.arange(8.0).reshape(4, 2)
    graph = TemporalGraph.from_static(x, np.array([[2, 1, 1], [1, 0, 1]]))
    ego_graphs = graph.extract([0, 3], [0, 0], ("x0", "x1"))
    assert ego_graphs.node_index[ego_graphs.row_index].tolist() == [0, 1, 2, 3]
    assert ego_graphs.edge_index.tolist() == [[1, 2], [0, 1]]
    assert (ego_graphs.features[ego_graphs.row_index] == x).all()
    with pytest.raises(ValueError, match="outside"):
        TemporalGraph.from_static(x, np.array([[0], [4]]))


@pytest.mark.parametrize(
    ("nodes", "slices", "max_nodes", "message"),
    [
        ([2], [0], 8, r"nodes must be indices in 0\.\.1"),
        ([-1], [0], 8, r"nodes must be indices in 0\.\.1"),
        ([0], [], 8, "equal length"),
        ([0], [0], 65, "max_nodes must be from 2 to 64"),
    ],
)
def test_extract_rejects_invalid_arguments(nodes, slices, max_nodes, message):
    with pytest.raises(ValueError, match=message):
        build_graph(edges=[build_edge("a", "b")]).extract(nodes, slices, (), max_nodes)
