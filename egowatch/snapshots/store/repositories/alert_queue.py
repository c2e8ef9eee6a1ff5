"""Filtering, search and keyset pagination of cases or alerts, served from covering indexes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.tables import alerts, case_actions, cases
from egowatch.snapshots.store.catalogue.transaction import Reader
from egowatch.snapshots.store.repositories.case_actions import fold_text
from egowatch.snapshots.store.repositories.case_summaries import NAME_SEPARATOR

BoundedInt = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]
"""An integer that msgspec validates to fit a BIGINT column."""

StatusFilter = Literal["open", "confirmed", "dismissed", "all"]
SortOrder = Literal["priority", "newest"]
QueueUnit = Literal["case", "alert"]
IdColumn = Literal["entity", "case_id", "alert_id"]

_ID_COLUMNS: tuple[IdColumn, ...] = ("entity", "case_id", "alert_id")
_MAX_LISTED_ENTITIES = 5_000
_MAX_SEARCH_WORDS = 32

_Condition = sa.ColumnElement[bool]


class SortKey(NamedTuple):
    """The position of an alert or a case in the queue. No verdict changes it.

    The `newest` order sorts by all three fields, and the `priority` order by the last two. A case
    has the last slice, the maximum margin and the first `seq` of its alerts.
    """

    slice: BoundedInt
    threshold_margin: float
    seq: BoundedInt


@dataclass(frozen=True)
class Search:
    """With `id_column`, that column must equal `text`.

    Without it, an entity must contain `text`, or a note on the case must contain all of its words.
    """

    text: str
    id_column: IdColumn | None = None
    entities: tuple[str, ...] | None = None  # those that contain `text`; None if they are many


@dataclass(frozen=True)
class QueueQuery:
    """The conditions that a case or an alert must meet, and the order of the results."""

    unit: QueueUnit
    status: StatusFilter
    sort_order: SortOrder
    detector: str | None = None
    explore_only: bool = False
    entity_kind: str | None = None
    first_slice: int | None = None
    last_slice: int | None = None
    min_amount: float | None = None
    max_amount: float | None = None
    assignees: tuple[str, ...] | None = None  # the empty name selects unassigned cases
    search: Search | None = None


class QueueRow(NamedTuple):
    sort_key: SortKey
    alert_seq: int  # of the alert, or of the alert that represents the case


def resolve_search(reader: Reader, text: str) -> Search:
    """Look `text` up once, for all of a page's queries. A leading `*` prevents an exact match."""
    for column_name in _ID_COLUMNS:
        if reader.fetch_scalar(sa.select(sa.exists().where(alerts.c[column_name] == text))):
            return Search(text, column_name)
    substring = text.strip("*")
    with reader.open_connection() as connection:
        # SQLite's LIKE already ignores case, and takes a third of the time without lower().
        is_sqlite = connection.dialect.name == "sqlite"
    contains = alerts.c.entity.contains if is_sqlite else alerts.c.entity.icontains
    query = sa.select(alerts.c.entity).where(contains(substring, autoescape=True))
    rows = reader.fetch_rows(query.limit(_MAX_LISTED_ENTITIES + 1))
    entities = tuple({row.entity for row in rows}) if len(rows) <= _MAX_LISTED_ENTITIES else None
    return Search(substring, entities=entities)


def list_queue_rows(
    reader: Reader, query: QueueQuery, cursor: SortKey | None, limit: int, *, backward: bool = False
) -> list[QueueRow]:
    """Return up to `limit` matches after `cursor`, or before it if `backward`, nearest first."""
    key_columns = _get_key_columns(query.unit)
    first_field = 0 if query.sort_order == "newest" else 1
    order_columns = key_columns[first_field:]
    alert_seq = _select_representative(query) if query.unit == "case" else alerts.c.seq
    statement = sa.select(*key_columns, alert_seq.label("alert_seq"))
    statement = statement.where(*_build_conditions(query))
    if cursor:
        row_key, bound = sa.tuple_(*order_columns), cursor[first_field:]
        statement = statement.where(row_key > bound if backward else row_key < bound)
    order = (column if backward else column.desc() for column in order_columns)
    rows = reader.fetch_rows(statement.order_by(*order).limit(limit))
    return [QueueRow(SortKey(*row[:3]), row.alert_seq) for row in rows]


def count_queue_rows(reader: Reader, query: QueueQuery, limit: int) -> int:
    """Count the matches, stopping at `limit`."""
    matches = sa.select(_get_key_columns(query.unit)[-1]).where(*_build_conditions(query))
    counted = matches.limit(limit).subquery()
    return int(reader.fetch_scalar(sa.select(sa.func.count()).select_from(counted)))


