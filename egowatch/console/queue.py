"""The analysts' queue: its filters, and pagination by case or by alert."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date
from typing import Annotated, Literal

import msgspec

from egowatch.console.alert_entries import AlertEntry, load_entries
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.alert_queue import (
    QueueQuery,
    QueueUnit,
    SortKey,
    SortOrder,
    StatusFilter,
    count_queue_rows,
    list_queue_rows,
    resolve_search,
)
from egowatch.snapshots.times import EPOCH

PAGE_SIZE = 50

EXPLORE_FILTER = "explore"
"""The value of the `detector` filter that selects exploration alerts, whatever their detector."""

_MICROSECONDS_PER_DAY = 86_400_000_000
_MAX_MATCH_COUNT = 10_000
_EXPORT_BATCH_SIZE = 1_000

_Amount = Annotated[float, msgspec.Meta(ge=-1e300, le=1e300)]  # which excludes NaN


class QueueFilters(msgspec.Struct, frozen=True, omit_defaults=True):
    """The queue's URL query parameters, which links preserve from page to page."""

    status: StatusFilter | None = None  # by default all in a search, and otherwise open
    detector: str | None = None  # a detector's name, or EXPLORE_FILTER
    kind: str | None = None
    search: str = ""
    since: date | None = None
    until: date | None = None
    min_amount: _Amount | None = None
    max_amount: _Amount | None = None
    assigned: Literal["mine", "nobody"] | None = None
    sort: SortOrder = "priority"
    group: QueueUnit = "case"


@dataclass(frozen=True)
class QueuePage:
    entries: list[AlertEntry]
    previous_cursor: SortKey | None
    next_cursor: SortKey | None


class AlertQueue:
    def __init__(self, store: Store, filters: QueueFilters, analyst: str = "") -> None:
        self._store = store
        self._analyst = analyst
        self.query = _build_query(store, filters, analyst)

    @property
    def max_match_count(self) -> int:
        """Counting the matches of a substring that many entities contain would probe every case."""
        search = self.query.search
        is_common = search and not search.id_column and search.entities is None
        return PAGE_SIZE if is_common else _MAX_MATCH_COUNT

    def read_page(
        self, cursor: SortKey | None = None, *, backward: bool = False, size: int = PAGE_SIZE
    ) -> QueuePage:
        """Return up to `size` rows after `cursor`, or before it if `backward`."""
        rows = list_queue_rows(self._store, self.query, cursor, size + 1, backward=backward)
        end_cursor = rows[size - 1].sort_key if len(rows) > size else None
        start_cursor = cursor and (rows[0].sort_key if rows else cursor)
        entries = load_entries(self._store, [row.alert_seq for row in rows[:size]])
        if backward:
            return QueuePage(entries[::-1], end_cursor, start_cursor)
        return QueuePage(entries, start_cursor, end_cursor)

    def count_matches(self, page: QueuePage) -> int:
        """Count the matching rows, stopping at `max_match_count + 1`."""
        if page.previous_cursor or page.next_cursor:
            return count_queue_rows(self._store, self.query, self.max_match_count + 1)
        return len(page.entries)

    def find_adjacent_entry(
        self, entry: AlertEntry, *, backward: bool = False, skip_colleagues: bool = False
    ) -> AlertEntry | None:
        """Return the row after `entry`'s. `skip_colleagues` skips cases assigned to others."""
        query, cursor, case = self.query, entry.sort_key, entry.case
        if query.unit == "case":
            cursor = SortKey(case.last_slice, case.threshold_margin, case.first_seq)
        if skip_colleagues and query.assignees is None:
            query = replace(query, assignees=("", self._analyst))
        rows = list_queue_rows(self._store, query, cursor, 1, backward=backward)
        return next(iter(load_entries(self._store, [row.alert_seq for row in rows])), None)

    def iterate_alert_batches(self) -> Iterator[list[AlertEntry]]:
        """Yield all matching alerts in queue order, ignoring the grouping."""
        query, cursor = replace(self.query, unit="alert"), None
        while rows := list_queue_rows(self._store, query, cursor, _EXPORT_BATCH_SIZE):
            yield load_entries(self._store, [row.alert_seq for row in rows])
            cursor = rows[-1].sort_key


def format_cursor(sort_key: SortKey) -> str:
    """Return `sort_key` as the value of a `before` or `after` query parameter."""
    return "_".join(map(repr, sort_key))


def _build_query(store: Store, filters: QueueFilters, analyst: str) -> QueueQuery:
    slice_width = store.get_settings().pipeline.slice
    first_slice = last_slice = None
    if filters.since:
        first_slice = _get_day_start(filters.since) // slice_width
    if filters.until:
        last_slice = (_get_day_start(filters.until) + _MICROSECONDS_PER_DAY - 1) // slice_width
    search = resolve_search(store, text) if (text := filters.search.strip()) else None
    explore_only = filters.detector == EXPLORE_FILTER
    assignees = {None: None, "nobody": ("",), "mine": (analyst,) if analyst else ()}
    return QueueQuery(
        # A search for a case's id lists its alerts.
        unit="alert" if search and search.id_column == "case_id" else filters.group,
        status=filters.status or ("all" if search else "open"),
        sort_order=filters.sort,
        detector=None if explore_only else filters.detector,
        explore_only=explore_only,
        entity_kind=filters.kind,
        first_slice=first_slice,
        last_slice=last_slice,
        min_amount=filters.min_amount,
        max_amount=filters.max_amount,
        assignees=assignees[filters.assigned],
        search=search,
    )


def _get_day_start(day: date) -> int:
    """Return midnight UTC of `day`, in microseconds since the epoch."""
    return (day - EPOCH.date()).days * _MICROSECONDS_PER_DAY
