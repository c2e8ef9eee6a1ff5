"""Loads an event batch with the behaviour features that a model needs."""

import threading
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from egowatch.config.pipeline import PipelineSettings
from egowatch.models.protocol import Detector, EventBatch, get_behaviour_layout
from egowatch.snapshots.behaviour_loader import BehaviourLoader
from egowatch.snapshots.event_ids import compute_event_keys
from egowatch.snapshots.event_reader import read_ordered_events
from egowatch.snapshots.events import ACTIVITY_TABLES, TableName
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.event_batches import BatchRecord, list_batches
from egowatch.snapshots.store.repositories.leases import Lease


class KeyedEvents(NamedTuple):
    batch: EventBatch
    keys: NDArray[np.uint64]


LoadedBatch = dict[TableName, KeyedEvents]


class BatchLoader:
    """Thread-safe. It caches each batch until the alert stage has completed it.

    A behaviour state only moves forwards, so the alert worker could not compute a batch again.
    """

    def __init__(self, store: Store, settings: PipelineSettings) -> None:
        self._store = store
        self._settings = settings
        self._lock = threading.Lock()
        self._loaders: dict[tuple[str, BehaviourLayout], BehaviourLoader] = {}
        self._cache: dict[tuple[int, BehaviourLayout | None], LoadedBatch] = {}

    def load_batch(self, batch: BatchRecord, model: Detector[Any] | None) -> LoadedBatch:
        layout = get_behaviour_layout(model)
        with self._lock:
            if (batch.start_time, layout) not in self._cache:
                earlier = [
                    record
                    for record in list_batches(self._store)
                    if record.start_time < batch.start_time
                ]
                oldest_time = [*earlier, batch][0].start_time
                self._cache = {
                    key: loaded for key, loaded in self._cache.items() if key[0] >= oldest_time
                }
                if model is None or layout is None:
                    self._cache[batch.start_time, None] = self._read_events(batch)
                else:
                    self._compute_features([*earlier, batch], model.name, layout)
            return self._cache[batch.start_time, layout]

    def save_checkpoints_if_needed(self, *leases: Lease) -> None:
        with self._lock:
            for loader in self._loaders.values():
                loader.save_checkpoint_if_needed(*leases)

    def _read_events(self, batch: BatchRecord) -> LoadedBatch:
        width = int(self._settings.slice)
        events = read_ordered_events(self._store, width, batch.start_time, batch.stop_time)
        return {name: _add_keys(EventBatch(name, events[name])) for name in ACTIVITY_TABLES}

    def _compute_features(
        self, pending: list[BatchRecord], detector: str, layout: BehaviourLayout
    ) -> None:
        """Cache the last of `pending`, and the earlier ones that have the same model."""
        version = pending[-1].model_versions.get(detector)
        same_model = [batch for batch in pending if batch.model_versions.get(detector) == version]
        # Removed until the end, so that a partly updated state is not reused after a failure.
        loader = self._loaders.pop((detector, layout), None)
        loader = loader or BehaviourLoader(self._store, self._settings, layout)
        if len(same_model) == len(pending):
            self._loaders = {
                key: other for key, other in self._loaders.items() if key[0] != detector
            }
        for batch in same_model:
            if (batch.start_time, layout) not in self._cache:
                loader.seek_time(batch.start_time)
                timed = loader.read_updates(batch.stop_time)
                features = loader.apply_updates(timed)
                self._cache[batch.start_time, layout] = {
                    name: _add_keys(EventBatch(name, getattr(timed.updates, name), features[name]))
                    for name in ACTIVITY_TABLES
                }
        self._loaders[detector, layout] = loader


def _add_keys(batch: EventBatch) -> KeyedEvents:
    return KeyedEvents(batch, compute_event_keys(batch.rows))
