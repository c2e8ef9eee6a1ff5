"""The stages, connected to one store. Replay and the live service only schedule them differently.

    EventBuffer -> SnapshotWriter -+-> a scoring worker per detector -> AlertWorker
                                   +-> TrainingWorker

Stages share nothing but the store, and two caches of it. A `Pipeline`'s node scoring workers, alert
worker and training worker share its `GraphLoader`, so they must not run concurrently. Its event
scoring workers and alert worker share its `BatchLoader`.

Each `run_step` commits one unit of work and returns whether there was any. A step that raises
`FencedError`, `MissingFileError` or `UnavailableError` has committed nothing, and may be retried.
"""

from collections.abc import Callable, Collection

from egowatch.config.settings import Settings
from egowatch.models.detectors import get_trainers
from egowatch.snapshots.graph_loader import GraphLoader
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.cursors import ALL_SHARDS
from egowatch.stream.alerting.worker import AlertWorker
from egowatch.stream.scoring.event_batches import BatchLoader
from egowatch.stream.scoring.events import EventScoringWorker
from egowatch.stream.scoring.nodes import NodeScoringWorker
from egowatch.stream.training.registry import ModelRegistry
from egowatch.stream.training.worker import TrainingWorker


class Pipeline:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        *,
        live: bool,
        wait_for_training: bool,
        on_training_progress: Callable[[float], None] | None = None,
    ) -> None:
        """Only alerts that are raised with `live` set are published."""
        registry = self.registry = ModelRegistry(store, settings.detector.device)
        graph_loader = self.graph_loader = GraphLoader(store, settings.pipeline)
        batch_loader = self.batch_loader = BatchLoader(store, settings.pipeline)
        self.scoring_workers: dict[str, NodeScoringWorker | EventScoringWorker] = {
            name: NodeScoringWorker(
                store, settings.pipeline, registry, name, graph_loader, wait_for_training
            )
            if trainer.subject == "node"
            else EventScoringWorker(store, registry, name, batch_loader, wait_for_training)
            for name, trainer in get_trainers().items()
        }
        self.alert_worker = AlertWorker(
            store, settings, registry, graph_loader, batch_loader, live=live
        )
        self.training_worker = TrainingWorker(
            store,
            settings,
            registry,
            graph_loader,
            run_every_job=wait_for_training,
            on_progress=on_training_progress,
        )

    def run_scoring_step(self, shards: Collection[int] = ALL_SHARDS) -> bool:
        """Run one step of every scoring worker. Return whether any had work."""
        return sum(worker.run_step(shards) for worker in self.scoring_workers.values()) > 0

    def process_closed_spans(self) -> None:
        """Score every span and event batch that does not wait for a model, and raise alerts."""
        while self.run_scoring_step() | self.alert_worker.run_step():
            pass
