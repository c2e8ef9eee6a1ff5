from hypothesis import given
from hypothesis import strategies as st

from egowatch.snapshots.store.repositories.partitions import PartitionPosition
from egowatch.stream.slicing.watermark import (
    IdleDetector,
    advance_idle_watermark,
    compute_watermark,
)

A, B = ("edges", 0), ("edges", 1)
SECOND, HOUR, DAY = 10**6, 3600 * 10**6, 86_400 * 10**6


def build_position(offset=0, event_count=None, time=None, idle=False):
    event_count = offset if event_count is None else event_count
    return PartitionPosition("edges", 0, "", offset, event_count, time, None, idle)


def test_slowest_active_partition_sets_the_watermark():
    assert (
        compute_watermark([build_position(time=100), build_position(time=40)], allowed_lateness=5)
        == 35
    )
    assert (
        compute_watermark(
            [build_position(time=100), build_position(time=40, idle=True)], allowed_lateness=5
        )
        == 95
    )
    assert (
        compute_watermark(
            [build_position(time=100, idle=True), build_position(time=40, idle=True)], 5
        )
        == 95
    )


def test_partition_without_event_time_blocks_the_watermark_until_idle():
    assert compute_watermark([build_position(time=100), build_position()], 0) is None
    assert compute_watermark([build_position(time=100), build_position(idle=True)], 0) == 100
    assert compute_watermark([build_position(idle=True)], 0) is None


def test_partition_is_idle_only_when_caught_up_and_timed_out():
    detector, positions = IdleDetector(10), {A: build_position(5), B: build_position(5)}
    assert detector.detect_idle_partitions(positions, {A: 5, B: 9}, now=0) == set()
    assert detector.detect_idle_partitions(positions, {A: 5, B: 9}, now=9) == set()
    assert detector.detect_idle_partitions(positions, {A: 5, B: 9}, now=500) == {A}


def test_outage_restarts_the_idle_timeout():
    detector = IdleDetector(10)
    detector.detect_idle_partitions({A: build_position(5)}, {A: 5}, now=0)
    detector.reset_timers()
    assert detector.detect_idle_partitions({A: build_position(5)}, {A: 5}, now=60) == set()
    assert detector.detect_idle_partitions({A: build_position(5)}, {A: 5}, now=70) == {A}


def test_resumed_stream_restarts_every_idle_timeout():
    detector, positions = IdleDetector(10), {A: build_position(5), B: build_position(5)}
    detector.detect_idle_partitions(positions, {A: 5, B: 5}, now=0)
    assert detector.detect_idle_partitions(positions, {A: 5, B: 5}, now=10) == {A, B}
    assert (
        detector.detect_idle_partitions(positions | {A: build_position(8)}, {A: 8, B: 5}, now=11)
        == set()
    )
    assert detector.detect_idle_partitions(
        positions | {A: build_position(9)}, {A: 9, B: 5}, now=21
    ) == {B}


def test_partition_with_continuous_rejects_becomes_idle():
    detector = IdleDetector(10)
    for now in range(12):
        idle_partitions = detector.detect_idle_partitions(
            {A: build_position(100 * now, event_count=0)}, {A: 100 * now + 30}, now
        )
    assert idle_partitions == {A}


@given(st.lists(st.tuples(st.sampled_from([A, B]), st.integers(0, 20)), max_size=40))
def test_no_historical_event_is_late_for_any_partition_read_order(reads):
    history = {A: [3, 10, 11, 50, 90], B: [1, 2, 70, 71, 72, 200]}
    end_offsets, offsets = {key: len(times) for key, times in history.items()}, {A: 0, B: 0}
    detector, now = IdleDetector(10), 0
    for read_key, delay in reads:
        offsets[read_key], now = min(offsets[read_key] + 1, end_offsets[read_key]), now + delay
        positions = {key: build_position(offset) for key, offset in offsets.items()}
        idle_partitions = detector.detect_idle_partitions(positions, end_offsets, now)
        times = {
            key: history[key][offset - 1] if offset else None for key, offset in offsets.items()
        }
        watermark = compute_watermark(
            [build_position(time=times[key], idle=key in idle_partitions) for key in offsets], 0
        )
        unread_times = [time for key, offset in offsets.items() for time in history[key][offset:]]
        assert watermark is None or all(watermark <= time for time in unread_times)


def test_first_event_of_a_stream_restarts_every_idle_timeout():
    detector, positions = IdleDetector(10), {A: build_position(), B: build_position()}
    for now in range(9):
        detector.detect_idle_partitions(positions, {A: 0, B: 0}, now)
    assert (
        detector.detect_idle_partitions(positions | {A: build_position(1)}, {A: 1, B: 0}, now=9)
        == set()
    )
    assert (
        detector.detect_idle_partitions(positions | {A: build_position(2)}, {A: 2, B: 0}, now=11)
        == set()
    )
    assert detector.detect_idle_partitions(
        positions | {A: build_position(3)}, {A: 3, B: 0}, now=19
    ) == {B}


def test_broker_latency_does_not_count_towards_the_idle_timeout():
    detector = IdleDetector(10)
    detector.detect_idle_partitions({A: build_position(5)}, {A: 5}, now=0)
    detector.extend_timers(12)
    assert detector.detect_idle_partitions({A: build_position(5)}, {A: 5}, now=13) == set()
    assert detector.detect_idle_partitions({A: build_position(5)}, {A: 5}, now=22) == {A}


@given(st.integers(0, DAY))
def test_paused_historical_stream_closes_its_last_slice_only_provisionally(idle_duration):
    assert advance_idle_watermark(
        0, idle_duration, 365 * DAY + idle_duration, slice_end=SECOND, slice_width=SECOND
    ) == (0, True)


def test_idle_live_stream_advances_with_the_clock_to_its_slice_end():
    assert advance_idle_watermark(HOUR, HOUR, 2 * HOUR, slice_end=DAY, slice_width=DAY) == (
        2 * HOUR,
        False,
    )
    assert advance_idle_watermark(HOUR, DAY, DAY + HOUR, slice_end=DAY, slice_width=DAY) == (
        DAY,
        False,
    )


def test_restart_during_an_idle_period_does_not_delay_scoring():
    assert advance_idle_watermark(HOUR, HOUR, DAY - SECOND, slice_end=DAY, slice_width=DAY) == (
        HOUR,
        False,
    )
    assert advance_idle_watermark(HOUR, HOUR, DAY, slice_end=DAY, slice_width=DAY) == (HOUR, True)
