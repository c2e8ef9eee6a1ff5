"""Hash functions that give the same value on every machine, and a hash table for kernels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.kernels.arrays import MIN_CAPACITY, Array, GrowableArray
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel


class HashIndex(GrowableArray):
    """An open-addressing table of row indices, -1 where empty. The caller stores the keys."""

    def __init__(self) -> None:
        super().__init__(np.int32)
        self.rebuild_index(np.empty(0, np.uint64))

    def has_capacity(self, row_count: int) -> bool:
        return 2 * row_count <= self.size

    def rebuild_index(self, hashes: NDArray[np.uint64], extra_count: int = 0) -> None:
        """Index rows by `hashes`. Among rows with equal keys, a probe finds the last row first."""
        slot_count = MIN_CAPACITY << (2 * (len(hashes) + extra_count) // MIN_CAPACITY).bit_length()
        self.replace_data(np.full(slot_count, -1, np.int32))
        if len(hashes):
            _insert_rows(self.data, np.ascontiguousarray(hashes))


@kernel
def _insert_rows(slots: Array, hashes: Array) -> None:
    mask = len(slots) - 1
    for row in range(len(hashes) - 1, -1, -1):
        slot = np.int64(hashes[row]) & mask
        while slots[slot] >= 0:
            slot = (slot + 1) & mask
        slots[slot] = row


@inline_kernel
def mix_bits(bits: Any) -> Any:
    """SplitMix64's finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


@inline_kernel
def hash_pair(first: Any, second: Any) -> Any:
    return mix_bits(np.uint64(first) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(second))


def hash_pairs(first: Array, second: Array) -> NDArray[np.uint64]:
    hashes = np.empty(len(first), np.uint64)
    _fill_pair_hashes(first.astype(np.int64), second.astype(np.int64), hashes)
    return hashes


@kernel
def _fill_pair_hashes(first: Array, second: Array, hashes: Array) -> None:
    for row in range(len(hashes)):
        hashes[row] = hash_pair(first[row], second[row])
