"""Receives work from a Kafka consumer group, and guards it with leases in the catalogue.

1. The group assigns partitions. Its consumer fetches no records, so a rebalance blocks no work.
2. The worker acquires a lease on each partition, which fences the previous owner.
3. The worker runs until its next assignment. Every commit checks the leases.
4. If the worker loses a lease in the meantime, it stops and rejoins the group.

Step 4 recovers from a worker that was suspended between steps 1 and 2, and then fenced the current
owner. Step 2 runs once per assignment, so two workers never keep taking a lease from each other.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress

from aiokafka import ConsumerRebalanceListener, TopicPartition
from aiokafka.errors import InvalidSessionTimeoutError, KafkaError

from egowatch.errors import EgowatchError
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.stream.kafka.connection import REQUEST_TIMEOUT_MS
from egowatch.stream.service.roles import ServiceContext

Partitions = Mapping[TopicPartition, str]
"""Maps each partition to its topic id."""

AssignmentHandler = Callable[[Partitions], Awaitable[Sequence[Lease]]]
"""Switches the worker to a set of partitions, which may be empty, and returns their leases."""

_POLL_INTERVAL_SECONDS = 1.0
_LEAVE_TIMEOUT_SECONDS = 3
_METADATA_MAX_AGE_MS = 5000
_log = logging.getLogger(__name__)


class GroupMember(ConsumerRebalanceListener):  # type: ignore[misc]
    """Subscribes to the topics of `list_partitions()`, and calls `on_assignment` on each change."""

    def __init__(
        self,
        service: ServiceContext,
        role: str,
        list_partitions: Callable[[], Partitions],
        on_assignment: AssignmentHandler,
    ) -> None:
        self._service = service
        self._list_partitions = list_partitions
        self._on_assignment = on_assignment
        self._leases: Sequence[Lease] = ()
        self._is_rebalancing = True
        self._assignment_received = asyncio.Event()
        # The store id separates the groups of two stores that read the same topics.
        self._group_id = f"{service.group_id}.{role}.{service.store.id[:8]}"
        self._session_timeout_ms = service.settings.service.session_timeout // 1000
        self._consumer = service.admin.connection.create_consumer(
            group_id=self._group_id,
            # Partitions are assigned in client id order, so a new member never replaces a leader.
            client_id=f"egowatch-{time.time_ns()}",
            session_timeout_ms=self._session_timeout_ms,
            heartbeat_interval_ms=min(self._session_timeout_ms // 6, 1000),
            # A join request can block until a dead member's session expires.
            request_timeout_ms=self._session_timeout_ms + REQUEST_TIMEOUT_MS,
            metadata_max_age_ms=_METADATA_MAX_AGE_MS,
            auto_offset_reset="latest",
        )

    async def join_group(self) -> None:
        self._service.exit_stack.push_async_callback(self._leave_group)
        with self._service.admin.connection.translate_errors("connect"):
            await self._consumer.start()
        self._service.topology.add_task(self._track_assignments)
        self._service.topology.add_task(self._poll_consumer)

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        self._is_rebalancing = True

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        """The consumer sends no heartbeat until this returns, so it must not block on the store."""
        self._consumer.pause(*assigned)
        self._is_rebalancing = False
        self._assignment_received.set()

    async def _track_assignments(self) -> None:
        topology, subscribed_partitions = self._service.topology, None
        while not topology.is_draining:
            partitions = await topology.call_with_retries("discover", self._list_partitions)
            if partitions != subscribed_partitions:
                subscribed_partitions = partitions
                self._request_assignment(partitions)
            if self._assignment_received.is_set():
                self._assignment_received.clear()
                assigned = partitions.keys() & self._consumer.assignment()
                self._leases = await self._on_assignment({key: partitions[key] for key in assigned})
            elif not await topology.call_with_retries(
                "leases", self._check_leases, on_fenced=lambda: False
            ):
                _log.warning("fenced", extra={"group": self._group_id})
                self._leases = await self._on_assignment({})
                if not (self._is_rebalancing or self._assignment_received.is_set()):
                    self._request_assignment(partitions)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._assignment_received.wait(), _POLL_INTERVAL_SECONDS)

    def _request_assignment(self, partitions: Partitions) -> None:
        self._assignment_received.clear()
        self._is_rebalancing = True
        self._consumer.subscribe({partition.topic for partition in partitions}, listener=self)

    def _check_leases(self) -> bool:
        """Return True, or raise `FencedError` if a lease has been lost."""
        self._service.store.check_leases(*self._leases)
        return True

    async def _poll_consumer(self) -> None:
        """A consumer stays in its group, and raises its errors, only while it is polled."""
        with self._service.admin.connection.translate_errors(f"add a member to {self._group_id}"):
            while not self._service.topology.is_draining:
                try:
                    await self._consumer.getmany(timeout_ms=1000 * _POLL_INTERVAL_SECONDS)
                except InvalidSessionTimeoutError as error:
                    raise EgowatchError(
                        "--session-timeout must be between the brokers' "
                        "group.min.session.timeout.ms and group.max.session.timeout.ms; "
                        f"got {self._session_timeout_ms} ms"
                    ) from error
                except KafkaError as error:
                    if not error.retriable:
                        raise
                    await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    async def _leave_group(self) -> None:
        """Leave explicitly, so that the group rebalances before the session timeout."""
        with suppress(TimeoutError, KafkaError):
            await asyncio.wait_for(self._consumer.stop(), _LEAVE_TIMEOUT_SECONDS)
