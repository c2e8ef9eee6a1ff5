import math

import msgspec
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egowatch.snapshots.features.declarations import build_group_key, get_feature
from egowatch.snapshots.features.fields import MAX_EDGE_NUMERIC_FIELDS, FieldRegistry
from egowatch.snapshots.graph import TemporalGraph
from tests.snapshots.graph.builders import (
    DAY,
    build_edge,
    build_events,
    build_graph,
    extract_centre_features,
    filter_events,
    generate_random_stream,
    serialise_graph,
)
from tests.snapshots.graph.reference import compute_expected_features


def build_label(entity_id, day, value, slice_index):
    return {"id": entity_id, "ts": day * DAY, "label": value, "slice": slice_index}


def assert_features_equal(graph, entity_id, as_of, expected):
    features = extract_centre_features(graph, entity_id, as_of, tuple(expected))
    expected = {key: float(value) for key, value in expected.items()}
    assert features == pytest.approx(expected, rel=1e-5, abs=1e-5, nan_ok=True)


@given(st.integers(0, 10**6), st.sampled_from([None, 1, 2, 5]))
def test_features_match_reference_implementation(seed, retention):
    stream = generate_random_stream(seed, node_count=8)
    graph = build_graph(retention, **stream)
    for entity_id in graph.ids.get_ids(np.arange(3)).to_pylist():
        for as_of in range(-3, graph.latest_slice + 1):
            assert_features_equal(
                graph,
                entity_id,
                as_of,
                compute_expected_features(stream, entity_id, as_of, retention),
            )


