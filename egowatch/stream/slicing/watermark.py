"""Computes the watermark, the event time that every active partition has passed. It does no I/O.

Event times and durations are in microseconds, except where a name ends in `seconds`. `now` is a
monotonic time in seconds.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from egowatch.config.units import Duration
from egowatch.snapshots.store.repositories.partitions import PartitionKey, PartitionPosition

# A stream that lags the wall clock by more than this is treated as historical.
_MAX_LIVE_LAG = Duration.parse("10m")


@dataclass(frozen=True)
class _OffsetSample:
    position: PartitionPosition
    end_offset: int
    last_activity_at: float


class IdleDetector:
    """A partition is idle once it is caught up and has had no event for `timeout_seconds`."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._samples: dict[PartitionKey, _OffsetSample] = {}
        self._is_stream_idle = True

    def reset_timers(self) -> None:
        """Restart every timeout. Call it in a broker outage, when producers are blocked too."""
        self._samples, self._is_stream_idle = {}, True

    def extend_timers(self, seconds: float) -> None:
        """Exclude `seconds` spent waiting for the broker, since the client hides short outages."""
        for key, sample in self._samples.items():
            self._samples[key] = replace(sample, last_activity_at=sample.last_activity_at + seconds)

    def detect_idle_partitions(
        self,
        positions: Mapping[PartitionKey, PartitionPosition],
        end_offsets: Mapping[PartitionKey, int],
        now: float,
    ) -> set[PartitionKey]:
        """Record a sample and return the idle partitions.

        `end_offsets` must have been requested after `positions` were read.
        """
        caught_up = {
            key for key in positions if self._is_caught_up(key, positions[key], end_offsets[key])
        }
        inactive = {key for key in positions if self._has_no_new_events(key, positions[key])}
        if self._is_stream_idle and self._samples and caught_up & inactive != end_offsets.keys():
            # The partitions of an idle stream resume in any order, so restart every timeout.
            inactive, self._is_stream_idle = set(), False
        self._samples = {
            key: _OffsetSample(
                position,
                end_offsets[key],
                self._samples[key].last_activity_at if key in inactive else now,
            )
            for key, position in positions.items()
        }
        idle_partitions = {
            key
            for key in caught_up
            if now - self._samples[key].last_activity_at >= self._timeout_seconds
        }
        self._is_stream_idle |= idle_partitions == end_offsets.keys()
        return idle_partitions

    def get_inactive_seconds(self, now: float) -> float:
        """Return the time since the last activity on any partition."""
        return now - max(sample.last_activity_at for sample in self._samples.values())

    def _has_no_new_events(self, key: PartitionKey, position: PartitionPosition) -> bool:
        previous = self._samples.get(key)
        return previous is not None and previous.position.event_count == position.event_count

    def _is_caught_up(
        self, key: PartitionKey, position: PartitionPosition, end_offset: int
    ) -> bool:
        if position.next_offset >= end_offset:
            return True
        # A partition with a continuous flow of rejects never reaches its current end offset. It
        # must not block the watermark, so reaching the previous end offset is sufficient.
        previous = self._samples.get(key)
        if previous is None or position.event_count != previous.position.event_count:
            return False
        has_advanced = position.next_offset > previous.position.next_offset
        return has_advanced and position.next_offset >= previous.end_offset


def compute_watermark(
    positions: Collection[PartitionPosition], allowed_lateness: int
) -> int | None:
    """Return the minimum event time of the active partitions, less `allowed_lateness`.

    If every partition is idle, use the maximum event time instead. Return None if an active
    partition has no event time yet, or if no partition has one.
    """
    active_times = [position.event_time for position in positions if not position.idle]
    if not active_times:
        times = [position.event_time for position in positions if position.event_time is not None]
        return max(times) - allowed_lateness if times else None
    times = [time for time in active_times if time is not None]
    return min(times) - allowed_lateness if len(times) == len(active_times) else None


def advance_idle_watermark(
    watermark: int, idle_duration: int, clock_time: int, slice_end: int, slice_width: int
) -> tuple[int, bool]:
    """Return an idle stream's watermark, and whether to close its last slice provisionally.

    `slice_end` is the end of that slice. `clock_time` is the wall-clock time less the allowed
    lateness.
    """
    if watermark + idle_duration < clock_time - _MAX_LIVE_LAG:
        # A historical stream can resume within its last slice after a pause of any length.
        return watermark, watermark < slice_end <= clock_time
    # For a live stream, event time advances with the clock, up to the end of the last slice.
    watermark = min(watermark + idle_duration, clock_time, slice_end)
    return watermark, watermark < slice_end < clock_time - slice_width
