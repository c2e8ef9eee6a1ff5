"""The temporal graph, which takes events and answers queries as of the end of any slice."""

from collections.abc import Sequence
from typing import BinaryIO, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.events import Events, TableName
from egowatch.snapshots.features.arithmetic import MAX_MAGNITUDE
from egowatch.snapshots.features.entities import KIND_KEY_PREFIX, LINK_FEATURES, fill_kind_features
from egowatch.snapshots.features.fields import Field
from egowatch.snapshots.features.labels import encode_labels
from egowatch.snapshots.features.request import FeatureOutput
from egowatch.snapshots.graph import event_rows, extraction
from egowatch.snapshots.graph.adjacency import MAX_EGO_NODES
from egowatch.snapshots.graph.checkpoint.file_format import (
    GraphMetadata,
    read_checkpoint,
    restore_arrays,
    write_checkpoint,
)
from egowatch.snapshots.graph.event_rows import EventRows
from egowatch.snapshots.graph.storage import GraphStorage
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.timeline.edges import count_rows_through
from egowatch.snapshots.timeline.versions import NEVER


class ActiveNodes(NamedTuple):
    """One element for each node and slice with an edge or a node event, in slice order."""

    nodes: NDArray[np.int32]
    slices: NDArray[np.int64]


class TemporalGraph:
    """Edges, features and labels in time order, which can be read as of the end of any slice.

    `slice_width` is in microseconds and `retention` in slices. `entity_kinds` become features. With
    `has_links`, the events' `entity_` columns are nodes too. Concurrent reads are safe, but not
    while a thread appends events or releases slices.
    """

    def __init__(
        self,
        slice_width: int,
        retention: int | None = None,
        entity_kinds: Sequence[str] = (),
        has_links: bool = False,
    ) -> None:
        self.slice_width, self.retention = int(slice_width), retention and int(retention)
        self.earliest_slice = self.latest_slice = NEVER
        self._entity_kinds = tuple(entity_kinds)
        self._storage = GraphStorage(self.slice_width, self.retention, has_links)

    @property
    def ids(self) -> IdIndex:
        return self._storage.ids

    @classmethod
    def from_static(cls, x: ArrayLike | None, edge_index: ArrayLike) -> Self:
        """Build a graph with the single slice 0, in which node i has index i and features x[i]."""
        endpoints = np.asarray(edge_index).T
        values = np.empty((endpoints.max() + 1, 0)) if x is None else np.asarray(x, np.float64)
        node_count = len(values)
        if endpoints.size and not 0 <= endpoints.min() <= endpoints.max() < node_count:
            raise ValueError(
                f"edge_index has node indices outside 0..{node_count - 1}: "
                f"they range from {endpoints.min()} to {endpoints.max()}"
            )
        graph = cls(slice_width=1)
        graph.ids.intern_ids(pa.array(np.arange(node_count)))
        names = (f"x{column}" for column in range(values.shape[1]))
        graph._storage.features.attributes.registry.fields = {
            name: Field(name, 0) for name in names
        }

        def create_rows(nodes: Array, values: Array) -> EventRows:
            zeros = np.zeros(len(nodes), np.int64)
            return EventRows(nodes.astype(np.int32), zeros, zeros, values)

        graph.latest_slice = 0
        graph._storage.apply_events(
            edges=create_rows(endpoints, np.empty((len(endpoints), 0))),
            node_events=create_rows(
                np.arange(node_count),
                np.ascontiguousarray(values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)),
            ),
            labels=create_rows(np.empty(0), encode_labels(Events().labels, 1)),
            last_slice=0,
        )
        return graph

    def append_events(self, events: Events) -> ActiveNodes:
        """Add complete slices, all after `latest_slice`. Each table must have a `slice` column."""
        edges, node_events, labels = tables = event_rows.sort_events(events)
        slices, times = [table.slices for table in tables], [table.times for table in tables]
        bounds = [int(column[index]) for column in slices if len(column) for index in (0, -1)]
        if not bounds:
            return ActiveNodes(np.empty(0, np.int32), np.empty(0, np.int64))
        if min(bounds) <= self.latest_slice:
            raise ValueError(
                f"events has slice {min(bounds)}, "
                f"which is not after the graph's latest_slice, {self.latest_slice}"
            )
        storage = self._storage
        features = storage.features
        links = (
            event_rows.collect_links(edges, node_events) if storage.links else event_rows.NO_LINKS
        )
        *nodes, link_nodes = event_rows.intern_nodes(self.ids, *tables, links)
        values = (
            features.aggregates.registry.encode_table(edges.table, edges.slices),
            features.attributes.registry.encode_table(node_events.table, node_events.slices),
            encode_labels(labels.table, self.slice_width),
        )
        edge_rows, node_rows, label_rows = map(EventRows, nodes, slices, times, values)
        if storage.links:
            edge_rows = event_rows.merge_links(edge_rows, links, link_nodes)
        first_version = storage.timeline.versions.size
        self.latest_slice = max(bounds)
        storage.apply_events(edge_rows, node_rows, label_rows, self.latest_slice)
        return _select_active_nodes(storage.timeline.versions.used[first_version:])

    def get_active_nodes(self, first_slice: int, last_slice: int) -> ActiveNodes:
        """Return the active nodes of the slices in this inclusive range that are not released."""
        versions = self._storage.timeline.versions.used
        start = count_rows_through(versions, max(first_slice, self.earliest_slice) - 1)
        return _select_active_nodes(versions[start : count_rows_through(versions, last_slice)])

    def find_last_active(self, nodes: ArrayLike, slices: ArrayLike) -> NDArray[np.int64]:
        """Return each node's last slice with an edge or a node event, up to its `slices` element.

        The result is `NEVER` if there is none, and for node -1, which `ids.find_indices` returns
        for an unknown id.
        """
        node_indices = np.array(nodes, np.int32)
        valid_mask = node_indices >= 0
        query = self._validate_query(node_indices[valid_mask], np.asarray(slices)[valid_mask])
        versions = self._storage.timeline.find_versions(*query)
        active_slices = self._storage.timeline.versions.data["last_active_slice"][versions]
        last_slices = np.full(len(node_indices), NEVER)
        last_slices[valid_mask] = np.where(versions >= 0, active_slices, NEVER)
        return last_slices

    def get_feature_keys(self, as_of: int) -> tuple[str, ...]:
        """Return the keys of the features that exist at the end of slice `as_of`."""
        return (
            *self._storage.features.get_keys(as_of),
            *(feature.key for feature in LINK_FEATURES if self._storage.links),
            *(KIND_KEY_PREFIX + kind for kind in self._entity_kinds),
        )

    def list_field_outputs(self, as_of: int) -> dict[TableName, list[FeatureOutput]]:
        return self._storage.features.list_field_outputs(as_of)

    def extract(
        self, nodes: ArrayLike, slices: ArrayLike, names: Sequence[str], max_nodes: int = 32
    ) -> EgoGraphs:
        """Return each node's ego-graph, of at most `max_nodes` nodes, as of the end of its slice.

        `names` are feature keys. A feature that the graph lacks gets its declared default value.
        Consecutive ego-graphs of one slice share feature rows, so sort the request by slice.
        """
        output, _ = self._run_extraction(nodes, slices, max_nodes)
        edge_index = np.empty((2, output.edge_ptr[-1]), np.int32)
        extraction.fill_edge_index(output.member_ptr, output.target_masks, edge_index)
        keys, version_indices = tuple(names), output.rows["version"].copy()
        node_index = output.rows["node"].copy()
        features = self._storage.features.compute_features(
            keys, self._storage.timeline.versions.data, version_indices, output.row_slices
        )
        fill_kind_features(features, keys, self.ids, node_index)
        return EgoGraphs(
            feature_keys=keys,
            features=features,
            node_index=node_index,
            member_ptr=output.member_ptr,
            row_index=output.member_rows,
            hop=output.hops,
            edge_ptr=output.edge_ptr,
            edge_index=edge_index,
        )

    def count_extraction_reads(
        self, nodes: ArrayLike, slices: ArrayLike, max_nodes: int = 32
    ) -> int:
        """Count the versions, links and pairs that `extract` reads for these arguments."""
        return self._run_extraction(nodes, slices, max_nodes)[1]

    def _run_extraction(
        self, nodes: ArrayLike, slices: ArrayLike, max_nodes: int
    ) -> tuple[extraction.ExtractionBuffers, int]:
        if not 2 <= max_nodes <= MAX_EGO_NODES:
            raise ValueError(f"max_nodes must be from 2 to {MAX_EGO_NODES} nodes; got {max_nodes}")
        query = self._validate_query(nodes, slices)
        arrays = self._storage.get_extraction_arrays()
        return extraction.extract_ego_graphs(
            arrays, *query, int(max_nodes), self._storage.get_scratch()
        )

    def _validate_query(self, nodes: ArrayLike, slices: ArrayLike) -> tuple[Array, Array]:
        """Return `nodes` and `slices` as arrays that are safe for kernels, which check no bounds.

        Under retention, slices are clamped to `latest_slice`, since later expiries are not applied.
        """
        node_indices, as_of = np.array(nodes, np.int32), np.array(slices, np.int64)
        if node_indices.ndim != 1 or node_indices.shape != as_of.shape:
            raise ValueError(
                "nodes and slices must be 1-D arrays of equal length; "
                f"got shapes {node_indices.shape} and {as_of.shape}"
            )
        node_count = self._storage.timeline.latest_versions.size
        if len(node_indices) and not 0 <= node_indices.min() <= node_indices.max() < node_count:
            raise ValueError(
                f"nodes must be indices in 0..{node_count - 1}; "
                f"got values from {node_indices.min()} to {node_indices.max()}"
            )
        if self.retention and len(as_of):
            if as_of.min() < self.earliest_slice:
                raise ValueError(
                    f"slices contains {as_of.min()}, "
                    f"but slices before {self.earliest_slice} have been released"
                )
            as_of = np.minimum(as_of, self.latest_slice)
        return node_indices, as_of

    def release_slices(self, before: int) -> None:
        """Declare that no later query is as of a slice earlier than `before`.

        Under retention, this compacts the graph if it has grown by half since the last compaction.
        Compaction renumbers the nodes.
        """
        if not self.retention:
            return
        self.earliest_slice = max(self.earliest_slice, min(int(before), self.latest_slice))
        self._storage.compact_if_needed(self.earliest_slice, self.latest_slice)

    def erase_entity(self, entity_id: str, *aliases: str) -> None:
        """Erase an entity's id, attributes and labels in every slice. Its edges remain.

        Categories that equal its id or one of `aliases` are erased too.
        """
        node = int(self.ids.find_indices(pa.array([entity_id]))[0])
        versions = np.flatnonzero(self._storage.timeline.versions.used["node"] == node)
        for text in dict.fromkeys((entity_id, *aliases)):
            self._storage.features.erase_entity(text, node, versions)
        if node >= 0:
            self.ids.erase_id(node)

    @property
    def nbytes(self) -> int:
        """The allocated size of the graph's arrays."""
        return sum(array.data.nbytes for array in self._storage.get_stored_arrays().values())

    def save_checkpoint(self, file: BinaryIO) -> None:
        """Write a checkpoint in the current format version."""
        metadata = GraphMetadata(
            slice_width=self.slice_width,
            retention=self.retention,
            earliest_slice=self.earliest_slice,
            latest_slice=self.latest_slice,
            expired_edge_count=self._storage.edge_log.expired_count,
            node_registry=self._storage.features.attributes.registry,
            edge_registry=self._storage.features.aggregates.registry,
            entity_kinds=self._entity_kinds,
            has_links=self._storage.links is not None,
        )
        write_checkpoint(file, metadata, self._storage.get_stored_arrays())

    @classmethod
    def load_checkpoint(cls, data: bytes | memoryview) -> Self:
        """Restore a graph from a checkpoint of the current or any earlier format version."""
        metadata, stored_arrays = read_checkpoint(data)
        graph = cls(
            metadata.slice_width, metadata.retention, metadata.entity_kinds, metadata.has_links
        )
        graph.earliest_slice, graph.latest_slice = metadata.earliest_slice, metadata.latest_slice
        graph._storage.edge_log.expired_count = metadata.expired_edge_count
        graph._storage.features.attributes.registry = metadata.node_registry
        graph._storage.features.aggregates.registry = metadata.edge_registry
        restore_arrays(graph._storage.get_stored_arrays(), stored_arrays)
        return graph


def _select_active_nodes(versions: Array) -> ActiveNodes:
    active_mask = versions["last_active_slice"] == versions["slice"]
    return ActiveNodes(versions["node"][active_mask], versions["slice"][active_mask])
