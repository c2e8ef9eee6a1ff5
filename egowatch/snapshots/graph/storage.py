"""The arrays of a temporal graph: the timeline, and each version's adjacency and features."""

import threading

from egowatch.snapshots.features.node_features import NodeFeatures
from egowatch.snapshots.graph import event_rows, extraction
from egowatch.snapshots.graph.adjacency import Adjacency
from egowatch.snapshots.graph.event_rows import EventRows
from egowatch.snapshots.graph.links import Links
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.ragged import compute_index_map
from egowatch.snapshots.timeline.edges import EdgeLog
from egowatch.snapshots.timeline.pairs import PairHistory
from egowatch.snapshots.timeline.versions import UNBOUNDED, Timeline

_COMPACTION_GROWTH_FACTOR = 1.5
_MIN_COMPACTION_ROWS = 64


class GraphStorage:
    """Updates and compacts the graph's components together, since they share version indices."""

    def __init__(self, slice_width: int, retention: int | None, has_links: bool) -> None:
        self._retention = retention
        self._window = min(retention or UNBOUNDED, UNBOUNDED)
        self.ids = IdIndex()
        self.timeline = Timeline(self._window)
        self.edge_log, self._pairs, self._adjacency = EdgeLog(), PairHistory(), Adjacency()
        self.features = NodeFeatures(slice_width, bool(retention), has_links)
        link_structure = self.features.link_structure
        self.links = Links(link_structure) if link_structure else None
        self._compacted_row_count = 0
        self._thread_state = threading.local()

    def apply_events(
        self, edges: EventRows, node_events: EventRows, labels: EventRows, last_slice: int
    ) -> None:
        edge_log, features, window = self.edge_log, self.features, self._window
        self.timeline.add_nodes(len(self.ids))
        edges = event_rows.break_ties_by_hash(edges, self.ids)
        src, dst = edges.nodes[:, 0], edges.nodes[:, 1]
        new_rows = edge_log.append_edges(src, dst, edges.slices, edges.times)
        features.aggregates.append_edges(edges.values)
        expired_rows = (
            edge_log.expire_edges(last_slice - window) if self._retention else new_rows[:0]
        )
        nodes, slices, change_types, rows = event_rows.merge_changes(
            edge_log.edges.data, expired_rows, new_rows, node_events, labels, window
        )
        edge_count = len(new_rows) + len(expired_rows)
        self._pairs.apply_changes(edge_log, slices, change_types, rows, edge_count)
        changes = self.timeline.create_versions(nodes, slices, change_types, rows)
        self._adjacency.apply_changes(changes, edge_log, self.get_scratch().positions)
        structure_arguments = (self.timeline.versions.data, edge_log, node_events.times, window)
        edge_changes = changes
        if self.links and edges.is_link is not None:
            self.links.is_link.extend(edges.is_link)
            self.links.record_effects(edge_log, slices, change_types, rows, edge_count)
            edge_changes, link_changes = self.links.split_changes(changes)
            self.links.structure.apply_changes(link_changes, *structure_arguments)
        features.structure.apply_changes(edge_changes, *structure_arguments)
        features.paths.apply_changes(edge_changes, new_rows)
        features.aggregates.apply_changes(changes)
        features.attributes.apply_changes(changes, node_events.values)
        features.labels.apply_changes(changes, labels.nodes, labels.times, labels.values, window)
        if not self._retention:
            self._drop_edges(len(new_rows))

    def _drop_edges(self, count: int, node_index_map: Array | None = None) -> None:
        self.edge_log.drop_edges(count, node_index_map)
        self.features.aggregates.drop_edges(count)
        if self.links:
            self.links.is_link.drop_first(count)

    def get_extraction_arrays(self) -> extraction.GraphArrays:
        structure_states = self.features.structure.states.data
        return extraction.GraphArrays(
            versions=self.timeline.versions.data,
            latest_versions=self.timeline.latest_versions.data,
            window=self._window,
            structure_states=structure_states,
            link_states=self.links.structure.states.data if self.links else structure_states[:0],
            neighbour_lists=self._adjacency.lists.data,
            links=self._adjacency.links.data,
            pair_versions=self._pairs.pair_versions.data,
            pair_slots=self._pairs.slots.data,
        )

    def get_scratch(self) -> extraction.ScratchBuffers:
        scratch: extraction.ScratchBuffers | None = getattr(self._thread_state, "scratch", None)
        if scratch is None or len(scratch.positions) < len(self.ids):
            scratch = self._thread_state.scratch = extraction.allocate_scratch(2 * len(self.ids))
        return scratch

    def compact_if_needed(self, earliest_slice: int, latest_slice: int) -> None:
        """Drop what no query from `earliest_slice` on reads, if the arrays have grown enough."""
        threshold = _COMPACTION_GROWTH_FACTOR * self._compacted_row_count + _MIN_COMPACTION_ROWS
        if self._count_rows() <= threshold:
            return
        version_mask = self.timeline.find_required_versions(earliest_slice)
        node_mask = self.timeline.retain_versions(version_mask)
        node_index_map = compute_index_map(node_mask)
        self.ids.retain_ids(node_mask)
        self._adjacency.retain_versions(version_mask, node_index_map)
        self._pairs.retain_versions(earliest_slice, node_index_map)
        self.features.retain_versions(
            version_mask, node_index_map, last_expired_slice=latest_slice - self._window
        )
        if self.links:
            self.links.retain_versions(earliest_slice, node_index_map)
        self._drop_edges(self.edge_log.expired_count, node_index_map)
        self._thread_state = threading.local()
        self._compacted_row_count = self._count_rows()

    def _count_rows(self) -> int:
        arrays = (self.timeline.versions, self.edge_log.edges, self.features.labels.records)
        return sum(array.size for array in arrays)

    def get_stored_arrays(self) -> dict[str, GrowableArray]:
        """Return every array by its key in checkpoints. The keys are fixed, but not their order."""
        features = self.features
        labels, attributes, aggregates = features.labels, features.attributes, features.aggregates
        return {
            "ids.text": self.ids._text,
            "ids.offsets": self.ids._offsets,
            "ids.hashes": self.ids._hashes,
            "ids.slots": self.ids._slots,
            "timeline.versions": self.timeline.versions,
            "timeline.latest_versions": self.timeline.latest_versions,
            "edge_log.edges": self.edge_log.edges,
            "pairs.versions": self._pairs.pair_versions,
            "pairs.slots": self._pairs.slots,
            "adjacency.lists": self._adjacency.lists,
            "adjacency.links": self._adjacency.links,
            "structure.states": features.structure.states,
            "paths.states": features.paths.states,
            "labels.state_indices": labels.state_indices,
            "labels.states": labels.states,
            "labels.records": labels.records,
            "labels.slots": labels.slots,
            "attributes.record_indices": attributes.record_indices,
            "attributes.offsets": attributes.offsets,
            "attributes.values": attributes.values,
            "aggregates.counter_offsets": aggregates.counter_offsets,
            "aggregates.counters": aggregates.counters,
            "aggregates.summaries": aggregates.summaries,
            "aggregates.value_offsets": aggregates.value_offsets,
            "aggregates.values": aggregates.values,
            "aggregates.queue_entries": aggregates.queue_entries,
            **(self.links.get_stored_arrays() if self.links else {}),
        }
