"""The schemas of the event tables, which sources decode into and snapshots store.

Edges and nodes have any number of extra columns: `num_NAME` (floats, null where missing),
`text_NAME` and `context_NAME`. The prefixes separate users' field names from the standard columns,
and allow a field to be a number in one message and text in another. A snapshot adds the column
`slice`: the slice in which the row took effect.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
import pyarrow as pa

TableName = Literal["edges", "nodes", "labels"]
TABLES: tuple[TableName, ...] = ("edges", "nodes", "labels")
ACTIVITY_TABLES: tuple[TableName, ...] = ("edges", "nodes")
"""The tables whose events make a node active in a slice, so that it is scored."""
ID_COLUMNS: dict[TableName, list[str]] = {
    "edges": ["src", "dst"],
    "nodes": ["id"],
    "labels": ["id"],
}

NUMBER_PREFIX = "num_"
TEXT_PREFIX = "text_"
CONTEXT_PREFIX = "context_"
"""The prefix of text that alerts show but that is never a feature, whatever its cardinality."""

ENTITY_PREFIX = "entity_"
"""The prefix of a column of node ids that --entity links to the event, beside its own ends.

A label on an edge has a copy of each of the edge's id columns, such as `entity_src`.
"""

EXTRA_PREFIXES = (NUMBER_PREFIX, TEXT_PREFIX, CONTEXT_PREFIX)

TIME_TYPE = pa.timestamp("us", "UTC")
_OPTIONAL_FIELDS = [("kind", pa.string()), ("event_id", pa.string())]

EDGE_SCHEMA = pa.schema(
    [("src", pa.string()), ("dst", pa.string()), ("ts", TIME_TYPE), *_OPTIONAL_FIELDS]
)
NODE_SCHEMA = pa.schema([("id", pa.string()), ("ts", TIME_TYPE), *_OPTIONAL_FIELDS])
# A label without `id` refers to an edge by `event_id`. Closing its slice sets `id` and `ts`.
LABEL_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("ts", TIME_TYPE),
        ("label", pa.int8()),
        ("known_at", TIME_TYPE),
        ("event_id", pa.string()),
    ]
)
REJECT_SCHEMA = pa.schema(
    [
        # Stored and published. The text is for people: no code may parse it.
        ("origin", pa.string()),
        ("reason", pa.string()),
        ("record", pa.string()),
        # In memory only. The index of the record's message among those that were decoded
        # together, or null if the record did not come from a message.
        ("message_index", pa.int64()),
        # In memory only. If an option could prevent the reject: a `FixableCause`, and the field
        # that it applies to. Otherwise null.
        ("fixable_cause", pa.string()),
        ("fixable_field", pa.string()),
    ]
)

_RARE_FIELDS_COLUMN = f"{CONTEXT_PREFIX}rare_fields"
_MIN_ROWS_PER_RARE_VALUE = 1000
_MAX_RARE_CELLS = 1 << 27  # 1 GiB of float64


def list_entity_columns(table_name: TableName, column_names: Iterable[str]) -> list[str]:
    """Return the columns that contain node ids: the table's own, then the others by name."""
    linked = sorted(name for name in column_names if name.startswith(ENTITY_PREFIX))
    return [*ID_COLUMNS[table_name], *linked]


def concat_tables(tables: Iterable[pa.Table]) -> pa.Table:
    """Concatenate `tables`, whose extra columns may differ."""
    table_list = list(tables)
    if rare_columns := _select_columns_to_pack(table_list):
        table_list = [_pack_rare_columns(table, rare_columns) for table in table_list]
    return pa.concat_tables(table_list, promote_options="permissive")


def _select_columns_to_pack(tables: list[pa.Table]) -> set[str]:
    """Return the rare extra columns if they would exceed `_MAX_RARE_CELLS`, and otherwise none.

    Each column takes memory in every row, so one record with many fields could exhaust memory.
    """
    row_count = sum(map(len, tables))
    if row_count * sum(table.num_columns for table in tables) <= _MAX_RARE_CELLS:
        return set()
    value_counts: Counter[str] = Counter()
    for table in tables:
        for name, cells in zip(table.column_names, table.columns, strict=True):
            if name.startswith(EXTRA_PREFIXES) and name != _RARE_FIELDS_COLUMN:
                value_counts[name] += len(cells) - cells.null_count
    rare_columns = {
        name
        for name, value_count in value_counts.items()
        if value_count * _MIN_ROWS_PER_RARE_VALUE <= row_count
    }
    return rare_columns if row_count * len(rare_columns) > _MAX_RARE_CELLS else set()


def _pack_rare_columns(table: pa.Table, rare_columns: set[str]) -> pa.Table:
    """Replace `rare_columns` in `table` with one context column of NAME=VALUE entries."""
    names = [
        name for name in table.column_names if name in rare_columns or name == _RARE_FIELDS_COLUMN
    ]
    if rare_columns.isdisjoint(names):
        return table
    entries_by_row: dict[int, list[str]] = {}
    for name in names:
        prefix = "" if name == _RARE_FIELDS_COLUMN else f"{name.partition('_')[2]}="
        row_indices = np.flatnonzero(table[name].is_valid()).tolist()
        for row_index, value in zip(row_indices, table[name].drop_null().to_pylist(), strict=True):
            entries_by_row.setdefault(row_index, []).append(f"{prefix}{value}")
    packed_values = np.full(len(table), None)
    packed_values[list(entries_by_row)] = [
        ", ".join(entries) for entries in entries_by_row.values()
    ]
    packed_names = set(names)
    narrow_table = table.select([name for name in table.column_names if name not in packed_names])
    return narrow_table.append_column(_RARE_FIELDS_COLUMN, pa.array(packed_values, pa.string()))


@dataclass(frozen=True)
class Events:
    """A batch of validated events and rejected records. Its length excludes the rejects."""

    edges: pa.Table = field(default_factory=EDGE_SCHEMA.empty_table)
    nodes: pa.Table = field(default_factory=NODE_SCHEMA.empty_table)
    labels: pa.Table = field(default_factory=LABEL_SCHEMA.empty_table)
    rejects: pa.Table = field(default_factory=REJECT_SCHEMA.empty_table)
    filtered_count: int = 0
    """The number of records that --where removed."""

    @classmethod
    def concat(cls, batches: Iterable["Events"]) -> Self:
        batch_list = list(batches) or [cls()]
        names = (*TABLES, "rejects")
        return cls(
            **{name: concat_tables(getattr(batch, name) for batch in batch_list) for name in names},
            filtered_count=sum(batch.filtered_count for batch in batch_list),
        )

    def __getitem__(self, name: TableName) -> pa.Table:
        return getattr(self, name)

    def __len__(self) -> int:
        return sum(len(self[name]) for name in TABLES)
