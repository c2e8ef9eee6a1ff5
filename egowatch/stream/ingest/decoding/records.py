"""Parsed records as flat Arrow columns: the output of every reader and the input of validation."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from egowatch.snapshots.events import REJECT_SCHEMA
from egowatch.stream.ingest.decoding import limits
from egowatch.stream.ingest.decoding.limits import InvalidRecordError
from egowatch.stream.ingest.decoding.rejects import FixableReason, MessageOrigin, Origin, Reason

Column = tuple[str, pa.Array]
Reject = tuple[Origin, Reason, str | bytes]
"""A rejected record's origin, the reason for the rejection, and the raw record."""


@dataclass(frozen=True)
class Records:
    columns: list[Column]
    """A field whose type differs between records has one column per type, with the same name."""
    row_count: int
    get_origin: Callable[[int], Origin]
    """Returns the origin of the record at a row index."""
    get_raw_records: Callable[[list[int]], Sequence[str | bytes]]
    """Returns the unparsed records at a list of row indices."""
    is_sparse: bool = False
    """True if each record lists its fields, as in JSON, so that a null may be an absent field."""
    rejects: list[Reject] = field(default_factory=list)
    """Records of the same batch that were rejected before validation and have no row."""
    filtered_count: int = 0
    """The number of records of the same batch that --where removed."""

    @cached_property
    def field_names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.columns)

    def get_columns(self, field_names: Iterable[str]) -> list[pa.Array]:
        """Return the columns of `field_names`, in that order."""
        return [
            cells
            for field_name in field_names
            for column_name, cells in self.columns
            if column_name == field_name
        ]

    def drop_rows(self, drop_mask: NDArray[np.bool_], reason: Reason | None = None) -> "Records":
        """Return a copy without the rows in `drop_mask`. With a `reason`, they become rejects."""
        if not drop_mask.any():
            return self
        kept_rows = np.flatnonzero(~drop_mask)
        rejects = list(self.rejects)
        if reason:
            dropped_rows = np.flatnonzero(drop_mask).tolist()
            rejects += zip(
                map(self.get_origin, dropped_rows),
                repeat(reason),
                self.get_raw_records(dropped_rows),
            )
        return replace(
            self,
            columns=[(name, cells.take(kept_rows)) for name, cells in self.columns],
            row_count=len(kept_rows),
            get_origin=lambda row_index: self.get_origin(int(kept_rows[row_index])),
            get_raw_records=lambda row_indices: self.get_raw_records(
                kept_rows[row_indices].tolist()
            ),
            rejects=rejects,
        )


def build_reject_table(rejects: Sequence[Reject]) -> pa.Table:
    origins, reasons, raw_records = zip(*rejects, strict=True) if rejects else ((), (), ())
    fixable_reasons = [reason if isinstance(reason, FixableReason) else None for reason in reasons]
    columns = {
        "origin": [origin if isinstance(origin, str) else origin.text for origin in origins],
        "reason": [reason if isinstance(reason, str) else reason.text for reason in reasons],
        "record": list(map(_truncate_record, raw_records)),
        "message_index": [
            origin.message_index if isinstance(origin, MessageOrigin) else None
            for origin in origins
        ],
        "fixable_cause": [reason.cause if reason else None for reason in fixable_reasons],
        "fixable_field": [reason.field if reason else None for reason in fixable_reasons],
    }
    return pa.table(columns, schema=REJECT_SCHEMA)


def encode_json_rows(columns: list[Column], row_indices: list[int]) -> list[bytes]:
    """Encode the rows at `row_indices` as JSON objects, for the `record` column of rejects."""
    # Further columns would be truncated from the reject anyway.
    included_columns = columns[: limits.MAX_REJECT_RECORD_BYTES // 8]
    names = [name for name, _ in included_columns]
    arrays = [cells.take(row_indices) for _, cells in included_columns]
    # Times are cast to strings because they may be outside the range of Python's datetime.
    column_values = [
        (array.cast(pa.string()) if types.is_temporal(array.type) else array).to_pylist()
        for array in arrays
    ]
    return [
        msgspec.json.encode(
            {name: values[index] for name, values in zip(names, column_values, strict=True)}
        )
        for index in range(len(row_indices))
    ]


def split_list_column(name: str, lists: pa.Array) -> Iterator[Column]:
    """Yield one column, named NAME.INDEX, for each item index of the numeric `lists`."""
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    max_length = int(lengths.max(initial=0))
    if max_length > limits.MAX_FIELD_COUNT:
        raise InvalidRecordError(limits.FIELD_COUNT_MESSAGE)
    items = pc.list_flatten(lists)
    start_offsets = np.cumsum(lengths) - lengths
    for item_index in range(max_length):
        yield (
            f"{name}.{item_index}",
            items.take(pa.array(start_offsets + item_index, mask=lengths <= item_index)),
        )


def _truncate_record(record: str | bytes) -> str:
    prefix = record[: limits.MAX_REJECT_RECORD_BYTES]
    text = prefix if isinstance(prefix, str) else prefix.decode(errors="replace")
    return text + "…" if len(record) > len(prefix) else text
