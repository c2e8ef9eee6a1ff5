"""Recently written or read tables, so that a stage need not decode its predecessor's files."""

import threading
from collections import OrderedDict
from collections.abc import Iterable

import pyarrow as pa

_MAX_BYTES = 128 << 20
_MAX_TABLES = 256


class TableCache:
    """A thread-safe mapping from path to table, which evicts the oldest entries first."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, tuple[pa.Table, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get_table(self, path: str) -> pa.Table | None:
        with self._lock:
            entry = self._entries.get(path)
        return entry[0] if entry else None

    def add_table(self, path: str, table: pa.Table) -> None:
        with self._lock:
            self._entries[path] = table, table.get_total_buffer_size()
            cached_bytes = sum(size_bytes for _, size_bytes in self._entries.values())
            while cached_bytes > _MAX_BYTES or len(self._entries) > _MAX_TABLES:
                _, (_, size_bytes) = self._entries.popitem(last=False)
                cached_bytes -= size_bytes

    def evict_paths(self, paths: Iterable[str]) -> None:
        with self._lock:
            for path in paths:
                self._entries.pop(path, None)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
