"""A store's slices as Arrow tables, PyG data or networkx graphs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.snapshots.effective_time import EFFECTIVE_TIME
from egowatch.snapshots.events import ACTIVITY_TABLES, ENTITY_PREFIX, EXTRA_PREFIXES, NUMBER_PREFIX
from egowatch.snapshots.graph.links import list_links
from egowatch.snapshots.labels import get_effective_labels
from egowatch.snapshots.slices import get_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.snapshots.times import EPOCH, get_slice_start

if TYPE_CHECKING:
    import networkx as nx
    from torch_geometric.data import Data


@dataclass(frozen=True)
class Snapshot:
    """The events that took effect in one slice, and the effective labels for that slice."""

    start: datetime
    edges: pa.Table
    nodes: pa.Table
    labels: pa.Table

    @cached_property
    def links(self) -> pa.Table:
        """A row from each event's `src` or `id` to each entity that --entity links to it."""
        return list_links(self.edges, self.nodes)

    def to_pyg(self) -> "Data":
        """`x` and `edge_attr` hold numeric features, NaN where missing; `y` is -1 if unlabelled."""
        import torch
        from torch_geometric.data import Data

        ids = self._collect_node_ids()
        edge_index, link_index = (
            np.array([pc.index_in(table[name], ids) for name in ("src", "dst")], np.int64)
            for table in (self.edges, self.links)
        )
        x_names, node_values = _extract_numeric_features(self.nodes)
        x = np.full((len(ids), len(x_names)), np.nan, np.float32)
        node_indices = np.asarray(pc.index_in(self.nodes["id"], ids))
        for column, is_present in enumerate(~np.isnan(node_values.T)):
            x[node_indices[is_present], column] = node_values[is_present, column]
        y = self.labels["label"].take(pc.index_in(ids, self.labels["id"].combine_chunks()))
        edge_attr_names, edge_attr = _extract_numeric_features(self.edges)
        return Data(
            x=torch.from_numpy(x),
            edge_index=torch.from_numpy(edge_index),
            link_index=torch.from_numpy(link_index),
            edge_attr=torch.from_numpy(edge_attr),
            y=torch.tensor(np.asarray(y.fill_null(-1)), dtype=torch.int64),
            ids=ids.to_pylist(),
            x_names=x_names,
            edge_attr_names=edge_attr_names,
        )

    def to_networkx(self) -> "nx.MultiDiGraph":
        """Every field is an attribute, under the user's name for it. A link has only `link`."""
        import networkx as nx

        graph = nx.MultiDiGraph()
        graph.add_nodes_from(self._collect_node_ids().to_pylist())
        graph.add_nodes_from((row.pop("id"), _to_attributes(row)) for row in self.nodes.to_pylist())
        graph.add_edges_from(
            (row.pop("src"), row.pop("dst"), None, _to_attributes(row))
            for row in self.edges.to_pylist()
        )
        graph.add_edges_from(
            (row["src"], row["dst"], None, {"link": row["field"]}) for row in self.links.to_pylist()
        )
        labels = zip(self.labels["id"].to_pylist(), self.labels["label"].to_pylist(), strict=True)
        nx.set_node_attributes(graph, dict(labels), "label")
        return graph

    def _collect_node_ids(self) -> pa.Array:
        id_columns = (self.nodes["id"], self.edges["src"], self.edges["dst"], self.links["dst"])
        chunks = [chunk for column in id_columns for chunk in column.chunks]
        return pc.unique(pa.chunked_array(chunks, pa.string()))


class Snapshots(Mapping[datetime, Snapshot]):
    """The non-empty slices of a store, by start time. Any time inside a slice is a valid key."""

    def __init__(self, store: str | Path, catalogue: str | None = None) -> None:
        self._store = Store(store, catalogue)
        self._slice_width = int(self._store.get_settings().pipeline.slice)
        scans = (self._store.files.scan_slices(name, columns=["ts"]) for name in ACTIVITY_TABLES)
        self._slice_numbers = {
            number
            for scan in scans
            for table in scan
            for number in np.unique(get_slice_numbers(table)).tolist()
        }
        self._labels = get_effective_labels(
            self._store.files.read_slices("labels"), self._slice_width
        )

    def __len__(self) -> int:
        return len(self._slice_numbers)

    def __iter__(self) -> Iterator[datetime]:
        return (
            get_slice_start(number, self._slice_width) for number in sorted(self._slice_numbers)
        )

    def __getitem__(self, time: date | str) -> Snapshot:
        timestamp = datetime.fromisoformat(str(time))
        timestamp = timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
        number = (timestamp - EPOCH) // timedelta(microseconds=self._slice_width)
        if number not in self._slice_numbers:
            raise KeyError(time)
        edges, nodes = (
            self._store.files.read_slices(name, number, number) for name in ACTIVITY_TABLES
        )
        labels = self._labels.filter(pc.equal(self._labels["slice"], number))
        return Snapshot(get_slice_start(number, self._slice_width), edges, nodes, labels)


def _extract_numeric_features(table: pa.Table) -> tuple[list[str], NDArray[np.float32]]:
    columns = [name for name in table.column_names if name.startswith(NUMBER_PREFIX)]
    values = np.empty((len(table), len(columns)), np.float32)
    for index, name in enumerate(columns):
        values[:, index] = table[name].to_numpy()
    return [name.removeprefix(NUMBER_PREFIX) for name in columns], values


def _to_attributes(row: dict[str, Any]) -> dict[str, Any]:
    return {
        name.partition("_")[2] if name.startswith((*EXTRA_PREFIXES, ENTITY_PREFIX)) else name: value
        for name, value in row.items()
        if value is not None and name not in ("slice", EFFECTIVE_TIME)
    }
