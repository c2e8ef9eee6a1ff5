"""Decodes a fetched batch in as few calls as memory allows, and collects partition statistics."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Protocol

import numpy as np
import pyarrow as pa
from aiokafka import ConsumerRecord, TopicPartition

from egowatch.config.units import Duration
from egowatch.snapshots.events import Events, TableName
from egowatch.stream.ingest.decoding.arrow_records import ARROW_STREAM_PREFIX
from egowatch.stream.ingest.decoding.derivation import APPLIED_STEPS_HEADER
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder
from egowatch.stream.kafka.reader import MessageBatch

RecordsByPartition = dict[TopicPartition, list[ConsumerRecord]]

_TARGET_CHUNK_BYTES = 64 << 20
_EVENTS_PER_TAIL_EVENT = 1000
_STALE_AGE = Duration.parse("1h")
_get_value = attrgetter("value")


class _HasPartition(Protocol):
    @property
    def topic(self) -> str: ...

    @property
    def partition(self) -> int: ...


def format_partition(item: _HasPartition) -> str:
    """Format the topic and partition of `item` for logs and error messages."""
    return f"{item.topic}[{item.partition}]"


class BatchDecoder:
    """Decodes one batch. Its public attributes are complete once `decode_chunks` is exhausted.

    `closed_until` is the end of the last closed slice; earlier events are late. All times and
    `max_future` are in microseconds.
    """

    def __init__(
        self,
        message_decoder: MessageDecoder,
        table_by_topic: Mapping[str, TableName],
        max_future: int,
        closed_until: int | None,
    ) -> None:
        self.event_counts: Counter[TopicPartition] = Counter()
        self.stale_counts: Counter[TopicPartition] = Counter()
        """Events over `_STALE_AGE` late. Their partition will not catch up soon, so the watermark
        should not wait for it."""
        self.event_times: dict[TopicPartition, int] = {}
        """The event time that each partition has reached, if it had an event that was not late."""
        self.topic_rejects: list[tuple[str, pa.Table]] = []
        """The rejects in decoding order, each table with the topic that it came from."""
        self._message_decoder = message_decoder
        self._table_by_topic = table_by_topic
        self._closed_until = -math.inf if closed_until is None else closed_until
        self._now = time.time_ns() // 1000
        self._max_event_time = self._now + max_future

    def decode_chunks(self, batch: MessageBatch) -> Iterator[Events]:
        """Yield the events of `batch` in chunks of about `_TARGET_CHUNK_BYTES` at most.

        There is normally one chunk, but a small Arrow message can decompress to a large table.
        """
        pending_events: list[Events] = []
        pending_bytes = 0
        for events in self._decode_batch(batch):
            pending_events.append(events)
            pending_bytes += events.edges.nbytes + events.nodes.nbytes + events.labels.nbytes
            if pending_bytes >= _TARGET_CHUNK_BYTES:
                yield _concat_events(pending_events)
                pending_events, pending_bytes = [], 0
        if pending_events:
            yield _concat_events(pending_events)

    def _decode_batch(self, batch: MessageBatch) -> Iterator[Events]:
        single_event_records: dict[str, RecordsByPartition] = {}
        for partition, partition_batch in batch.partitions.items():
            records = partition_batch.records
            # The Arrow prefix sorts after every other message format.
            if max(filter(None, map(_get_value, records)), default=b"") >= ARROW_STREAM_PREFIX:
                for record in filter(_is_arrow_message, records):
                    yield self._decode_arrow_message(partition, record)
                records = [record for record in records if not _is_arrow_message(record)]
            if self._message_decoder.has_expressions:
                # A filtered message has no reject, so it is counted by decoding a partition alone.
                for _, group in groupby(records, _get_applied_steps):
                    yield self._decode_single_event_messages(
                        partition.topic, {partition: list(group)}
                    )
            elif records:
                single_event_records.setdefault(partition.topic, {})[partition] = records
        for topic, records_by_partition in single_event_records.items():
            yield self._decode_single_event_messages(topic, records_by_partition)

    def _decode_arrow_message(self, partition: TopicPartition, record: ConsumerRecord) -> Events:
        events = self._decode_records(partition.topic, [record])
        row_count = len(events[self._table_by_topic[partition.topic]])
        self._update_statistics(partition, events, 0, row_count)
        return events

    def _decode_single_event_messages(
        self, topic: str, records_by_partition: RecordsByPartition
    ) -> Events:
        """Decode all partitions of `topic` in one call, whose overhead equals 700 messages."""
        records: list[ConsumerRecord] = []
        for partition_records in records_by_partition.values():
            records += partition_records
        events = self._decode_records(topic, records)
        # Each message became one reject or one row, or was filtered. The rows are in message order.
        reject_counts = Counter(
            records[index].partition for index in events.rejects["message_index"].to_pylist()
        )
        first_row = 0
        for partition, partition_records in records_by_partition.items():
            row_count = (
                len(partition_records) - reject_counts[partition.partition] - events.filtered_count
            )
            self._update_statistics(partition, events, first_row, row_count)
            first_row += row_count
        return events

    def _decode_records(self, topic: str, records: list[ConsumerRecord]) -> Events:
        events = self._message_decoder.decode_messages(
            self._table_by_topic[topic],
            list(map(_get_value, records)),
            partial(_format_origin, records),
            self._max_event_time,
            _get_applied_steps(records[0]) if self._message_decoder.has_expressions else None,
        )
        if len(events.rejects):
            self.topic_rejects.append((topic, events.rejects))
        return events

    def _update_statistics(
        self, partition: TopicPartition, events: Events, first_row: int, row_count: int
    ) -> None:
        """Attribute `row_count` rows of `events`, starting at `first_row`, to `partition`."""
        self.event_counts[partition] += row_count
        table = self._table_by_topic[partition.topic]
        if table == "labels":
            return
        times = np.asarray(events[table]["ts"].slice(first_row, row_count).cast(pa.int64()))
        self.stale_counts[partition] += int((times < self._closed_until - _STALE_AGE).sum())
        # A late event would move the partition's event time back and keep every slice open.
        if len(non_late_times := times[times >= self._closed_until]):
            # One producer with a fast clock must not make the partition's later events late. So use
            # the last time instead of the maximum (in a large batch, the minimum of the last few),
            # and cap it at the wall clock.
            tail_times = non_late_times[-1 - len(non_late_times) // _EVENTS_PER_TAIL_EVENT :]
            self.event_times[partition] = min(int(tail_times.min()), self._now)


def _is_arrow_message(record: ConsumerRecord) -> bool:
    return bool(record.value and record.value.startswith(ARROW_STREAM_PREFIX))


def _get_applied_steps(record: ConsumerRecord) -> bytes | None:
    return dict(record.headers).get(APPLIED_STEPS_HEADER) if record.headers else None


def _format_origin(records: list[ConsumerRecord], index: int) -> str:
    return f"{format_partition(records[index])} offset {records[index].offset}"


def _concat_events(batches: list[Events]) -> Events:
    return batches[0] if len(batches) == 1 else Events.concat(batches)
