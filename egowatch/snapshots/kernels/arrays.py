"""A resizable array that kernels write into."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]

MIN_CAPACITY = 64
_MAX_RETAINED_CAPACITY = 4096


class GrowableArray:
    """An array that grows at its end. Kernels write to `data`, of which `size` rows are in use."""

    def __init__(self, dtype: DTypeLike) -> None:
        self.data: Array = np.zeros(MIN_CAPACITY, dtype)
        self.size = 0

    @property
    def used(self) -> Array:
        return self.data[: self.size]

    def reserve_capacity(self, extra_count: int) -> None:
        required = self.size + extra_count
        if required <= len(self.data):
            return
        capacity = required + required // 8 + MIN_CAPACITY
        if capacity < 2 * len(self.data):
            # `resize` remaps pages, so two copies never coexist. It fails while a view exists.
            with suppress(ValueError):
                self.data.resize(capacity)
                return
        grown = np.zeros(capacity, self.data.dtype)  # pages are allocated at their first write
        grown.view(np.uint8)[: self.data.nbytes] = self.data.view(np.uint8)
        self.data = grown

    def grow_by(self, count: int) -> None:
        self.reserve_capacity(count)
        self.size += count

    def extend(self, values: Array) -> None:
        self.grow_by(len(values))
        self.data[self.size - len(values) : self.size] = values

    def drop_first(self, count: int) -> None:
        """Remove the first `count` rows. A large array also releases their memory."""
        remaining = self.data[count : self.size]
        if len(self.data) > _MAX_RETAINED_CAPACITY:
            self.replace_data(remaining)
        else:
            self.data[: len(remaining)], self.size = remaining, len(remaining)

    def replace_data(self, values: Array) -> None:
        self.data = np.require(values, self.data.dtype, ["C", "O", "W"])
        self.size = len(values)
