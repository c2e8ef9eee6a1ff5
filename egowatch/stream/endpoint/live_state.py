"""The behaviour state after every event read so far, for one layout.

It has two layers. The base follows the event batches, so it equals the scoring stage's state. The
overlay has a copy of each record that later rows update. A row that has just arrived is added to
the overlay at once, in arrival order. The overlay is rebuilt in time order when the base advances.
"""

import threading
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.detector_names import GRAPH_DETECTOR
from egowatch.config.pipeline import PipelineSettings
from egowatch.errors import MissingFileError
from egowatch.snapshots.behaviour_loader import BehaviourLoader
from egowatch.snapshots.effective_time import get_row_times, set_effective_times
from egowatch.snapshots.event_ids import compute_content_hashes
from egowatch.snapshots.event_reader import read_ordered_events
from egowatch.snapshots.events import TableName, concat_tables
from egowatch.snapshots.features.behaviour.encoding import StreamUpdates, encode_event
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.features.behaviour.state import BehaviourState
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import BUFFER_KIND_BY_TABLE, SCHEMAS, DataFile
from egowatch.snapshots.store.repositories.cursors import ALL_SHARDS, find_pending_span
from egowatch.stream.endpoint.decoding import DecodedEvent
from egowatch.stream.endpoint.recent_features import RecentFeatures
from egowatch.stream.endpoint.updates import EncodedUpdates, FutureOutcomes, split_at_time
from egowatch.stream.slicing.ordering import sort_by_content
from egowatch.stream.slicing.snapshot_writer import get_stream_position

MAX_PENDING_EVENTS = 500_000
"""Of the rows that the watermark has not passed, about this many are used."""

_ROWS_PER_LOCK = 256  # about a millisecond, for which requests wait
_MAX_READ_ATTEMPTS = 20
_END_OF_TIME = 2**62


class _Progress(NamedTuple):
    position: int
    """Every row before this effective time is in a batch."""
    first_unscored_slice: int | None
    edge_files: list[DataFile]
    label_files: list[DataFile]


@dataclass
class _Layer:
    state: BehaviourState
    features: RecentFeatures
    future_labels: FutureOutcomes = field(default_factory=FutureOutcomes)
    future_scores: FutureOutcomes = field(default_factory=FutureOutcomes)


