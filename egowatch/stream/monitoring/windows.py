"""Divides the scored slices into the windows that drift detection compares."""

import msgspec
import numpy as np

from egowatch.config.pipeline import PipelineSettings
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.store.repositories.drift import DriftWindow
from egowatch.snapshots.store.repositories.spans import Span

MIN_WINDOW_ROWS = 500
_STEPS_PER_SEGMENT = 30


def extend_windows(
    open_window: DriftWindow | None,
    span: Span,
    slices: Array,
    row_counts: Array,
    settings: PipelineSettings,
) -> tuple[list[DriftWindow], DriftWindow | None]:
    """Add the span's scored `slices`. Return the windows that close, and the one left open.

    A window closes when a model changes, or at the first step boundary at which it has
    `MIN_WINDOW_ROWS` rows. A step is a thirtieth of a segment.
    """
    step = max(settings.count_slices(settings.segment_length) // _STEPS_PER_SEGMENT, 1)
    step_ends, cumulative_rows = (slices // step + 1) * step - 1, np.cumsum(row_counts)
    closed, index = [], 0
    while index < len(slices):
        if open_window and (
            open_window.model_versions != span.model_versions
            or (
                open_window.row_count >= MIN_WINDOW_ROWS
                and open_window.last_slice // step < slices[index] // step
            )
        ):
            # It extends to the next window, so that every label belongs to one of them.
            closed.append(msgspec.structs.replace(open_window, last_slice=int(slices[index]) - 1))
            open_window = None
        rows_before = cumulative_rows[index] - row_counts[index]
        rows_before -= open_window.row_count if open_window else 0
        full_index = max(int(cumulative_rows.searchsorted(rows_before + MIN_WINDOW_ROWS)), index)
        first_slice = open_window.first_slice if open_window else int(slices[index])
        index = int(slices.searchsorted(step_ends[min(full_index, len(slices) - 1)], "right"))
        row_count = int(cumulative_rows[index - 1] - rows_before)
        open_window = DriftWindow(
            first_slice, int(slices[index - 1]), row_count, span.model_versions
        )
    return closed, open_window
