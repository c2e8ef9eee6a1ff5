"""Builds the behaviour state from a store's checkpoints and events, and keeps it up to date."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.config.detector_names import GRAPH_DETECTOR, UNSUPERVISED_METHOD
from egowatch.config.pipeline import PipelineSettings
from egowatch.snapshots.effective_time import EFFECTIVE_TIME, MIN_TIME
from egowatch.snapshots.event_reader import read_ordered_events
from egowatch.snapshots.events import ACTIVITY_TABLES, TableName
from egowatch.snapshots.features.behaviour.encoding import StreamUpdates
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.features.behaviour.state import BehaviourState
from egowatch.snapshots.slices import get_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import DataFile
from egowatch.snapshots.store.repositories.data_files import list_data_files
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.models import list_models
from egowatch.snapshots.store.repositories.spans import MAX_SPAN_EVENTS, list_spans

RowIndices = Mapping[TableName, NDArray[np.int64]]
FeatureMatrices = dict[TableName, NDArray[np.float32]]

_NO_ROWS: RowIndices = dict.fromkeys(ACTIVITY_TABLES, np.empty(0, np.int64))
_NO_NODE_SCORES = pa.schema(
    {
        "id": pa.string(),
        "score": pa.float32(),
        "is_probability": pa.bool_(),
        EFFECTIVE_TIME: pa.int64(),
    }
).empty_table()
_MIN_CHECKPOINT_EVENTS = 200_000
_CHECKPOINT_BYTES_PER_EVENT = 100
# An alert worker needs one from before its batch, and a new model one with its layout.
_RETAINED_CHECKPOINT_COUNT = 3


class TimedUpdates(NamedTuple):
    updates: StreamUpdates
    stop_time: int


class BehaviourLoader:
    """The state for one layout, as of the effective time `position`. Not thread-safe.

    The caller must not advance it past the end of a slice whose node scores are incomplete.
    """

    def __init__(
        self,
        store: Store,
        settings: PipelineSettings,
        layout: BehaviourLayout,
        start_time: int = MIN_TIME,
    ) -> None:
        self.state = BehaviourState(layout, settings.retention)
        self.position = start_time
        self._store = store
        self._settings = settings
        self._slice_width = int(settings.slice)
        self._layout = layout
        self._layout_key = hashlib.sha256(msgspec.json.encode(layout)).hexdigest()[:16]
        self._unsaved_count = 0

    def seek_time(self, time: int) -> None:
        """Move to `time`, from the newest checkpoint before it if that is nearer."""
        if time == self.position:
            return
        if time < self.position:
            self.state = BehaviourState(self._layout, self._settings.retention)
            self.position = MIN_TIME
        for file in reversed(self.list_checkpoints()):
            if file.last_time is not None and self.position < file.last_time <= time:
                content = bytes(self._store.files.read_bytes(file))
                self.state = BehaviourState.from_bytes(content, self._settings.retention)
                self.position, self._unsaved_count = file.last_time, 0
        for updates in self.iterate_updates(time):
            self.apply_updates(updates, _NO_ROWS)

    def iterate_updates(self, stop_time: int) -> Iterator[TimedUpdates]:
        """Yield the updates up to `stop_time` in bounded parts. Apply each before the next."""
        width, event_count = self._slice_width, 0
        for span in list_spans(self._store, self.position // width, stop_time // width - 1):
            event_count += span.event_count
            if event_count >= MAX_SPAN_EVENTS:
                yield self.read_updates((span.last_slice + 1) * width)
                event_count = 0
        if self.position < stop_time:
            yield self.read_updates(stop_time)

    def read_updates(self, stop_time: int) -> TimedUpdates:
        events = read_ordered_events(self._store, self._slice_width, self.position, stop_time)
        node_scores = self.read_node_scores(stop_time)
        updates = StreamUpdates(events.edges, events.nodes, events.labels, node_scores)
        return TimedUpdates(updates, stop_time)

    def apply_updates(
        self, timed: TimedUpdates, selected: RowIndices | None = None
    ) -> FeatureMatrices:
        """Return the features of the `selected` rows, which default to all."""
        features = self.state.apply_updates(timed.updates, selected)
        self.position = timed.stop_time
        self._unsaved_count += len(timed.updates.edges) + len(timed.updates.nodes)
        return features

    def list_checkpoints(self) -> list[DataFile]:
        return self._store.files.list_files("behaviour", detector=self._layout_key)

    def save_checkpoint_if_needed(self, *leases: Lease) -> None:
        """The interval grows with the state, so the cost per event is bounded.

        With --disk-retention it is shorter, since the events after a checkpoint must not expire.
        """
        checkpoints, disk_retention = self.list_checkpoints(), self._settings.disk_retention
        size_bytes = max((file.size_bytes for file in checkpoints), default=0)
        interval = max(_MIN_CHECKPOINT_EVENTS, size_bytes // _CHECKPOINT_BYTES_PER_EVENT)
        saved_time = checkpoints[-1].last_time if checkpoints else MIN_TIME
        assert saved_time is not None
        if disk_retention and self.position - saved_time >= disk_retention // 2:
            interval = 1
        if self._unsaved_count >= interval:
            self.save_checkpoint(*leases)

    def save_checkpoint(self, *leases: Lease) -> None:
        files = self._store.files
        checkpoint = files.stage_binary(
            "behaviour",
            self.position // self._slice_width,
            lambda file: file.write(self.state.to_bytes()),
            detector=self._layout_key,
            last_time=self.position,
        )
        with self._store.commit(*leases) as commit:
            # Listed under the write lock, since the trainer saves checkpoints too.
            obsolete = list_data_files(commit, "behaviour")[: 1 - _RETAINED_CHECKPOINT_COUNT]
            commit.remove_files(obsolete)
            commit.add_files([checkpoint])
        self._unsaved_count = 0

    def read_node_scores(self, stop_time: int) -> pa.Table:
        """A node's score takes effect at the end of its slice."""
        width = self._slice_width
        first, last = (self.position - 1) // width, (stop_time - 1) // width - 1
        if first > last:
            return _NO_NODE_SCORES
        scores = self._store.files.read_slices(
            "node_scores", first, last, ["id", "score", "model_version"], detector=GRAPH_DETECTOR
        )
        scores = scores.filter(scores["score"].is_valid())
        calibrated_versions = [
            model.version
            for model in list_models(self._store)
            if model.method != UNSUPERVISED_METHOD
        ]
        is_probability = np.isin(np.asarray(scores["model_version"]), calibrated_versions)
        times = (get_slice_numbers(scores) + 1) * width
        columns = [scores["id"], scores["score"], is_probability, times]
        return pa.table(columns, schema=_NO_NODE_SCORES.schema)
