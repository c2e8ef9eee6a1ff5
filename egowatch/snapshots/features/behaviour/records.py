"""Variable-length records of floats, in one array, found by a 64-bit key. No id is stored."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.kernels.hashing import HashIndex
from egowatch.snapshots.kernels.intrinsics import prefetch
from egowatch.snapshots.ragged import compute_offsets

NO_KEY = 0
"""The key of a scope whose column is null in the event."""
NO_RECORD, NO_SCOPE = -1, -2
"""The offsets of a key that has no record, and of `NO_KEY`."""

_PREFETCH_DISTANCE = 2  # in rows of keys


class RecordStore:
    """A new record is all zeros. Its first value is the time of its last update."""

    def __init__(self) -> None:
        self.values = GrowableArray(np.float64)
        self._keys = GrowableArray(np.uint64)
        self._offsets = GrowableArray(np.int64)
        self._offsets.grow_by(1)
        self._slots = HashIndex()

    def __len__(self) -> int:
        return self._keys.size

    def resolve_keys(self, keys: NDArray[np.uint64], widths: Array) -> NDArray[np.int64]:
        """Return the offset in `values` of each of the [rows, scopes] `keys`.

        A missing record is created if its scope's element of `widths` is positive.
        """
        offsets = np.empty(keys.shape, np.int64)
        if max_new_count := len(keys) * int(np.count_nonzero(widths)):
            self._reserve_capacity(max_new_count, len(keys) * int(widths.sum()))
        record_count = _probe_keys(keys, widths, *self._index, len(self), offsets)
        if max_new_count:
            self._set_size(record_count)
        return offsets

    def import_records(self, source: Self, keys: NDArray[np.uint64]) -> None:
        """Copy from `source` the records of the one-dimensional `keys` that this store lacks."""
        indices = np.empty(len(keys), np.int64)
        count, value_count = _find_missing_records(keys, *self._index, *source._index, indices)
        if count:
            self._reserve_capacity(count, value_count)
            stores = (*self._index, self.values.data, *source._index, source.values.data)
            self._set_size(_append_records(indices[:count], len(self), *stores))

    def clear(self) -> None:
        """Remove every record, and keep the memory."""
        self.values.used.fill(0)
        self._slots.data.fill(-1)
        self._set_size(0)

    def drop_idle_records(self, min_time: float) -> Self:
        """Return a store without the records that were last updated before `min_time`."""
        is_kept = self.values.data[self._offsets.used[:-1]] >= min_time
        return self if is_kept.all() else self._select_records(np.flatnonzero(is_kept))

    def get_arrays(self) -> dict[str, Array]:
        return {"keys": self._keys.used, "offsets": self._offsets.used, "values": self.values.used}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        store = cls()
        store._keys.replace_data(arrays["keys"])
        store._offsets.replace_data(arrays["offsets"])
        store.values.replace_data(arrays["values"])
        store._slots.rebuild_index(store._keys.used)
        return store

    @property
    def _index(self) -> tuple[Array, Array, Array]:
        return self._keys.data, self._offsets.data, self._slots.data

    def _reserve_capacity(self, record_count: int, value_count: int) -> None:
        self.values.reserve_capacity(value_count)
        self._keys.reserve_capacity(record_count)
        self._offsets.reserve_capacity(record_count)
        if not self._slots.has_capacity(len(self) + record_count):
            self._slots.rebuild_index(self._keys.used, record_count)

    def _set_size(self, record_count: int) -> None:
        self._keys.size, self._offsets.size = record_count, record_count + 1
        self.values.size = int(self._offsets.data[record_count])

    def _select_records(self, indices: Array) -> Self:
        starts = self._offsets.data[indices]
        offsets = compute_offsets(self._offsets.data[indices + 1] - starts).astype(np.int64)
        values = np.empty(offsets[-1])
        _gather_records(self.values.data, starts, offsets, values)
        keys = self._keys.data[indices]
        return self.from_arrays({"keys": keys, "offsets": offsets, "values": values})


@inline_kernel
def _find_slot(stored_keys: Array, slots: Array, key: int) -> int:
    """Return the slot of `key`, or the empty one that it would take, by linear probing."""
    slot_mask = len(slots) - 1
    slot = np.int64(key) & slot_mask
    while slots[slot] >= 0 and stored_keys[slots[slot]] != key:
        slot = (slot + 1) & slot_mask
    return int(slot)


@kernel
def _probe_keys(
    keys: Array,
    widths: Array,
    stored_keys: Array,
    stored_offsets: Array,
    slots: Array,
    record_count: int,
    offsets: Array,
) -> int:
    """Look up `keys`, fill `offsets`, and return the new `record_count`."""
    slot_mask, last_row = len(slots) - 1, len(keys) - 1
    for row in range(len(keys)):
        near_row = min(row + _PREFETCH_DISTANCE, last_row)
        far_row = min(row + 2 * _PREFETCH_DISTANCE, last_row)
        for scope in range(len(widths)):
            prefetch(slots, np.int64(keys[far_row, scope]) & slot_mask)
            near_index = slots[np.int64(keys[near_row, scope]) & slot_mask]
            prefetch(stored_keys, near_index)
            prefetch(stored_offsets, near_index)
            key = keys[row, scope]
            if key == NO_KEY:
                offsets[row, scope] = NO_SCOPE
                continue
            slot = _find_slot(stored_keys, slots, key)
            if slots[slot] < 0 and widths[scope]:
                stored_keys[record_count] = key
                stored_offsets[record_count + 1] = stored_offsets[record_count] + widths[scope]
                slots[slot] = record_count
                record_count += 1
            offsets[row, scope] = stored_offsets[slots[slot]] if slots[slot] >= 0 else NO_RECORD
    return record_count


@kernel
def _gather_records(source: Array, starts: Array, offsets: Array, target: Array) -> None:
    for record in range(len(starts)):
        for index in range(offsets[record + 1] - offsets[record]):
            target[offsets[record] + index] = source[starts[record] + index]


@kernel
def _find_missing_records(
    keys: Array,
    stored_keys: Array,
    _stored_offsets: Array,
    slots: Array,
    source_keys: Array,
    source_offsets: Array,
    source_slots: Array,
    indices: Array,
) -> tuple[int, int]:
    """Fill `indices` with the source's records to copy. Return their count and total width."""
    count = value_count = 0
    for key in keys:
        if slots[_find_slot(stored_keys, slots, key)] < 0:
            index = source_slots[_find_slot(source_keys, source_slots, key)]
            if index >= 0:
                indices[count] = index
                count += 1
                value_count += source_offsets[index + 1] - source_offsets[index]
    return count, value_count


@kernel
def _append_records(
    indices: Array,
    record_count: int,
    stored_keys: Array,
    stored_offsets: Array,
    slots: Array,
    values: Array,
    source_keys: Array,
    source_offsets: Array,
    _source_slots: Array,
    source_values: Array,
) -> int:
    """Append each distinct one of the source's `indices`, and return the new `record_count`."""
    for index in indices:
        slot = _find_slot(stored_keys, slots, source_keys[index])
        if slots[slot] < 0:
            start, source_start = stored_offsets[record_count], source_offsets[index]
            width = source_offsets[index + 1] - source_start
            for column in range(width):
                values[start + column] = source_values[source_start + column]
            stored_keys[record_count], slots[slot] = source_keys[index], record_count
            record_count += 1
            stored_offsets[record_count] = start + width
    return record_count
