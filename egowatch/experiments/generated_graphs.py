"""Compares the structural statistics of generated and real ego-graphs (BAED Figure 6)."""

import warnings
from collections.abc import Sequence

import networkx as nx
import numpy as np

from egowatch.config.settings import Options, load_settings
from egowatch.experiments.aggregation import estimate_metric, group_records
from egowatch.experiments.generated_plots import SAMPLE_NAMES, plot_distributions, plot_examples
from egowatch.experiments.graph_splits import split_graph
from egowatch.experiments.grid import Cell, Dataset, Grid, Record, Task
from egowatch.experiments.reports import Report, Table, TableRow
from egowatch.experiments.static_graphs import load_graph
from egowatch.snapshots.ego import EgoGraphs

_SAMPLE_SIZE = 300
_EXAMPLE_COUNT = 6
_STATISTICS = ("edges", "largest degree", "triangles", "transitivity", "repeats", "copies")


def build_cells(
    grid: Grid, dataset: Dataset, options: Options, guidances: Sequence[str]
) -> list[Cell]:
    device = load_settings(options).detector.device
    return [
        Cell(_TASK, dataset, seed, {"augment": guidance, "device": device}, {"guidance": guidance})
        for guidance in guidances
        for seed in grid.seeds
    ]


def add_results(report: Report, records: list[Record]) -> None:
    """Add the table of statistics, and plots of the last guidance mode's first seed."""
    records_by_guidance = group_records(records, "guidance")
    last_records = list(records_by_guidance.values())[-1]
    rows = [
        _build_row(SAMPLE_NAMES[sample_key], last_records, sample_key)
        for sample_key in ("normal", "real")
    ]
    rows += [
        _build_row(f"generated, {guidance}", guidance_records, "generated")
        for guidance, guidance_records in records_by_guidance.items()
    ]
    note = (
        "Means per graph. A repeat has the same Weisfeiler-Lehman hash as a real anomaly other "
        "than itself; a copy has exactly its template's edges."
    )
    report.tables.append(Table("Generated and real ego-graphs", rows, note))
    plot_examples(report.add_plot("Pictures"), last_records[0])
    plot_distributions(report.add_plot("Distributions"), last_records[0])


def _build_row(name: str, records: list[Record], sample_key: str) -> TableRow:
    sample_records = [
        {"copies": None, "seed": record["seed"]} | record[sample_key] for record in records
    ]
    estimates = {statistic: estimate_metric(sample_records, statistic) for statistic in _STATISTICS}
    return {"ego-graphs": name, **estimates}


def _evaluate_generator(cell: Cell) -> Record:
    """Train a generator on the training anomalies, and return statistics of three samples.

    The samples are normal ego-graphs ("normal"), anomalous ones ("real") and generated ones.
    """
    from egowatch.models.baed.generator import generate_similar_graphs
    from egowatch.snapshots.graph import TemporalGraph

    split = split_graph(load_graph(cell.dataset), cell.seed)
    rng = np.random.default_rng(cell.seed)
    graph = TemporalGraph.from_static(split.training_graph.x, split.training_graph.edge_index)

    def sample_ego_graphs(label: int) -> EgoGraphs:
        candidates = np.flatnonzero(split.train_mask & (split.training_graph.y == label))
        nodes = rng.permutation(candidates)[:_SAMPLE_SIZE]
        return graph.extract(nodes, np.zeros_like(nodes), graph.get_feature_keys(0))

    anomalies = sample_ego_graphs(1)
    settings = load_settings(cell.settings, seed=cell.seed).detector
    generated, template_indices = generate_similar_graphs(anomalies, _SAMPLE_SIZE, settings)
    real_graphs, generated_graphs = _to_networkx(anomalies), _to_networkx(generated)
    templates = [real_graphs[index] for index in template_indices]
    pairs = list(zip(templates, generated_graphs, strict=True))
    copy_fraction = np.mean([template.edges == output.edges for template, output in pairs])
    return {
        "normal": _compute_statistics(_to_networkx(sample_ego_graphs(0)), real_graphs),
        "real": _compute_statistics(real_graphs, real_graphs),
        "generated": _compute_statistics(generated_graphs, real_graphs) | {"copies": copy_fraction},
        "pictures": [[list(example.edges) for example in pair] for pair in pairs[:_EXAMPLE_COUNT]],
    }


_TASK = Task("egowatch.experiments.generated.generate", _evaluate_generator)


def _to_networkx(ego_graphs: EgoGraphs) -> list[nx.DiGraph]:
    """Convert each ego-graph to a graph whose node 0 is the centre."""
    graphs = []
    for index, node_count in enumerate(np.diff(ego_graphs.member_ptr)):
        start, end = ego_graphs.edge_ptr[index], ego_graphs.edge_ptr[index + 1]
        edges = ego_graphs.edge_index[:, start:end]
        graph = nx.DiGraph((edges.T - ego_graphs.member_ptr[index]).tolist())
        graph.add_nodes_from((node, {"centre": node == 0}) for node in range(node_count))
        graphs.append(graph)
    return graphs


def _compute_statistics(graphs: list[nx.DiGraph], anomalies: list[nx.DiGraph]) -> Record:
    """Return each statistic's mean, its per-graph values ("each") and a degree histogram.

    "repeats" is the fraction of `graphs` with the hash of one of `anomalies` other than itself.
    """
    undirected_graphs = [nx.Graph(graph) for graph in graphs]
    degree_lists = [[degree for _, degree in graph.degree] for graph in undirected_graphs]
    columns = {
        "edges": [graph.number_of_edges() for graph in graphs],
        "largest degree": [max(degrees) for degrees in degree_lists],
        "triangles": [sum(nx.triangles(graph).values()) // 3 for graph in undirected_graphs],
        "transitivity": [nx.transitivity(graph) for graph in undirected_graphs],
        "nodes": [len(graph) for graph in graphs],
        "in": [graph.in_degree[0] for graph in graphs],
        "out": [graph.out_degree[0] for graph in graphs],
        "leaves": [degrees.count(1) for degrees in degree_lists],
    }
    anomaly_hashes = [_hash_structure(graph) for graph in anomalies]
    self_match_count = int(graphs is anomalies)
    repeats = [anomaly_hashes.count(_hash_structure(graph)) > self_match_count for graph in graphs]
    return {name: np.mean(values) for name, values in columns.items()} | {
        "repeats": np.mean(repeats),
        "each": columns,
        "degrees": np.bincount(np.concatenate(degree_lists)).tolist(),
    }


def _hash_structure(graph: nx.DiGraph) -> str:
    # networkx warns that these hashes differ from those of its earlier versions.
    with warnings.catch_warnings(action="ignore"):
        return str(nx.weisfeiler_lehman_graph_hash(graph, node_attr="centre"))
