"""The slices at which segments start and training jobs run. They depend only on the events."""

from collections.abc import Sequence
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from egowatch.config.pipeline import PipelineSettings
from egowatch.snapshots.effective_time import MIN_TIME

FIRST_JOB_EVENT_COUNT = 128
# During the warm-up, a job runs each time the event count has grown by this factor.
_WARM_UP_GROWTH = 8


class ScheduleState(msgspec.Struct, frozen=True):
    """The snapshot writer's stored progress. Only edge and node events are counted."""

    open_slice: int | None = None
    last_active_slice: int | None = msgspec.field(default=None, name="last_active")
    segment: int = 0
    event_count: int = msgspec.field(default=0, name="events")
    next_job_event_count: int = msgspec.field(default=FIRST_JOB_EVENT_COUNT, name="next_fit_events")
    position: int = MIN_TIME
    """The stop time of the last event batch that was written inside an open slice."""
    open_counts: dict[str, int] = {}
    """The late and duplicate events in the open slice's batches."""

    def get_position(self, slice_width: int) -> int:
        if self.open_slice is None:
            return MIN_TIME
        return max(self.position, self.open_slice * slice_width)

    def advance_to(
        self, open_slice: int, active_slices: NDArray[np.int64], event_count: int
    ) -> Self:
        last_active_slice = int(active_slices[-1]) if len(active_slices) else self.last_active_slice
        return msgspec.structs.replace(
            self,
            open_slice=open_slice,
            last_active_slice=last_active_slice,
            event_count=self.event_count + event_count,
            open_counts=self.open_counts if open_slice == self.open_slice else {},
        )


class SegmentSchedule:
    """Segments of equal length counted from 1970, or starting at the slices in `boundaries`."""

    def __init__(self, settings: PipelineSettings, boundaries: Sequence[int] | None = None) -> None:
        self._settings = settings
        self._boundaries = boundaries

    def find_job_slices(
        self, state: ScheduleState, slices: NDArray[np.int64], event_counts: NDArray[np.int64]
    ) -> NDArray[np.bool_]:
        """Flag the `slices` that need a training job first. Exact only up to the first flag."""
        if not len(slices):
            return np.zeros(0, np.bool_)
        previous = slices[0] if state.last_active_slice is None else state.last_active_slice
        starts_segment: NDArray[np.bool_] = (
            np.diff(self._get_period_indices(np.r_[previous, slices])) != 0
        )
        if state.segment and state.next_job_event_count > FIRST_JOB_EVENT_COUNT:
            return starts_segment
        counts_before = state.event_count + np.cumsum(event_counts) - event_counts
        return starts_segment | (counts_before >= state.next_job_event_count)

    def add_job(self, state: ScheduleState, slice_number: int) -> ScheduleState:
        """Return `state` after a job has been scheduled before `slice_number`."""
        assert state.last_active_slice is not None
        slices = np.array([state.last_active_slice, slice_number])
        previous_period, period = self._get_period_indices(slices).tolist()
        next_count = FIRST_JOB_EVENT_COUNT
        if state.event_count >= FIRST_JOB_EVENT_COUNT:
            next_count = state.event_count * _WARM_UP_GROWTH
        has_boundaries = self._boundaries is not None
        segment = period if has_boundaries else state.segment + (period != previous_period)
        return msgspec.structs.replace(
            state, last_active_slice=slice_number, segment=segment, next_job_event_count=next_count
        )

    def _get_period_indices(self, slices: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the index of each slice's interval of `segment_length`, or between boundaries."""
        if self._boundaries is None:
            return slices * int(self._settings.slice) // int(self._settings.segment_length)
        return np.searchsorted(np.asarray(self._boundaries, np.int64), slices, side="right")


def compute_boundaries(example_slices: NDArray[np.int64], segment_count: int) -> list[int]:
    """Return the first slice of each segment but the first, for about equal example counts."""
    slices, counts = np.unique(example_slices, return_counts=True)
    segments = (np.cumsum(counts) - counts) * segment_count // len(example_slices)
    starts = np.searchsorted(segments, np.arange(1, segment_count))
    return [int(slices[start]) for start in starts if start < len(slices)]