class LiveState:
    """One thread updates it, while any number compute features."""

    def __init__(self, store: Store, settings: PipelineSettings, layout: BehaviourLayout) -> None:
        self.layout = layout
        self._store = store
        self._slice_width = int(settings.slice)
        self._lock = threading.Lock()
        self._loader = BehaviourLoader(store, settings, layout)
        self._scratch_state = BehaviourState(layout, settings.retention)
        self._progress: _Progress | None = None
        self._read_paths: set[str] = set()
        stop_time = self._get_base_limit(self._read_progress())
        checkpoint_times = [file.last_time or 0 for file in self._loader.list_checkpoints()]
        if earlier_times := [value for value in checkpoint_times if value <= stop_time]:
            self._loader.seek_time(max(earlier_times))
        self._base = self._create_layer(self._loader.state)
        self._overlay = self._create_layer(self._loader.state.copy_entities())
        self.rebuild_overlay()

    def find_features(self, content_hash: np.uint64, ts: int) -> NDArray[np.float32] | None:
        """Return the features that an event had when it was read, if that was recently."""
        with self._lock:
            base, features = self._base, None
            if ts <= base.state.time:
                features = base.features.find_features(content_hash)
            if features is None:
                return self._overlay.features.find_features(content_hash)
            return features

    def compute_features(self, event: DecodedEvent) -> NDArray[np.float32]:
        """Return the features that `event` would have as the next one. Neither layer changes."""
        encoded = encode_event(self.layout, "edges", event, event["ts"])
        with self._lock:
            state, overlay = self._scratch_state, self._overlay
            state.clear()
            if overlay.state.record_count:
                state.import_entities(overlay.state, encoded)
            state.import_entities(self._base.state, encoded)
            encoded.times[0, 0] = max(event["ts"], state.time)
            labels = overlay.future_labels.select_rows(encoded)
            scores = overlay.future_scores.select_rows(encoded)
            return state.apply_events("edges", encoded, labels, scores)

    def add_new_events(self) -> None:
        """Add the edges that were buffered since the last call or rebuild."""
        files = [
            file
            for file in self._list_pending_files("edges")
            if file.path not in self._read_paths and not file.merge_level
        ]
        if files:
            start_time = int(max(self._overlay.state.time, self._loader.position))
            edges = self._order_rows("edges", self._read_files(files), start_time)
            updates = StreamUpdates(edges=self._drop_repeats(edges, self._overlay))
            self._apply_updates(self._overlay, EncodedUpdates.from_tables(self.layout, updates))
            self._read_paths.update(file.path for file in files)

    def rebuild_overlay(self) -> None:
        """Advance the base, and apply every later row to a new overlay."""
        for attempts_left in reversed(range(_MAX_READ_ATTEMPTS)):
            if (progress := self._read_progress()) == self._progress:
                return
            try:
                edge_parts = self._read_files(progress.edge_files)
                label_parts = self._read_files(progress.label_files)
                break
            except MissingFileError:  # the watermark has passed a listed file
                if not attempts_left:
                    raise
        edges = self._order_rows("edges", edge_parts, progress.position)
        labels = self._order_rows("labels", label_parts, progress.position)
        loader = self._loader
        for timed in loader.iterate_updates(self._get_base_limit(progress)):
            self._apply_updates(self._base, EncodedUpdates.from_tables(self.layout, timed.updates))
            loader.position = timed.stop_time
        overlay = self._create_layer(self._base.state.copy_entities())
        ordered = read_ordered_events(
            self._store, self._slice_width, loader.position, progress.position
        )
        tables = StreamUpdates(
            edges=concat_tables([ordered.edges, self._drop_repeats(edges, overlay)]),
            labels=concat_tables([ordered.labels, labels]),
            node_scores=loader.read_node_scores(_END_OF_TIME),
        )
        updates = EncodedUpdates.from_tables(self.layout, tables)
        last_time = updates.edges.times[:, 0].max(initial=-np.inf)
        past_labels, overlay.future_labels = split_at_time(updates.labels, last_time)
        past_scores, overlay.future_scores = split_at_time(updates.scores, last_time)
        self._apply_updates(overlay, updates._replace(labels=past_labels, scores=past_scores))
        self._overlay, self._progress = overlay, progress
        self._read_paths = {file.path for file in progress.edge_files}

    def _create_layer(self, state: BehaviourState) -> _Layer:
        return _Layer(state, RecentFeatures(len(self.layout.get_features("edges"))))

    def _apply_updates(self, layer: _Layer, updates: EncodedUpdates) -> None:
        for hashes, *rows in updates.iterate_chunks(_ROWS_PER_LOCK):
            with self._lock:
                if layer is not self._base:
                    layer.state.import_entities(self._base.state, *rows)
                layer.features.add_rows(hashes, layer.state.apply_events("edges", *rows))
            time.sleep(0)  # locks are not fair, so let a waiting request take it

    def _read_progress(self) -> _Progress:
        """Repeat until no batch has moved rows out of the files between the reads."""
        position = get_stream_position(self._store, self._slice_width)
        while True:
            files = self._list_pending_files("edges"), self._list_pending_files("labels")
            previous, position = position, get_stream_position(self._store, self._slice_width)
            if position == previous:
                pending = find_pending_span(self._store, GRAPH_DETECTOR, ALL_SHARDS)
                return _Progress(position, pending[0].first_slice if pending else None, *files)

    def _get_base_limit(self, progress: _Progress) -> int:
        """The base must not pass the end of a slice whose node scores are incomplete."""
        if progress.first_unscored_slice is None:
            return progress.position
        return min(progress.position, (progress.first_unscored_slice + 1) * self._slice_width)

    def _list_pending_files(self, name: TableName) -> list[DataFile]:
        files = self._store.files.list_files(BUFFER_KIND_BY_TABLE[name])
        return [file for file in files if file.last_time is None]

    def _read_files(self, files: list[DataFile]) -> list[pa.Table]:
        """Prefer the latest slices. The store caches each table, so a retry reads fewer."""
        row_counts = np.array([file.row_count - file.consumed_row_count for file in files])
        skipped_count = np.count_nonzero(
            row_counts.sum() - row_counts.cumsum() >= MAX_PENDING_EVENTS
        )
        return list(map(self._store.files.read_file, files[skipped_count:]))

    def _order_rows(self, name: TableName, parts: list[pa.Table], start_time: int) -> pa.Table:
        """Order the rows as a batch that starts at `start_time` would."""
        rows = concat_tables([SCHEMAS[name].empty_table(), *parts])
        rows = sort_by_content(name, rows, start_time // self._slice_width)
        times = get_row_times(rows)
        if name == "edges":
            # An edge from a fast clock would otherwise make every request late.
            times = np.minimum(times, time.time_ns() // 1000)
        return set_effective_times(rows, np.maximum(times, start_time))

    def _drop_repeats(self, edges: pa.Table, overlay: _Layer) -> pa.Table:
        """Drop the exact repeats of recent edges that have an `event_id`, as a batch will."""
        if edges["event_id"].null_count == len(edges):
            return edges
        hashes = compute_content_hashes(edges)
        is_new = np.zeros(len(edges), np.bool_)
        is_new[np.unique(hashes, return_index=True)[1]] = True
        for layer in (self._base, overlay):
            # Arrow hashes the few new values once, and then scans the many recent ones.
            is_repeated = pc.is_in(pa.array(layer.features.hashes), pa.array(hashes))
            is_new &= ~np.isin(hashes, layer.features.hashes[np.asarray(is_repeated)])
        return edges.filter(is_new | np.asarray(edges["event_id"].is_null()))
