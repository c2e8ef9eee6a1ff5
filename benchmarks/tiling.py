"""Enlarges a stream by tiling: concatenating copies of it that have disjoint ids."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from egowatch.config.reading import ReadSettings
from egowatch.config.units import Duration
from egowatch.snapshots.events import (
    CONTEXT_PREFIX,
    NUMBER_PREFIX,
    TABLES,
    TEXT_PREFIX,
    TIME_TYPE,
    Events,
)
from egowatch.stream.ingest.sources import open_source

# Copies are offset by a multiple of this, so 1-, 7- and 14-day slices partition them identically.
_OFFSET_ALIGNMENT = Duration.parse("14d")
_ID_COLUMNS = ("src", "dst", "id", "event_id")
_FIELD_PREFIXES = (NUMBER_PREFIX, TEXT_PREFIX, CONTEXT_PREFIX)


def tile_stream(
    source_path: Path, output_directory: Path, copy_count: int = 10, sequential: bool = False
) -> Path:
    """Write copies of a stream: consecutive in time if `sequential`, and otherwise simultaneous."""
    events = Events.concat(open_source(source_path, ReadSettings()).read_batches())
    timestamps = np.concatenate([events[name]["ts"].cast(pa.int64()).to_numpy() for name in TABLES])
    aligned_duration = (int(np.ptp(timestamps)) // _OFFSET_ALIGNMENT + 1) * _OFFSET_ALIGNMENT
    period = aligned_duration if sequential else 0
    output_directory.mkdir(parents=True, exist_ok=True)
    for name in TABLES:
        if len(table := events[name]):
            copies = [_copy_table(table, index, index * period) for index in range(copy_count)]
            tiled_table = pa.concat_tables(copies).sort_by("ts")
            pq.write_table(tiled_table, output_directory / f"{name}.parquet")
    return output_directory


def _copy_table(table: pa.Table, copy_index: int, time_offset: int) -> pa.Table:
    """Suffix ids with `copy_index`, add `time_offset` to times, and restore the field names."""
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        if column.null_count == len(table) and name != "label":
            continue
        if name in _ID_COLUMNS:
            column = pc.binary_join_element_wise(column, str(copy_index), "-")
        elif column.type == TIME_TYPE:
            column = pc.add(column.cast(pa.int64()), time_offset).cast(TIME_TYPE)
        field_name = name.partition("_")[2] if name.startswith(_FIELD_PREFIXES) else name
        columns[field_name] = column
    return pa.table(columns)
