"""Interns string ids as dense indices, in arrays, so that no id becomes a Python object."""

from collections.abc import Sequence
from itertools import accumulate
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.kernels.hashing import HashIndex, mix_bits
from egowatch.snapshots.kernels.intrinsics import prefetch
from egowatch.snapshots.ragged import compute_offsets

Strings: TypeAlias = pa.Array | pa.ChunkedArray

_PREFETCH_DISTANCE = 12  # the number of lookups that take as long as one cache miss


class IdIndex:
    """Assigns indices to ids in order of first appearance. A null id has the index -1."""

    def __init__(self) -> None:
        self._text = GrowableArray(np.uint8)
        self._offsets = GrowableArray(np.int64)
        self._offsets.grow_by(1)
        self._hashes = GrowableArray(np.uint64)
        self._slots = HashIndex()

    def __len__(self) -> int:
        return self._hashes.size

    def intern_ids(self, ids: Strings) -> NDArray[np.int32]:
        """Return each id's index, assigning the next free ones to new ids."""
        return self._resolve_indices(ids, insert_missing=True)

    def find_indices(self, ids: Strings) -> NDArray[np.int32]:
        """Return each id's index, or -1 if it has not been interned."""
        return self._resolve_indices(ids, insert_missing=False)

    def get_ids(self, indices: NDArray[np.int32]) -> pa.StringArray:
        return self._get_all_ids().take(pa.array(indices, pa.int32())).cast(pa.string())

    def get_hashes(self, indices: NDArray[np.int32]) -> NDArray[np.uint64]:
        """Return hashes that depend only on the ids' bytes, not on the process or the machine."""
        return self._hashes.used[indices]

    def retain_ids(self, keep_mask: NDArray[np.bool_]) -> None:
        """Drop the ids outside `keep_mask`, and reindex the others in the same order."""
        self._filter_text(keep_mask, np.diff(self._offsets.used)[keep_mask])
        self._hashes.replace_data(self._hashes.used[keep_mask])
        self._slots.rebuild_index(self._hashes.used)

    def erase_id(self, index: int) -> None:
        """Replace the id at `index` with an empty string that no lookup matches."""
        keep_mask = np.arange(len(self)) != index
        self._filter_text(keep_mask, np.diff(self._offsets.used) * keep_mask)
        self._hashes.data[index] = index
        self._slots.rebuild_index(self._hashes.used)

    def _filter_text(self, keep_mask: NDArray[np.bool_], new_lengths: Array) -> None:
        self._text.replace_data(self._text.used[np.repeat(keep_mask, np.diff(self._offsets.used))])
        self._offsets.replace_data(compute_offsets(new_lengths))

    def _get_all_ids(self) -> pa.LargeStringArray:
        offsets, text = pa.py_buffer(self._offsets.used), pa.py_buffer(self._text.used)
        return pa.LargeStringArray.from_buffers(len(self), offsets, text)

    def _resolve_indices(self, ids: Strings, insert_missing: bool) -> NDArray[np.int32]:
        if ids.type != pa.large_string():
            ids = ids.cast(pa.large_string())
        if isinstance(ids, pa.ChunkedArray):
            ids = ids.combine_chunks()
        indices = np.full(len(ids), -1, np.int32)
        if ids.null_count:
            is_valid = ids.is_valid().to_numpy(zero_copy_only=False)
            indices[is_valid] = self._resolve_indices(ids.drop_null(), insert_missing)
        elif len(ids):
            offsets, text = _get_string_buffers(ids)
            if insert_missing:
                self._reserve_capacity(len(ids), int(offsets[-1] - offsets[0]))
            buffers = (self._text.data, self._offsets.data, self._hashes.data, self._slots.data)
            hashes = np.empty(len(ids), np.uint64)
            id_count = _probe_ids(
                text, offsets, hashes, *buffers, len(self), insert_missing, indices
            )
            self._hashes.size, self._offsets.size = id_count, id_count + 1
            self._text.size = int(self._offsets.data[id_count])
        return indices

    def _reserve_capacity(self, id_count: int, byte_count: int) -> None:
        self._text.reserve_capacity(byte_count)
        self._offsets.reserve_capacity(id_count)
        self._hashes.reserve_capacity(id_count)
        if not self._slots.has_capacity(len(self) + id_count):
            self._slots.rebuild_index(self._hashes.used, id_count)


