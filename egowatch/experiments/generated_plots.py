"""Plots generated and real ego-graphs: examples, a t-SNE embedding and distributions."""

from pathlib import Path
from typing import Any

import networkx as nx
import numpy as np

from egowatch.experiments.grid import Record
from egowatch.experiments.plots import COLOURS, create_panels

# These three are keyed by the keys of the samples in a cell's result.
SAMPLE_NAMES = {"normal": "real normal", "real": "real anomalous", "generated": "generated"}
_SAMPLE_COLOURS = {"normal": "0.6", "real": COLOURS[0], "generated": COLOURS[1]}
_SAMPLE_MARKERS = {"normal": ".", "real": "o", "generated": "x"}

_MARKER_STYLE = {"linestyle": "", "markersize": 6, "markeredgewidth": 0.7, "fillstyle": "none"}


def plot_examples(path: Path, record: Record) -> None:
    """Draw each template above the graph that was generated from it."""
    title = f"Real anomalies, and one generated on each one's nodes ({record['guidance']} guidance)"
    with create_panels(path, title, (2, len(record["pictures"])), (1.9, 1.9)) as axes_grid:
        for axes_pair, pair in zip(axes_grid.T, record["pictures"], strict=True):
            for axes, edges, sample_key in zip(axes_pair, pair, ("real", "generated"), strict=True):
                _draw_ego_graph(axes, edges, _SAMPLE_COLOURS[sample_key])
        axes_grid[0, 0].set_ylabel("real")
        axes_grid[1, 0].set_ylabel("generated")


def _draw_ego_graph(axes: Any, edges: list[list[int]], colour: str) -> None:
    graph = nx.DiGraph(edges)
    graph.add_node(0)
    layout = nx.kamada_kawai_layout(nx.Graph(graph))
    for source, target in edges:
        arrow = {"arrowstyle": "->", "color": "0.55", "linewidth": 0.6, "mutation_scale": 7}
        axes.annotate("", layout[target], layout[source], arrowprops=arrow, zorder=1)
    axes.scatter(*np.array(list(layout.values())).T, s=14, color=colour, zorder=2)
    axes.scatter(*layout[0], s=90, color="black", marker="*", zorder=3, label="centre")
    axes.set(xticks=[], yticks=[], xmargin=0.1, ymargin=0.1)
    axes.spines[:].set_visible(False)


def plot_distributions(path: Path, record: Record) -> None:
    """Plot a t-SNE of the per-graph statistics, and the distributions of degrees and triangles."""
    from sklearn.manifold import TSNE
    from sklearn.preprocessing import scale

    matrices = [np.log1p(list(record[key]["each"].values())).T for key in SAMPLE_NAMES]
    features = scale(np.concatenate(matrices))
    tsne = TSNE(perplexity=min(30, len(features) / 4), init="random", random_state=0)
    sample_ends = np.cumsum([len(matrix) for matrix in matrices])
    embeddings = np.split(tsne.fit_transform(features), sample_ends)
    title = f"Generated beside real ego-graphs ({record['guidance']} guidance; BAED Figure 6)"
    with create_panels(path, title, (1, 3), (3.8, 3.2)) as (axes_row,):
        embedding_axes, degree_axes, triangle_axes = axes_row
        for embedding, sample_key in zip(embeddings, SAMPLE_NAMES, strict=False):
            style = {
                "color": _SAMPLE_COLOURS[sample_key],
                "marker": _SAMPLE_MARKERS[sample_key],
                "label": SAMPLE_NAMES[sample_key],
                **_MARKER_STYLE,
            }
            degree_histogram = np.array(record[sample_key]["degrees"])
            triangle_histogram = np.bincount(record[sample_key]["each"]["triangles"])
            embedding_axes.plot(*embedding.T, alpha=0.7, **style)
            degree_axes.plot(*_normalise_histogram(degree_histogram), **style)
            triangle_axes.plot(*_normalise_histogram(triangle_histogram), **style)
        embedding_axes.set(title="t-SNE of each graph's shape", xticks=[], yticks=[])
        degree_axes.set(xlabel="degree", ylabel="share of nodes", yscale="log")
        triangle_axes.set(xlabel="triangles", ylabel="share of graphs", yscale="log")
        for axes in (degree_axes, triangle_axes):
            axes.locator_params(axis="x", integer=True)
            axes.yaxis.set_major_formatter("{x:g}")
            axes.tick_params(axis="y", which="minor", labelleft=False)


def _normalise_histogram(counts: Any) -> tuple[Any, Any]:
    """Return the indices of the non-empty bins, and their relative frequencies."""
    return np.flatnonzero(counts), counts[counts > 0] / counts.sum()
