from itertools import product

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egowatch.models.trees.features import COUNT, COUNT_FEATURES, ROLES
from egowatch.models.trees.table import ColumnSet
from egowatch.snapshots.features.feature import Category, Feature
from egowatch.snapshots.graph import TemporalGraph

ROLE_KEYS = [role.key for role in ROLES]


def build_full_column_set():
    """Return node feature 0 at the centre, every count, and every statistic of that feature."""
    count_columns = [(count_index, COUNT, 0) for count_index in range(len(COUNT_FEATURES))]
    statistic_columns = product(range(len(ROLES)), range(3), [0])
    indices = np.array([*count_columns, *statistic_columns]).T
    return ColumnSet(np.array([0]), np.array([0]), np.ones(1, np.float32), *indices)


def compute_expected_member_sets(digraph):
    def find_neighbours(members, adjacency, min_edge_count=1):
        neighbours = [node for member in members for node in adjacency[member] if node != 0]
        return {node for node in neighbours if neighbours.count(node) >= min_edge_count}

    predecessors, successors = digraph.pred, digraph.succ
    senders, receivers = set(predecessors[0]), set(successors[0])
    upstream = find_neighbours(senders, predecessors)
    downstream = find_neighbours(receivers, successors)
    first_hop = senders | receivers
    undirected_adjacency = digraph.to_undirected().adj
    return {
        "senders": senders,
        "receivers": receivers,
        "senders' senders": upstream,
        "receivers' receivers": downstream,
        "senders' other receivers": find_neighbours(senders, successors),
        "receivers' other senders": find_neighbours(receivers, predecessors),
        "nodes within two hops": set(digraph) - {0},
        "neighbours in a triangle": first_hop & find_neighbours(first_hop, undirected_adjacency),
        "receivers on a cycle of three": receivers & upstream,
        "nodes on a cycle of four": upstream & downstream,
        "nodes that gather from several receivers": find_neighbours(receivers, successors, 2),
        "nodes that scatter to several senders": find_neighbours(senders, predecessors, 2),
        "nodes that share several senders": find_neighbours(senders, successors, 2),
        "nodes that share several receivers": find_neighbours(receivers, predecessors, 2),
    }


@given(st.integers(0, 10**6), st.sampled_from([(6, 5), (12, 40), (80, 900)]))
def test_aggregates_match_networkx(seed, graph_size):
    rng, (node_count, edge_count) = np.random.default_rng(seed), graph_size
    features = rng.choice([np.nan, -7, 0, 1, 3, 1023], (node_count, 1))
    graph = TemporalGraph.from_static(features, rng.integers(node_count, size=(2, edge_count)))
    graphs, columns = graph.extract([0], [0], ("x0",), max_nodes=64), build_full_column_set()
    column_keys = [feature.key for feature in columns.get_features([Feature("x0", "x0", "")])]
    row = dict(zip(column_keys, columns.restore_units(columns.build_table(graphs))[0], strict=True))
    digraph = nx.DiGraph(graphs.edge_index.T.tolist())
    digraph.add_node(0)
    assert row["edges in the ego-graph"] == digraph.number_of_edges()
    for key, members in compute_expected_member_sets(digraph).items():
        assert row[f"{key} in the ego-graph" if key in ROLE_KEYS else key] == len(members)
        values = graphs.features[graphs.row_index[list(members)], 0]
        values = values[~np.isnan(values)]
        if key in ROLE_KEYS and len(values):
            assert row[f"lowest x0 of {key}"] == values.min()
            assert row[f"highest x0 of {key}"] == values.max()
            mean = row[f"mean x0 of {key}"]
            log_mean = np.sign(mean) * np.log2(1 + abs(mean))
            log_values = np.sign(values) * np.log2(1 + abs(values))
            assert log_mean == pytest.approx(log_values.mean(), abs=0.09)
        elif key in ROLE_KEYS:
            assert np.isnan(row[f"mean x0 of {key}"])


def test_column_features_derive_keys_and_display_names_separately():
    node_feature = Feature(
        "kind=shop", "is a shop", "1 for a shop.", "flag", 0.0, Category("kind", "shop")
    )
    centre_feature, *other_features = build_full_column_set().get_features([node_feature])
    assert centre_feature is node_feature
    assert tuple(other_features[: len(COUNT_FEATURES)]) == COUNT_FEATURES
    aggregates = other_features[len(COUNT_FEATURES) :]
    display_names = {feature.key: feature.display_name for feature in aggregates}
    assert display_names["mean kind=shop of senders"] == "mean is a shop of senders"
    assert display_names["kind=shop of the latest sender"] == "is a shop of the latest sender"
    for feature in aggregates:
        assert (feature.unit, feature.category) == ("flag", None)
        assert "is a shop" in feature.description
        assert np.isnan(feature.default_value)
