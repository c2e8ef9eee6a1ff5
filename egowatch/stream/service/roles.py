"""The service's roles. Each adds its stages to a topology. Roles share state only via the store.

ingest -> close -+-> a scoring stage per detector -> alerts -> publish alerts
                 +-> train
"""

from collections.abc import Callable, Collection
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from egowatch.config.detector_names import DETECTOR_NAMES, GRAPH_DETECTOR
from egowatch.config.settings import Settings
from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.cursors import (
    ALERT_STAGE,
    ALL_SHARDS,
    get_completed_slice,
)
from egowatch.snapshots.store.repositories.event_batches import list_batches
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.partitions import read_positions
from egowatch.snapshots.store.repositories.spans import list_spans
from egowatch.snapshots.store.repositories.training_jobs import list_pending_jobs
from egowatch.stream.kafka.admin import Admin, Offsets
from egowatch.stream.kafka.feeds import Feed
from egowatch.stream.kafka.outbox import Outbox
from egowatch.stream.kafka.reader import CONSUMER_OPTIONS
from egowatch.stream.maintenance.compaction import compact_store
from egowatch.stream.service.consumer_loop import ConsumerLoop
from egowatch.stream.service.ingest import Ingester
from egowatch.stream.service.topology import Topology
from egowatch.stream.service.training import TrainerSupervisor
from egowatch.stream.service.watermark_trigger import WatermarkTrigger

if TYPE_CHECKING:
    from egowatch.stream.pipeline import Pipeline

# Stage names appear in the logs, so their values are part of the public interface.
ORPHAN_CLEANUP_STAGE = "sweep"
_COMPACTION_STAGE = "tidy"
_GROUP_OFFSETS_STAGE = "show progress"

# The stages that use the graph loader share this executor, since it is not thread-safe.
_GRAPH_EXECUTOR = "temporal graph"

_MAINTENANCE_INTERVAL_SECONDS = 5
_ORPHAN_CLEANUP_INTERVAL_SECONDS = 600


class LeasedShards(NamedTuple):
    shards: Collection[int]
    leases: tuple[Lease, ...]


_UNSHARDED = LeasedShards(ALL_SHARDS, ())


@dataclass
class ShardAssignment:
    """The shards of a role that this worker owns. `current` is None while it is on standby.

    Each `bind_*` method wraps a step function. The wrapper reads `current` on every call, and does
    nothing on standby.
    """

    current: LeasedShards | None = _UNSHARDED

    def bind_leases(self, step: Callable[..., object]) -> Callable[[], object]:
        return lambda: (current := self.current) and step(*current.leases)

    def bind_shards_and_leases(self, step: Callable[..., object]) -> Callable[[], object]:
        return lambda: (current := self.current) and step(current.shards, *current.leases)

    def bind_leader_leases(self, step: Callable[..., object]) -> Callable[[], object]:
        """Run `step` on only one of the role's workers: the owner of shard 0."""
        return lambda: (current := self.current) and 0 in current.shards and step(*current.leases)


@dataclass
class ServiceContext:
    """The state that the roles of one process share.

    If `stop_offsets` is set, input ends at those offsets, and the process exits once each of the
    `completion_checks` has returned True, in order.
    """

    store: Store
    catalogue: str | None
    settings: Settings
    admin: Admin
    feeds: list[Feed]
    topology: Topology
    exit_stack: AsyncExitStack
    wait_for_training: bool
    stop_offsets: Offsets | None
    completion_checks: list[Callable[[], bool]] = field(default_factory=list)
    heartbeat_assignment: ShardAssignment = field(default_factory=ShardAssignment)

    @property
    def group_id(self) -> str:
        return self.settings.service.group or self.settings.kafka.topic_prefix

    @cached_property
    def pipeline(self) -> "Pipeline":
        from egowatch.models.device import resolve_device
        from egowatch.stream.pipeline import Pipeline

        resolve_device(self.settings.detector.device)
        return Pipeline(
            self.store, self.settings, live=True, wait_for_training=self.wait_for_training
        )


async def add_ingest_stages(service: ServiceContext) -> None:
    """Consume every input partition."""
    consumer_loop = await open_consumer_loop(service)
    service.topology.add_task(
        partial(consumer_loop.consume_all_partitions, service.admin.list_input_partitions())
    )


async def open_consumer_loop(service: ServiceContext) -> ConsumerLoop:
    admin, topology = service.admin, service.topology
    ingester = Ingester(service.store, service.settings, admin)
    consumer = admin.connection.create_consumer(**CONSUMER_OPTIONS)
    with admin.connection.translate_errors("connect"):
        await service.exit_stack.enter_async_context(consumer)
    topology.add_stage(
        _GROUP_OFFSETS_STAGE,
        partial(_commit_group_offsets, service),
        interval_seconds=_MAINTENANCE_INTERVAL_SECONDS,
    )
    return ConsumerLoop(topology, ingester, admin, consumer, service.stop_offsets)