def _get_key_columns(unit: QueueUnit) -> tuple[sa.ColumnElement[Any], ...]:
    """Return the columns that correspond to the fields of `SortKey`."""
    if unit == "case":
        return cases.c.last_slice, cases.c.threshold_margin, cases.c.first_seq
    return alerts.c.slice, alerts.c.threshold_margin, alerts.c.seq


def _select_representative(query: QueueQuery) -> sa.ColumnElement[Any]:
    """Select a case's highest-priority alert.

    Alerts that match the filters come first, and among them those that have the case's status.
    """
    members = sa.select(alerts.c.seq).where(alerts.c.case_id == cases.c.case_id).limit(1)
    members = members.order_by(alerts.c.threshold_margin.desc(), alerts.c.seq.desc())
    conditions = list(_build_alert_conditions(query))
    if query.search:
        conditions.append(_build_id_condition(query.search))
    has_case_status = sa.func.coalesce(alerts.c.verdict, "open") == cases.c.status
    candidates = (
        members.where(*conditions, has_case_status),
        members.where(*conditions),
        members.where(has_case_status),
    )
    return sa.func.coalesce(*(candidate.scalar_subquery() for candidate in candidates))


def _build_conditions(query: QueueQuery) -> Iterator[_Condition]:
    if query.unit == "case":
        case_id = cases.c.case_id
        yield from _build_case_conditions(query)
    else:
        case_id = alerts.c.case_id
        yield from _build_alert_conditions(query)
        if query.status != "all":
            yield alerts.c.verdict == (None if query.status == "open" else query.status)
    if query.assignees is not None:
        yield _build_assignee_condition(query.assignees, case_id)
    if query.search:
        yield _build_search_condition(query.search, query.unit, case_id)


def _build_case_conditions(query: QueueQuery) -> Iterator[_Condition]:
    if query.status != "all":
        yield cases.c.status == query.status
    if query.explore_only:
        yield cases.c.explore
    for column_name, name in (("detectors", query.detector), ("entity_kinds", query.entity_kind)):
        if name:
            delimited_name = f"{NAME_SEPARATOR}{name}{NAME_SEPARATOR}"
            yield cases.c[column_name].contains(delimited_name, autoescape=True)
    yield from _build_range_conditions(query, *cases.c["first_slice", "last_slice", "amount"])


def _build_alert_conditions(query: QueueQuery) -> Iterator[_Condition]:
    if query.explore_only:
        yield alerts.c.explore
    if query.detector:
        yield alerts.c.detector == query.detector
    if query.entity_kind:
        yield alerts.c.entity_kind == query.entity_kind
    yield from _build_range_conditions(query, alerts.c.slice, alerts.c.slice, alerts.c.amount)


def _build_range_conditions(
    query: QueueQuery,
    first_slice: sa.ColumnElement[Any],
    last_slice: sa.ColumnElement[Any],
    amount: sa.ColumnElement[Any],
) -> Iterator[_Condition]:
    if query.first_slice is not None:
        yield last_slice >= query.first_slice
    if query.last_slice is not None:
        yield first_slice <= query.last_slice
    if query.min_amount is not None:
        yield amount >= query.min_amount
    if query.max_amount is not None:
        yield amount <= query.max_amount


def _build_assignee_condition(
    assignees: tuple[str, ...], case_id: sa.ColumnElement[Any]
) -> _Condition:
    """Both forms read only assigned cases, which are few."""
    assigned = cases.alias().c
    if "" in assignees:
        is_excluded = (assigned.assignee > "") & assigned.assignee.not_in(assignees)
        return case_id.not_in(sa.select(assigned.case_id).where(is_excluded))
    return case_id.in_(sa.select(assigned.case_id).where(assigned.assignee.in_(assignees)))


def _build_search_condition(
    search: Search, unit: QueueUnit, case_id: sa.ColumnElement[Any]
) -> _Condition:
    has_id = _build_id_condition(search)
    if unit == "case" and (search.id_column or search.entities is not None):
        has_id = case_id.in_(sa.select(alerts.c.case_id).where(has_id))
    elif unit == "case":
        # Many alerts match, so probing cases in order fills a page sooner than listing them all.
        has_id = sa.exists().where(alerts.c.case_id == case_id, has_id)
    words = fold_text(search.text).split()[:_MAX_SEARCH_WORDS]
    if search.id_column or not words:
        return has_id
    has_words = (case_actions.c.folded_note.contains(word, autoescape=True) for word in words)
    return has_id | case_id.in_(sa.select(case_actions.c.case_id).where(*has_words))


def _build_id_condition(search: Search) -> _Condition:
    if search.id_column:
        return alerts.c[search.id_column] == search.text
    if search.entities is None:
        return alerts.c.entity.icontains(search.text, autoescape=True)
    return alerts.c.entity.in_(search.entities)
