"""Drops exact repeats of an event that has an `event_id`, within --dedupe-window."""

import numpy as np
import pyarrow as pa

from egowatch.snapshots.event_ids import compute_content_hashes
from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.kernels.compilation import kernel
from egowatch.snapshots.kernels.hashing import HashIndex
from egowatch.snapshots.slices import get_slice_numbers

_STORED_EVENT = np.dtype([("hash", "u8"), ("slice", "i8")])


class Deduplicator:
    """Receives one table's whole rows in slice order, and retains a hash for `window_slices`.

    Identical events without an `event_id` are all kept, since each may be a real one.
    """

    def __init__(self, window_slices: int) -> None:
        self._window_slices = window_slices
        self._stored = GrowableArray(_STORED_EVENT)
        self._slots = HashIndex()

    def drop_duplicates(self, events: pa.Table) -> pa.Table:
        if events["event_id"].null_count == len(events):
            return events
        rows = np.flatnonzero(events["event_id"].is_valid())
        hashes, slices = compute_content_hashes(events)[rows], get_slice_numbers(events)[rows]
        if not self._slots.has_capacity(self._stored.size + len(rows)):
            self._drop_expired_hashes(slices[0] - self._window_slices, len(rows))
        self._stored.reserve_capacity(len(rows))
        is_kept = np.ones(len(events), np.bool_)
        buffers = (self._stored.data, self._slots.data)
        self._stored.size = _flag_repeats(
            *buffers, self._stored.size, rows, hashes, slices, self._window_slices, is_kept
        )
        return events if is_kept.all() else events.filter(is_kept)

    def _drop_expired_hashes(self, first_slice: int, extra_count: int) -> None:
        recent = self._stored.used[self._stored.used["slice"] >= first_slice]
        self._stored.replace_data(recent)
        # The spare capacity is proportional to the size, so rebuilding takes amortised O(1) time.
        self._slots.rebuild_index(recent["hash"], extra_count + len(recent) // 4)


@kernel
def _flag_repeats(
    stored: Array,
    slots: Array,
    stored_count: int,
    rows: Array,
    hashes: Array,
    slices: Array,
    window_slices: int,
    is_kept: Array,
) -> int:
    """Clear `is_kept` at each of `rows` that is a repeat. Return the updated `stored_count`."""
    mask = len(slots) - 1
    for index in range(len(rows)):
        slot = np.int64(hashes[index]) & mask
        while slots[slot] >= 0 and stored[slots[slot]].hash != hashes[index]:
            slot = (slot + 1) & mask
        if slots[slot] < 0:
            slots[slot] = stored_count
            stored_count += 1
        elif stored[slots[slot]].slice >= slices[index] - window_slices:
            is_kept[rows[index]] = False
            continue
        event = stored[slots[slot]]
        event.hash, event.slice = hashes[index], slices[index]
    return stored_count
