"""Reopens the console's store after `replay --overwrite` has replaced it."""

import threading

from egowatch.errors import UnavailableError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.identity import MARKER_FILE, SQLITE_FILE


class StoreFollower:
    def __init__(self, store: Store) -> None:
        self.store = self._initial_store = store
        self._lock = threading.Lock()
        directory = store.storage.directory
        # A replay overwrites only a local store with a SQLite catalogue.
        self._directory = directory if directory and (directory / SQLITE_FILE).exists() else None

    def refresh_store(self) -> Store:
        """Return the store that is in the directory now."""
        if not self._directory:
            return self.store
        with self._lock:
            try:
                marker = (self._directory / MARKER_FILE).read_bytes()
            except FileNotFoundError as error:
                raise UnavailableError(
                    f"the store at {self._directory} has been deleted, or a replay is replacing it"
                ) from error
            if self.store.id.encode() not in marker:
                replaced_store, self.store = self.store, Store(self._directory)
                replaced_store.close()
            return self.store

    def close(self) -> None:
        """Close a reopened store. The initial one belongs to the caller."""
        if self.store is not self._initial_store:
            self.store.close()
