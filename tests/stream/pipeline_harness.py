"""Runs the real stages on a real store, with models that the test supplies instead of training."""

from dataclasses import dataclass

import numpy as np

from egowatch.models.detectors import get_trainers
from egowatch.models.protocol import Attribution, Scores
from egowatch.snapshots.features.declarations import get_feature
from egowatch.snapshots.slices import MIN_SLICE
from egowatch.snapshots.store.data_files import SCORE_KIND_BY_SUBJECT
from egowatch.snapshots.store.repositories.alerts import read_alerts
from egowatch.snapshots.store.repositories.cursors import ALL_SHARDS
from egowatch.snapshots.store.repositories.training_jobs import SUPERSEDED, cancel_pending_jobs
from egowatch.stream.alerting.alert import decode_alert
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.pipeline import Pipeline
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from egowatch.stream.training.promotion import Decision
from egowatch.stream.training.registry import Candidate
from tests.streams import create_store


@dataclass(frozen=True)
class StubNodeModel:
    """A `graph` model whose log-odds are the node's `risk` field, plus `bias`, minus 6."""

    name = "graph"
    subject = "node"
    required_features = ("risk", "edges in", "tier=gold", "tier=plain")

    bias: float = 0.0
    is_calibrated: bool = True

    def score_batch(self, graphs):
        risk = np.nan_to_num(graphs.centre_inputs[:, 0]).astype(np.float64)
        return Scores((1 / (1 + np.exp(6 - self.bias - risk))).astype(np.float32))

    def explain_batch(self, graphs):
        return Attribution(
            features=tuple(map(get_feature, self.required_features)),
            value=graphs.centre_inputs,
            baseline=np.float32([0, 1, 0, 1]),
            weight=np.nan_to_num(graphs.centre_inputs) * np.float32([1, 0, 2, 0]),
            member_weight=np.nan_to_num(graphs.features[graphs.row_index, 0]),
        )


class PipelineHarness:
    """Serves a `StubNodeModel` and `extra_models`. `options` are settings."""

    def __init__(self, store_directory, extra_models=(), **options):
        self.store, self.settings = create_store(store_directory, **options)
        self._model_by_version = {}
        self.restart_stages()
        for model in (StubNodeModel(), *extra_models):
            self.serve_model(model)

    def restart_stages(self):
        self._snapshot_writer = SnapshotWriter(self.store, self.settings)
        self.pipeline = Pipeline(self.store, self.settings, live=True, wait_for_training=False)
        self.pipeline.registry.load_model = self._model_by_version.__getitem__

    def serve_model(self, model, first_slice=MIN_SLICE):
        registry = self.pipeline.registry
        candidate = Candidate(model.name, "stub", b"unused", {}, Decision(True, ""))
        model_file = registry.stage_model(candidate, first_slice)
        with self.store.commit() as commit:
            registry.add_model(commit, candidate, model_file)
        self._model_by_version[len(self._model_by_version) + 1] = model

    def add_events(self, *batches):
        for events in batches:
            EventBuffer(self.store, self.settings.pipeline).add_events(events)
        return self

    def score_slices(self, before_slice=None, shard_groups=(ALL_SHARDS,)):
        """Close and score slices. Without `before_slice`, the last is closed provisionally."""
        if before_slice is None:
            self._snapshot_writer.flush_slices()
        else:
            while self._snapshot_writer.close_slices(before_slice):
                pass
        with self.store.commit() as commit:
            cancel_pending_jobs(commit, SUPERSEDED, "")
        for shards in shard_groups:
            while self.pipeline.run_scoring_step(shards):
                pass

    def raise_event_alerts(self, watermark):
        """Alert on the events before the time `watermark`, whose slice stays open."""
        self.score_slices(watermark // self.settings.pipeline.slice)
        self._snapshot_writer.write_batch(watermark)
        return self.raise_alerts(watermark // self.settings.pipeline.slice)

    def raise_alerts(self, before_slice=None):
        """Run `score_slices` and then the alert stage. Return every stored alert."""
        self.score_slices(before_slice)
        while self.pipeline.alert_worker.run_step():
            pass
        return self.read_alerts()

    def read_alerts(self):
        return [decode_alert(alert.payload) for alert in read_alerts(self.store)]

    def read_scores(self, detector):
        return self.store.files.read_slices(_get_score_kind(detector), detector=detector)

    def list_score_files(self, detector):
        return self.store.files.list_files(_get_score_kind(detector), detector=detector)


def _get_score_kind(detector):
    return SCORE_KIND_BY_SUBJECT[get_trainers()[detector].subject]
