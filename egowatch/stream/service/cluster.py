"""Runs one role per process. Each role is a consumer group, which assigns that role's work.

ingest           consumes the input topics
each detector    consumes the empty topic PREFIX.shards, with one partition per scoring shard
train, alert     consume the empty topic PREFIX.leader, whose single partition elects a leader
"""

import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from egowatch.config.detector_names import DETECTOR_NAMES
from egowatch.errors import EgowatchError, FencedError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.cursors import SHARD_COUNT
from egowatch.snapshots.store.repositories.leases import Lease, acquire_lease
from egowatch.stream.service import roles
from egowatch.stream.service.group_member import GroupMember, Partitions
from egowatch.stream.service.roles import LeasedShards, ServiceContext, ShardAssignment

_AddStages = Callable[[ServiceContext, ShardAssignment], Awaitable[None]]

# The name suffix and the partition count of each coordination topic.
_SHARDS_TOPIC = ("shards", SHARD_COUNT)
_LEADER_TOPIC = ("leader", 1)
_COORDINATED_ROLES: dict[str, tuple[tuple[str, int], list[_AddStages]]] = {
    **{name: (_SHARDS_TOPIC, [partial(roles.add_scoring_stages, name)]) for name in DETECTOR_NAMES},
    "train": (_LEADER_TOPIC, [roles.add_training_stages]),
    "alert": (_LEADER_TOPIC, [roles.add_closing_stages, roles.add_alert_stages]),
}
_log = logging.getLogger(__name__)


async def add_cluster_role(role: str, service: ServiceContext) -> None:
    """Add the stages of `role` to the topology, and join the role's consumer group."""
    assignment = ShardAssignment(None)
    # The store has a single heartbeat for `egowatch status`. The elected alert worker writes it.
    service.heartbeat_assignment = assignment if role == "alert" else ShardAssignment(None)
    if role == "ingest":
        consumer_loop = await roles.open_consumer_loop(service)
        member = GroupMember(
            service, role, service.admin.list_input_partitions, consumer_loop.assign_partitions
        )
        await member.join_group()
        return
    topic_spec, setup_functions = _COORDINATED_ROLES[role]
    partitions = await service.topology.call_with_retries(
        "discover", partial(_ensure_coordination_topic, service, *topic_spec)
    )
    for add_stages in setup_functions:
        await add_stages(service, assignment)

    async def assign_shards(assigned_partitions: Partitions) -> Sequence[Lease]:
        shards = sorted(partition.partition for partition in assigned_partitions)
        leases = await service.topology.call_with_retries(
            "leases", partial(_acquire_shard_leases, service.store, assignment, role, shards)
        )
        _log.info("assigned", extra={"role": role, "shards": shards})
        # The previous owner of these shards may have crashed during a commit, leaving orphan files.
        await service.topology.wake_stages(roles.ORPHAN_CLEANUP_STAGE)
        return leases

    await GroupMember(service, role, lambda: partitions, assign_shards).join_group()


def _ensure_coordination_topic(
    service: ServiceContext, suffix: str, partition_count: int
) -> Partitions:
    topic = f"{service.settings.kafka.topic_prefix}.{suffix}"
    service.admin.create_topics([topic], partition_count)
    partitions = service.admin.list_partitions([topic])
    if len(partitions) != partition_count:
        raise EgowatchError(
            f"the topic {topic} has {len(partitions)} partitions and needs {partition_count}. "
            "It contains no messages: delete it, and the service will recreate it"
        )
    return partitions


def _acquire_shard_leases(
    store: Store, assignment: ShardAssignment, role: str, shards: list[int]
) -> Sequence[Lease]:
    """Set `assignment` to `shards`, and return their leases."""
    # Keep valid leases on the same shards. New ones would fence this worker's work in progress,
    # which may be a long training job.
    if assignment.current and assignment.current.shards == shards:
        with suppress(FencedError):
            store.check_leases(*assignment.current.leases)
            return assignment.current.leases
    assignment.current = None
    if not shards:
        return ()
    with store.commit() as commit:
        leases = tuple(acquire_lease(commit, f"{role} shard {shard}") for shard in shards)
    assignment.current = LeasedShards(shards, leases)
    return leases
