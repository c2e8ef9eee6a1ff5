"""Loads a training job's data from the store, on demand for each detector's trainer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.config.detector import DetectorSettings
from egowatch.config.settings import Settings
from egowatch.errors import EgowatchError
from egowatch.models.examples import TrainingExamples
from egowatch.models.protocol import (
    Detector,
    EventExamples,
    LabelledEvents,
    get_behaviour_layout,
)
from egowatch.models.screening import list_field_columns
from egowatch.snapshots.effective_time import EFFECTIVE_TIME
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.events import ACTIVITY_TABLES, Events, TableName
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.features.declarations import expand_group_key
from egowatch.snapshots.graph_loader import GraphLoader, HistoricalEgoGraphs
from egowatch.snapshots.labels import EVENT_LABEL_SCHEMA
from egowatch.snapshots.slices import MIN_SLICE, get_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.metadata import SCREENING_KEY, UNUSED_BY_GRAPH_KEY
from egowatch.snapshots.store.repositories.training_jobs import find_segment_start
from egowatch.stream.training import sampling
from egowatch.stream.training.event_examples import EventSampler, SampledEvents, read_event_labels
from egowatch.stream.training.feature_selection import list_candidates, select_features
from egowatch.stream.training.field_screening import ExcludedColumns, screen_job_fields

MIN_LABELS_PER_CLASS = 10
_MIN_ACTIVE_NODES = 32


@dataclass
class JobContext:
    """The state that all detectors share within one training job."""

    store: Store
    settings: Settings
    graph_loader: GraphLoader
    before_slice: int
    starts_segment: bool
    on_progress: Callable[[float], None] | None
    leases: tuple[Lease, ...] = ()
    notes: list[str] = field(default_factory=list)
    has_failed: bool = False
    graph_columns: dict[TableName, list[str]] | None = None
    """The columns that the last extracted ego-graphs have features of."""

    @cached_property
    def recent_events(self) -> Events:
        """The events of the segment that is ending, or of the warm-up so far."""
        start = find_segment_start(self.store, self.before_slice)
        start = MIN_SLICE if start is None else start
        return sampling.read_recent_events(self.store, self.settings, start, self.before_slice)

    @cached_property
    def excluded_columns(self) -> ExcludedColumns:
        return screen_job_fields(self.store, self.settings, self.before_slice, self.recent_events)

    def drop_excluded_columns(self, table_name: TableName, rows: pa.Table) -> pa.Table:
        excluded = self.excluded_columns[table_name]
        return rows.drop_columns([name for name in rows.column_names if name in excluded])

    def uses_excluded_fields(self, model: Detector[Any]) -> bool:
        keys = {column for columns in self.excluded_columns.values() for column in columns}
        if keys and model.subject == "node":
            outputs = self.graph_loader.list_field_outputs(self.before_slice - 1)
            keys = {
                output.key
                for table_name, columns in self.excluded_columns.items()
                for output in outputs[table_name]
                if output.column in columns
            }
        return not keys.isdisjoint(chain(*map(expand_group_key, model.required_features)))

    def extract_graphs(self, rows: pa.Table) -> HistoricalEgoGraphs:
        """Extract the ego-graph of each `id` in `rows`, as of its `slice`.

        If `rows` has a `label` column, that decides among too many features.
        """
        outputs = self.graph_loader.list_field_outputs(self.before_slice - 1)
        selected = select_features(
            list_candidates(outputs, self.excluded_columns),
            len(rows),
            np.asarray(rows["label"], np.int8) if "label" in rows.column_names else None,
            lambda indices, keys: self._extract_as_of(rows.take(indices), keys, max_nodes=2),
        )
        self.graph_columns = {
            name: sorted({candidate.column for candidate in selected if candidate.table == name})
            for name in ACTIVITY_TABLES
        }
        field_keys = {output.key for output in chain(*outputs.values())}
        all_keys = self.graph_loader.get_feature_keys(self.before_slice - 1)
        keys = [key for key in all_keys if key not in field_keys]
        keys += [candidate.key for candidate in selected]
        return self._extract_as_of(rows, tuple(dict.fromkeys(keys)))

    def describe_field_uses(self) -> dict[str, Any]:
        """Return the metadata that records which fields were left out."""
        causes = {
            name: dict.fromkeys(list_field_columns(self.recent_events[name]), "") | columns
            for name, columns in self.excluded_columns.items()
        }
        if self.graph_columns is None:
            return {SCREENING_KEY: causes}
        unused_columns = {
            name: sorted(causes[name].keys() - columns)
            for name, columns in self.graph_columns.items()
        }
        return {SCREENING_KEY: causes, UNUSED_BY_GRAPH_KEY: unused_columns}

    def _extract_as_of(
        self, rows: pa.Table, keys: tuple[str, ...], max_nodes: int | None = None
    ) -> HistoricalEgoGraphs:
        oldest_slice = sampling.get_oldest_slice(self.settings, self.before_slice)
        return self.graph_loader.extract_as_of(
            rows["id"].combine_chunks(), get_slice_numbers(rows), keys, oldest_slice, max_nodes
        )


class StoreTrainingSet:
    """Implements `egowatch.models.protocol.TrainingSet` for one detector."""

    def __init__(self, job: JobContext, detector: str, previous_slice: int | None) -> None:
        """`previous_slice` is the training slice of the serving model, if labels trained it."""
        self._job = job
        self._detector = detector
        self._previous_slice = previous_slice
        self._new_since = MIN_SLICE if previous_slice is None else previous_slice
        self._node_examples: TrainingExamples | None = None
        self._event_samples: dict[BehaviourLayout, dict[TableName, SampledEvents]] = {}
        self.labels: NDArray[np.int8] = np.empty(0, np.int8)
        """The labels of the examples that a `Holdout` refers to."""
        self.known_slices: NDArray[np.int64] = np.empty(0, np.int64)
        """The slice in which each of `labels` became known."""

    @property
    def settings(self) -> DetectorSettings:
        return self._job.settings.detector

    def load_labelled_nodes(self) -> TrainingExamples | None:
        job = self._job
        if not self._needs_labels:
            return None
        new_since = self._new_since
        rows = sampling.sample_labels(job.store, job.settings, job.before_slice, new_since)
        extracted = job.extract_graphs(rows)
        if count := sampling.count_expired_labels(job.store, job.settings, job.before_slice):
            job.notes.append(f"skipped {count} labels older than --disk-retention")
        if count := len(rows) - len(extracted.request_indices):
            job.notes.append(f"skipped {count} labels on nodes with no stored activity by then")
        rows = sampling.merge_shared_graphs(rows.take(extracted.request_indices), extracted.slices)
        labels = np.asarray(rows["label"], np.int8)
        if not self._check_class_counts(labels):
            return None
        self.labels, self.known_slices = labels, np.asarray(rows["known_slice"])
        self._node_examples = TrainingExamples(
            extracted.graphs.take(np.array(rows["row"])),
            labels,
            get_slice_numbers(rows).copy(),
            self.known_slices >= new_since,
            np.asarray(rows["weight"], np.float32),
        )
        return self._node_examples

    def load_active_nodes(self) -> EgoGraphs | None:
        rows = sampling.sample_active_nodes(self._job.recent_events, self.settings.seed)
        if len(rows) < _MIN_ACTIVE_NODES:
            self._job.notes.append(f"the first model waits for {_MIN_ACTIVE_NODES} active nodes")
            return None
        return self._job.extract_graphs(rows).graphs

    def load_recent_events(self) -> Events:
        job = self._job
        events = sampling.sample_events(job.recent_events, job.settings, job.before_slice)
        edges, nodes = (job.drop_excluded_columns(name, events[name]) for name in ACTIVITY_TABLES)
        return Events(edges, nodes)

    def load_event_examples(self, layout: BehaviourLayout) -> EventExamples:
        recent, labelled = {}, {}
        for name, sample in self._sample_events(layout).items():
            rows = self._job.drop_excluded_columns(name, sample.batch.rows)
            screened_batch = replace(sample.batch, rows=rows)
            if sample.is_recent.any():
                recent[name] = screened_batch.take(np.flatnonzero(sample.is_recent))
            indices = np.flatnonzero(sample.labels >= 0)
            labels, known_slices = sample.labels[indices], sample.known_slices[indices]
            if len(indices) and self._check_class_counts(labels):
                batch = screened_batch.take(indices)
                times, is_new = (
                    np.asarray(batch.rows[EFFECTIVE_TIME]),
                    known_slices >= self._new_since,
                )
                labelled[name] = LabelledEvents(
                    batch, labels, times, is_new, sample.weights[indices]
                )
                if name == "edges":
                    self.labels, self.known_slices = labels, known_slices
        return EventExamples(recent, labelled)

    def score_examples(
        self, model: Detector[Any], indices: NDArray[np.int64]
    ) -> NDArray[np.float32]:
        """Score the examples at `indices` into `labels`, with the features that `model` reads."""
        if self._node_examples is not None:
            return model.score_batch(self._node_examples.graphs.take(indices)).score
        layout = get_behaviour_layout(model) or next(iter(self._event_samples))
        sample = self._sample_events(layout)["edges"]
        return model.score_batch(
            sample.batch.take(np.flatnonzero(sample.labels >= 0)[indices])
        ).score

    def report_progress(self, fraction: float) -> None:
        if self._job.on_progress:
            self._job.on_progress(fraction)

    def record_failure(self, error: EgowatchError) -> None:
        self._job.has_failed = True
        self._job.notes.append(
            f"{self._detector} training failed, and the previous model keeps serving: {error}"
        )

    @cached_property
    def _needs_labels(self) -> bool:
        if not self._job.starts_segment:
            return False
        if self._previous_slice is None or self._has_new_labels(self._previous_slice):
            return True
        self._job.notes.append(f"no new labels, so the {self._detector} model stays")
        return False

    def _sample_events(self, layout: BehaviourLayout) -> dict[TableName, SampledEvents]:
        """Every layout gives the same rows."""
        if layout not in self._event_samples:
            job, labels = self._job, EVENT_LABEL_SCHEMA.empty_table()
            if self._needs_labels:
                labels = read_event_labels(job.store, job.settings, job.before_slice)
            sampler = EventSampler(
                job.store, job.settings, job.before_slice, job.recent_events, labels
            )
            self._event_samples[layout] = sampler.sample_events(layout, *job.leases)
        return self._event_samples[layout]

    def _has_new_labels(self, first_slice: int) -> bool:
        job = self._job
        if job.settings.pipeline.assume_normal_after is not None:
            return True
        last_slice = job.before_slice - 1
        return bool(len(job.store.files.read_slices("labels", first_slice, last_slice, ["label"])))

    def _check_class_counts(self, labels: NDArray[np.int8]) -> bool:
        anomaly_count, normal_count = int(labels.sum()), int((labels == 0).sum())
        if min(anomaly_count, normal_count) >= MIN_LABELS_PER_CLASS:
            return True
        hint = (
            " (--assume-normal-after supplies normal ones)" if normal_count < anomaly_count else ""
        )
        self._job.notes.append(
            f"training waits for {MIN_LABELS_PER_CLASS} labels of each class, and has "
            f"{anomaly_count} anomalous and {normal_count} normal{hint}"
        )
        return False
