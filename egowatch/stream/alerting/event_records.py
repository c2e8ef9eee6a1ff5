"""Copies events into alerts, with a bounded number of bounded fields."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import compress, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from egowatch.models.protocol import EventBatch
from egowatch.snapshots.amounts import find_amount_column
from egowatch.snapshots.events import CONTEXT_PREFIX, ENTITY_PREFIX, NUMBER_PREFIX, TEXT_PREFIX
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.times import EPOCH
from egowatch.stream.alerting.alert import Event
from egowatch.stream.alerting.reasons import truncate_texts

MAX_FIELDS = 32  # for numbers, and separately for texts


def build_event_records(batch: EventBatch, event_ids: pa.Array) -> list[Event]:
    rows, is_edge = batch.rows, batch.table_name == "edges"
    endpoints = [rows[name].to_pylist() if is_edge else repeat(None) for name in ("src", "dst")]
    columns = (
        convert_to_datetimes(np.asarray(rows["ts"].cast(pa.int64()))),
        truncate_texts(rows["kind"]).to_pylist(),
        event_ids.to_pylist(),
        collect_fields(rows, [(NUMBER_PREFIX,), (TEXT_PREFIX, CONTEXT_PREFIX)], MAX_FIELDS),
        collect_fields(rows, [(ENTITY_PREFIX,)], MAX_FIELDS),
    )
    return list(map(Event, repeat(batch.table_name), *endpoints, *columns))


def convert_to_datetimes(microseconds: Array) -> Iterator[datetime]:
    return map(EPOCH.__add__, microseconds.astype("timedelta64[us]").tolist())


def collect_fields(
    rows: pa.Table, prefix_groups: Sequence[tuple[str, ...]], max_count: int
) -> Iterator[dict[str, Any]]:
    """Yield each row's first `max_count` non-null fields of each group, whatever the other rows.

    The amount is first, and the others are in order of name.
    """
    amount_column = find_amount_column(rows.column_names)
    columns = sorted(rows.column_names, key=lambda name: (name != amount_column, name))
    names, values, masks = [], [], []
    for prefixes in prefix_groups:
        field_counts = np.zeros(len(rows), np.int64)
        for name in (name for name in columns if name.startswith(prefixes)):
            is_included = np.asarray(rows[name].is_valid()) & (field_counts < max_count)
            if is_included.any():
                field_counts += is_included
                is_text = name.startswith((TEXT_PREFIX, CONTEXT_PREFIX))
                column = truncate_texts(rows[name]) if is_text else rows[name]
                names.append(name.partition("_")[2])
                values.append(np.asarray(column).tolist())
                masks.append(is_included.tolist())
    if not names:
        return ({} for _ in range(len(rows)))
    fields = map(zip, repeat(names), zip(*values, strict=True))
    return map(dict, map(compress, fields, zip(*masks, strict=True)))
