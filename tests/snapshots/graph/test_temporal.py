import sys
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba.extending import is_jitted

from egowatch.snapshots.events import TIME_TYPE, Events
from egowatch.snapshots.graph import NEVER, TemporalGraph
from tests.snapshots.graph.builders import (
    DAY,
    build_edge,
    build_events,
    build_graph,
    extract_centre_features,
    extract_ego_graph,
    filter_events,
    generate_random_stream,
    get_member_ids,
    query_slices,
    serialise_graph,
)


@given(st.integers(0, 10**6), st.sampled_from([None, 1, 2, 6]), st.sets(st.integers(-1, 27)))
def test_queries_are_independent_of_later_events_batching_releases_and_reloads(
    seed, retention, split_slices
):
    events = build_events(
        **generate_random_stream(seed, node_count=30, edge_count=200, slice_count=30)
    )
    full_graph, graph = TemporalGraph(DAY, retention), TemporalGraph(DAY, retention)
    full_graph.append_events(events)
    keys, boundaries = full_graph.get_feature_keys(99), sorted({-2, *split_slices, 28})
    for first_slice, end_slice in pairwise(boundaries):
        active_nodes = graph.append_events(filter_events(events, first_slice, end_slice - 1))
        last_slice = min(end_slice - 1, graph.latest_slice)
        if last_slice < first_slice:
            continue
        if retention is None:
            assert np.array_equal(
                active_nodes, full_graph.get_active_nodes(first_slice, last_slice)
            )
        graph.release_slices(first_slice)
        if first_slice % 3 == 0:
            graph = TemporalGraph.load_checkpoint(pa.py_buffer(serialise_graph(graph)))
        expected = query_slices(full_graph, first_slice, last_slice, keys)
        assert query_slices(graph, first_slice, last_slice, keys) == expected


def test_active_nodes_have_an_edge_or_a_node_event():
    graph = build_graph(
        2,
        edges=[build_edge("a", "b", 0), build_edge("b", "a", 0), build_edge("c", "c", 5)],
        nodes=[{"id": "d", "slice": 1}],
        labels=[{"id": "e", "label": 1, "slice": 1}, {"id": None, "label": 1, "slice": 1}],
    )
    nodes, slices = graph.get_active_nodes(-9, 9)
    assert graph.ids.get_ids(nodes).to_pylist() == ["a", "b", "d", "c"]
    assert slices.tolist() == [0, 0, 1, 5]
    query_nodes = graph.ids.find_indices(pa.array(["a", "a", "a", "e", "unknown"]))
    last_slices = graph.find_last_active(query_nodes, [-1, 1, 2, 1, 1])
    assert last_slices.tolist() == [NEVER, 0, NEVER, NEVER, NEVER]


def test_empty_graph_is_queryable_and_old_slices_are_rejected():
    graph = TemporalGraph.load_checkpoint(serialise_graph(TemporalGraph(DAY, 3)))
    assert len(graph.append_events(Events()).nodes) == len(graph.extract([], [], ("a",))) == 0
    graph.release_slices(5)
    assert graph.earliest_slice == NEVER
    graph.append_events(build_events(edges=[build_edge("a", "b", 1), build_edge("a", "b", 4)]))
    with pytest.raises(ValueError, match="not after"):
        graph.append_events(build_events(edges=[build_edge("a", "b", 4)]))
    graph.release_slices(3)
    with pytest.raises(ValueError, match="released"):
        extract_ego_graph(graph, "a", 2)


def test_memory_is_bounded_under_retention():
    graph, rng, sizes = TemporalGraph(DAY, retention=4), np.random.default_rng(0), []
    for slice_index in range(150):
        transient_ids = pa.array(100 * slice_index + rng.integers(200, size=200)).cast(pa.string())
        persistent_ids = pa.array(-rng.integers(1, 20, size=200)).cast(pa.string())
        times = pa.array(slice_index * DAY + np.arange(200)).cast(TIME_TYPE)
        time_columns = {"ts": times, "slice": [slice_index] * 200}
        value_columns = time_columns | {"num_v": rng.random(200)}
        label_columns = time_columns | {"known_at": times, "label": rng.integers(2, size=200)}
        graph.append_events(
            Events(
                edges=pa.table({"src": transient_ids, "dst": persistent_ids} | value_columns),
                nodes=pa.table({"id": persistent_ids} | value_columns),
                labels=pa.table({"id": persistent_ids} | label_columns),
            )
        )
        graph.release_slices(slice_index)
        sizes.append(graph.nbytes)
    assert max(sizes[100:]) < 1.05 * max(sizes[20:50])
    assert len(graph.ids) < 2000


def test_erasure_removes_id_attributes_and_labels():
    graph = build_graph(
        edges=[build_edge("secret-person", "b", 0), build_edge("b", "secret-person", 2)],
        nodes=[
            {"id": "secret-person", "slice": 0, "num_x": 1234.5},
            {"id": "b", "slice": 0, "num_x": 1},
        ],
        labels=[{"id": entity_id, "slice": 0, "label": 1} for entity_id in ("secret-person", "b")],
    )
    graph.erase_entity("secret-person")
    graph.erase_entity("unknown")
    data = serialise_graph(graph)
    assert b"secret" not in data
    assert np.float32(1234.5).tobytes() not in data
    graph = TemporalGraph.load_checkpoint(data)
    ego_graph = extract_ego_graph(graph, "b", 2, keys=("x", "anomalous labels"))
    assert get_member_ids(graph, ego_graph) == ["b", ""]
    np.testing.assert_array_equal(ego_graph.features[ego_graph.row_index], [[1, 1], [np.nan, 0]])
    graph.append_events(build_events(edges=[build_edge("secret-person", "b", 3)]))
    assert extract_centre_features(graph, "secret-person", 3)["edges out"] == 1


def test_erasure_removes_categories_that_identify_the_entity():
    nodes = [
        {"id": entity_id, "slice": 0, "text_mail": f"{entity_id}@x", "text_city": "Oslo"}
        for entity_id in "ab"
    ]
    edges = [
        build_edge("abc"[index % 3], "d", text_memo=f"memo-{index}-", text_via="agent")
        for index in range(40)
    ]
    graph = build_graph(nodes=nodes, edges=edges)
    graph.erase_entity("a")
    graph.erase_entity("agent")
    data = serialise_graph(graph)
    assert not any(text in data for text in (b"a@x", b"memo-3-", b"agent"))
    assert all(text in data for text in (b"b@x", b"Oslo", b"memo-4-"))


def test_each_kernel_compiles_for_one_signature():
    graph = TemporalGraph.load_checkpoint(
        serialise_graph(build_graph(2, **generate_random_stream(0, edge_count=200)))
    )
    graph.release_slices(5)
    graph.append_events(build_events(edges=[build_edge("a", "b", 50)]))
    graph.append_events(build_events(nodes=[{"id": "a", "slice": 51}]))
    extract_ego_graph(graph, "a", 51)
    static_graph = TemporalGraph.from_static(np.ones((3, 2), np.float32).T, np.array([[0], [1]]))
    static_graph.extract(np.array([0, 1])[::-1], [0, 0], ("x0",))
    modules = [module for name, module in sys.modules.items() if name.startswith("egowatch.snap")]
    jitted = [value for module in modules for value in vars(module).values() if is_jitted(value)]
    kernels = [function for function in jitted if not function.targetoptions.get("forceinline")]
    assert len(kernels) > 10
    assert [kernel for kernel in kernels if len(kernel.signatures) > 1] == []
