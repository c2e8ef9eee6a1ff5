import numpy as np
import pytest

from egowatch.snapshots.ego import EgoGraphs
from tests.snapshots.graph.builders import build_graph, generate_random_stream, normalise_ego_graphs


def test_take_and_concat_preserve_every_graph():
    graph = build_graph(**generate_random_stream(1))
    graphs = graph.extract(*graph.get_active_nodes(-9, 99), graph.get_feature_keys(99))
    prefix_mask = np.arange(len(graphs)) < 5
    batches = [graphs.take(prefix_mask), graphs.take([]), graphs.take(np.flatnonzero(~prefix_mask))]
    joined_graphs = EgoGraphs.concat(batches)
    assert normalise_ego_graphs(graph, joined_graphs) == normalise_ego_graphs(graph, graphs)
    assert (joined_graphs.row_index.dtype, joined_graphs.edge_index.dtype) == (np.int32, np.int32)
    prefix_graphs = batches[0]
    assert (
        len(prefix_graphs.node_index) == len(set(prefix_graphs.row_index)) < len(graphs.node_index)
    )
    with pytest.raises(ValueError, match="same feature_keys"):
        EgoGraphs.concat([graphs, graph.extract([], [], ())])
