"""The file lock that marks a local store as having an exclusive writer on this host."""

from filelock import FileLock, Timeout

from egowatch.errors import EgowatchError
from egowatch.snapshots.store.storage import FileStorage

LOCK_FILE = "writer.lock"


class StoreInUseError(EgowatchError):
    def __init__(self, location: object) -> None:
        super().__init__(f"another egowatch process is using the store at {location}")


class WriterLock:
    """Acquire it inside a commit, so that probing the lock cannot make another `acquire` fail."""

    def __init__(self, storage: FileStorage) -> None:
        self._location = storage.location
        self._lock = storage.directory and FileLock(
            storage.directory / LOCK_FILE, thread_local=False
        )

    def acquire(self) -> None:
        try:
            if self._lock:
                self._lock.acquire(blocking=False)
        except Timeout as error:
            raise StoreInUseError(self._location) from error

    def release(self) -> None:
        if self._lock:
            self._lock.release(force=True)
