"""One row per case, which every change to the case's alerts recomputes in the same commit."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.tables import alerts, cases
from egowatch.snapshots.store.catalogue.transaction import (
    InsertFactory,
    Reader,
    Transaction,
    split_parameters,
)

NAME_SEPARATOR = ","
"""Precedes and follows each name in the columns `detectors` and `entity_kinds`."""


@dataclass(frozen=True)
class CaseSummary:
    case_id: str
    status: str  # open if any alert is open, else confirmed if any is confirmed, else dismissed
    assignee: str  # empty if the case is unassigned
    alert_count: int
    open_count: int
    confirmed_count: int
    first_slice: int
    last_slice: int
    first_seq: int
    last_seq: int
    threshold_margin: float  # the maximum over the case's alerts, like `amount`
    amount: float | None

    @property
    def dismissed_count(self) -> int:
        return self.alert_count - self.open_count - self.confirmed_count


def read_case_summaries(reader: Reader, case_ids: Collection[str]) -> dict[str, CaseSummary]:
    query = sa.select(*cases.c[tuple(CaseSummary.__annotations__)])
    rows = reader.fetch_rows(query.where(cases.c.case_id.in_(case_ids)))
    return {row.case_id: CaseSummary(*row) for row in rows}


def refresh_cases(commit: Transaction, case_ids: Collection[str]) -> None:
    """Recompute the summaries of `case_ids` from their alerts."""
    for batch in split_parameters(case_ids):
        commit.connection.execute(_build_refresh(commit.insert_factory), {"case_ids": batch})


def delete_empty_cases(commit: Transaction, case_ids: Collection[str]) -> None:
    has_alerts = sa.exists().where(alerts.c.case_id == cases.c.case_id)
    for batch in split_parameters(case_ids):
        commit.execute(cases.delete().where(cases.c.case_id.in_(batch), ~has_alerts))


def set_assignee(commit: Transaction, case_id: str, assignee: str) -> None:
    commit.execute(cases.update().filter_by(case_id=case_id).values(assignee=assignee))


@cache
def _build_refresh(insert_factory: InsertFactory) -> Any:
    # SQLite has no string aggregate with DISTINCT and a separator, so a subquery groups the names.
    keys = alerts.c["case_id", "detector", "entity_kind", "explore", "verdict"]
    groups = (
        sa.select(
            *keys,
            sa.func.count().label("alert_count"),
            sa.func.min(alerts.c.slice).label("first_slice"),
            sa.func.max(alerts.c.slice).label("last_slice"),
            sa.func.min(alerts.c.seq).label("first_seq"),
            sa.func.max(alerts.c.seq).label("last_seq"),
            sa.func.max(alerts.c.threshold_margin).label("threshold_margin"),
            sa.func.max(alerts.c.amount).label("amount"),
        )
        .where(alerts.c.case_id.in_(sa.bindparam("case_ids", expanding=True)))
        .group_by(*keys)
        .subquery()
        .c
    )

    def count_alerts(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[Any]:
        return sa.func.sum(sa.case((condition, groups.alert_count), else_=0))

    def join_names(names: sa.ColumnElement[Any]) -> sa.ColumnElement[Any]:
        return NAME_SEPARATOR + sa.func.aggregate_strings(names, NAME_SEPARATOR) + NAME_SEPARATOR

    open_count = count_alerts(groups.verdict.is_(None))
    confirmed_count = count_alerts(groups.verdict == "confirmed")
    columns = {
        "status": sa.case(
            (open_count > 0, "open"), (confirmed_count > 0, "confirmed"), else_="dismissed"
        ),
        "alert_count": sa.func.sum(groups.alert_count),
        "open_count": open_count,
        "confirmed_count": confirmed_count,
        **{name: sa.func.min(groups[name]) for name in ("first_slice", "first_seq")},
        **{
            name: sa.func.max(groups[name])
            for name in ("last_slice", "last_seq", "threshold_margin", "amount")
        },
        "detectors": join_names(groups.detector),
        "entity_kinds": join_names(groups.entity_kind),
        "explore": count_alerts(groups.explore) > 0,
    }
    summaries = sa.select(groups.case_id, *columns.values()).group_by(groups.case_id)
    insert = insert_factory(cases).from_select(["case_id", *columns], summaries)
    changes = {name: insert.excluded[name] for name in columns}
    return insert.on_conflict_do_update(index_elements=[cases.c.case_id], set_=changes)
