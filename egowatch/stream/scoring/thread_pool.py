"""Runs a stage's batches in parallel. The kernels, Arrow and torch all release the GIL."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import pyarrow as pa

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 4  # more would contend for the GIL between kernel calls


class ThreadPool:
    """One thread per core, limited by OMP_NUM_THREADS.

    The threads persist across spans, since each owns scratch arrays with an entry per node.
    """

    def __init__(self) -> None:
        self._thread_count = min(pa.cpu_count(), _MAX_THREADS)
        self._executor = ThreadPoolExecutor(self._thread_count, "scoring")

    def map(self, function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
        is_serial = min(self._thread_count, len(items)) < 2
        return map(function, items) if is_serial else self._executor.map(function, items)