def test_time_features_span_a_gap_of_48_years():
    later_slice = 48 * 365
    graph = build_graph(
        edges=[
            build_edge("a", "b", -1),
            build_edge("c", "a", later_slice, ts=later_slice * DAY + DAY // 4),
        ]
    )
    expected = {
        "days since first seen": later_slice + 2,
        "days since activity before this slice": later_slice + 2,
        "days since last edge in": 0.75,
        "recent edges out": 0,
        "net recent edges in": 1,
        "new counterparties this slice": 1,
    }
    assert_features_equal(graph, "a", later_slice, expected)
    assert_features_equal(
        graph, "a", later_slice + 2, {"days since activity before this slice": 2.75}
    )
    assert_features_equal(graph, "a", -1, {"days since activity before this slice": math.nan})


def test_path_features_use_only_the_edges_of_one_slice():
    pairs = ["ab", "bc", "xc", "cc", "cd", "ce"]
    graph = build_graph(edges=[*(build_edge(*pair) for pair in pairs), build_edge("d", "f", 1)])
    expected = {
        "chain upstream this slice": 3,
        "funnel upstream this slice": np.float16((1 + 0.85 * 2.85) / 2),
        "fan-out upstream this slice": 1,
        "chain downstream this slice": 0,
    }
    assert_features_equal(graph, "d", 0, expected)
    assert_features_equal(
        graph, "a", 0, {"chain downstream this slice": 3, "fan-in downstream this slice": 0.5}
    )
    assert_features_equal(graph, "f", 1, {"chain upstream this slice": 1})
    assert_features_equal(graph, "a", 1, {"chain downstream this slice": 0})


def test_path_features_on_cycles_are_independent_of_edge_order():
    pairs = ["st", "ta", "ab", "bc", "ca", "cd", "ba"]
    graph, reversed_graph = (
        build_graph(edges=[build_edge(*pair) for pair in order]) for order in (pairs, pairs[::-1])
    )
    for entity_id in "stabcd":
        path_features = {
            key: value
            for key, value in extract_centre_features(graph, entity_id, 0).items()
            if "stream" in key
        }
        assert_features_equal(reversed_graph, entity_id, 0, path_features)
    assert_features_equal(graph, "a", 0, {"chain upstream this slice": 2})


def test_label_counts_from_next_slice_and_withdrawal_restores_previous_label():
    labels = [build_label("a", 0, 0, 1), build_label("a", 2, 1, 3), build_label("a", 2, None, 5)]
    graph = build_graph(labels=labels, edges=[build_edge("a", "b", 6)])
    assert_features_equal(
        graph, "a", 1, {"normal labels": 0, "share of labels anomalous": math.nan}
    )
    assert_features_equal(graph, "a", 3, {"last label normal": 1, "anomalous labels": 0})
    expected = {
        "last label anomalous": 1,
        "share of labels anomalous": 0.5,
        "recent anomalous labels": 2 ** (-2 / 8),
        "days since anomalous label": 4,
    }
    assert_features_equal(graph, "a", 5, expected)
    expected = {
        "last label normal": 1,
        "recent anomalous labels": 0,
        "days since anomalous label": math.nan,
    }
    assert_features_equal(graph, "a", 6, expected)


def test_label_with_latest_known_at_is_effective_within_a_slice():
    labels = [
        build_label("a", 0, 1, 4) | {"known_at": 9},
        build_label("a", 0, 0, 4) | {"known_at": 8},
    ]
    assert_features_equal(
        build_graph(labels=labels), "a", 5, {"anomalous labels": 1, "normal labels": 0}
    )


def test_only_last_label_of_a_class_can_be_withdrawn_after_retention_window():
    labels = [
        build_label("a", 0, 1, 0),
        build_label("a", 1, 1, 1),
        build_label("a", 0, None, 8),
        build_label("a", 1, None, 9),
    ]
    graph = build_graph(
        3, labels=labels, edges=[build_edge("a", "b", slice_index) for slice_index in range(11)]
    )
    assert_features_equal(graph, "a", 9, {"anomalous labels": 2, "last label anomalous": 1})
    assert_features_equal(graph, "a", 10, {"anomalous labels": 1, "last label anomalous": 0})


def test_extreme_values_are_clipped_and_expire_without_precision_loss():
    amounts = [math.inf, 1e300, -math.inf, math.nan, 2.0, 3.0]
    edges = [
        build_edge("a", "b", slice_index, num_v=amount)
        for slice_index, amount in enumerate(amounts)
    ]
    graph = build_graph(3, edges=edges, nodes=[{"id": "a", "slice": 0, "num_x": -math.inf}])
    assert_features_equal(graph, "a", 1, {"total v out": 1e30, "mean v out": 1e30, "x": -1e30})
    assert_features_equal(graph, "a", 5, {"total v out": 5, "mean v out": 2.5, "largest v out": 3})


def test_node_event_updates_only_its_non_null_fields():
    nodes = [
        {"id": "shop", "slice": 0, "kind": "merchant", "num_rating": 4.0, "text_city": "Oslo"},
        {"id": "ann", "slice": 0, "kind": "person", "num_age": 30.0, "context_note": "vip"},
        {"id": "shop", "slice": 2, "text_city": "Rome"},
    ]
    graph = build_graph(nodes=nodes)
    assert not any("note" in key for key in graph.get_feature_keys(9))
    assert_features_equal(
        graph, "shop", 1, {"rating": 4, "age": math.nan, "city=Oslo": 1, "kind=person": 0}
    )
    assert_features_equal(
        graph, "shop", 2, {"rating": 4, "city=Oslo": 0, "city=Rome": 1, "kind=merchant": 1}
    )
    assert_features_equal(graph, "ann", 2, {"unknown field": math.nan, "unknown=value": 0})


def test_free_text_field_is_dropped_but_long_tailed_field_is_kept():
    rows = range(3000)
    cities = [f"c{row % 3 if row < 400 else row}" for row in rows]
    graph = build_graph(
        edges=[
            build_edge("a", "b", row // 1000, text_memo=f"m{row}", text_city=cities[row])
            for row in rows
        ]
    )
    assert "edges in with memo=m3" in graph.get_feature_keys(1)
    assert not any("memo" in key for key in graph.get_feature_keys(2))
    assert sum("out with city" in key for key in graph.get_feature_keys(2)) == 2603
    assert_features_equal(graph, "a", 0, {"edges out with city=c1": 133})
    assert_features_equal(graph, "b", 2, {"edges in with city=c2999": 1})


@given(st.integers(0, 10**6), st.sampled_from([None, 3]))
def test_categories_beyond_the_first_block_are_counted(seed, retention):
    rng = np.random.default_rng(seed)
    edges = [
        build_edge(f"n{row % 12}", "hub", row // 30, text_a=f"{a}", text_b=f"{b}", num_v=1.0)
        for row, (a, b) in enumerate(rng.integers(100, size=(180, 2)))
    ]
    nodes = [{"id": f"n{row}", "slice": row // 10, "text_c": f"{row}"} for row in range(50)]
    graph, events = TemporalGraph(DAY, retention), build_events(edges, nodes)
    for first_slice in (0, 2, 4):
        graph.append_events(filter_events(events, first_slice, first_slice + 1))
        graph = TemporalGraph.load_checkpoint(serialise_graph(graph))
    expected = {f"edges out with {field}={value}": 0 for field in "ab" for value in range(100)}
    expected |= {key.replace("with", "this slice with"): 0 for key in expected}
    for edge in edges:
        for field in "ab" if edge["src"] == "n0" else "":
            category = f"with {field}={edge[f'text_{field}']}"
            expected[f"edges out {category}"] += edge["slice"] > 5 - (retention or 6)
            expected[f"edges out this slice {category}"] += edge["slice"] == 5
    assert_features_equal(graph, "n0", 5, expected)
    assert_features_equal(graph, "n45", 5, {"c=45": 1, "c=13": 0})


def test_a_hub_keeps_only_its_recent_categories_and_other_fields_are_unaffected():
    edges = [
        build_edge("hub", "b", row // 2, text_city=f"c{row // 2}", text_channel=f"{row == 0}")
        for row in range(2000)
    ]
    graph = build_graph(edges=edges)
    expected = {"city=c967": 2, "city=c966": 0, "channel=True": 1}
    expected = {f"edges out with {key}": count for key, count in expected.items()}
    assert_features_equal(graph, "hub", 999, expected)
    assert graph.nbytes < 2_000_000  # a counter per version and category would take 8 MB


def test_a_group_key_sums_its_categories():
    edges = [build_edge("a", "b", text_city=city) for city in ("Oslo", "Rome", "Rome", "Bern")]
    graph = build_graph(edges=edges, nodes=[{"id": "a", "slice": 0, "text_home": "Rome"}])
    edge_key, node_key = (
        build_group_key([f"{prefix}={city}" for city in ("Rome", "Oslo", "Riga")])
        for prefix in ("edges out with city", "home")
    )
    assert_features_equal(graph, "a", 0, {edge_key: 3, node_key: 1, "edges out with city=Bern": 1})
    assert_features_equal(graph, "b", 0, {edge_key: 0, node_key: 0})
    assert get_feature(edge_key).display_name == "edges out with city among Oslo, Riga, Rome"


def test_evicted_categories_expire_without_underflow():
    edges = [build_edge("a", "b", row // 40, text_city=f"c{row % 100}") for row in range(400)]
    features = extract_centre_features(build_graph(4, edges=edges), "a", 9)
    assert {count for key, count in features.items() if "with city" in key} <= {0, 1, 2}


def test_registry_of_32_categories_takes_more_after_an_upgrade():
    field = {"name": "city", "since": 0, "categories": {f"c{code}": 0 for code in range(32)}}
    stored = {"most_numbers": 64, "fields": {"text_city": field | {"full": True, "until": 0}}}
    registry = msgspec.convert(stored, FieldRegistry)
    codes = registry.encode_table(pa.table({"text_city": ["c5", "new"]}), np.array([7, 7]))
    assert codes.ravel().tolist() == [5, 33]  # stored attributes use 32 for any other value
    assert registry.get_slots().tolist() == list(range(34))


def test_field_name_cannot_collide_with_another_feature_key():
    node = {"id": "a", "slice": 0, "num_edges in": 7.0, "num_a=b": 8.0, "num_total v out": 9.0}
    graph = build_graph(nodes=[node], edges=[build_edge("a", "b", 1, num_v=2.0)])
    assert_features_equal(graph, "a", 1, {"edges in": 0, "edges in (field)": 7, "a:b": 8})
    features = extract_centre_features(graph, "a", 1)
    assert 9 in features.values()
    assert features["total v out"] == 2


def test_numeric_edge_field_count_is_bounded():
    columns = {f"num_f{index:04}": 1.0 for index in range(1100)}
    keys = build_graph(edges=[build_edge("a", "b", **columns)]).get_feature_keys(0)
    assert sum(key.startswith("largest") for key in keys) == 2 * MAX_EDGE_NUMERIC_FIELDS
