"""Alerts, as the pipeline writes, reads and erases them."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from egowatch.snapshots.slices import MAX_SLICE
from egowatch.snapshots.store.catalogue.tables import alerts
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction
from egowatch.snapshots.store.repositories.case_summaries import delete_empty_cases, refresh_cases

ALERT_SUMMARY_SCHEMA = pa.schema(
    [
        ("entity", pa.string()),
        ("detector", pa.string()),
        ("slice", pa.int64()),
        ("model_version", pa.int64()),
        ("score", pa.float64()),
        ("threshold_margin", pa.float64()),
        ("case_id", pa.string()),
    ]
)

_MAX_IDS_PER_QUERY = 10_000


class StoredAlert(NamedTuple):
    seq: int
    entity: str
    alert_id: str
    payload: str


def read_alerts(
    reader: Reader, after_seq: int = 0, limit: int | None = None, live_only: bool = False
) -> list[StoredAlert]:
    """Return alerts in commit order, so a caller that passes the last `seq` misses none."""
    query = sa.select(*(alerts.c[name] for name in StoredAlert._fields))
    query = query.where(alerts.c.seq > after_seq, alerts.c.live if live_only else sa.true())
    rows = reader.fetch_rows(query.order_by(alerts.c.seq).limit(limit))
    return list(map(StoredAlert._make, rows))


def find_payload(reader: Reader, alert_id: str) -> str | None:
    query = sa.select(alerts.c.payload).filter_by(alert_id=alert_id)
    payload: str | None = reader.fetch_scalar(query)
    return payload


def search_payloads(reader: Reader, substrings: Iterable[str]) -> list[tuple[int, str]]:
    """Return the slice and payload of each alert that contains one of `substrings`."""
    conditions = (alerts.c.payload.contains(text, autoescape=True) for text in substrings)
    rows = reader.fetch_rows(sa.select(*alerts.c["slice", "payload"]).where(sa.or_(*conditions)))
    return [(row.slice, row.payload) for row in rows]


def read_alert_summaries(reader: Reader, first_slice: int) -> pa.Table:
    """Return `ALERT_SUMMARY_SCHEMA` for the alerts from `first_slice` on, in commit order."""
    query = sa.select(*(alerts.c[name] for name in ALERT_SUMMARY_SCHEMA.names))
    query = query.where(alerts.c.slice.between(first_slice, MAX_SLICE)).order_by(alerts.c.seq)
    if rows := reader.fetch_rows(query):
        return pa.table(list(zip(*rows, strict=True)), schema=ALERT_SUMMARY_SCHEMA)
    return ALERT_SUMMARY_SCHEMA.empty_table()


def find_alerted_entities(
    reader: Reader, entities: pa.Array, first_slice: int, last_slice: int
) -> pa.Table:
    """Return `entity` and `slice` of the non-exploration alerts in `first_slice` to `last_slice`.

    The result may include entities outside `entities`: the query filters by entity only if that
    reads fewer rows.
    """
    is_in_range = alerts.c.slice.between(first_slice, last_slice) & ~alerts.c.explore
    query = sa.select(alerts.c.entity, alerts.c.slice).where(is_in_range)
    queries = [query]
    if reader.fetch_rows(query.offset(len(entities)).limit(1)):
        starts = range(0, len(entities), _MAX_IDS_PER_QUERY)
        batches = (entities[start : start + _MAX_IDS_PER_QUERY].to_pylist() for start in starts)
        queries = [query.where(alerts.c.entity.in_(batch)) for batch in batches]
    rows = [row for query in queries for row in reader.fetch_rows(query)]
    return pa.table(list(zip(*rows, strict=True)) or [(), ()], ["entity", "slice"])


def insert_alerts(commit: Transaction, rows: pa.Table, payloads: Sequence[str], live: bool) -> None:
    """`rows` has the columns of the table, except `seq`, `live`, `verdict` and `payload`."""
    if not payloads:
        return
    # Passing tuples to the driver costs a third as much as SQLAlchemy's mappings.
    names = [*rows.column_names, "live", "payload"]
    placeholder = "?" if commit.connection.dialect.paramstyle == "qmark" else "%s"
    placeholders = ", ".join([placeholder] * len(names))
    statement = f"INSERT INTO {alerts.name} ({', '.join(names)}) VALUES ({placeholders})"
    columns = (
        column.to_pylist() if column.null_count else np.asarray(column).tolist()
        for column in rows.columns
    )
    commit.connection.exec_driver_sql(statement, list(zip(*columns, repeat(live), payloads)))
    refresh_cases(commit, rows["case_id"].unique().to_pylist())


def replace_payload(commit: Transaction, alert_id: str, payload: str) -> None:
    commit.execute(alerts.update().filter_by(alert_id=alert_id).values(payload=payload))


def delete_entity_alerts(commit: Transaction, entity: str) -> int:
    """Return the number of alerts deleted."""
    delete = alerts.delete().filter_by(entity=entity).returning(alerts.c.case_id)
    case_ids = commit.execute(delete).scalars().all()
    delete_empty_cases(commit, set(case_ids))
    refresh_cases(commit, set(case_ids))
    return len(case_ids)
