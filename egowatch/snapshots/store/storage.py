"""File operations on a local directory or on S3. A file is written once, then moved or deleted."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

import pyarrow as pa
from pyarrow import fs

from egowatch.errors import EgowatchError, FencedError, UnavailableError
from egowatch.snapshots.store.addresses import redact_address
from egowatch.snapshots.store.data_files import DIRECTORY_BY_KIND

STAGING_DIRECTORY = ".staging"


class FileStorage:
    """Paths are relative to the store's root. Messages show `location`: `address` may hold keys."""

    def __init__(self, location: str | Path) -> None:
        self.location = self.address = str(location)
        self.directory = None if "://" in self.location else Path(location).expanduser().resolve()
        if self.directory:
            self._filesystem = fs.LocalFileSystem(use_mmap=True)
            self._root = self.directory.as_posix()
        else:
            self.location = redact_address(self.address, "--store")
            self._filesystem, self._root = _open_bucket(self.address)

    def stage_file(self, path: str, write: Callable[[pa.NativeFile], object]) -> int:
        """Write and sync the staged copy of `path`, and return its size in bytes."""
        staged_path = self._get_staged_path(path)
        try:
            with self._translate_errors(path):
                self._create_parent(staged_path)
                full_path = self._get_full_path(staged_path)
                with self._filesystem.open_output_stream(full_path, compression=None) as file:
                    write(file)
                    size_bytes = int(file.tell())
                self._sync_path(staged_path)
        except UnavailableError:
            self.discard_staged([path])
            raise
        return size_bytes

    def publish_file(self, path: str) -> list[str]:
        """Move the staged copy to `path`. Return the paths to delete after the commit."""
        staged_path = self._get_staged_path(path)
        if staged_path == path:
            return []
        # On S3 a move is a copy plus two requests. Those can wait until the write lock is released.
        transfer = self._filesystem.move if self.directory else self._filesystem.copy_file
        try:
            with self._translate_errors(path):
                self._create_parent(path)
                transfer(self._get_full_path(staged_path), self._get_full_path(path))
                self._sync_path(str(PurePosixPath(path).parent))
        except FileNotFoundError as error:
            raise FencedError(f"{path} was deleted as an orphan before its commit") from error
        return [] if self.directory else [staged_path]

    def discard_staged(self, paths: Iterable[str]) -> None:
        self.delete_files(map(self._get_staged_path, paths))

    def read_buffer(self, path: str) -> pa.Buffer:
        full_path = self._get_full_path(path)
        with self._translate_errors(path), self._filesystem.open_input_file(full_path) as file:
            return file.read_buffer()

    def has_path(self, path: str) -> bool:
        with self._translate_errors(path):
            info = self._filesystem.get_file_info(self._get_full_path(path))
        return bool(info.type != fs.FileType.NotFound)

    def list_directory(self, directory: str, *, min_age_seconds: float | None = None) -> list[str]:
        selector = fs.FileSelector(self._get_full_path(directory), allow_not_found=True)
        with self._translate_errors(directory):
            entries = self._filesystem.get_file_info(selector)
        return [
            f"{directory}/{info.base_name}"
            for info in entries
            if info.is_file
            and (min_age_seconds is None or info.mtime_ns / 1e9 < time.time() - min_age_seconds)
        ]

    def delete_files(self, paths: Iterable[str]) -> None:
        for path in paths:
            # The catalogue no longer lists it, so a file that remains is deleted as an orphan.
            with suppress(OSError):
                self._filesystem.delete_file(self._get_full_path(path))

    def _get_staged_path(self, path: str) -> str:
        # Checkpoints on S3 are not staged: a copy is limited to 5 GB, and would outlast the
        # transaction's timeout. See `Store.delete_orphan_files`.
        if not self.directory and path.startswith(DIRECTORY_BY_KIND["checkpoints"]):
            return path
        return f"{STAGING_DIRECTORY}/{PurePosixPath(path).name}"

    def _get_full_path(self, path: str) -> str:
        return f"{self._root.rstrip('/')}/{path}"

    def _create_parent(self, path: str) -> None:
        if self.directory and not (parent := (self.directory / path).parent).exists():
            parent.mkdir(parents=True, exist_ok=True)
            self._sync_path(str(parent.parent))
            self._sync_path(".")

    def _sync_path(self, path: str) -> None:
        if self.directory and os.name == "posix":
            descriptor = os.open(self.directory / path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    @contextmanager
    def _translate_errors(self, path: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except (OSError, pa.ArrowInvalid) as error:
            raise UnavailableError(f"the store failed on {path}: {error}") from error


def _open_bucket(address: str) -> tuple[fs.FileSystem, str]:
    if not re.match(r"s3://([^@]*@)?[^@:/?]+([/?][^@]*)?$", address):
        raise EgowatchError("--store takes a directory, or s3://BUCKET/PREFIX")
    # With this option a small file takes one request instead of a multipart upload's three.
    uri = f"{address}{'&' if '?' in address else '?'}allow_delayed_open=true"
    try:
        filesystem, root = fs.FileSystem.from_uri(uri)
    except (OSError, ValueError) as error:
        # Arrow's message quotes an address that it cannot parse, credentials included.
        cause = "percent-encode its spaces and symbols" if "s3://" in str(error) else error
        raise EgowatchError(f"cannot open --store: {cause}") from None
    return filesystem, root