def hash_strings(strings: Strings) -> NDArray[np.uint64]:
    """Return the hashes that `IdIndex.get_hashes` gives. That of a null is unspecified."""
    strings = strings.cast(pa.large_string())
    if isinstance(strings, pa.ChunkedArray):
        strings = strings.combine_chunks()
    hashes = np.empty(len(strings), np.uint64)
    if len(strings):
        offsets, text = _get_string_buffers(strings)
        _fill_hashes(text, offsets, hashes)
    return hashes


def hash_texts(texts: Sequence[str]) -> NDArray[np.uint64]:
    """Return the same hashes as `hash_strings`, faster for a few strings."""
    encoded = [text.encode() for text in texts]
    offsets = np.array([0, *accumulate(map(len, encoded))], np.int64)
    offsets.flags.writeable = False
    hashes = np.empty(len(texts), np.uint64)
    _fill_hashes(np.frombuffer(b"".join(encoded), np.uint8), offsets, hashes)
    return hashes


def _get_string_buffers(strings: pa.LargeStringArray) -> tuple[Array, Array]:
    _, offset_buffer, text_buffer = strings.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(strings) + 1, 8 * strings.offset)
    text = np.frombuffer(text_buffer or b"", np.uint8)
    # Always read-only, or numba would compile a second signature for mutable buffers.
    offsets.flags.writeable = text.flags.writeable = False
    return offsets, text


@inline_kernel
def _hash_bytes(text: Array, start: int, end: int) -> np.uint64:
    """Return the FNV-1a hash of `text[start:end]`, mixed so that its low bits can select a slot."""
    bits = np.uint64(0xCBF29CE484222325)
    for offset in range(start, end):
        bits = (bits ^ np.uint64(text[np.uint64(offset)])) * np.uint64(0x100000001B3)
    return np.uint64(mix_bits(bits))


@kernel
def _fill_hashes(text: Array, offsets: Array, hashes: Array) -> None:
    for row in range(len(hashes)):
        hashes[row] = _hash_bytes(text, offsets[row], offsets[row + 1])


@inline_kernel
def _are_bytes_equal(
    left: Array, left_start: int, right: Array, right_start: int, length: int
) -> bool:
    differences = 0
    for offset in range(length):
        differences |= left[np.uint64(left_start + offset)] ^ right[np.uint64(right_start + offset)]
    return differences == 0


@kernel
def _probe_ids(
    text: Array,
    offsets: Array,
    hashes: Array,
    stored_text: Array,
    stored_offsets: Array,
    stored_hashes: Array,
    slots: Array,
    id_count: int,
    insert_missing: bool,
    indices: Array,
) -> int:
    """Look up the ids in `text` by linear probing, fill `indices`, and return the new `id_count`.

    `hashes` is scratch space with one element per id in `text`.
    """
    slot_mask, last_row = len(slots) - 1, len(indices) - 1
    _fill_hashes(text, offsets, hashes)
    for row in range(len(indices)):
        prefetch(slots, np.int64(hashes[min(row + 2 * _PREFETCH_DISTANCE, last_row)]) & slot_mask)
        prefetch_slot = np.int64(hashes[min(row + _PREFETCH_DISTANCE, last_row)]) & slot_mask
        prefetch_index = slots[prefetch_slot]
        prefetch(stored_hashes, prefetch_index)
        prefetch(stored_offsets, prefetch_index)
        start, length, id_hash = offsets[row], offsets[row + 1] - offsets[row], hashes[row]
        slot = np.int64(id_hash) & slot_mask
        while slots[slot] >= 0:
            index = slots[slot]
            if (
                stored_hashes[index] == id_hash
                and stored_offsets[index + 1] - stored_offsets[index] == length
                and _are_bytes_equal(text, start, stored_text, stored_offsets[index], length)
            ):
                break
            slot = (slot + 1) & slot_mask
        if slots[slot] < 0 and insert_missing:
            end = stored_offsets[id_count]
            for offset in range(length):
                stored_text[np.uint64(end + offset)] = text[np.uint64(start + offset)]
            stored_offsets[id_count + 1] = end + length
            stored_hashes[id_count] = id_hash
            slots[slot] = id_count
            id_count += 1
        indices[row] = slots[slot]
    return id_count
