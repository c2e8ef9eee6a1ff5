"""Reads batches of messages from a consumer's assigned partitions."""

import asyncio
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from operator import attrgetter

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from egowatch.stream.kafka.admin import Offsets

CONSUMER_OPTIONS = {"fetch_max_bytes": 16 << 20, "max_partition_fetch_bytes": 2 << 20}

_MAX_BATCH_MESSAGES = 50_000
_MAX_BATCH_BYTES = 16 << 20
# Each batch costs a file and a commit, and each fetch a round trip, regardless of size. A batch
# therefore accumulates for `_LINGER_SECONDS`, and a small fetch delays the next one.
_LINGER_SECONDS = 0.1
_SMALL_FETCH_BYTES = 64 << 10
_POLL_INTERVAL_SECONDS = 0.03
_get_value_size = attrgetter("serialized_value_size")


@dataclass
class FetchedRange:
    """The records at offsets `start` (inclusive) to `stop` (exclusive) of one partition.

    Transaction markers and aborted messages occupy offsets but have no record.
    """

    start: int
    stop: int
    records: list[ConsumerRecord] = field(default_factory=list)


@dataclass(frozen=True)
class MessageBatch:
    partitions: dict[TopicPartition, FetchedRange]
    seek_generation: int


class BatchReader:
    """If `stop_offsets` is set, records at or after those offsets are never returned."""

    def __init__(self, consumer: AIOKafkaConsumer, stop_offsets: Offsets | None = None) -> None:
        self.consumer = consumer
        self.seek_generation = 0
        """Incremented by every seek. Batches of earlier generations will be fetched again."""
        self._stop_offsets = stop_offsets
        self._positions: Offsets = {}

    def seek_partitions(self, positions: Offsets) -> None:
        """Read the assigned partitions in `positions` from those offsets, and pause the others."""
        self.seek_generation += 1
        self._positions = dict(positions)
        for partition in self.consumer.assignment():
            # The consumer raises for a partition with no position, even a paused one.
            self.consumer.seek(partition, positions.get(partition, 0))
        self.pause_partitions(())

    def pause_partitions(self, partitions: Collection[tuple[str, int]]) -> None:
        """Pause `partitions`, and resume the others that have not reached their stop offset."""
        active_partitions = {
            partition
            for partition, position in self._positions.items()
            if partition not in partitions and position < self._get_stop_offset(partition)
        }
        paused_partitions = self.consumer.paused()
        self.consumer.pause(*self.consumer.assignment() - active_partitions - paused_partitions)
        self.consumer.resume(*paused_partitions & active_partitions)

    async def read_batch(self) -> MessageBatch:
        """Fetch until the batch is full or `_LINGER_SECONDS` have passed. It may be empty."""
        batch, byte_count, message_count = MessageBatch({}, self.seek_generation), 0, 0
        deadline = time.monotonic() + _LINGER_SECONDS
        while byte_count < _MAX_BATCH_BYTES and message_count < _MAX_BATCH_MESSAGES:
            response = await self.consumer.getmany(
                timeout_ms=1000 * _POLL_INTERVAL_SECONDS,
                max_records=_MAX_BATCH_MESSAGES - message_count,
            )
            if batch.seek_generation != self.seek_generation:  # a rebalance during the fetch
                batch, byte_count, message_count = MessageBatch({}, self.seek_generation), 0, 0
            await self._extend_batch(batch, response)
            fetched_bytes = sum(sum(map(_get_value_size, records)) for records in response.values())
            byte_count += fetched_bytes
            message_count += sum(map(len, response.values()))
            if time.monotonic() >= deadline:
                break
            if response and fetched_bytes < _SMALL_FETCH_BYTES:
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        return batch

    async def _extend_batch(
        self, batch: MessageBatch, response: dict[TopicPartition, list[ConsumerRecord]]
    ) -> None:
        for partition in self._positions.keys() & self.consumer.assignment():
            start, records = self._positions[partition], response.get(partition, [])
            stop = await self.consumer.position(partition)
            if stop > self._get_stop_offset(partition):
                stop = int(self._get_stop_offset(partition))
                records = [record for record in records if record.offset < stop]
            if stop > start:
                fetched_range = batch.partitions.setdefault(partition, FetchedRange(start, stop))
                fetched_range.stop = self._positions[partition] = stop
                fetched_range.records += records

    def _get_stop_offset(self, partition: TopicPartition) -> float:
        return float("inf") if self._stop_offsets is None else self._stop_offsets.get(partition, 0)
