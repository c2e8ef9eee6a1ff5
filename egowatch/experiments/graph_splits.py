"""Splits a static graph inductively: the training graph contains no test node."""

from dataclasses import dataclass

import numpy as np

from egowatch.experiments.static_graphs import Mask, StaticGraph

_HOLDOUT_FRACTION = 0.15  # for validation, and the same again for testing


@dataclass(frozen=True)
class GraphSplit:
    training_graph: StaticGraph  # the full graph without the test nodes and their edges
    train_mask: Mask  # over the nodes of `training_graph`
    validation_mask: Mask  # over the nodes of `training_graph`
    test_mask: Mask  # over the nodes of the full graph


def split_graph(graph: StaticGraph, seed: int, anomaly_limit: int | None = None) -> GraphSplit:
    """Split each class 70/15/15 into training, validation and test nodes.

    The training and validation masks together select at most `anomaly_limit` anomalies.
    """
    rng = np.random.default_rng(seed)
    train_mask, validation_mask, test_mask = np.zeros((3, len(graph.y)), bool)
    for label, limit in ((0, None), (1, anomaly_limit)):
        nodes = rng.permutation(np.flatnonzero(graph.y == label))
        test_count = round(_HOLDOUT_FRACTION * len(nodes))
        labelled_nodes = nodes[test_count:][:limit]
        validation_count = round(len(labelled_nodes) * _HOLDOUT_FRACTION / (1 - _HOLDOUT_FRACTION))
        test_mask[nodes[:test_count]] = True
        validation_mask[labelled_nodes[:validation_count]] = True
        train_mask[labelled_nodes[validation_count:]] = True
    training_graph = graph.induce_subgraph(~test_mask)
    return GraphSplit(
        training_graph, train_mask[~test_mask], validation_mask[~test_mask], test_mask
    )
