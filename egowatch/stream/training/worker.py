"""Runs pending training jobs, and commits their models to the registry."""

import time
from collections.abc import Callable
from typing import Any

from egowatch.config.detector_names import GRAPH_DETECTOR
from egowatch.config.settings import Settings
from egowatch.errors import EgowatchError, InfrastructureError
from egowatch.models.detectors import get_trainers
from egowatch.models.protocol import Detector, Holdout
from egowatch.snapshots.graph_loader import GraphLoader
from egowatch.snapshots.slices import MIN_SLICE
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.cursors import has_completed
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.models import ModelRecord
from egowatch.snapshots.store.repositories.training_jobs import (
    DONE,
    FAILED,
    complete_job,
    list_pending_jobs,
)
from egowatch.stream.training.promotion import Decision, decide_promotion
from egowatch.stream.training.registry import TRAINED_BEFORE, Candidate, ModelRegistry
from egowatch.stream.training.training_set import JobContext, StoreTrainingSet


class TrainingWorker:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        registry: ModelRegistry,
        graph_loader: GraphLoader,
        *,
        run_every_job: bool,
        on_progress: Callable[[float], None] | None = None,
    ) -> None:
        """Without `run_every_job`, only the newest of several pending jobs is run."""
        self._store = store
        self._settings = settings
        self._registry = registry
        self._graph_loader = graph_loader
        self._run_every_job = run_every_job
        self._on_progress = on_progress

    def run_step(self, *leases: Lease) -> bool:
        """Run one job. Return False if none is pending, or it waits for node scores."""
        # Earlier node scores are features of the training events.
        jobs = [
            job
            for job in list_pending_jobs(self._store)
            if has_completed(self._store, GRAPH_DETECTOR, job.slice)
        ]
        if not jobs:
            return False
        start_time = time.perf_counter()
        # Skipping jobs before the first model would leave the slices between them unscored.
        if self._run_every_job or not self._registry.has_node_model(jobs[0].slice):
            jobs = jobs[:1]
        context = JobContext(
            self._store,
            self._settings,
            self._graph_loader,
            before_slice=jobs[-1].slice,
            starts_segment=any(job.starts_segment for job in jobs),
            on_progress=self._on_progress,
            leases=leases,
        )
        candidates = [self._train_detector(context, name) for name in get_trainers()]
        staged = [
            (candidate, self._registry.stage_model(candidate, context.before_slice))
            for candidate in filter(None, candidates)
        ]
        field_uses = context.describe_field_uses()
        seconds = time.perf_counter() - start_time
        state = FAILED if context.has_failed else DONE
        # Detectors that load the same data record the same notes.
        note = "; ".join(dict.fromkeys(context.notes))
        with self._store.commit(*leases) as commit:
            complete_job(commit, context.before_slice, state, note, seconds)
            for key, value in field_uses.items():
                commit.set_metadata(key, value)
            for candidate, file in staged:
                self._registry.add_model(commit, candidate, file)
            commit.increment_counters(seconds_training=seconds)
        return True

    def _train_detector(self, context: JobContext, name: str) -> Candidate | None:
        record = self._registry.get_serving_record(name, context.before_slice)
        previous = self._registry.load_model(record.version) if record else None
        # Labels are new, and a hold-out is comparable, only relative to a model trained on labels.
        baseline = record if previous and previous.is_calibrated else None
        training_set = StoreTrainingSet(
            context, name, baseline.training_slice if baseline else None
        )
        try:
            result = get_trainers()[name].train_model(training_set, previous)
        except InfrastructureError:
            raise
        except EgowatchError as error:
            training_set.record_failure(error)
            return None
        if result is None:
            return None
        if result.holdout is None:
            decision = Decision(True, "fitted without labels")
        elif baseline and previous and context.uses_excluded_fields(previous):
            # A model that reads a leak would win every comparison.
            decision = Decision(True, "the serving model uses a field that is now left out")
        elif baseline and previous:
            decision = self._compare_models(result.holdout, training_set, previous, baseline)
        else:
            decision = Decision(True, "the first model trained on labels")
        return Candidate(name, result.method, result.model.to_bytes(), result.summary, decision)

    def _compare_models(
        self,
        holdout: Holdout,
        training_set: StoreTrainingSet,
        previous: Detector[Any],
        record: ModelRecord,
    ) -> Decision:
        # An imported model may have been trained on labels that are new to this store.
        trained_before = record.summary.get(TRAINED_BEFORE, MIN_SLICE)
        first_unseen = self._settings.pipeline.count_slices(trained_before)
        is_unseen = training_set.known_slices[holdout.indices] >= first_unseen
        baseline_scores = training_set.score_examples(previous, holdout.indices)
        labels = training_set.labels[holdout.indices[is_unseen]]
        return decide_promotion(labels, holdout.scores[is_unseen], baseline_scores[is_unseen])
