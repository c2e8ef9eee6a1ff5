"""Builders of small ego-graphs and labelled examples."""

import networkx as nx
import numpy as np

from egowatch.models.examples import TrainingExamples
from egowatch.snapshots.ego import EgoGraphs


def build_ego_graphs(edge_lists, features=None, feature_keys=("a", "b", "c")):
    """Build one ego-graph around node 0 of each list. Members are ordered by hop, then by node."""
    hops, edges, member_ptr, edge_ptr = [], [], [0], [0]
    for edge_list in edge_lists:
        graph = nx.Graph(list(edge_list))
        graph.add_node(0)
        hop_by_node = nx.single_source_shortest_path_length(graph, 0, 2)
        nodes = sorted(hop_by_node, key=lambda node: (hop_by_node[node], node))
        member_by_node = {node: member_ptr[-1] + index for index, node in enumerate(nodes)}
        edges += sorted(
            {
                (member_by_node[source], member_by_node[target])
                for source, target in edge_list
                if source != target and {source, target} <= member_by_node.keys()
            }
        )
        hops += [hop_by_node[node] for node in nodes]
        member_ptr.append(len(hops))
        edge_ptr.append(len(edges))
    if features is None:
        features = np.random.default_rng(0).normal(size=(len(hops), len(feature_keys)))
    rows = np.arange(len(hops), dtype=np.int32)
    return EgoGraphs(
        feature_keys,
        np.asarray(features, np.float32),
        rows,
        np.array(member_ptr),
        rows.copy(),
        np.array(hops, np.int8),
        np.array(edge_ptr),
        np.array(edges, np.int32).reshape(-1, 2).T.copy(),
    )


def generate_random_graphs(graph_count, seed=0, max_size=12):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, max_size + 1, graph_count)
    return build_ego_graphs([rng.integers(size, size=(2 * size, 2)).tolist() for size in sizes])


def generate_examples(example_count=400, seed=0, anomaly_rate=0.15) -> TrainingExamples:
    """Build examples with injected anomalies, 20 examples per slice.

    An anomaly at an even index has a high `a` at its centre. One at an odd index has a high `b` at
    its first neighbour.
    """
    rng = np.random.default_rng(seed)
    out_degrees = rng.integers(1, 4, example_count)
    graphs = build_ego_graphs(
        [[(0, leaf + 1) for leaf in range(degree)] + [(degree + 1, 1)] for degree in out_degrees]
    )
    graphs.features[:] = rng.normal(size=graphs.features.shape)
    labels = rng.random(example_count) < anomaly_rate
    is_even = np.arange(example_count) % 2 == 0
    centres = graphs.member_ptr[:-1]
    graphs.features[centres[labels & is_even], 0] += 5
    graphs.features[centres[labels & ~is_even] + 1, 1] += 7
    slices = np.arange(example_count) // 20
    return TrainingExamples(graphs, labels.astype(np.int8), slices, np.ones(example_count, bool))


def to_networkx(graphs, graph_index):
    start, end = graphs.member_ptr[graph_index : graph_index + 2]
    edges = graphs.edge_index[:, graphs.edge_ptr[graph_index] : graphs.edge_ptr[graph_index + 1]]
    graph = nx.DiGraph((edges - start).T.tolist())
    graph.add_nodes_from(range(end - start))
    return graph
