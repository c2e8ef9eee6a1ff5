"""Samples events for training, with the behaviour features that they had when they were scored."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.settings import Settings
from egowatch.models.protocol import EventBatch
from egowatch.snapshots.behaviour_loader import BehaviourLoader
from egowatch.snapshots.effective_time import EFFECTIVE_TIME, MIN_TIME, get_effective_times
from egowatch.snapshots.event_ids import compute_content_hashes, compute_event_keys, get_event_ids
from egowatch.snapshots.events import ACTIVITY_TABLES, Events, TableName, concat_tables
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.kernels.hashing import hash_pairs
from egowatch.snapshots.labels import LABEL_COLUMNS, find_event_labels, get_event_labels
from egowatch.snapshots.slices import MIN_SLICE, get_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.stream.training.sampling import (
    UNLABELLED_SAMPLE_SIZE,
    get_oldest_slice,
    select_mature_labels,
)

_EVENTS_PER_EXAMPLE = 2
"""An event takes far less memory than an ego-graph, so --train-examples allows more of them."""


class SampledEvents(NamedTuple):
    batch: EventBatch
    is_recent: NDArray[np.bool_]
    """Whether the row is in the sample of recent events."""
    labels: NDArray[np.int8]
    """-1 unless the row is in the labelled sample."""
    known_slices: NDArray[np.int64]
    weights: NDArray[np.float32]


@dataclass(frozen=True)
class EventSampler:
    """Selects rows by a hash of their content, so the sample does not depend on file boundaries."""

    store: Store
    settings: Settings
    before_slice: int
    recent_events: Events
    event_labels: pa.Table

    def sample_events(
        self, layout: BehaviourLayout, *leases: Lease
    ) -> dict[TableName, SampledEvents]:
        """Walk the history through the kernel that scoring uses."""
        width = int(self.settings.pipeline.slice)
        oldest_slice = get_oldest_slice(self.settings, self.before_slice)
        start_time = MIN_TIME if oldest_slice == MIN_SLICE else oldest_slice * width
        loader = BehaviourLoader(self.store, self.settings.pipeline, layout, start_time)
        class_rates = self._compute_class_rates(oldest_slice)
        parts: dict[TableName, list[SampledEvents]] = {name: [] for name in ACTIVITY_TABLES}
        for timed in loader.iterate_updates(self.before_slice * width):
            samples, indices = {}, {}
            for name in ACTIVITY_TABLES:
                rows = getattr(timed.updates, name)
                samples[name], indices[name] = self._sample_rows(name, rows, class_rates)
            features = loader.apply_updates(timed, indices)
            for name, sample in samples.items():
                batch = EventBatch(name, sample.batch.rows, features[name])
                parts[name].append(sample._replace(batch=batch))
        # Scoring can then start on a model with a new layout without walking the history itself.
        if not loader.list_checkpoints():
            loader.save_checkpoint(*leases)
        return {name: _concat_samples(name, parts[name]) for name in ACTIVITY_TABLES if parts[name]}

    def _compute_class_rates(self, oldest_slice: int) -> NDArray[np.float64]:
        """Return the sampling rates of normal and of anomalous events. The latter get half."""
        counts = np.bincount(np.asarray(self.event_labels["label"]), minlength=2)
        if (delay := self._get_assumed_delay()) is not None:
            # Spans vary with timing, so their counts would make the sample vary too.
            last_slice = self.before_slice - 1 - delay
            scans = (
                self.store.files.scan_slices(name, oldest_slice, last_slice, ["ts"])
                for name in ACTIVITY_TABLES
            )
            counts[0] = max(counts[0], sum(len(table) for scan in scans for table in scan))
        limit = _EVENTS_PER_EXAMPLE * self.settings.pipeline.train_examples
        anomaly_limit = min(counts[1], max(limit // 2, limit - counts[0]))
        rates: NDArray[np.float64] = np.array([limit - anomaly_limit, anomaly_limit]) / counts.clip(
            1
        )
        return rates.clip(max=1)

    def _get_assumed_delay(self) -> int | None:
        """Without labels on events there is nothing to contrast assumed normal ones with."""
        pipeline = self.settings.pipeline
        if pipeline.assume_normal_after is None or not len(self.event_labels):
            return None
        return pipeline.count_slices(pipeline.assume_normal_after)

    def _sample_rows(
        self, name: TableName, rows: pa.Table, class_rates: NDArray[np.float64]
    ) -> tuple[SampledEvents, NDArray[np.int64]]:
        keys = compute_event_keys(rows)
        seeds = np.full(len(rows), self.settings.detector.seed % 2**32)
        draws = hash_pairs(keys, seeds) / 2.0**64
        labels, known_slices = self._find_labels(rows, keys)
        rates = class_rates[labels.clip(0)]
        labels[draws >= rates] = -1
        is_recent = draws < self._get_recent_rates(name, rows)
        indices = np.flatnonzero(is_recent | (labels >= 0))
        sample = SampledEvents(
            EventBatch(name, rows.take(indices)),
            is_recent[indices],
            labels[indices],
            known_slices[indices],
            (1 / rates[indices].clip(1e-12)).astype(np.float32),
        )
        return sample, indices

    def _find_labels(
        self, rows: pa.Table, keys: NDArray[np.uint64]
    ) -> tuple[NDArray[np.int8], NDArray[np.int64]]:
        labels, known_slices = np.full(len(rows), -1, np.int8), get_slice_numbers(rows).copy()
        if (delay := self._get_assumed_delay()) is not None:
            known_slices += delay
            labels[known_slices < self.before_slice] = 0
        if len(self.event_labels) and len(rows):
            first, last = pc.min_max(rows["ts"]).values()
            candidates = self.event_labels.filter(
                (pc.field("ts") >= first) & (pc.field("ts") <= last)
            )
            for event_ids in _iterate_label_ids(rows, keys):
                events = pa.table({"event_id": event_ids, "ts": rows["ts"]})
                matches = find_event_labels(candidates, events)
                is_labelled = matches >= 0
                labels[is_labelled] = np.asarray(candidates["label"])[matches[is_labelled]]
                known_slices[is_labelled] = np.asarray(candidates["known_slice"])[
                    matches[is_labelled]
                ]
        return labels, known_slices

    def _get_recent_rates(self, name: TableName, rows: pa.Table) -> NDArray[np.float64]:
        """Each kind gets about `UNLABELLED_SAMPLE_SIZE` rows."""
        recent = self.recent_events[name]
        if not len(recent):
            return np.zeros(len(rows))
        start_time = get_effective_times(recent, self.settings.pipeline.slice).min()
        kinds, counts = recent["kind"].value_counts().flatten()
        row_counts = counts.take(pc.index_in(rows["kind"], kinds)).fill_null(1)
        is_recent = np.asarray(rows[EFFECTIVE_TIME]) >= start_time
        return np.asarray(is_recent * UNLABELLED_SAMPLE_SIZE / np.asarray(row_counts))


def read_event_labels(store: Store, settings: Settings, before_slice: int) -> pa.Table:
    """Return the current labels of the events that --disk-retention has not expired."""
    labels = store.files.read_slices("labels", last=before_slice - 1, columns=LABEL_COLUMNS)
    if labels["event_id"].null_count == len(labels):
        labels = labels.slice(0, 0)
    labels = get_event_labels(labels)
    event_slices = np.asarray(labels["ts"].cast(pa.int64())) // int(settings.pipeline.slice)
    is_retained = event_slices >= get_oldest_slice(settings, before_slice)
    return select_mature_labels(
        labels.filter(is_retained), event_slices[is_retained], settings, before_slice
    )


def _iterate_label_ids(rows: pa.Table, keys: NDArray[np.uint64]) -> Iterator[pa.StringArray]:
    """Identical rows with no `event_id` share the first one's label, unless they have their own."""
    if rows["event_id"].null_count:
        yield get_event_ids(rows, compute_content_hashes(rows))
    yield get_event_ids(rows, keys)


def _concat_samples(name: TableName, parts: list[SampledEvents]) -> SampledEvents:
    batches, *columns = zip(*parts, strict=True)
    rows = concat_tables(batch.rows for batch in batches)
    behaviour = np.concatenate([batch.behaviour for batch in batches])
    return SampledEvents(EventBatch(name, rows, behaviour), *map(np.concatenate, columns))
