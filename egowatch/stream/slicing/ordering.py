"""The row order of snapshots. It depends only on the rows' content, not on their arrival."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.snapshots.events import TableName
from egowatch.snapshots.slices import get_slice_numbers, set_slice_numbers
from egowatch.snapshots.store.data_files import SCHEMAS

# Labels are ordered by `known_at`, so that the last one for an id and time is the effective one.
_LEADING_KEYS: dict[TableName, list[str]] = {
    "edges": ["slice", "ts", "src", "dst"],
    "nodes": ["slice", "ts", "id"],
    "labels": ["slice", "known_at", "ts", "id"],
}


def sort_by_content(name: TableName, table: pa.Table, open_slice: int) -> pa.Table:
    """Move late rows into `open_slice`, and sort by the leading keys and then by every column."""
    fixed_columns = SCHEMAS[name].names
    extra_columns = sorted(set(table.column_names) - set(fixed_columns))
    slices = np.maximum(get_slice_numbers(table), open_slice)
    table = set_slice_numbers(
        table.select([*fixed_columns, *extra_columns]), slices
    ).combine_chunks()
    keys = dict.fromkeys([*_LEADING_KEYS[name], *table.column_names])
    sort_keys = [(key, "ascending") for key in keys if table[key].null_count < len(table)]
    return table.take(pc.sort_indices(table, sort_keys)) if len(table) > 1 else table
