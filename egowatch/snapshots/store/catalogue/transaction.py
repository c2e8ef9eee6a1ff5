"""The two interfaces through which repositories run SQL."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import sqlalchemy as sa

from egowatch.errors import FencedError
from egowatch.snapshots.store.catalogue.tables import schema

InsertFactory = Callable[[sa.Table], Any]
"""A dialect's `insert`, which supports `on_conflict_do_update` and `on_conflict_do_nothing`."""

RowMappings = Sequence[Mapping[str, Any]]


# SQLite allows 32,766 parameters in a statement, and PostgreSQL 65,535.
_MAX_LIST_PARAMETERS = 10_000


def split_parameters(values: Collection[str]) -> list[list[str]]:
    """Split `values` into lists that each fit an IN clause."""
    value_list, size = list(values), _MAX_LIST_PARAMETERS
    return [value_list[start : start + size] for start in range(0, len(value_list), size)]


class Reader(ABC):
    """A store, which reads committed data, or a transaction, which also reads its own changes."""

    @abstractmethod
    def open_connection(self) -> AbstractContextManager[sa.Connection]: ...

    def fetch_rows(
        self, statement: sa.Executable, **parameters: object
    ) -> list[sa.Row[*tuple[Any, ...]]]:
        with self.open_connection() as connection:
            return list(connection.execute(statement, parameters).all())

    def fetch_scalar(self, statement: sa.Executable, **parameters: object) -> Any:
        rows = self.fetch_rows(statement, **parameters)
        return rows[0][0] if rows else None


class Transaction(Reader):
    """Holds the catalogue's write lock."""

    def __init__(self, connection: sa.Connection, insert_factory: InsertFactory) -> None:
        self.connection = connection
        self.insert_factory = insert_factory

    def open_connection(self) -> AbstractContextManager[sa.Connection]:
        return nullcontext(self.connection)

    def create_tables(self) -> None:
        schema.create_all(self.connection)

    def execute(
        self, statement: sa.Executable, rows: RowMappings | None = None
    ) -> sa.CursorResult[*tuple[Any, ...]]:
        return self.connection.execute(statement, rows)

    def execute_fenced(
        self, statement: sa.Executable, subject: str, row_count: int = 1, **parameters: object
    ) -> None:
        """Run a compare-and-set. Raises `FencedError` unless it changes `row_count` rows."""
        if self.connection.execute(statement, parameters).rowcount != row_count:
            raise FencedError(f"another worker has changed {subject}")

    def insert_missing(self, table: sa.Table, rows: RowMappings) -> None:
        """Insert the rows whose primary keys are not in `table`."""
        if rows:
            self.execute(_build_insert_missing(self.insert_factory, table), rows)

    def upsert(self, table: sa.Table, rows: RowMappings) -> None:
        if rows:
            self.execute(_build_upsert(self.insert_factory, table, tuple(rows[0])), rows)


# Cached, since building a statement costs more than running it.
@cache
def _build_insert_missing(insert_factory: InsertFactory, table: sa.Table) -> Any:
    return insert_factory(table).on_conflict_do_nothing()


@cache
def _build_upsert(insert_factory: InsertFactory, table: sa.Table, columns: tuple[str, ...]) -> Any:
    insert = insert_factory(table)
    changes = {name: insert.excluded[name] for name in columns}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)
