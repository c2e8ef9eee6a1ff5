"""Reads the committed messages of an output topic."""

import asyncio
import time
from collections.abc import Callable

from aiokafka import ConsumerRecord

from egowatch.errors import UnavailableError
from egowatch.stream.kafka.admin import Admin, Offsets

RecordHandler = Callable[[list[ConsumerRecord]], object]

# Longer than the default transaction timeout, since an open transaction blocks the consumer.
_STALL_TIMEOUT_SECONDS = 90
_DISCOVERY_INTERVAL_SECONDS = 5


def read_offset_ranges(
    admin: Admin, start_offsets: Offsets, end_offsets: Offsets, handler: RecordHandler
) -> None:
    """Pass records to `handler`, from `start_offsets` until `end_offsets` have been reached."""
    unread_offsets = {
        partition: offset
        for partition, offset in start_offsets.items()
        if offset < end_offsets[partition]
    }
    if unread_offsets:
        asyncio.run(_consume_ranges(admin, unread_offsets, end_offsets, handler))


def read_topic(admin: Admin, topic: str, handler: RecordHandler, *, follow: bool = False) -> None:
    """Pass the records of `topic` to `handler`. With `follow`, wait for new ones indefinitely."""
    partitions = admin.list_partitions([topic])
    start_offsets = admin.get_offsets(partitions, "start")
    if follow:
        asyncio.run(_follow_topic(admin, topic, start_offsets, handler))
    else:
        read_offset_ranges(
            admin, start_offsets, admin.get_offsets(partitions, "committed"), handler
        )


async def _consume_ranges(
    admin: Admin, start_offsets: Offsets, end_offsets: Offsets, handler: RecordHandler
) -> None:
    with admin.connection.translate_errors("read a topic"):
        async with admin.connection.create_consumer(auto_offset_reset="earliest") as consumer:
            consumer.assign(list(start_offsets))
            for partition, offset in start_offsets.items():
                consumer.seek(partition, offset)
            positions, advanced_at = start_offsets, time.monotonic()
            while any(offset < end_offsets[partition] for partition, offset in positions.items()):
                for records in (await consumer.getmany(timeout_ms=20)).values():
                    handler(records)
                # Transaction markers advance the position but yield no record.
                new_positions = {
                    partition: await consumer.position(partition) for partition in start_offsets
                }
                if new_positions != positions:
                    positions, advanced_at = new_positions, time.monotonic()
                elif time.monotonic() - advanced_at > _STALL_TIMEOUT_SECONDS:
                    topic = next(iter(start_offsets)).topic
                    raise UnavailableError(
                        f"reading {topic} has stalled for {_STALL_TIMEOUT_SECONDS} s"
                    )


async def _follow_topic(
    admin: Admin, topic: str, positions: Offsets, handler: RecordHandler
) -> None:
    with admin.connection.translate_errors(f"read {topic}"):
        async with admin.connection.create_consumer(auto_offset_reset="earliest") as consumer:
            while True:
                consumer.assign(list(positions))
                for partition, position in positions.items():
                    consumer.seek(partition, position)
                while not (new_positions := await _discover_partitions(admin, topic, positions)):
                    deadline = time.monotonic() + _DISCOVERY_INTERVAL_SECONDS
                    while time.monotonic() < deadline:
                        for partition, records in (await consumer.getmany(timeout_ms=200)).items():
                            handler(records)
                            positions[partition] = records[-1].offset + 1
                positions |= new_positions


async def _discover_partitions(admin: Admin, topic: str, positions: Offsets) -> Offsets:
    """Return offset 0 for each partition of `topic` that is not in `positions`."""
    try:
        partitions = await asyncio.to_thread(admin.list_partitions, [topic])
    except UnavailableError:
        return {}
    return dict.fromkeys(partitions.keys() - positions.keys(), 0)
