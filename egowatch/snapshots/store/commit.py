"""One atomic change to a store's catalogue and files."""

from collections.abc import Iterable
from typing import Any

import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.transaction import InsertFactory, Transaction
from egowatch.snapshots.store.data_files import DataFile
from egowatch.snapshots.store.repositories import counters, data_files, metadata
from egowatch.snapshots.store.storage import FileStorage


class Commit(Transaction):
    """A transaction to pass to the repositories, with methods for the most common changes."""

    def __init__(
        self, connection: sa.Connection, insert_factory: InsertFactory, storage: FileStorage
    ) -> None:
        super().__init__(connection, insert_factory)
        self.obsolete_paths: list[str] = []
        self._storage = storage

    def get_metadata(self, key: str) -> Any:
        return metadata.get_value(self, key)

    def set_metadata(self, key: str, value: Any) -> None:
        metadata.set_value(self, key, value)

    def increment_counters(self, **increments: float) -> None:
        counters.increment_counters(self, increments)

    def add_files(self, files: Iterable[DataFile | None]) -> None:
        """Publish staged files under the write lock, which excludes the deletion of orphans."""
        for file in filter(None, files):
            self.obsolete_paths += self._storage.publish_file(file.path)
            data_files.insert_data_file(self, file)

    def remove_files(self, files: Iterable[DataFile]) -> None:
        """Remove files that are unchanged since they were listed. They are deleted after commit."""
        for file in files:
            data_files.delete_data_file(self, file)
            self.obsolete_paths.append(file.path)
