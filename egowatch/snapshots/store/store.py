"""The store: immutable files, and a catalogue that commits them atomically.

Every change follows the same order, so a crash at any point loses and repeats nothing:

1. `Store.files` writes and syncs each file in the staging directory.
2. `Store.commit` takes the catalogue's write lock and checks the caller's leases.
3. `Commit.add_files` moves the files to their paths and records them, and the repositories record
   the progress that the files represent.
4. The transaction commits. The files that it removed are deleted.
5. After a crash, `Store.delete_orphan_files` deletes the files that the catalogue does not list.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, Self

import sqlalchemy as sa

from egowatch.config.settings import Options, Settings
from egowatch.errors import EgowatchError
from egowatch.snapshots.store import identity
from egowatch.snapshots.store.catalogue.database import Database
from egowatch.snapshots.store.catalogue.tables import FORMAT_VERSION
from egowatch.snapshots.store.catalogue.transaction import Reader
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.data_files import DIRECTORIES
from egowatch.snapshots.store.files import StoreFiles
from egowatch.snapshots.store.repositories import counters, data_files, leases, metadata, settings
from egowatch.snapshots.store.repositories.heartbeat import get_live_heartbeat
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.storage import STAGING_DIRECTORY, FileStorage
from egowatch.snapshots.store.writer_lock import StoreInUseError, WriterLock

_STORE_LEASE = "the store"
_SHARED_EPOCH_KEY = "shared_epoch"
_STAGING_TIMEOUT_SECONDS = 3600


class Store(Reader):
    """Thread-safe. Each process opens its own. Opening a store of an older format migrates it."""

    def __init__(
        self, location: str | Path, catalogue: str | None = None, *, create: bool = False
    ) -> None:
        self.storage = FileStorage(location)
        self.leases: list[Lease] = []
        has_marker = self.storage.has_path(identity.MARKER_FILE)
        if not (has_marker or create):
            raise EgowatchError(f"there is no store at {self.storage.location}")
        if not has_marker:
            identity.check_location_unused(self.storage)
        self.database = Database(
            catalogue or identity.prepare_sqlite_path(self.storage, has_marker)
        )
        self.files = StoreFiles(self.storage, self.database)
        self._writer_lock = WriterLock(self.storage)
        try:
            if not has_marker:
                for creation_step in (identity.create_catalogue, identity.write_marker):
                    with self.commit() as commit:
                        creation_step(commit, self.storage)
            self.id, format_version = identity.check_identity(self.storage, self)
            if format_version < FORMAT_VERSION:
                self._migrate_catalogue()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.database.close()
        self.files.cache.clear()
        self._writer_lock.release()

    def open_connection(self) -> AbstractContextManager[sa.Connection]:
        return self.database.open_connection()

    @contextmanager
    def commit(self, *held_leases: Lease) -> Iterator[Commit]:
        """Raises `FencedError` if one of `held_leases`, or the store's lease, has been lost."""
        with self.database.begin_transaction() as connection:
            commit = Commit(connection, self.database.insert_factory, self.storage)
            leases.check_leases(commit, [*self.leases, *held_leases])
            yield commit
        self.storage.delete_files(commit.obsolete_paths)
        self.files.cache.evict_paths(commit.obsolete_paths)

    def get_metadata(self, key: str) -> Any:
        return metadata.get_value(self, key)

    def get_counters(self) -> dict[str, float]:
        return counters.get_counters(self)

    def get_settings(self, options: Options | None = None) -> Settings:
        """Return the stored settings, overridden by `options`."""
        return settings.read_settings(self, options or {})

    def save_settings(self, new_settings: Settings) -> None:
        with self.commit() as commit:
            settings.write_settings(commit, new_settings)

    def acquire_exclusive_lease(self) -> None:
        """Become the only writer. Fails if this host has another, and fences all other writers."""
        self.database.register_exclusive_writer()
        with self.commit() as commit:
            self._writer_lock.acquire()
            self.leases = [leases.acquire_lease(commit, _STORE_LEASE)]
        self.delete_orphan_files(is_only_writer=True)

    def acquire_shared_lease(self) -> None:
        """Become one of several writers, which share a lease until an exclusive writer starts.

        Fails while an exclusive writer is running. One that has lost its connection is fenced.
        """
        with self.commit() as commit:
            self._check_no_exclusive_writer(commit)
            lease = leases.get_lease(commit, _STORE_LEASE)
            if not _has_shared_lease(commit):
                lease = leases.acquire_lease(commit, _STORE_LEASE)
                commit.set_metadata(_SHARED_EPOCH_KEY, lease.epoch)
        self.leases = [lease]

    def acquire_lease(self, name: str) -> Lease:
        with self.commit() as commit:
            return leases.acquire_lease(commit, name)

    def check_leases(self, *held_leases: Lease) -> None:
        """Raise `FencedError` as `commit` would, without waiting for the write lock."""
        leases.check_leases(self, [*self.leases, *held_leases])

    def delete_orphan_files(self, *held_leases: Lease, is_only_writer: bool = False) -> None:
        """Must not run concurrently with a write of checkpoints, which are not staged on S3."""
        # Listed before the lock is taken, so the commit that published any of these has ended.
        published = [path for name in DIRECTORIES for path in self.storage.list_directory(name)]
        min_age_seconds = None if is_only_writer else _STAGING_TIMEOUT_SECONDS
        staged = self.storage.list_directory(STAGING_DIRECTORY, min_age_seconds=min_age_seconds)
        with self.commit(*held_leases) as commit:
            recorded = data_files.list_all_paths(commit)
            commit.obsolete_paths += [path for path in published if path not in recorded] + staged

    def _check_no_exclusive_writer(self, commit: Commit) -> None:
        if self.database.has_exclusive_writer(commit.connection):
            raise StoreInUseError(self.storage.location)
        self._writer_lock.acquire()
        self._writer_lock.release()

    def _migrate_catalogue(self) -> None:
        """Run every pending migration in one transaction, so an interrupted run changes nothing."""
        from egowatch.snapshots.store.migrations import run_migrations
        from egowatch.snapshots.store.migrations.event_scores import convert_event_scores

        with self.commit() as commit:
            # Another process may have migrated the store while this one waited for the lock.
            format_version = identity.check_identity(self.storage, commit).format_version
            if format_version == FORMAT_VERSION:
                return
            try:
                self._check_no_exclusive_writer(commit)
                # A cluster's workers hold no lock, so only their heartbeat shows that they run.
                if _has_shared_lease(commit) and get_live_heartbeat(commit):
                    raise StoreInUseError(self.storage.location)
            except StoreInUseError as error:
                raise EgowatchError(
                    f"{error}: stop it, so that the store can be migrated from format version "
                    f"{format_version} to {FORMAT_VERSION}"
                ) from error
            run_migrations(commit.connection, format_version)
            if format_version < 3:
                convert_event_scores(commit, self.storage)
            # Fences any writer of the older release that was only paused or disconnected.
            leases.acquire_lease(commit, _STORE_LEASE)
            identity.write_identity(commit, identity.Identity(self.id, FORMAT_VERSION))


def _has_shared_lease(commit: Commit) -> bool:
    epoch = leases.get_lease(commit, _STORE_LEASE).epoch
    return bool(commit.get_metadata(_SHARED_EPOCH_KEY) == epoch)
