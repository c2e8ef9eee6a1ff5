"""Ego-graph extraction and scoring against PyG and networkx, and time per slice as history grows.

The graphs are those of `elliptic_shape`. The peers extract uncapped ego-graphs and read precomputed
features, which they score in batches with two GraphSAGE layers as wide as egowatch's network.
"""

import time
from collections.abc import Callable
from pathlib import Path

import networkx as nx
import numpy as np
import pyarrow as pa
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.nn import GraphSAGE
from torch_geometric.utils import k_hop_subgraph, to_undirected

from benchmarks.measurement import Measurement, measure_cpu_seconds
from benchmarks.real_streams import get_stream_directory
from egowatch.config.detector import DetectorSettings
from egowatch.config.reading import ReadSettings
from egowatch.models.detectors.graph.fitting import fit_supervised_model
from egowatch.models.detectors.graph.supervised import SupervisedNodeModel
from egowatch.models.device import use_single_thread
from egowatch.models.examples import TrainingExamples
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.events import TIME_TYPE, Events
from egowatch.snapshots.graph import TemporalGraph
from egowatch.stream.ingest.sources import open_source

BATCH_SIZE = 4096
PEER_GRAPH_COUNT = 500
TRAINING_GRAPH_COUNT = 10_000

EDGES_PER_SLICE = 2_000
ACCOUNT_COUNT = 20_000
HISTORY_SLICE_COUNT = 100
TIMED_SLICE_COUNT = 100

_MICROSECONDS_PER_DAY = 86_400 * 10**6
_INVERSE_GOLDEN_RATIO = 0.6180339887


def run_benchmark() -> list[Measurement]:
    with use_single_thread():
        return [*_measure_scoring(get_stream_directory("elliptic_shape")), _measure_history_cost()]


def _measure_scoring(stream_directory: Path) -> list[Measurement]:
    events = Events.concat(open_source(stream_directory, ReadSettings()).read_batches())
    graph = TemporalGraph(14 * _MICROSECONDS_PER_DAY)
    edge_slices = events.edges["ts"].cast(pa.int64()).to_numpy() // graph.slice_width
    edges = events.edges.append_column("slice", pa.array(edge_slices))
    nodes, slices = graph.append_events(Events(edges))
    model = _train_model(graph, events.labels)
    assert model.baed is not None and model.trees is not None

    def measure_rate(score_graphs: Callable[[EgoGraphs], object]) -> float:
        def extract_and_score() -> None:
            for start in range(0, len(nodes), BATCH_SIZE):
                batch = slice(start, start + BATCH_SIZE)
                score_graphs(graph.extract(nodes[batch], slices[batch], model.required_features))

        return len(nodes) / measure_cpu_seconds(extract_and_score)

    edge_index = np.stack([graph.ids.find_indices(edges[column]) for column in ("src", "dst")])
    peer_rates = _measure_peer_rates(edge_index.astype(np.int64), len(model.required_features))
    network_rate = measure_rate(model.baed.network.compute_margins)
    extraction_rate = measure_rate(len)
    trees_rate = measure_rate(model.trees.compute_margins)
    workload, unit = "ego-graph extraction and network scoring", "graphs/CPU-s"
    return [
        *(
            Measurement(workload, unit, network_rate, peer_rate, peer_name, "200x")
            for peer_name, peer_rate in peer_rates.items()
        ),
        Measurement("ego-graph extraction only", unit, extraction_rate),
        Measurement("ego-graph extraction and tree scoring", unit, trees_rate),
    ]


def _train_model(graph: TemporalGraph, labels: pa.Table) -> SupervisedNodeModel:
    labels = labels.sort_by("ts")[:TRAINING_GRAPH_COUNT]
    slices = labels["ts"].cast(pa.int64()).to_numpy() // graph.slice_width
    graphs = graph.extract(graph.ids.find_indices(labels["id"]), slices, graph.get_feature_keys(0))
    is_new = np.ones(len(slices), bool)
    examples = TrainingExamples(graphs, labels["label"].to_numpy(), slices, is_new)
    return fit_supervised_model(examples, DetectorSettings(augment="none", device="cpu")).model


