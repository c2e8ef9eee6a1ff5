"""The process's DuckDB connection, which cannot access files or the network, or load extensions."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import pyarrow as pa

_CONNECTION_OPTIONS: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "1GB",
    "threads": 1,
}
# Kafka Connect's decimals: base64 of a big-endian two's complement integer.
_DECODE_DECIMAL_MACRO = """
CREATE MACRO decode_decimal(text, scale) AS (
    (from_base64(text)::BIT::HUGEINT
        - (get_bit(from_base64(text)::BIT, 0)::HUGEINT << 8 * octet_length(from_base64(text))))
    || 'e' || -scale
)::DOUBLE
"""
_lock = threading.Lock()


class QueryError(Exception):
    """The first line of a DuckDB error. Catching it does not require importing DuckDB."""


def fetch_rows(sql: str, *parameters: str) -> list[tuple[Any, ...]]:
    with _use_connection() as connection:
        return list(connection.execute(sql, parameters).fetchall())


def bind_condition(schema: pa.Schema, condition: str) -> None:
    """Raise `QueryError` unless `condition` is valid in a WHERE clause over `schema`."""
    with _use_connection() as connection:
        connection.from_arrow(schema.empty_table()).filter(condition)


def compute_column(table: pa.Table, expression: str) -> pa.Array:
    """Return the value of `expression` for each row of `table`, in order."""
    with _use_connection() as connection:
        result = connection.from_arrow(table).project(expression).to_arrow_table()
    return result.column(0).combine_chunks()


@contextmanager
def _use_connection() -> Iterator[Any]:
    import duckdb

    with _lock:
        try:
            yield _connect()
        except duckdb.Error as error:
            raise QueryError(str(error).partition("\n")[0]) from None


@cache
def _connect() -> Any:
    import duckdb

    connection = duckdb.connect(config=_CONNECTION_OPTIONS)
    connection.execute(_DECODE_DECIMAL_MACRO).fetchall()
    # The defaults of the first two come from the host's environment.
    for setting in ("TimeZone = 'UTC'", "Calendar = 'gregorian'", "lock_configuration = true"):
        connection.execute(f"SET {setting}").fetchall()
    return connection
