"""A store's cumulative counters, such as rejects and each stage's seconds."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from egowatch.snapshots.store.catalogue.tables import counters
from egowatch.snapshots.store.catalogue.transaction import InsertFactory, Reader, Transaction


def get_counters(reader: Reader) -> dict[str, float]:
    return {row.name: row.value for row in reader.fetch_rows(counters.select())}


def increment_counters(commit: Transaction, increments: Mapping[str, float]) -> None:
    if rows := [{"name": name, "value": value} for name, value in increments.items() if value]:
        commit.execute(_build_increment_statement(commit.insert_factory), rows)


@cache
def _build_increment_statement(insert_factory: InsertFactory) -> Any:
    insert = insert_factory(counters)
    total = {"value": counters.c.value + insert.excluded.value}
    return insert.on_conflict_do_update(index_elements=["name"], set_=total)