async def add_closing_stages(service: ServiceContext, assignment: ShardAssignment) -> None:
    """Close slices. One process at a time is sufficient, and it need not run the ingest role."""
    trigger = WatermarkTrigger(service.store, service.settings, service.admin, service.stop_offsets)
    service.topology.add_stage(
        "close",
        assignment.bind_leases(trigger.run_step),
        downstream=(*DETECTOR_NAMES, "train", "publish rejects"),
        run_while_draining=False,
    )
    service.completion_checks.append(lambda: trigger.is_finished)


async def add_scoring_stages(
    detector: str, service: ServiceContext, assignment: ShardAssignment
) -> None:
    worker = service.pipeline.scoring_workers[detector]
    service.topology.add_stage(
        detector,
        assignment.bind_shards_and_leases(worker.run_step),
        executor=_GRAPH_EXECUTOR if worker.subject == "node" else None,
        # Event detectors wait for the node scores of earlier slices.
        downstream=(ALERT_STAGE, "publish scores", "publish event-scores", *DETECTOR_NAMES),
    )
    if detector == GRAPH_DETECTOR:
        _add_checkpoint_stages(service, assignment)
    elif worker.subject == "event":
        service.topology.add_stage(
            f"checkpoint {detector}",
            assignment.bind_leader_leases(service.pipeline.batch_loader.save_checkpoints_if_needed),
            executor=detector,
            interval_seconds=_MAINTENANCE_INTERVAL_SECONDS,
        )


def _add_checkpoint_stages(service: ServiceContext, assignment: ShardAssignment) -> None:
    """Only one role may run these stages, and it must have the whole graph loaded."""
    pipeline, topology = service.pipeline, service.topology
    topology.add_stage(
        "checkpoint",
        assignment.bind_leader_leases(pipeline.graph_loader.save_checkpoint_if_needed),
        executor=_GRAPH_EXECUTOR,
        interval_seconds=_MAINTENANCE_INTERVAL_SECONDS,
    )
    # Orphan files must not be deleted while any process writes a checkpoint, so both stages run on
    # the same worker and the same executor.
    topology.add_stage(
        ORPHAN_CLEANUP_STAGE,
        assignment.bind_leader_leases(service.store.delete_orphan_files),
        executor=_GRAPH_EXECUTOR,
        interval_seconds=_ORPHAN_CLEANUP_INTERVAL_SECONDS,
    )


async def add_training_stages(service: ServiceContext, assignment: ShardAssignment) -> None:
    store = service.store
    supervisor = TrainerSupervisor(
        store, service.catalogue, service.settings, service.wait_for_training
    )

    def supervise_trainer() -> None:
        if current := assignment.current:
            supervisor.poll_process(*current.leases, *store.leases)
        else:
            supervisor.kill_process()

    service.topology.add_stage("train", supervise_trainer, run_while_draining=False)
    service.exit_stack.callback(supervisor.kill_process)
    service.completion_checks.append(lambda: not list_pending_jobs(store))


async def add_alert_stages(service: ServiceContext, assignment: ShardAssignment) -> None:
    """Raise alerts, publish every outbox and compact the store."""
    store, topology = service.store, service.topology
    topology.add_stage(
        ALERT_STAGE,
        assignment.bind_leases(service.pipeline.alert_worker.run_step),
        executor=_GRAPH_EXECUTOR,
        downstream=("publish alerts", "close"),
    )
    service.completion_checks.append(
        lambda: (
            not list_spans(store, get_completed_slice(store, ALERT_STAGE) + 1, limit=1)
            and not list_batches(store, limit=1)
        )
    )
    for feed in service.feeds:
        outbox = Outbox(store, service.admin, feed)
        topology.add_stage(f"publish {feed.name}", assignment.bind_leases(outbox.run_step))
        service.exit_stack.callback(outbox.close)
        service.completion_checks.append(outbox.is_empty)
    topology.add_stage(
        _COMPACTION_STAGE,
        assignment.bind_leases(partial(compact_store, store, service.settings.pipeline)),
        interval_seconds=_MAINTENANCE_INTERVAL_SECONDS,
    )


async def add_all_roles(service: ServiceContext) -> None:
    await add_ingest_stages(service)
    await add_closing_stages(service, ShardAssignment())
    for detector in DETECTOR_NAMES:
        await add_scoring_stages(detector, service, ShardAssignment())
    await add_training_stages(service, ShardAssignment())
    await add_alert_stages(service, ShardAssignment())


def _commit_group_offsets(service: ServiceContext) -> None:
    offsets = {key: position.next_offset for key, position in read_positions(service.store).items()}
    # Only dashboards read these offsets, so a failure must not block the service.
    with suppress(EgowatchError):
        service.admin.commit_group_offsets(service.group_id, offsets)
