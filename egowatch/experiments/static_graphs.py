"""Loads a static graph from an array file, or from a stream by discarding its timestamps."""

import zipfile
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.experiments.array_files import read_arrays
from egowatch.experiments.grid import Dataset
from egowatch.experiments.paper_results import match_paper_dataset
from egowatch.models.arrays import to_dense_array
from egowatch.snapshots.events import NUMBER_PREFIX, Events
from egowatch.stream.ingest.sources import open_source

UNLABELLED = -1
_MIN_NODES_PER_CLASS = 7

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class StaticGraph:
    """Node features, edges and node labels, under PyTorch Geometric's attribute names."""

    x: NDArray[np.float32]
    edge_index: NDArray[np.int64]
    y: NDArray[np.int8]

    def induce_subgraph(self, node_mask: Mask) -> "StaticGraph":
        """Return the nodes in `node_mask`, reindexed from 0, and the edges between them."""
        edges = self.edge_index[:, node_mask[self.edge_index].all(axis=0)]
        return StaticGraph(self.x[node_mask], (np.cumsum(node_mask) - 1)[edges], self.y[node_mask])


def find_graph_dataset(source: str) -> tuple[Dataset, str]:
    """Return the data set at `source`, and its name in the BAED paper or ""."""
    path = Path(source).expanduser()
    if _is_array_graph(path):
        return Dataset.from_files(path, [path]), match_paper_dataset([path])
    return find_stream_dataset(source, ReadSettings())


def find_stream_dataset(source: str, read_settings: ReadSettings) -> tuple[Dataset, str]:
    """Return the stream at `source` as a data set, and its name in the BAED paper or ""."""
    files, path = open_source(source, read_settings).paths, Path(source).expanduser()
    path = path if path.exists() else files[0].parent  # `open_source` downloaded the files
    return Dataset.from_files(path, files), match_paper_dataset([path.resolve(), *files])


@lru_cache(maxsize=1)
def load_graph(dataset: Dataset) -> StaticGraph:
    path = dataset.path
    graph = _load_from_arrays(path) if _is_array_graph(path) else _load_from_events(path)
    normal_count, anomaly_count = (np.count_nonzero(graph.y == label) for label in (0, 1))
    if min(normal_count, anomaly_count) < _MIN_NODES_PER_CLASS:
        raise EgowatchError(
            f"{path} has {anomaly_count} nodes labelled 1 and {normal_count} labelled 0; "
            f"a split needs at least {_MIN_NODES_PER_CLASS} of each"
        )
    return graph


def _is_array_graph(path: Path) -> bool:
    """Return whether `path` is a MATLAB file, or an npz file other than DGraph.

    DGraph's label and missing-value codes must be decoded by its stream source.
    """
    if path.suffix.lower() == ".npz" and zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return "edge_timestamp.npy" not in archive.namelist()
    return path.suffix.lower() == ".mat"


def _load_from_arrays(path: Path) -> StaticGraph:
    x, edges, y = read_arrays(
        path,
        ("x", "attributes", "features"),
        ("edge_index", "network", "a", "homo"),
        ("y", "label", "gnd"),
    )
    x, y = to_dense_array(x), to_dense_array(y).ravel()
    if x.ndim != 2 or len(x) != len(y) or x.dtype.kind not in "biuf":
        raise EgowatchError(
            f"the features of {path} must be a numeric matrix with a row for each of its "
            f"{len(y)} labels; got dtype {x.dtype} and shape {x.shape}"
        )
    if edges.shape == (len(y), len(y)):  # an adjacency matrix
        edges = np.stack(edges.nonzero())
    edges = edges.T if edges.shape[1:] == (2,) and len(edges) != 2 else edges
    if edges.ndim != 2 or len(edges) != 2 or not np.isin(edges, np.arange(len(y))).all():
        raise EgowatchError(f"the edges of {path} are not pairs of nodes in 0..{len(y) - 1}")
    labels = np.where(np.isin(y, (0, 1)), y, np.int8(UNLABELLED)).astype(np.int8)
    return StaticGraph(x.astype(np.float32), edges.astype(np.int64), labels)


def _load_from_events(path: Path) -> StaticGraph:
    """Give each node the latest value of each numeric attribute, and the maximum of its labels."""
    events = Events.concat(open_source(path, ReadSettings()).read_batches())
    edges, nodes = events.edges, events.nodes
    endpoints = pa.chunked_array([*edges["src"].chunks, *edges["dst"].chunks], pa.string())
    ids = pa.chunked_array([*nodes["id"].chunks, *endpoints.chunks], pa.string()).unique().sort()

    def find_indices(node_ids: pa.ChunkedArray) -> NDArray[np.int64]:
        return np.asarray(pc.index_in(node_ids, ids), np.int64)

    feature_names = sorted(name for name in nodes.column_names if name.startswith(NUMBER_PREFIX))
    x = np.full((len(ids), len(feature_names)), np.nan, np.float32)
    time_order = np.asarray(pc.sort_indices(nodes["ts"]))
    node_indices = find_indices(nodes["id"])[time_order]
    for column_index, name in enumerate(feature_names):
        values = np.asarray(nodes[name])[time_order]
        has_value = ~np.isnan(values)
        x[node_indices[has_value], column_index] = values[has_value]
    labels = events.labels.filter(pc.field("label").is_valid() & pc.field("id").isin(ids))
    y = np.full(len(ids), UNLABELLED, np.int8)
    np.maximum.at(y, find_indices(labels["id"]), np.asarray(labels["label"], np.int8))
    return StaticGraph(x, find_indices(endpoints).reshape(2, -1), y)
