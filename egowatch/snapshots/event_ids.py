"""Identifies edge and node events by their content."""

import struct
import zlib
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.snapshots.events import EDGE_SCHEMA, ENTITY_PREFIX, EXTRA_PREFIXES, NODE_SCHEMA
from egowatch.snapshots.ids import hash_strings, hash_texts
from egowatch.snapshots.kernels.hashing import hash_pairs

_STANDARD_COLUMNS = frozenset([*EDGE_SCHEMA.names, *NODE_SCHEMA.names])


def compute_content_hashes(events: pa.Table) -> NDArray[np.uint64]:
    """Hash each event's non-null fields, so the result does not depend on the other rows.

    Columns that the pipeline adds, such as `slice`, are excluded.
    """
    hashes = np.zeros(len(events), np.uint64)
    for name, cells in zip(events.column_names, events.columns, strict=True):
        is_field = name in _STANDARD_COLUMNS or name.startswith((*EXTRA_PREFIXES, ENTITY_PREFIX))
        if is_field and cells.null_count < len(cells):
            name_hashes = np.full(len(cells), zlib.crc32(name.encode()))
            cell_hashes = hash_pairs(name_hashes, _convert_to_integers(cells))
            hashes += (
                cell_hashes * np.asarray(cells.is_valid()) if cells.null_count else cell_hashes
            )
    return hashes


def compute_content_hash(event: Mapping[str, str | float]) -> np.uint64:
    """As `compute_content_hashes`, for the non-null fields of one event. `ts` is an integer."""
    texts = [value for value in event.values() if isinstance(value, str)]
    text_hashes = iter(hash_texts(texts).view(np.int64).tolist())
    integers = [
        next(text_hashes)
        if isinstance(value, str)
        else value
        if name == "ts"
        else struct.unpack("q", struct.pack("d", value))[0]
        for name, value in event.items()
    ]
    name_hashes = np.array([zlib.crc32(name.encode()) for name in event])
    return np.uint64(hash_pairs(name_hashes, np.array(integers)).sum())


def compute_event_keys(events: pa.Table) -> NDArray[np.uint64]:
    """Return a distinct key per row: its content hash, plus the count of earlier identical rows."""
    hashes = compute_content_hashes(events)
    order = np.argsort(hashes, kind="stable")
    sorted_hashes, indices = hashes[order], np.arange(len(hashes))
    is_first = np.ones(len(hashes), np.bool_)
    is_first[1:] = sorted_hashes[1:] != sorted_hashes[:-1]
    hashes[order] += (indices - np.maximum.accumulate(indices * is_first)).astype(np.uint64)
    return hashes


def get_event_ids(events: pa.Table, keys: NDArray[np.uint64] | None = None) -> pa.StringArray:
    """Return each `event_id`, or if it is null, the event's key as 16 hexadecimal digits.

    Pass `keys` if `events` is a subset of the rows that they were computed for.
    """
    event_ids = events["event_id"].combine_chunks()
    if not event_ids.null_count:
        return event_ids
    keys = compute_event_keys(events) if keys is None else keys
    digits = np.frombuffer(keys.astype(">u8").tobytes().hex().encode(), "S16")
    return pc.coalesce(event_ids, pa.array(digits, pa.binary()).cast(pa.string()))


def _convert_to_integers(cells: pa.ChunkedArray) -> NDArray[np.int64]:
    if pa.types.is_string(cells.type):
        return hash_strings(cells).view(np.int64)
    if pa.types.is_timestamp(cells.type):
        return np.asarray(cells.cast(pa.int64()))
    return np.asarray(cells.cast(pa.float64())).view(np.int64)
