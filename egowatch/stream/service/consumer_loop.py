"""Fetches message batches, and passes them to the ingester through a bounded channel."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from functools import partial

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.stream.kafka.admin import Admin, Offsets
from egowatch.stream.kafka.decoding import format_partition
from egowatch.stream.kafka.reader import BatchReader, MessageBatch
from egowatch.stream.service.ingest import Ingester
from egowatch.stream.service.topology import Topology

_BACKPRESSURE_STAGE = "pace"
_MAX_QUEUED_BATCHES = 1
_DISCOVERY_INTERVAL_SECONDS = 1.0
_log = logging.getLogger(__name__)


class ConsumerLoop:
    """Consumes either every input partition, or those that a consumer group assigns."""

    def __init__(
        self,
        topology: Topology,
        ingester: Ingester,
        admin: Admin,
        consumer: AIOKafkaConsumer,
        stop_offsets: Offsets | None,
    ) -> None:
        self._topology = topology
        self._ingester = ingester
        self._admin = admin
        self._reader = BatchReader(consumer, stop_offsets)
        self._paused_partitions: set[tuple[str, int]] = set()
        self._seek_lock = asyncio.Lock()
        self._enqueue_batch = topology.add_channel("ingest", self._store_batch, _MAX_QUEUED_BATCHES)
        topology.add_stage(
            _BACKPRESSURE_STAGE,
            self._update_backpressure,
            executor="ingest",
            run_while_draining=False,
        )
        topology.add_task(self._fetch_batches)

    async def assign_partitions(self, partitions: Mapping[TopicPartition, str]) -> list[Lease]:
        """Switch to `partitions`, which maps each to its topic id, and return their leases."""
        self._reader.consumer.assign(list(partitions))
        self._reader.seek_partitions({})
        async with self._seek_lock:
            offsets = await self._topology.call_with_retries(
                "ingest", partial(self._ingester.claim_partitions, partitions)
            )
            self._reader.seek_partitions(offsets)
        _log.info("reading", extra=_build_log_fields(partitions))
        return self._ingester.leases

    async def consume_all_partitions(self, partitions: Mapping[TopicPartition, str]) -> None:
        """Consume `partitions`, and any input partition added later, without a consumer group."""
        while not self._topology.is_draining:
            await self.assign_partitions(partitions)
            assigned_partitions = partitions
            while partitions == assigned_partitions and not self._topology.is_draining:
                await asyncio.sleep(_DISCOVERY_INTERVAL_SECONDS)
                partitions = await self._topology.call_with_retries(
                    "discover", self._admin.list_input_partitions
                )

    async def _fetch_batches(self) -> None:
        with self._admin.connection.translate_errors("serve the input topics"):
            while not self._topology.is_draining:
                self._reader.pause_partitions(self._paused_partitions)
                try:
                    batch = await self._reader.read_batch()
                except OffsetOutOfRangeError:
                    await self._seek_to_stored_offsets()
                else:
                    if batch.partitions and not self._topology.is_draining:
                        await self._enqueue_batch(batch)

    async def _store_batch(self, batch: MessageBatch) -> None:
        def store_if_current() -> bool:
            if batch.seek_generation == self._reader.seek_generation:
                self._ingester.store_batch(batch)
            return True

        if await self._topology.call_with_retries(
            "ingest", store_if_current, on_fenced=lambda: False
        ):
            await self._topology.wake_stages("close")
        else:
            await self._seek_to_stored_offsets()

    async def _seek_to_stored_offsets(self) -> None:
        """Discard the batches in flight, and resume from the offsets in the catalogue."""
        self._reader.seek_partitions({})
        async with self._seek_lock:
            offsets: Offsets = await self._topology.call_with_retries(
                "ingest", self._ingester.restore_offsets, on_fenced=dict
            )
            self._reader.seek_partitions(offsets)

    def _update_backpressure(self) -> None:
        previously_paused = self._paused_partitions
        self._paused_partitions = self._ingester.get_partitions_to_pause()
        if self._paused_partitions and not previously_paused:
            _log.info("pausing", extra=_build_log_fields(self._paused_partitions))


def _build_log_fields(partitions: Iterable[tuple[str, int]]) -> dict[str, list[str]]:
    return {"partitions": [format_partition(TopicPartition(*key)) for key in sorted(partitions)]}
