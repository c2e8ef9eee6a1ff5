import math
from dataclasses import replace

import numpy as np
import pytest

from egowatch.snapshots.features import declarations, node_features
from egowatch.snapshots.features.built_in import BUILT_IN_FEATURES
from egowatch.snapshots.features.declarations import get_feature
from egowatch.snapshots.features.feature import Category
from tests.snapshots.graph.builders import (
    build_edge,
    build_graph,
    extract_centre_features,
    generate_random_stream,
    query_slices,
)

# Stored models refer to these keys, and depend on these default values.
BUILT_IN_DEFAULTS = {
    "edges out": 0,
    "edges in": 0,
    "edges out this slice": 0,
    "edges in this slice": 0,
    "recent edges out": 0,
    "recent edges in": 0,
    "net edges in this slice": 0,
    "net recent edges in": 0,
    "counterparties out": 0,
    "counterparties in": 0,
    "counterparties both ways": 0,
    "share of counterparties both ways": math.nan,
    "new counterparties this slice": 0,
    "self-loops": 0,
    "slices with edges": 0,
    "days since first seen": math.nan,
    "days since last edge out": math.nan,
    "days since last edge in": math.nan,
    "days since activity before this slice": math.nan,
    "chain upstream this slice": 0,
    "chain downstream this slice": 0,
    "funnel upstream this slice": 0,
    "funnel downstream this slice": 0,
    "fan-out upstream this slice": 0,
    "fan-in downstream this slice": 0,
    "last label anomalous": 0,
    "last label normal": 0,
    "anomalous labels": 0,
    "normal labels": 0,
    "recent anomalous labels": 0,
    "recent normal labels": 0,
    "share of labels anomalous": math.nan,
    "days since anomalous label": math.nan,
    "days since normal label": math.nan,
}

# A user's field name, and its name in keys on an edge and on a node.
FIELD_NAMES = [
    ("amount", "amount", "amount"),
    ("a=b", "a:b", "a:b"),
    ("{field} (.*", "{field} (.*", "{field} (.*"),
    ("two\nlines", "two\nlines", "two\nlines"),
    ("days since", "days since", "days since"),
    ("total", "total", "total"),
    ("v out this slice", "v out this slice", "v out this slice"),
    ("edges in", "edges in", "edges in (field)"),
    ("total v out", "total v out", "total v out (field)"),
    ("mean v in this slice", "mean v in this slice", "mean v in this slice (field)"),
]
EDGES_WITH_NAME = ("edges out with v", "edges out with v", "edges out with v (field)")
CATEGORY_VALUES = ["card", "", "a=b", "x out", "two\nlines", "edges in with k=v"]
DIRECTION_VERBS = [("out", "sent"), ("in", "received")]


def get_field_features(**tables):
    """Return the declaration of every key of the graph that is not built in."""
    keys = build_graph(**tables).get_feature_keys(0)[len(BUILT_IN_DEFAULTS) :]
    features = [get_feature(key) for key in keys]
    assert tuple(feature.key for feature in features) == keys
    assert tuple(feature.display_name for feature in features) == keys
    return features


def test_built_in_keys_and_default_values_are_stable():
    graph = build_graph(edges=[build_edge("a", "b", 1)])
    assert graph.get_feature_keys(1) == tuple(BUILT_IN_DEFAULTS)
    assert [get_feature(key) for key in BUILT_IN_DEFAULTS] == list(BUILT_IN_FEATURES)
    declared_defaults = {feature.key: feature.default_value for feature in BUILT_IN_FEATURES}
    np.testing.assert_equal(declared_defaults, BUILT_IN_DEFAULTS)
    np.testing.assert_equal(extract_centre_features(graph, "a", 0), BUILT_IN_DEFAULTS)


def test_built_in_features_have_distinct_descriptions_and_no_category():
    assert len({feature.description for feature in BUILT_IN_FEATURES}) == len(BUILT_IN_FEATURES)
    assert all(feature.category is None for feature in BUILT_IN_FEATURES)


