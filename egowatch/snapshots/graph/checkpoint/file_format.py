"""Writes and reads checkpoint files.

A file consists of `_MAGIC_PREFIX`, the format version as one ASCII digit, a sequence of blocks, and
the CRC-32 of the blocks' contents. Each block starts with its length in 8 bytes. The first block is
a JSON header, and each other block is the memory of one array.

Since version 2, the header lists each array's stored key and layout. In version 1, it is only the
`GraphMetadata`.
"""

import zlib
from collections.abc import Mapping
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
from msgspec import Struct, field

from egowatch.errors import CorruptFileError, InfrastructureError
from egowatch.snapshots.features.fields import FieldRegistry
from egowatch.snapshots.graph.checkpoint.layout import ArrayLayout, copy_block, describe_layout
from egowatch.snapshots.graph.checkpoint.stored_names import STORED_FIELD_NAMES
from egowatch.snapshots.graph.checkpoint.version_1 import VERSION_1_LAYOUTS
from egowatch.snapshots.kernels.arrays import GrowableArray

FORMAT_VERSION = 3

_MAGIC_PREFIX = b"egowatch graph "
_MAGIC_SIZE = len(_MAGIC_PREFIX) + 1
_LENGTH_SIZE = 8
_CHECKSUM_SIZE = 4


class GraphMetadata(Struct):
    """The state of a graph that is not in an array. Each `name=` is a stored key."""

    slice_width: int = field(name="slice_width")
    retention: int | None = field(name="retention")
    earliest_slice: int = field(name="earliest_slice")
    latest_slice: int = field(name="latest_slice")
    expired_edge_count: int = field(name="expired")
    node_registry: FieldRegistry = field(name="node_fields")
    edge_registry: FieldRegistry = field(name="edge_fields")
    entity_kinds: tuple[str, ...] = field(name="entity_kinds", default=())
    has_links: bool = field(name="has_links", default=False)


class _Header(Struct):
    metadata: GraphMetadata = field(name="graph")
    layouts: tuple[ArrayLayout, ...] = field(name="arrays")  # in the order of the blocks


class StoredArray(NamedTuple):
    layout: ArrayLayout
    block: memoryview


def write_checkpoint(
    file: BinaryIO, metadata: GraphMetadata, arrays: Mapping[str, GrowableArray]
) -> None:
    """Write `metadata`, and each of `arrays` under its key."""
    layouts = tuple(_get_layout(key, array.data.dtype) for key, array in arrays.items())
    header_block = memoryview(msgspec.json.encode(_Header(metadata, layouts)))
    array_blocks = [array.used.view(np.uint8).data for array in arrays.values()]
    checksum = 0
    file.write(b"%s%d" % (_MAGIC_PREFIX, FORMAT_VERSION))
    for block in [header_block, *array_blocks]:
        file.write(len(block).to_bytes(_LENGTH_SIZE, "little"))
        file.write(block)
        checksum = zlib.crc32(block, checksum)
    file.write(checksum.to_bytes(_CHECKSUM_SIZE, "little"))


def read_checkpoint(data: bytes | memoryview) -> tuple[GraphMetadata, dict[str, StoredArray]]:
    """Return the metadata, and the arrays by key as views of `data`.

    Kernels do not check bounds, so corruption must be detected here.
    """
    view = memoryview(data).cast("B")
    version = _read_format_version(view)
    header_block, *array_blocks = _split_blocks(view[_MAGIC_SIZE:])
    try:
        if version == 1:
            metadata = msgspec.json.decode(header_block, type=GraphMetadata)
            header = _Header(metadata, VERSION_1_LAYOUTS)
        else:
            header = msgspec.json.decode(header_block, type=_Header)
    except msgspec.DecodeError as error:
        raise _build_corruption_error(f"its header is invalid: {error}") from error
    if len(array_blocks) != len(header.layouts):
        raise _build_corruption_error(
            f"it has {len(array_blocks)} arrays; expected {len(header.layouts)}"
        )
    return header.metadata, {
        layout.key: StoredArray(layout, block)
        for layout, block in zip(header.layouts, array_blocks, strict=True)
    }


def restore_arrays(
    arrays: Mapping[str, GrowableArray], stored_arrays: Mapping[str, StoredArray]
) -> None:
    """Replace the contents of each of `arrays` with a copy of the stored array with its key."""
    if mismatched_keys := arrays.keys() ^ stored_arrays.keys():
        raise _build_corruption_error(f"arrays {sorted(mismatched_keys)} are missing or unknown")
    for key, array in arrays.items():
        (stored_layout, block), dtype = stored_arrays[key], array.data.dtype
        try:
            array.replace_data(copy_block(block, stored_layout, dtype, _get_layout(key, dtype)))
        except (TypeError, ValueError) as error:
            raise _build_corruption_error(f"array {key!r} is invalid: {error}") from error


@cache
def _get_layout(key: str, dtype: np.dtype[Any]) -> ArrayLayout:
    return describe_layout(key, dtype, STORED_FIELD_NAMES.get(key, {}))


def _read_format_version(view: memoryview) -> int:
    magic = bytes(view[:_MAGIC_SIZE])
    prefix, digit = magic[:-1], magic[-1:]
    if prefix != _MAGIC_PREFIX or not b"1" <= digit <= b"9":
        raise _build_corruption_error(
            f"it does not start with {_MAGIC_PREFIX.decode()!r} and a format version"
        )
    version = int(digit)
    if version > FORMAT_VERSION:
        raise InfrastructureError(
            f"the graph checkpoint has format version {version}, but this egowatch reads "
            f"versions up to {FORMAT_VERSION}: upgrade egowatch"
        )
    return version


def _split_blocks(body: memoryview) -> list[memoryview]:
    """Return the blocks in `body`, the file without its magic, after verifying the checksum."""
    blocks: list[memoryview] = []
    checksum, remaining = 0, body[:-_CHECKSUM_SIZE]
    while remaining or not blocks:
        end = _LENGTH_SIZE + int.from_bytes(remaining[:_LENGTH_SIZE], "little")
        if end > len(remaining):
            raise _build_corruption_error(
                f"block {len(blocks)} needs {end} bytes, but {len(remaining)} remain"
            )
        blocks.append(remaining[_LENGTH_SIZE:end])
        checksum, remaining = zlib.crc32(blocks[-1], checksum), remaining[end:]
    stored_checksum = int.from_bytes(body[-_CHECKSUM_SIZE:], "little")
    if checksum != stored_checksum:
        raise _build_corruption_error(
            f"its checksum is {checksum:08x}; expected {stored_checksum:08x}"
        )
    return blocks


def _build_corruption_error(cause: str) -> CorruptFileError:
    return CorruptFileError(f"the graph checkpoint is damaged ({cause})")
