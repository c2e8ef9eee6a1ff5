"""Closes slices, and writes event batches, as the watermark passes them.

1. Read the partitions' positions from the catalogue.
2. Then request their end offsets from the broker, detect idle partitions and compute the watermark.
3. Wait until the label partitions are read to those end offsets, and few enough spans are pending.
4. Write the snapshots of the slices before the watermark, and then a batch of the open slice.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from aiokafka import TopicPartition

from egowatch.config.settings import Settings
from egowatch.errors import UnavailableError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.cursors import ALERT_STAGE, get_completed_slice
from egowatch.snapshots.store.repositories.event_batches import list_batches
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.partitions import (
    PartitionKey,
    PartitionPosition,
    read_positions,
    save_end_offsets,
)
from egowatch.snapshots.store.repositories.spans import list_spans
from egowatch.stream.kafka.admin import Admin, Offsets
from egowatch.stream.maintenance.compaction import compact_buffer
from egowatch.stream.monitoring.status import WATERMARK
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter, get_open_slice
from egowatch.stream.slicing.watermark import (
    IdleDetector,
    advance_idle_watermark,
    compute_watermark,
)

Positions = Mapping[PartitionKey, PartitionPosition]

MAX_PENDING_SPANS = 8
"""No slice closes while this many spans are unfinished. The next span is then larger, which costs
less per event."""

_MAX_PENDING_BATCHES = 2
_POLL_INTERVAL_SECONDS = 1.0
# The metadata key of the event count at the last provisional close.
_FLUSHED_EVENT_COUNT_KEY = "finished_at_events"


@dataclass(frozen=True)
class _ClosePlan:
    """Close the slices before `before_slice`, and then `provisional_slice` provisionally.

    Without the latter, write a batch of the open slice's events before `batch_time`.
    """

    before_slice: int | None
    batch_time: int | None
    provisional_slice: int | None
    event_count: int
    label_end_offsets: Offsets


class WatermarkTrigger:
    """If `stop_offsets` is set, input ends there, and the last slice is closed provisionally."""

    def __init__(
        self,
        store: Store,
        settings: Settings,
        admin: Admin,
        stop_offsets: Offsets | None = None,
        max_pending_spans: int = MAX_PENDING_SPANS,
    ) -> None:
        self.is_finished = False
        self._store = store
        self._admin = admin
        self._stop_offsets = stop_offsets
        self._max_pending_spans = max_pending_spans
        self._snapshot_writer = SnapshotWriter(store, settings)
        self._slice_width = int(settings.pipeline.slice)
        self._allowed_lateness = settings.service.get_allowed_lateness(self._slice_width)
        self._labels_topic = settings.kafka.get_topic("labels")
        self._idle_detector = IdleDetector(settings.service.idle_timeout.seconds)
        self._idle_partitions: set[PartitionKey] = set()
        self._input_partitions: list[TopicPartition] = []
        self._polled_at = self._saved_at = float("-inf")
        self._plan: _ClosePlan | None = None

    def run_step(self, *leases: Lease) -> bool:
        """Write at most one span or event batch. Return False if the watermark allows none."""
        positions = read_positions(self._store)
        interval_elapsed = time.monotonic() - self._saved_at >= _POLL_INTERVAL_SECONDS
        if interval_elapsed or (self._plan is None and self._may_have_work(positions)):
            new_plan = self._poll_and_plan(positions, leases)
            self._plan = self._plan or new_plan
        if interval_elapsed:
            compact_buffer(self._store, *leases)
        plan = self._plan
        if (
            plan is None
            or not _has_reached(positions, plan.label_end_offsets)
            or self._is_span_backlog_full()
        ):
            return False
        before_slice = plan.before_slice
        if before_slice is not None and self._snapshot_writer.close_slices(before_slice, *leases):
            return True
        if plan.provisional_slice is not None:
            self._close_provisionally(plan, leases)
        elif plan.batch_time is not None:
            self._snapshot_writer.write_batch(plan.batch_time, *leases)
        self._plan = None
        return True

    def _may_have_work(self, positions: Positions) -> bool:
        """Estimate from the last poll's idle partitions, which a new poll must confirm."""
        if not self.is_finished and self._is_input_complete(positions):
            return True
        watermark = self._compute_watermark(positions)
        return self._is_past_open_slice(watermark) or self._can_write_batch(watermark)

    def _can_write_batch(self, watermark: int | None) -> bool:
        """While the later stages are behind, events wait, and then form a larger batch.

        With `stop_offsets` nobody waits for an alert, and whole slices tolerate more disorder.
        """
        return (
            watermark is not None
            and self._stop_offsets is None
            and len(list_batches(self._store, _MAX_PENDING_BATCHES)) < _MAX_PENDING_BATCHES
            and self._snapshot_writer.has_events_before(watermark)
        )

    def _is_input_complete(self, positions: Positions) -> bool:
        return self._stop_offsets is not None and _has_reached(positions, self._stop_offsets)

    def _poll_and_plan(self, positions: Positions, leases: tuple[Lease, ...]) -> _ClosePlan | None:
        """Poll the end offsets and update the watermark. Return None if it allows no work."""
        requested_at = time.monotonic()
        end_offsets, label_end_offsets = self._poll_end_offsets()
        self._polled_at, self._input_partitions = time.monotonic(), list(end_offsets)
        self._idle_detector.extend_timers(self._polled_at - requested_at)
        event_end_offsets = {
            key: offset for key, offset in end_offsets.items() if key.topic != self._labels_topic
        }
        self._idle_partitions = self._detect_idle_partitions(positions, event_end_offsets)

        watermark, event_count = self._compute_watermark(positions), self._count_events(positions)
        is_complete, provisional_slice = self._is_input_complete(positions), None
        batch_time = watermark
        if is_complete:
            provisional_slice = self._snapshot_writer.get_last_buffered_slice()
        elif self._stop_offsets is None and self._idle_partitions == event_end_offsets.keys():
            watermark, provisional_slice = self._advance_idle_stream(watermark)
            batch_time = self._get_idle_batch_time()
        if provisional_slice is not None and event_count == self._get_flushed_event_count():
            provisional_slice = None
        if is_complete or self._polled_at - self._saved_at >= _POLL_INTERVAL_SECONDS:
            self._save_progress(end_offsets, watermark, leases)

        before_slice = None
        close_time = max(
            (limit for limit in (watermark, batch_time) if limit is not None), default=None
        )
        if close_time is not None and self._is_past_open_slice(close_time):
            before_slice = close_time // self._slice_width
        batch_time = batch_time if self._can_write_batch(batch_time) else None
        if before_slice is None and batch_time is None and provisional_slice is None:
            self.is_finished = is_complete
            return None
        return _ClosePlan(
            before_slice, batch_time, provisional_slice, event_count, label_end_offsets
        )

    def _get_idle_batch_time(self) -> int | None:
        """An idle stream's last events are scored without waiting for a later one."""
        if (last_slice := self._snapshot_writer.get_last_buffered_slice()) is None:
            return None
        clock_time = time.time_ns() // 1000 - self._allowed_lateness
        return min(clock_time, (last_slice + 1) * self._slice_width - 1)

    def _poll_end_offsets(self) -> tuple[Offsets, Offsets]:
        """Return the end offsets of all inputs, and the last stable offsets of the labels."""
        if self._stop_offsets is not None:
            return self._stop_offsets, {
                partition: offset
                for partition, offset in self._stop_offsets.items()
                if partition.topic == self._labels_topic
            }
        try:
            partitions = self._admin.list_input_partitions()
            label_partitions = [key for key in partitions if key.topic == self._labels_topic]
            end_offsets = self._admin.get_offsets(partitions, "end")
            return end_offsets, self._admin.get_offsets(label_partitions, "committed")
        except UnavailableError:
            self._idle_detector.reset_timers()
            raise

    def _detect_idle_partitions(
        self, positions: Positions, end_offsets: Offsets
    ) -> set[PartitionKey]:
        claimed_positions = {key: positions[key] for key in end_offsets if key in positions}
        if self._stop_offsets is None:
            return self._idle_detector.detect_idle_partitions(
                claimed_positions, end_offsets, self._polled_at
            )
        return {
            key
            for key, position in claimed_positions.items()
            if position.next_offset >= end_offsets[key]
        }

    def _compute_watermark(self, positions: Positions) -> int | None:
        keys = [key for key in self._input_partitions if key.topic != self._labels_topic]
        if not all(key in positions for key in keys):
            return None
        event_positions = [
            replace(positions[key], idle=key in self._idle_partitions) for key in keys
        ]
        return compute_watermark(event_positions, self._allowed_lateness)

    def _advance_idle_stream(self, watermark: int | None) -> tuple[int | None, int | None]:
        """With every partition idle, return the watermark and the slice to close provisionally."""
        last_slice = self._snapshot_writer.get_last_buffered_slice()
        if last_slice is None or watermark is None:
            return watermark, None
        watermark, is_provisional = advance_idle_watermark(
            watermark,
            idle_duration=int(self._idle_detector.get_inactive_seconds(time.monotonic()) * 1e6),
            clock_time=time.time_ns() // 1000 - self._allowed_lateness,
            slice_end=(last_slice + 1) * self._slice_width,
            slice_width=self._slice_width,
        )
        return watermark, last_slice if is_provisional else None

    def _is_past_open_slice(self, watermark: int | None) -> bool:
        if watermark is None:
            return False
        open_slice = get_open_slice(self._store)
        return open_slice is None or watermark // self._slice_width > open_slice

    def _is_span_backlog_full(self) -> bool:
        completed_slice = get_completed_slice(self._store, ALERT_STAGE)
        pending_spans = list_spans(self._store, completed_slice + 1, limit=self._max_pending_spans)
        return len(pending_spans) >= self._max_pending_spans

    def _close_provisionally(self, plan: _ClosePlan, leases: tuple[Lease, ...]) -> None:
        """Close `plan.provisional_slice`, unless events have arrived since `plan` was made."""
        if self._count_events(read_positions(self._store)) == plan.event_count:
            self._snapshot_writer.flush_slices(*leases, last=plan.provisional_slice)
            with self._store.commit(*leases) as commit:
                commit.set_metadata(_FLUSHED_EVENT_COUNT_KEY, plan.event_count)

    def _get_flushed_event_count(self) -> int:
        return int(self._store.get_metadata(_FLUSHED_EVENT_COUNT_KEY) or 0)

    def _count_events(self, positions: Positions) -> int:
        """Count the events read, including labels only if `stop_offsets` is set.

        A label changes no score in its own slice, so a live label must not cause a provisional
        slice to be rewritten.
        """
        stale_count = int(self._store.get_counters().get("stale", 0))
        return stale_count + sum(
            position.event_count
            for position in positions.values()
            if self._stop_offsets or position.topic != self._labels_topic
        )

    def _save_progress(
        self, end_offsets: Offsets, watermark: int | None, leases: tuple[Lease, ...]
    ) -> None:
        """Save the end offsets, the idle flags and the watermark, which never decreases."""
        with self._store.commit(*leases) as commit:
            save_end_offsets(commit, end_offsets, self._idle_partitions)
            candidates = (watermark, commit.get_metadata(WATERMARK))
            watermarks = [candidate for candidate in candidates if candidate is not None]
            commit.set_metadata(WATERMARK, max(watermarks, default=None))
        self._saved_at = self._polled_at


def _has_reached(positions: Positions, offsets: Offsets) -> bool:
    return all(
        key in positions and positions[key].next_offset >= offset for key, offset in offsets.items()
    )