def test_display_names_do_not_affect_extracted_or_default_values(monkeypatch):
    def query_new_graph():
        graph = build_graph(3, **generate_random_stream(0))
        keys = (*graph.get_feature_keys(9), "absent", "absent=value")
        return query_slices(graph, -2, graph.latest_slice, keys)

    def reword_feature(feature):
        return replace(feature, display_name=f"days since {feature.display_name} = reworded")

    expected = query_new_graph()
    for name in ("STRUCTURE_FEATURES", "PATH_FEATURES", "LABEL_FEATURES"):
        features = tuple(map(reword_feature, getattr(node_features, name)))
        monkeypatch.setattr(node_features, name, features)
    monkeypatch.setattr(
        node_features, "get_feature", lambda key: reword_feature(declarations.get_feature(key))
    )
    assert query_new_graph() == expected


@pytest.mark.parametrize(("column", "_edge_name", "name"), [*FIELD_NAMES, EDGES_WITH_NAME])
def test_numeric_node_field_resolves(column, _edge_name, name):
    [feature] = get_field_features(nodes=[{"id": "a", "slice": 0, f"num_{column}": 1.0}])
    assert (feature.key, feature.category) == (name, None)
    assert feature.description == f"The node's latest value of {name}."
    assert math.isnan(feature.default_value)


@pytest.mark.parametrize(("column", "_edge_name", "name"), FIELD_NAMES)
def test_node_categories_resolve(column, _edge_name, name):
    nodes = [{"id": "a", "slice": 0, f"text_{column}": value} for value in CATEGORY_VALUES]
    assert [
        (feature.key, feature.category, feature.default_value)
        for feature in get_field_features(nodes=nodes)
    ] == [(f"{name}={value}", Category(name, value), 0) for value in CATEGORY_VALUES]


@pytest.mark.parametrize(("column", "name", "_node_name"), [*FIELD_NAMES, EDGES_WITH_NAME])
def test_edge_statistics_resolve(column, name, _node_name):
    features = get_field_features(edges=[build_edge("a", "b", **{f"num_{column}": 1.0})])
    expected = {}
    for direction, verb in DIRECTION_VERBS:
        scope = f"of {name} over the edges that the node {verb}"
        expected |= {
            f"total {name} {direction}": f"The sum {scope}.",
            f"mean {name} {direction}": f"The mean {scope}.",
            f"largest {name} {direction}": f"The maximum {scope}.",
            f"total {name} {direction} this slice": f"The sum {scope} in this slice.",
        }
    assert {feature.key: feature.description for feature in features} == expected
    assert all(math.isnan(feature.default_value) and not feature.category for feature in features)


@pytest.mark.parametrize(("column", "name", "_node_name"), [*FIELD_NAMES, EDGES_WITH_NAME])
def test_edge_categories_resolve_without_a_category(column, name, _node_name):
    edges = [build_edge("a", "b", **{f"text_{column}": value}) for value in CATEGORY_VALUES]
    features = get_field_features(edges=edges)
    assert {feature.key: feature.description for feature in features} == {
        f"edges {direction} {period}with {name}={value}": (
            f"The number of edges that the node {verb} {phrase}whose {name} is {value}."
        )
        for direction, verb in DIRECTION_VERBS
        for period, phrase in [("", ""), ("this slice ", "in this slice ")]
        for value in CATEGORY_VALUES
    }
    assert {(feature.unit, feature.default_value, feature.category) for feature in features} == {
        ("edges", 0, None)
    }


def test_field_that_is_both_numeric_and_text_resolves_under_two_names():
    columns = {"num_v": 1.0, "text_v": "x"}
    features = get_field_features(
        nodes=[{"id": "a", "slice": 0, **columns}], edges=[build_edge("a", "b", **columns)]
    )
    categories = {feature.key: feature.category for feature in features}
    assert categories.pop("v (field)=x") == Category("v (field)", "x")
    assert {"v", "total v out", "edges out with v (field)=x"} < categories.keys()
    assert not any(categories.values())


def test_node_category_with_an_edge_category_key_is_declared_as_an_edge_count():
    [feature] = get_field_features(nodes=[{"id": "a", "slice": 0, "text_edges out with v": "x"}])
    assert feature.key == "edges out with v (field)=x"
    assert (feature.default_value, feature.category) == (0, None)


def test_unknown_key_is_a_cached_numeric_node_field():
    feature = get_feature("unknown")
    assert (feature.key, feature.display_name, feature.category) == ("unknown", "unknown", None)
    assert math.isnan(feature.default_value)
    assert get_feature("unknown") is feature
