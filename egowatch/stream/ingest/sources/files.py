"""Lists and opens input files: uncompressed, gzipped or in a zip archive."""

import gzip
import io
import lzma
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, AnyStr

import pyarrow as pa

from egowatch.errors import EgowatchError
from egowatch.stream.ingest.decoding import limits
from egowatch.stream.ingest.decoding.limits import InvalidRecordError

BLOCK_BYTES = 8 * limits.MIB
"""The size of one read from a text format."""

BATCH_ROWS = 1 << 17
"""The maximum row count of one read from a binary format."""

_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    OverflowError,
    NotImplementedError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    pa.ArrowException,
)
_DATA_SET_DIRECTORIES = ("raw", "elliptic_bitcoin_dataset", "dgraphfin")


@dataclass(frozen=True)
class InputFile:
    path: Path
    zip_member: str | None = None
    """The file's name inside `path`, if `path` is a zip archive."""

    def __str__(self) -> str:
        return f"{self.path}/{self.zip_member}" if self.zip_member else str(self.path)

    @property
    def base_name(self) -> PurePosixPath:
        """The last path component, in lower case and without a `.gz` suffix."""
        return PurePosixPath(PurePosixPath(str(self)).name.lower().removesuffix(".gz"))

    @property
    def is_compressed(self) -> bool:
        return bool(self.zip_member) or self._is_gzip

    @property
    def _is_gzip(self) -> bool:
        return str(self).lower().endswith(".gz")

    @contextmanager
    def open_stream(self) -> Iterator[IO[bytes]]:
        """Yield the decompressed bytes. Read errors become an `EgowatchError` naming the file."""
        with _translate_read_errors(self), ExitStack() as stack:
            stream: Any = stack.enter_context(self.path.open("rb"))
            if self.zip_member:
                archive = zipfile.ZipFile(stream)
                stream = stack.enter_context(open_zip_member(archive, self.zip_member))
            if self._is_gzip:
                stream = io.BufferedReader(_BoundedGzipReader(stream, self.path.stat().st_size))
            yield stream

    @contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """Like `open_stream`, but decompress to a temporary file to allow random access."""
        with self.open_stream() as stream:
            if not self.is_compressed:
                yield stream
                return
            with tempfile.TemporaryFile() as temporary_file:
                shutil.copyfileobj(stream, temporary_file, limits.MIB)
                yield temporary_file


def list_files(path: Path) -> list[InputFile]:
    """List the files in a directory or zip archive, or else `path` itself.

    Of a directory's subdirectories, only those in `_DATA_SET_DIRECTORIES` are searched.
    """
    if path.is_dir():
        entries = [entry for entry in sorted(path.iterdir()) if not is_hidden(entry.name)]
        return [
            file
            for entry in entries
            if entry.is_file() or entry.name.lower() in _DATA_SET_DIRECTORIES
            for file in list_files(entry)
        ]
    if path.suffix.lower() != ".zip":
        return [InputFile(path)]
    with _translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members = sorted(info.filename for info in archive.infolist() if not info.is_dir())
    return [InputFile(path, name) for name in members if not any(map(is_hidden, name.split("/")))]


def is_hidden(name: str) -> bool:
    """Return whether `name` is a metadata entry such as .DS_Store, __MACOSX or Spark's _SUCCESS."""
    return name.startswith((".", "_")) and name != "."


def open_zip_member(archive: zipfile.ZipFile, name: str) -> IO[bytes]:
    info = archive.getinfo(name)
    # Checking the declared size is enough: zipfile never returns more than `file_size` bytes.
    check_compression_ratio(info.file_size, info.compress_size)
    try:
        return archive.open(info)
    except RuntimeError as error:
        raise InvalidRecordError(
            f"the zip member {name!r} is encrypted, or its compression method is unsupported"
        ) from error


def check_compression_ratio(decompressed_size: int, compressed_size: int) -> None:
    if decompressed_size > max(
        limits.MAX_DECOMPRESSED_BYTES, limits.MAX_COMPRESSION_RATIO * compressed_size
    ):
        raise InvalidRecordError(
            f"its compression ratio exceeds the limit of {limits.MAX_COMPRESSION_RATIO}:"
            f" {compressed_size:,} bytes decompress to {decompressed_size:,}"
        )


def read_line_blocks(stream: IO[AnyStr], newline: AnyStr, block_size: int) -> Iterator[AnyStr]:
    """Yield blocks of about `block_size` that end in `newline`.

    A line far above the record size limit is truncated, to a length that still exceeds the limit.
    """
    while block := stream.read(block_size):
        if not block.endswith(newline):
            block += (remainder := stream.readline(limits.MAX_RECORD_BYTES + 1))
            if not remainder.endswith(newline):
                block += newline
            while remainder and not remainder.endswith(newline):
                remainder = stream.readline(block_size)
        yield block


@contextmanager
def _translate_read_errors(file: InputFile | Path) -> Iterator[None]:
    try:
        yield
    except (InvalidRecordError, *_READ_ERRORS) as error:
        raise EgowatchError(f"cannot read {file}: {error}") from error


class _BoundedGzipReader(io.RawIOBase):
    """Decompresses a gzip stream, and checks the compression ratio after every read."""

    def __init__(self, compressed_stream: IO[bytes], compressed_size: int) -> None:
        self._stream = gzip.GzipFile(fileobj=compressed_stream)
        self._compressed_stream = compressed_stream
        self._compressed_size = compressed_size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        byte_count = self._stream.readinto(buffer)
        consumed_size = min(self._compressed_stream.tell(), self._compressed_size)
        check_compression_ratio(self._stream.tell(), consumed_size)
        return byte_count
