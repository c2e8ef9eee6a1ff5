"""The scoring stage of a detector whose subject is `event`."""

import time
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from egowatch.config.detector_names import GRAPH_DETECTOR
from egowatch.models.protocol import Detector, EventBatch, Subject
from egowatch.snapshots.effective_time import EFFECTIVE_TIME
from egowatch.snapshots.event_ids import get_event_ids
from egowatch.snapshots.events import concat_tables, list_entity_columns
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import EVENT_SCORE_SCHEMA
from egowatch.snapshots.store.repositories.cursors import ALL_SHARDS, SHARD_COUNT, has_completed
from egowatch.snapshots.store.repositories.event_batches import list_batches, mark_shards_scored
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.stream.scoring.assignment import assign_batch_models
from egowatch.stream.scoring.event_batches import BatchLoader, KeyedEvents
from egowatch.stream.training.registry import ModelRegistry


class EventScoringWorker:
    """Writes a row for each edge and node event. Without a model its score is null."""

    subject: Subject = "event"

    def __init__(
        self,
        store: Store,
        registry: ModelRegistry,
        detector: str,
        batch_loader: BatchLoader,
        wait_for_training: bool,
    ) -> None:
        self._store = store
        self._registry = registry
        self._detector = detector
        self._batch_loader = batch_loader
        self._wait_for_training = wait_for_training

    def run_step(self, shards: Collection[int] = ALL_SHARDS, *leases: Lease) -> bool:
        """Score `shards` of one batch. Return False if none is pending, or it must wait."""
        store, detector = self._store, self._detector
        pending = (
            batch for batch in list_batches(store) if batch.get_pending_shards(detector, shards)
        )
        batch = next(pending, None)
        # The graph scores of earlier slices are features of the batch's events.
        if batch is None or not has_completed(store, GRAPH_DETECTOR, batch.last_slice):
            return False
        pending_shards = batch.get_pending_shards(detector, shards)
        batch = assign_batch_models(store, self._registry, batch, self._wait_for_training)
        if batch is None:
            return False
        start_time, version = time.perf_counter(), batch.model_versions.get(detector)
        model = self._registry.load_model(version) if version else None
        tables = [
            _score_events(_select_shards(events, pending_shards), model, version)
            for events in self._batch_loader.load_batch(batch, model).values()
            if len(events.keys)
        ]
        scores = concat_tables([EVENT_SCORE_SCHEMA.empty_table(), *tables])
        scores = scores.sort_by(EFFECTIVE_TIME) if len(tables) > 1 else scores
        file = store.files.stage_table("event_scores", scores, detector=detector)
        with store.commit(*leases) as commit:
            mark_shards_scored(commit, batch, detector, pending_shards)
            commit.add_files([file])
            commit.increment_counters(**{f"seconds_{detector}": time.perf_counter() - start_time})
        return True


def _select_shards(events: KeyedEvents, shards: list[int]) -> KeyedEvents:
    if len(shards) == SHARD_COUNT:
        return events
    indices = np.flatnonzero(np.isin(events.keys % SHARD_COUNT, shards))
    return KeyedEvents(events.batch.take(indices), events.keys[indices])


def _score_events(
    events: KeyedEvents, model: Detector[EventBatch] | None, version: int | None
) -> pa.Table:
    rows, row_count = events.batch.rows, len(events.keys)
    score, is_probability = np.full(row_count, np.nan, np.float32), np.zeros(row_count, np.bool_)
    if model and row_count:
        scores = model.score_batch(events.batch)
        score[:] = scores.score
        is_probability[:] = (
            model.is_calibrated if scores.is_probability is None else scores.is_probability
        )
    copied = ["ts", *list_entity_columns(events.batch.table_name, rows.column_names)]
    columns = {
        "event_id": get_event_ids(rows, events.keys),
        "score": pa.array(score, from_pandas=True),
        "is_probability": is_probability,
        "model_version": pa.repeat(pa.scalar(version, pa.int64()), row_count),
        "event_key": events.keys,
    }
    return pa.table(columns | {name: rows[name] for name in (*copied, EFFECTIVE_TIME, "slice")})