def _measure_peer_rates(edge_index: np.ndarray, feature_count: int) -> dict[str, float]:
    """Return ego-graphs per CPU-second, by the name of the peer."""
    node_count = int(edge_index.max()) + 1
    features = torch.randn(node_count, feature_count)
    undirected_edge_index = to_undirected(torch.from_numpy(edge_index))
    networkx_graph = nx.Graph(edge_index.T.tolist())
    network = GraphSAGE(feature_count, 32, 2, 1).eval()
    centres = np.random.default_rng(0).choice(node_count, PEER_GRAPH_COUNT).tolist()

    def extract_with_pyg(centre: int) -> Data:
        members, ego_edge_index, _, _ = k_hop_subgraph(
            centre, 2, undirected_edge_index, relabel_nodes=True, num_nodes=node_count
        )
        return Data(features[members], ego_edge_index)

    def extract_with_networkx(centre: int) -> Data:
        ego_graph = nx.ego_graph(networkx_graph, centre, 2)
        index_by_node = {node: index for index, node in enumerate(ego_graph)}
        ego_edges = [
            (index_by_node[node], index_by_node[neighbour])
            for node in ego_graph
            for neighbour in ego_graph[node]
        ]
        return Data(features[list(ego_graph)], torch.tensor(ego_edges).T)

    def measure_rate(extract_ego_graph: Callable[[int], Data]) -> float:
        @torch.inference_mode()
        def extract_and_score() -> None:
            batch = Batch.from_data_list([extract_ego_graph(centre) for centre in centres])
            network(batch.x, batch.edge_index)

        return PEER_GRAPH_COUNT / measure_cpu_seconds(extract_and_score)

    return {
        "PyG k_hop_subgraph": measure_rate(extract_with_pyg),
        "networkx.ego_graph": measure_rate(extract_with_networkx),
    }


def _measure_history_cost() -> Measurement:
    """Time each slice on both graphs consecutively, so that system load affects them equally."""
    short_history_graph = _build_history_graph(HISTORY_SLICE_COUNT)
    long_history_graph = _build_history_graph(10 * HISTORY_SLICE_COUNT)
    cpu_seconds = np.empty((TIMED_SLICE_COUNT, 2))
    for slice_number in range(TIMED_SLICE_COUNT):
        events = _generate_payments(slice_number, 1)
        for graph_index, graph in enumerate((long_history_graph, short_history_graph)):
            start_time = time.process_time()
            graph.extract(*graph.append_events(events), graph.get_feature_keys(slice_number))
            cpu_seconds[slice_number, graph_index] = time.process_time() - start_time
    long_history_ms, short_history_ms = (1000 * np.median(cpu_seconds, axis=0)).tolist()
    return Measurement(
        f"append and extract a slice of {EDGES_PER_SLICE:,} edges, with ten times the history",
        "CPU-ms",
        long_history_ms,
        short_history_ms,
        f"{HISTORY_SLICE_COUNT} slices of history",
        "within 1.3x",
    )


def _build_history_graph(slice_count: int) -> TemporalGraph:
    """Return a graph of the `slice_count` slices before slice 0."""
    graph = TemporalGraph(_MICROSECONDS_PER_DAY)
    graph.append_events(_generate_payments(-slice_count, slice_count))
    return graph


def _generate_payments(first_slice: int, slice_count: int) -> Events:
    """Activity per account is highly skewed, and each account pays 12 fixed counterparties."""
    rng, edge_count = np.random.default_rng(first_slice % 2**32), slice_count * EDGES_PER_SLICE
    src = (ACCOUNT_COUNT * rng.random(edge_count) ** 2).astype(np.int64)
    pair_hashes = (src * 12 + rng.integers(12, size=edge_count)) * _INVERSE_GOLDEN_RATIO % 1
    dst = (ACCOUNT_COUNT * pair_hashes**3).astype(int)
    edge_interval = _MICROSECONDS_PER_DAY // EDGES_PER_SLICE
    timestamps = first_slice * _MICROSECONDS_PER_DAY + np.arange(edge_count) * edge_interval
    columns = {
        "src": pa.array(src).cast(pa.string()),
        "dst": pa.array(dst).cast(pa.string()),
        "ts": pa.array(timestamps).cast(TIME_TYPE),
        "slice": timestamps // _MICROSECONDS_PER_DAY,
        "num_amount": rng.random(edge_count),
    }
    return Events(pa.table(columns))
