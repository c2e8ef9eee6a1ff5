"""Writes batches of messages to the event buffer, in one commit with their offsets."""

import logging
import time
from collections.abc import Mapping

from aiokafka import TopicPartition

from egowatch.config.settings import Settings
from egowatch.errors import EgowatchError
from egowatch.snapshots.events import TABLES
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.data_files import read_backlog
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.partitions import (
    OffsetReset,
    PartitionPosition,
    advance_offset,
    get_partition_lease_name,
    read_positions,
    reset_offsets,
)
from egowatch.stream.ingest.decoding.inventory import INVENTORY_KEY, FieldInventory
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.kafka.admin import Admin, Offsets
from egowatch.stream.kafka.decoding import BatchDecoder, format_partition
from egowatch.stream.kafka.reader import MessageBatch
from egowatch.stream.kafka.schemas import SchemaRegistry
from egowatch.stream.service.mapping_validator import MappingValidator
from egowatch.stream.slicing.snapshot_writer import get_open_slice

MAX_BACKLOG_EVENTS = 1_000_000
"""Above this many events in the event buffer, partitions that are ahead in time are paused."""

_log = logging.getLogger(__name__)


class Ingester:
    """Writes the batches of the partitions whose leases it holds. Not thread-safe."""

    def __init__(self, store: Store, settings: Settings, admin: Admin) -> None:
        self._store = store
        self._settings = settings
        self._admin = admin
        self._event_buffer = EventBuffer(store, settings.pipeline)
        self._table_by_topic = {settings.kafka.get_topic(table): table for table in TABLES}
        registry = SchemaRegistry(settings) if settings.service.schema_registry else None
        self._inventory = FieldInventory.from_json(
            store.get_metadata(INVENTORY_KEY), settings.reading
        )
        self._message_decoder = MessageDecoder(
            settings.reading, registry.deserialise_message if registry else None, self._inventory
        )
        self._mapping_validator = MappingValidator(store, settings, admin)
        self._leases: dict[TopicPartition, Lease] = {}
        self._topic_ids: Mapping[TopicPartition, str] = {}

    @property
    def leases(self) -> list[Lease]:
        return list(self._leases.values())

    def claim_partitions(self, topic_ids: Mapping[TopicPartition, str]) -> Offsets:
        """Acquire the leases of the partitions in `topic_ids`, and return their next offsets.

        This fences the previous holders of the leases.
        """
        self._leases = {
            partition: self._store.acquire_lease(get_partition_lease_name(*partition))
            for partition in topic_ids
        }
        self._topic_ids = topic_ids
        return self.restore_offsets()

    def restore_offsets(self) -> Offsets:
        """Return each partition's stored offset, after checking that Kafka still has it.

        A new partition is reset to its start offset. So is a partition whose stored offset is lost,
        if --skip-lost-events is set; otherwise that raises EgowatchError.
        """
        positions = read_positions(self._store)
        start_offsets = self._admin.get_offsets(self._leases, "start")
        end_offsets = self._admin.get_offsets(self._leases, "end")
        next_offsets: Offsets = {}
        resets = []
        for partition, topic_id in self._topic_ids.items():
            position, start_offset = positions.get(partition), start_offsets[partition]
            if position and self._check_position(
                position, topic_id, start_offset, end_offsets[partition]
            ):
                next_offsets[partition] = position.next_offset
            else:
                next_offsets[partition] = start_offset
                resets.append(
                    OffsetReset(partition.topic, partition.partition, topic_id, start_offset)
                )
        gap_count = sum((reset.topic, reset.partition) in positions for reset in resets)
        with self._store.commit(*self._leases.values()) as commit:
            reset_offsets(commit, resets)
            commit.increment_counters(gaps=gap_count)
        return next_offsets

    def store_batch(self, batch: MessageBatch) -> None:
        start_time = time.perf_counter()
        open_slice = get_open_slice(self._store)
        closed_until = None if open_slice is None else open_slice * self._settings.pipeline.slice
        batch_decoder = BatchDecoder(
            self._message_decoder,
            self._table_by_topic,
            self._settings.reading.max_future,
            closed_until,
        )
        staged_batches = [
            self._event_buffer.stage_events(events) for events in batch_decoder.decode_chunks(batch)
        ]
        event_counts, stale_counts = batch_decoder.event_counts, batch_decoder.stale_counts
        leases = [self._leases[partition] for partition in batch.partitions]
        with self._store.commit(*leases) as commit:
            self._mapping_validator.check_batch(commit, event_counts, batch_decoder.topic_rejects)
            message_count = 0
            for partition, partition_batch in batch.partitions.items():
                advance_offset(
                    commit,
                    partition.topic,
                    partition.partition,
                    expected_offset=partition_batch.start,
                    next_offset=partition_batch.stop,
                    event_count=event_counts[partition] - stale_counts[partition],
                    event_time=batch_decoder.event_times.get(partition),
                )
                message_count += len(partition_batch.records)
            for staged_batch in staged_batches:
                staged_batch.add_to_commit(commit)
            if self._inventory.has_changed:
                self._inventory.merge_json(commit.get_metadata(INVENTORY_KEY))
                commit.set_metadata(INVENTORY_KEY, self._inventory.to_json())
            commit.increment_counters(messages=message_count, stale=stale_counts.total())
            commit.increment_counters(seconds_ingest=time.perf_counter() - start_time)
        self._inventory.has_changed = False
        for staged_batch in staged_batches:
            if len(rejects := staged_batch.rejects):
                first_reject = rejects.select(["origin", "reason"]).slice(0, 1).to_pylist()[0]
                _log.warning("records rejected", extra={"count": len(rejects), **first_reject})

    def get_partitions_to_pause(self) -> set[tuple[str, int]]:
        """Return the partitions to pause while the backlog exceeds `MAX_BACKLOG_EVENTS`.

        Their event times are already late enough for the oldest buffered slice to close.
        """
        backlog = read_backlog(self._store)
        if backlog.event_count <= MAX_BACKLOG_EVENTS:
            return set()
        oldest_slice = backlog.first_slice
        if (open_slice := get_open_slice(self._store)) is not None:
            oldest_slice = max(oldest_slice, open_slice)
        slice_width = self._settings.pipeline.slice
        allowed_lateness = self._settings.service.get_allowed_lateness(slice_width)
        close_time = (oldest_slice + 1) * slice_width + allowed_lateness
        return {
            partition
            for partition, position in read_positions(self._store).items()
            if position.event_time is not None and position.event_time >= close_time
        }

    def _check_position(
        self, position: PartitionPosition, topic_id: str, start_offset: int, end_offset: int
    ) -> bool:
        """Return whether reading can continue at `position`.

        If it cannot, this raises EgowatchError unless --skip-lost-events is set.
        """
        partition_name, next_offset = format_partition(position), position.next_offset
        if position.topic_id != topic_id:
            cause = (
                f"topic {position.topic!r} was recreated: its topic_id is {topic_id}, but the store"
                f" recorded {position.topic_id}"
            )
        elif next_offset < start_offset:
            cause = (
                f"Kafka has deleted offsets {next_offset} to {start_offset - 1} of {partition_name}"
                " before they were read"
            )
        elif next_offset > end_offset:
            cause = (
                f"the end offset of {partition_name} is {end_offset}, but the store's next offset"
                f" is {next_offset}"
            )
        else:
            return True
        if not self._settings.service.skip_lost_events:
            raise EgowatchError(
                f"{cause}. To continue from the oldest available message, run once with"
                " --skip-lost-events"
            )
        _log.warning("skipping to the oldest message", extra={"cause": cause})
        return False
