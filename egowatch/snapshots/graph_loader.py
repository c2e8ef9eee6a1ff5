"""Builds the temporal graph from a store's checkpoints and snapshots, and keeps it up to date."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.config.pipeline import PipelineSettings
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.events import TableName
from egowatch.snapshots.features.request import FeatureOutput
from egowatch.snapshots.graph import TemporalGraph
from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.cursors import ALERT_STAGE, get_completed_slice
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.spans import MAX_SPAN_EVENTS, Span, find_span, list_spans

EXPIRED_THROUGH = "expired_through"
"""The metadata key of the last slice whose snapshots --disk-retention has deleted."""

_MIN_CHECKPOINT_EVENTS = 200_000


@dataclass(frozen=True)
class HistoricalEgoGraphs:
    """The ego-graphs for the requests at `request_indices`, each as of its entry in `slices`."""

    graphs: EgoGraphs
    request_indices: NDArray[np.int64]
    slices: NDArray[np.int64]


class GraphLoader:
    """Not thread-safe. It loads nothing until a slice is requested."""

    def __init__(self, store: Store, settings: PipelineSettings) -> None:
        self._store = store
        self._settings = settings
        self._retention = settings.count_slices(settings.retention) if settings.retention else None
        self._graph: TemporalGraph | None = None
        self._last_slice = MIN_SLICE
        self._provisional_span_id: int | None = None
        self._event_count = self._unsaved_count = 0

    def load_span(self, span: Span) -> TemporalGraph:
        """Return a graph that covers `span`. Its node indices are valid until the next call."""
        return self.load_slices(span.first_slice, span.last_slice)

    def get_feature_keys(self, as_of: int) -> tuple[str, ...]:
        return self.load_slices(as_of, as_of).get_feature_keys(as_of)

    def list_field_outputs(self, as_of: int) -> dict[TableName, list[FeatureOutput]]:
        return self.load_slices(as_of, as_of).list_field_outputs(as_of)

    def extract_as_of(
        self,
        ids: pa.Array,
        slices: NDArray[np.int64],
        feature_keys: tuple[str, ...],
        oldest_slice: int = MIN_SLICE,
        max_nodes: int | None = None,
    ) -> HistoricalEgoGraphs:
        """Extract each id's ego-graph as of its last activity up to its slice. `slices` ascend.

        An id with no such activity since `oldest_slice`, or in the stored history, is omitted.
        """
        if self._retention is None or not len(slices):
            last = int(slices[-1]) if len(slices) else self._last_slice
            graph = self.load_slices(last, last)
            return self._extract_from(graph, ids, slices, feature_keys, oldest_slice, max_nodes)
        # A second graph advances through the history, so at most two windows are in memory.
        loader, batches = GraphLoader(self._store, self._settings), []
        if (expired_through := self._store.get_metadata(EXPIRED_THROUGH)) is not None:
            oldest_slice = max(oldest_slice, expired_through + 1)
        start = min(int(np.searchsorted(slices, oldest_slice)), len(slices) - 1)
        while start < len(slices):
            stop = int(np.searchsorted(slices, slices[start] + self._retention))
            first = max(int(slices[start]) - self._retention, oldest_slice)
            graph = loader._advance_graph(
                first, max(int(slices[stop - 1]), first), retain_from=first
            )
            batch = self._extract_from(
                graph, ids[start:stop], slices[start:stop], feature_keys, first, max_nodes
            )
            batches.append(
                HistoricalEgoGraphs(batch.graphs, batch.request_indices + start, batch.slices)
            )
            start = stop
        return HistoricalEgoGraphs(
            EgoGraphs.concat([batch.graphs for batch in batches]),
            np.concatenate([batch.request_indices for batch in batches]),
            np.concatenate([batch.slices for batch in batches]),
        )

    def save_checkpoint_if_needed(self, *leases: Lease) -> None:
        """Save once the unsaved events reach a quarter of all events, or one retention window."""
        if self._graph is None or self._provisional_span_id is not None:
            return
        if self._unsaved_count < _MIN_CHECKPOINT_EVENTS:
            return
        if self._retention is None:
            interval = self._event_count // 4
        else:
            interval = self._count_events(self._last_slice - self._retention, self._last_slice)
        if self._unsaved_count < interval:
            return
        files = self._store.files
        checkpoint = files.stage_binary(
            "checkpoints", self._last_slice, self._graph.save_checkpoint
        )
        # With retention, training restores earlier graph states from the older checkpoints.
        obsolete = files.list_files("checkpoints") if self._retention is None else []
        with self._store.commit(*leases) as commit:
            commit.add_files([checkpoint])
            commit.remove_files(obsolete)
        self._unsaved_count = 0

    def _count_events(self, first: int, last: int) -> int:
        return sum(span.event_count for span in list_spans(self._store, first, last))

    def load_slices(self, first: int, last: int) -> TemporalGraph:
        """Return a graph that can be read as of `first` to `last`, which must be closed."""
        if self._retention is None:
            return self._advance_graph(MAX_SLICE, last, retain_from=MIN_SLICE)
        # The alert worker shares this graph, and may be a few spans behind scoring. Its alerts on
        # events read the slice before their own.
        alerted_slice = get_completed_slice(self._store, ALERT_STAGE)
        retain_from = min(first, max(alerted_slice, first - self._retention))
        return self._advance_graph(first, last, retain_from)

    def _advance_graph(self, first: int, last: int, retain_from: int) -> TemporalGraph:
        if self._graph is None or first < self._graph.earliest_slice or self._is_stale():
            self._restore_checkpoint(min(first, retain_from) if self._retention else MAX_SLICE)
        graph = self._graph
        assert graph is not None
        if self._last_slice < last:
            self._graph = None  # after a failure, a partly updated graph must not be reused
            for range_first, range_last in self._plan_reads(last):
                graph.release_slices(min(retain_from, range_first))
                events = self._store.files.read_events(range_first, range_last)
                graph.append_events(events)
                self._last_slice = range_last
                self._event_count += len(events)
                self._unsaved_count += len(events)
            self._graph = graph
        return graph

    def _plan_reads(self, last: int) -> list[tuple[int, int]]:
        """Split the unread slices up to `last` into ranges of about `MAX_SPAN_EVENTS` events."""
        ranges, first, event_count = [], self._last_slice + 1, 0
        for span in list_spans(self._store, first, last):
            event_count += span.event_count
            if span.provisional:
                self._provisional_span_id = span.id
            if event_count >= MAX_SPAN_EVENTS and span.last_slice < last:
                ranges.append((first, span.last_slice))
                first, event_count = span.last_slice + 1, 0
        return [*ranges, (first, last)]

    def _is_stale(self) -> bool:
        """Whether the snapshots after the graph have expired, or its last span was replaced."""
        expired_through = self._store.get_metadata(EXPIRED_THROUGH) if self._retention else None
        if expired_through is not None and self._last_slice < expired_through:
            return True
        span_id = self._provisional_span_id
        return span_id is not None and find_span(self._store, span_id) is None

    def _restore_checkpoint(self, before_slice: int) -> None:
        """Load the newest checkpoint before `before_slice`, or start with an empty graph."""
        self._graph, self._provisional_span_id, self._unsaved_count = None, None, 0
        if checkpoints := self._store.files.list_files("checkpoints", last=before_slice - 1):
            self._graph = TemporalGraph.load_checkpoint(
                self._store.files.read_bytes(checkpoints[-1])
            )
            self._last_slice = checkpoints[-1].last_slice
        else:
            kinds = self._store.get_settings().reading.entity_kinds
            self._graph = TemporalGraph(
                int(self._settings.slice), self._retention, kinds.names, bool(kinds.by_linked_field)
            )
            self._last_slice = MIN_SLICE
        self._event_count = self._count_events(MIN_SLICE, self._last_slice)

    def _extract_from(
        self,
        graph: TemporalGraph,
        ids: pa.Array,
        slices: NDArray[np.int64],
        feature_keys: tuple[str, ...],
        oldest_slice: int,
        max_nodes: int | None,
    ) -> HistoricalEgoGraphs:
        nodes = graph.ids.find_indices(ids)
        indices = np.flatnonzero((nodes >= 0) & (slices >= oldest_slice))
        active_slices = graph.find_last_active(nodes[indices], slices[indices])
        expired_slices = slices[indices] - self._retention if self._retention else MIN_SLICE
        is_retained = (active_slices > expired_slices) & (active_slices >= oldest_slice)
        indices, active_slices = indices[is_retained], active_slices[is_retained]
        graphs = graph.extract(
            nodes[indices], active_slices, feature_keys, max_nodes or self._settings.ego_nodes
        )
        return HistoricalEgoGraphs(graphs, indices, active_slices)
