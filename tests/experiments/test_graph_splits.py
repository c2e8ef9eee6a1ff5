import numpy as np

from egowatch.experiments.graph_splits import split_graph
from tests.experiments.edge_sets import to_edge_set


def test_training_graph_excludes_exactly_the_test_nodes_and_their_edges(static_graph):
    split = split_graph(static_graph, seed=15)
    training_graph = split.training_graph
    original_indices = training_graph.x[:, 0].astype(int)
    test_nodes = set(np.flatnonzero(split.test_mask))
    assert set(original_indices) == set(range(1100)) - test_nodes
    expected_edges = {
        edge for edge in to_edge_set(static_graph.edge_index) if test_nodes.isdisjoint(edge)
    }
    assert to_edge_set(original_indices[training_graph.edge_index]) == expected_edges
    assert np.bincount(training_graph.y[split.train_mask]).tolist() == [630, 70]
    assert np.bincount(training_graph.y[split.validation_mask]).tolist() == [135, 15]
    assert np.bincount(static_graph.y[split.test_mask]).tolist() == [135, 15]


def test_anomaly_limit_includes_validation_nodes_and_keeps_the_test_set(static_graph):
    split = split_graph(static_graph, seed=15, anomaly_limit=50)
    assert split.training_graph.y[split.train_mask].sum() == 41
    assert split.training_graph.y[split.validation_mask].sum() == 9
    assert np.array_equal(split.test_mask, split_graph(static_graph, seed=15).test_mask)
    assert not np.array_equal(split.test_mask, split_graph(static_graph, seed=42).test_mask)
