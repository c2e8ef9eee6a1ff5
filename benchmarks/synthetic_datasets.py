"""Generated stand-ins for data sets that cannot be redistributed, in their published formats.

They test format, speed and memory. Accuracy on them says nothing about Elliptic or DGraph.
"""

import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import csv

ELLIPTIC_NODE_COUNT = 203_769
DGRAPH_NODE_COUNT = 3_700_550

_ELLIPTIC_EDGE_COUNT = 234_355
_ELLIPTIC_ILLICIT_COUNT = 4_545
_ELLIPTIC_FEATURE_COUNT = 165
_DGRAPH_EDGE_COUNT = 4_300_999
_DGRAPH_CLASS_COUNTS = (1_210_092, 15_509, 1_620_851, 854_098)
_ROWS_PER_WRITE = 1 << 14


def write_elliptic(directory: Path, node_count: int = ELLIPTIC_NODE_COUNT, seed: int = 0) -> Path:
    """Write the three CSV files. Illicit transactions differ in a few features and form paths."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    ids = 3_000 + rng.choice(400_000_000, node_count, replace=False)
    time_steps = 1 + np.arange(node_count) * 49 // node_count
    illicit_fraction = _ELLIPTIC_ILLICIT_COUNT / ELLIPTIC_NODE_COUNT
    is_illicit = (rng.random(node_count // 3 + 1) < illicit_fraction).repeat(3)[:node_count]
    class_indices = np.where(is_illicit, 0, np.where(rng.random(node_count) < 0.211, 1, 2))

    step_starts = np.searchsorted(time_steps, time_steps)
    step_ends = np.searchsorted(time_steps, time_steps, "right")
    edge_count = round(node_count * _ELLIPTIC_EDGE_COUNT / ELLIPTIC_NODE_COUNT)
    src = rng.integers(node_count, size=edge_count)
    # Cubing directs many edges to the first few transactions of a time step, which become hubs.
    dst_offsets = (rng.random(edge_count) ** 3 * (step_ends - step_starts)[src]).astype(int)
    is_path_edge = rng.random(edge_count) < np.where(is_illicit[src], 0.9, 0.5)
    has_successor = src + 1 < step_ends[src]
    dst = np.where(is_path_edge & has_successor, src + 1, step_starts[src] + dst_offsets)

    _write_csv(directory / "elliptic_txs_edgelist.csv", {"txId1": ids[src], "txId2": ids[dst]})
    class_names = pa.array(["1", "2", "unknown"]).take(class_indices)
    _write_csv(directory / "elliptic_txs_classes.csv", {"txId": ids, "class": class_names})
    is_informative = rng.random(_ELLIPTIC_FEATURE_COUNT) < 0.1
    illicit_shifts = np.where(is_informative, rng.normal(0, 0.7, _ELLIPTIC_FEATURE_COUNT), 0)
    with (directory / "elliptic_txs_features.csv").open("wb") as file:
        for start in range(0, node_count, _ROWS_PER_WRITE):
            batch = slice(start, start + _ROWS_PER_WRITE)
            noise = rng.normal(size=(_ELLIPTIC_FEATURE_COUNT, len(ids[batch])))
            features = np.expm1(noise + np.outer(illicit_shifts, is_illicit[batch])) / 4
            columns = [ids[batch], time_steps[batch], *features]
            table = pa.table(columns, names=[str(index) for index in range(len(columns))])
            csv.write_csv(table, file, csv.WriteOptions(include_header=False))
    return directory


def write_dgraph(path: Path, node_count: int = DGRAPH_NODE_COUNT, seed: int = 0) -> Path:
    """Write dgraphfin.npz, zipped if `path` ends in .zip. Fraudsters have more missing values."""
    rng = np.random.default_rng(seed)
    classes = rng.choice(4, node_count, p=np.array(_DGRAPH_CLASS_COUNTS) / DGRAPH_NODE_COUNT)
    is_fraudster = classes == 1
    features = np.empty((node_count, 17))
    for column, missing_rate in enumerate([0, *np.linspace(0.15, 0.72, 16)]):
        values = rng.lognormal(column % 4 + 0.4 * is_fraudster * (column % 3 == 0), 0.8)
        is_missing = rng.random(node_count) < missing_rate * np.where(is_fraudster, 1.3, 1)
        rounded_values = np.minimum(values, 1313).round(column % 2 * 3)
        features[:, column] = np.where(is_missing, -1, rounded_values)

    # A random matching gives every node an edge. The other edges are skewed towards a few targets.
    shuffled_nodes = rng.permutation(node_count)
    matching = np.stack([shuffled_nodes[::2], np.roll(shuffled_nodes, -1)[::2]], axis=1)
    extra_edge_count = round(node_count * _DGRAPH_EDGE_COUNT / DGRAPH_NODE_COUNT) - len(matching)
    src = rng.integers(node_count, size=extra_edge_count)
    dst = shuffled_nodes[(rng.random(extra_edge_count) ** 1.8 * node_count).astype(int)]
    is_collusion = is_fraudster[src] & (rng.random(extra_edge_count) < 0.3)
    if is_collusion.any():
        dst[is_collusion] = rng.choice(np.flatnonzero(is_fraudster), is_collusion.sum())
    edges = rng.permutation(np.concatenate([matching, np.stack([src, dst], axis=1)]))

    labelled_nodes = rng.permutation(np.flatnonzero(classes < 2))
    split_points = [len(labelled_nodes) * 70 // 100, len(labelled_nodes) * 85 // 100]
    training_nodes, validation_nodes, test_nodes = np.split(labelled_nodes, split_points)
    arrays: dict[str, Any] = {
        "x": features,
        "y": classes,
        "edge_index": edges,
        "edge_type": rng.integers(1, 12, len(edges)),
        "edge_timestamp": rng.integers(1, 822, len(edges)),
        "train_mask": training_nodes,
        "valid_mask": validation_nodes,
        "test_mask": test_nodes,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".zip":
        with (
            zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
            archive.open("dgraphfin.npz", "w") as member,
        ):
            np.savez(member, **arrays)
    else:
        np.savez(path, **arrays)
    return path


def _write_csv(path: Path, columns: dict[str, object]) -> None:
    with path.open("wb") as file:
        file.write(",".join(columns).encode() + b"\n")
        options = csv.WriteOptions(include_header=False, quoting_style="none")
        csv.write_csv(pa.table(columns), file, options)
