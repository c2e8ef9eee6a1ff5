"""A replay's output directory: creating or resuming its store, and exporting its results."""

import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
from filelock import FileLock, Timeout

from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import DIRECTORIES
from egowatch.snapshots.store.identity import MARKER_FILE, SQLITE_FILE
from egowatch.snapshots.store.repositories.rejects import iterate_rejects
from egowatch.snapshots.store.repositories.spans import get_last_span
from egowatch.snapshots.store.storage import STAGING_DIRECTORY
from egowatch.snapshots.store.writer_lock import LOCK_FILE, StoreInUseError
from egowatch.stream.alerting.reader import iterate_alert_pages

REPLAY = "replay"
"""The metadata key of a replay's request, and of whether it has finished."""

ALERTS_FILE = "alerts.jsonl"
REJECTS_FILE = "rejects.jsonl"
_EXPORTED_FILES = (ALERTS_FILE, REJECTS_FILE, "report.json", "report.html")


def open_run(directory: Path, request: dict[str, Any], overwrite: bool) -> Store:
    """Return a new store, or that of an interrupted replay with an equal `request`."""
    # The round trip gives the types that a stored record is read back with.
    record = msgspec.json.decode(msgspec.json.encode({"request": request, "finished": False}))
    try:
        if (directory / MARKER_FILE).exists():
            if not overwrite and (store := _resume_run(directory, record)):
                return store
            _delete_run(directory)
        elif not overwrite:
            for name in _EXPORTED_FILES:
                if (directory / name).exists():
                    raise EgowatchError(
                        f"{directory} already has {name}: add --overwrite to replace it"
                    )
        directory.mkdir(parents=True, exist_ok=True)
        store = Store(directory, create=True)
        store.acquire_exclusive_lease()
    except OSError as error:
        cause = "it is a file" if directory.is_file() else error
        raise EgowatchError(f"cannot write the run into {directory}: {cause}") from error
    with store.commit() as commit:
        commit.set_metadata(REPLAY, record)
    return store


def check_source(directory: Path, source_files: Iterable[Path]) -> None:
    """Reject source files that starting a run in `directory` would delete."""
    reserved = [(directory / name).resolve() for name in (*_EXPORTED_FILES, *DIRECTORIES)]
    for file in source_files:
        if any(file.resolve().is_relative_to(path) for path in reserved):
            raise EgowatchError(f"a run in {directory} would replace {file}: use a different --out")


def mark_finished(store: Store) -> None:
    with store.commit() as commit:
        commit.set_metadata(REPLAY, commit.get_metadata(REPLAY) | {"finished": True})


def export_results(store: Store, directory: Path) -> None:
    alerts = (alert.payload for page in iterate_alert_pages(store) for alert in page)
    _write_lines(directory / ALERTS_FILE, alerts)
    _write_lines(directory / REJECTS_FILE, (reject.payload for reject in iterate_rejects(store)))


def _resume_run(directory: Path, record: dict[str, Any]) -> Store | None:
    """Return None for a store with no results, such as one that failed while reading its source."""
    with ExitStack() as cleanup:
        store = cleanup.enter_context(Store(directory))
        stored = store.get_metadata(REPLAY)
        if stored == record:
            store.acquire_exclusive_lease()
            cleanup.pop_all()
            return store
        if stored is None:
            is_empty, description = not store.get_metadata("settings"), "a live service's store"
        elif stored["finished"]:
            is_empty, description = False, "a finished run"
        else:
            is_empty = get_last_span(store) is None
            description = "an interrupted run of other files or settings"
        if is_empty:
            return None
    raise EgowatchError(f"{directory} contains {description}: add --overwrite to replace it")


def _delete_run(directory: Path) -> None:
    """Delete egowatch's files and no others, without opening the store, which may be corrupt.

    The marker file is deleted last, so that an interrupted call can be repeated.
    """
    catalogue = directory / SQLITE_FILE
    if not catalogue.exists():
        raise EgowatchError(f"{directory} has no {SQLITE_FILE}, so other hosts may be using it")
    try:
        with FileLock(directory / LOCK_FILE, blocking=False):
            for name in (*_EXPORTED_FILES, f"{SQLITE_FILE}-wal", f"{SQLITE_FILE}-shm"):
                (directory / name).unlink(missing_ok=True)
            # Replaced rather than truncated, since a console may have the old file open.
            (empty_file := catalogue.with_suffix(".partial")).write_bytes(b"")
            empty_file.replace(catalogue)
            for name in (STAGING_DIRECTORY, *DIRECTORIES):
                if (directory / name).exists():
                    shutil.rmtree(directory / name)
            (directory / MARKER_FILE).unlink()
    except Timeout as error:
        raise StoreInUseError(directory) from error


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    temporary_path = path.with_suffix(".partial")
    with temporary_path.open("w", encoding="utf-8", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)
    temporary_path.replace(path)
