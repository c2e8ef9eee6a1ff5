"""Finds different events under one `event_id`, which may be retries that were counted twice."""

from typing import NamedTuple

import pyarrow.compute as pc

from egowatch.snapshots.events import ACTIVITY_TABLES, ENTITY_PREFIX, EXTRA_PREFIXES
from egowatch.snapshots.store import Store


class ReusedEventIds(NamedTuple):
    event_count: int
    """The events that have the `event_id` of an earlier one in the same snapshot file."""
    differing_fields: list[str]
    """The fields in which such events differ, in the first file that has any."""


def find_reused_event_ids(store: Store) -> ReusedEventIds:
    event_count, fields = 0, []
    for file in (file for name in ACTIVITY_TABLES for file in store.files.list_files(name)):
        event_ids = store.files.read_file(file, ["event_id"])["event_id"].drop_null()
        reused_count = len(event_ids) - len(event_ids.unique())
        if reused_count and not event_count:
            events = store.files.read_file(file).filter(pc.field("event_id").is_valid())
            names = [
                name
                for name in events.column_names
                if name in ("src", "dst", "id", "ts", "kind")
                or name.startswith((*EXTRA_PREFIXES, ENTITY_PREFIX))
            ]
            counts = events.group_by("event_id").aggregate(
                [(name, "count_distinct", pc.CountOptions("all")) for name in names]
            )
            fields = [
                name.partition("_")[2] or name
                for name in names
                if pc.max(counts[f"{name}_count_distinct"]).as_py() > 1
            ]
        event_count += reused_count
    return ReusedEventIds(event_count, fields)
