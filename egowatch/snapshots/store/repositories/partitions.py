"""The read position of each input partition. The catalogue is authoritative, not Kafka."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.tables import partitions
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction

PartitionKey = tuple[str, int]
"""A topic name and a partition number."""


@dataclass(frozen=True)
class PartitionPosition:
    topic: str
    partition: int
    topic_id: str
    next_offset: int
    event_count: int
    """The number of events read, excluding stale events."""
    event_time: int | None
    """The time of the last event that was not late, in microseconds."""
    end_offset: int | None
    """None while no service consumes the partition."""
    idle: bool

    @property
    def lag(self) -> int:
        return max((self.end_offset or 0) - self.next_offset, 0)


class OffsetReset(NamedTuple):
    topic: str
    partition: int
    topic_id: str
    next_offset: int


def read_positions(reader: Reader) -> dict[PartitionKey, PartitionPosition]:
    query = partitions.select().order_by(partitions.c.topic, partitions.c.partition)
    return {
        (row.topic, row.partition): PartitionPosition(
            topic=row.topic,
            partition=row.partition,
            topic_id=row.topic_id,
            next_offset=row.next_offset,
            event_count=row.events,
            event_time=row.event_time,
            end_offset=row.end_offset,
            idle=row.idle,
        )
        for row in reader.fetch_rows(query)
    }


def save_end_offsets(
    commit: Transaction,
    end_offsets: Mapping[PartitionKey, int],
    idle_partitions: Collection[PartitionKey],
) -> None:
    """Set `end_offset` and `idle` for the keys of `end_offsets`, and clear other end offsets."""
    update = partitions.update().where(
        partitions.c.topic == sa.bindparam("topic_name"),
        partitions.c.partition == sa.bindparam("partition_number"),
    )
    parameters = [
        {
            "topic_name": topic,
            "partition_number": partition,
            "end_offset": end_offset,
            "idle": (topic, partition) in idle_partitions,
        }
        for (topic, partition), end_offset in end_offsets.items()
    ]
    commit.execute(partitions.update().values(end_offset=None))
    commit.execute(update, parameters)


def get_partition_lease_name(topic: str, partition: int) -> str:
    """Return the stored name of the lease that guards a partition's offset."""
    return f"{topic}[{partition}]"


def reset_offsets(commit: Transaction, resets: Iterable[OffsetReset]) -> None:
    """Set each partition's topic id and next offset, inserting the partition if it is new."""
    rows = [
        {"topic": topic, "partition": partition, "topic_id": topic_id, "next_offset": next_offset}
        for topic, partition, topic_id, next_offset in resets
    ]
    commit.upsert(partitions, rows)


def advance_offset(
    commit: Transaction,
    topic: str,
    partition: int,
    *,
    expected_offset: int,
    next_offset: int,
    event_count: int,
    event_time: int | None,
) -> None:
    """Move a partition to `next_offset`, and add `event_count` to its total.

    An `event_time` of None keeps the stored one. Raises FencedError if the stored offset is not
    `expected_offset`.
    """
    values = {"next_offset": next_offset, "events": partitions.c.events + event_count}
    if event_time is not None:
        values["event_time"] = event_time
    update = partitions.update().filter_by(
        topic=topic, partition=partition, next_offset=expected_offset
    )
    commit.execute_fenced(update.values(values), get_partition_lease_name(topic, partition))
