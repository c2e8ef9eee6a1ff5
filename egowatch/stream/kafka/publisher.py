"""Publishes historical events to the input topics, in event-time order."""

import itertools
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.snapshots.events import TABLES, Events, TableName
from egowatch.stream.ingest.decoding.derivation import APPLIED_STEPS_HEADER
from egowatch.stream.ingest.decoding.message_encoder import encode_messages
from egowatch.stream.kafka.admin import Admin
from egowatch.stream.kafka.connection import force_close_producer
from egowatch.stream.kafka.external_sort import (
    PUBLISH_ORDER,
    ExternalSorter,
    Window,
    get_sort_times,
)

MessageFormat = Literal["json", "arrow"]

# A window's tables are sent sequentially. Each must take much less than the service's idle
# timeout, or the service would mark the other tables' partitions as idle.
_WINDOW_BYTES = {"json": 256 << 10, "arrow": 16 << 20}
_JSON_ROWS_PER_FLUSH = 10_000
_MIN_SLEEP_SECONDS = 0.05


@dataclass
class PublishResult:
    """The number of rows sent, by topic, and of records that the source rejected, by reason."""

    row_counts: Counter[str] = field(default_factory=Counter)
    reject_counts: Counter[str] = field(default_factory=Counter)
    filtered_count: int = 0


def publish_events(
    batches: Iterable[Events],
    admin: Admin,
    *,
    partition_count: int = 1,
    message_format: MessageFormat = "json",
    speed: float | None = None,
    applied_steps: bytes = b"",
    on_progress: Callable[[int, int], None] = lambda sent_count, total_count: None,
) -> PublishResult:
    """Sort `batches` by time and send them to the input topics, creating any that are missing.

    `speed` is in seconds of event time per wall-clock second. With None there is no rate limit.
    `applied_steps` names the expressions that produced `batches`, for the service to skip.
    """
    result, settings = PublishResult(), admin.connection.settings

    def iterate_and_count_rejects() -> Iterator[Events]:
        for batch in batches:
            result.reject_counts.update(batch.rejects["reason"].to_pylist())
            result.filtered_count += batch.filtered_count
            yield batch

    with tempfile.TemporaryDirectory(prefix="egowatch-") as spill_directory:
        sorter = ExternalSorter(iterate_and_count_rejects(), Path(spill_directory))
        admin.create_topics([settings.get_topic(name) for name in TABLES], partition_count)
        windows = sorter.iterate_windows(_WINDOW_BYTES[message_format])
        with (
            admin.connection.translate_errors("accept the events"),
            _TableSender(admin, message_format, applied_steps) as sender,
        ):
            for window in _throttle_windows(windows, speed) if speed else windows:
                # Each table is acknowledged before the next is sent, so labels precede events.
                for name in (name for name in PUBLISH_ORDER if name in window):
                    sender.send_table(name, window[name])
                    result.row_counts[settings.get_topic(name)] += len(window[name])
                on_progress(result.row_counts.total(), sorter.row_count)
    return result


class _TableSender:
    def __init__(self, admin: Admin, message_format: MessageFormat, applied_steps: bytes) -> None:
        self._headers = [(APPLIED_STEPS_HEADER, applied_steps)] if applied_steps else None
        self._settings = admin.connection.settings
        self._message_format = message_format
        self._round_robin = itertools.count()
        self._partition_counts = Counter(
            partition.topic for partition in admin.list_input_partitions()
        )
        max_message_bytes = min(map(admin.get_max_message_bytes, self._partition_counts))
        self._producer = admin.connection.create_producer(max_message_bytes, compression_type="lz4")

    def __enter__(self) -> "_TableSender":
        return self

    def __exit__(self, *_: object) -> None:
        force_close_producer(self._producer)

    def send_table(self, table_name: TableName, rows: pa.Table) -> None:
        """Send `rows`, and block until the brokers have acknowledged them."""
        topic = self._settings.get_topic(table_name)
        send = partial(self._producer.send, headers=self._headers)
        if self._message_format == "arrow":
            partition_count = self._partition_counts[topic]
            futures = [
                send(topic, value, partition=next(self._round_robin) % partition_count)
                for value in encode_messages(table_name, rows, "arrow")
            ]
            self._wait_for_acks(futures)
            return
        for start in range(0, len(rows), _JSON_ROWS_PER_FLUSH):
            chunk = rows.slice(start, _JSON_ROWS_PER_FLUSH)
            if table_name == "edges":
                keys = chunk["src"]
            else:
                keys = pc.coalesce(chunk["id"], chunk["event_id"])
            values = encode_messages(table_name, chunk, "json")
            messages = zip(values, keys.cast(pa.binary()).to_pylist(), strict=True)
            self._wait_for_acks([send(topic, value, key) for value, key in messages])

    def _wait_for_acks(self, futures: list[Any]) -> None:
        self._producer.flush()
        for future in futures:
            if future.failed():
                raise future.exception


def _throttle_windows(windows: Iterable[Window], speed: float) -> Iterator[Window]:
    """Split `windows`, and yield each row once the clock, scaled by `speed`, reaches its time."""
    origin: tuple[float, int] | None = None
    for window in windows:
        pending_times = {name: get_sort_times(name, rows) for name, rows in window.items()}
        while pending_times := {name: times for name, times in pending_times.items() if len(times)}:
            next_time = min(int(times[0]) for times in pending_times.values())
            origin = origin or (time.monotonic(), next_time)
            clock_origin, event_origin = origin
            delay = clock_origin + (next_time - event_origin) / 1e6 / speed - time.monotonic()
            if delay > 0:
                time.sleep(max(delay, _MIN_SLEEP_SECONDS))
            now = max(event_origin + (time.monotonic() - clock_origin) * speed * 1e6, next_time)
            ready_counts = {
                name: int(np.searchsorted(times, now, "right"))
                for name, times in pending_times.items()
            }
            yield {
                name: window[name].slice(0, count) for name, count in ready_counts.items() if count
            }
            window = {name: window[name].slice(count) for name, count in ready_counts.items()}
            pending_times = {
                name: pending_times[name][count:] for name, count in ready_counts.items()
            }
