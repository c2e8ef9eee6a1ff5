"""Connections to SQLite or PostgreSQL, with one writer at a time on both."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.sqlite import insert as sqlite_insert

from egowatch.errors import EgowatchError, InfrastructureError, UnavailableError
from egowatch.snapshots.store.addresses import redact_address
from egowatch.snapshots.store.catalogue import postgres
from egowatch.snapshots.store.catalogue.tables import schema
from egowatch.snapshots.store.catalogue.transaction import InsertFactory, Reader

_SQLITE_TIMEOUT_SECONDS = 60
_INSUFFICIENT_PRIVILEGE = "42501"


class Database(Reader):
    def __init__(self, location: Path | str) -> None:
        self._is_sqlite = isinstance(location, Path)
        self._writer_connection: sa.Connection | None = None
        if isinstance(location, Path):
            self._location, self._engine = str(location), _create_sqlite_engine(location)
        elif location.startswith(("postgresql://", "postgres://")):
            self._location = redact_address(location, "--catalogue")
            self._engine = postgres.create_engine(location)
        else:
            raise EgowatchError("--catalogue takes a postgresql:// address")

    @contextmanager
    def open_connection(self) -> Iterator[sa.Connection]:
        with self._translate_errors(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def begin_transaction(self) -> Iterator[sa.Connection]:
        """Exclude every other writer, so that serial numbers increase in commit order.

        If the connection is lost during COMMIT, the error does not say whether it took effect.
        """
        with self.open_connection() as connection, connection.begin():
            if self._is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                postgres.begin_transaction(connection)
            yield connection

    @property
    def insert_factory(self) -> InsertFactory:
        if self._is_sqlite:
            return sqlite_insert
        from sqlalchemy.dialects.postgresql import insert

        return insert

    def register_exclusive_writer(self) -> None:
        """Make `has_exclusive_writer` true on every host, until `close`."""
        if not (self._is_sqlite or self._writer_connection):
            with self._translate_errors():
                self._writer_connection = self._engine.connect()
                postgres.register_exclusive_writer(self._writer_connection)

    def has_exclusive_writer(self, transaction: sa.Connection) -> bool:
        return not self._is_sqlite and postgres.has_exclusive_writer(transaction)

    def vacuum_tables(self) -> None:
        """Rewrite the tables, so that deleted rows leave the database's files and statistics."""
        with self.open_connection() as connection:
            if self._is_sqlite:
                connection.exec_driver_sql("VACUUM")
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")
            else:
                connection.exec_driver_sql(f"VACUUM (FULL, ANALYZE) {', '.join(schema.tables)}")

    def close(self) -> None:
        if self._writer_connection:
            self._writer_connection.invalidate()
        self._engine.dispose()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sa.exc.DBAPIError as error:
            message = f"the catalogue {self._location} failed: {' '.join(str(error.orig).split())}"
            sqlstate = getattr(error.orig, "sqlstate", None)
            # These are permanent, whereas callers retry after an `UnavailableError`.
            if sqlstate == _INSUFFICIENT_PRIVILEGE or isinstance(error, sa.exc.DataError):
                raise InfrastructureError(message) from error
            if isinstance(error, sa.exc.IntegrityError | sa.exc.ProgrammingError):
                raise
            raise UnavailableError(message) from error


def _create_sqlite_engine(path: Path) -> sa.Engine:
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(path)),
        connect_args={"timeout": _SQLITE_TIMEOUT_SECONDS, "isolation_level": None},
    )

    @sa.event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: object) -> None:
        # An alert is a few kilobytes: 16 KiB pages halve the time to insert one.
        connection.execute("PRAGMA page_size=16384")
        connection.execute("PRAGMA cache_size=-65536")
        _enable_write_ahead_log(connection)
        connection.execute("PRAGMA synchronous=FULL")

    return engine


def _enable_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Retries, since SQLite ignores the busy timeout if two processes change the mode at once."""
    deadline = time.monotonic() + _SQLITE_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode=WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
