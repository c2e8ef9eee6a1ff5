"""JSON values by key, for state that needs no dedicated table."""

from typing import Any

import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.tables import metadata
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction

SCREENING_KEY = "field_screening"
"""By table and column, why the last training job left the field out, or "" if it did not."""
UNUSED_BY_GRAPH_KEY = "fields_unused_by_graph"
"""By table, the columns from which the last graph training took no feature."""

_SELECT_VALUE = sa.select(metadata.c.value).filter_by(name=sa.bindparam("name"))


def get_value(reader: Reader, key: str) -> Any:
    return reader.fetch_scalar(_SELECT_VALUE, name=key)


def list_keys(reader: Reader) -> list[str]:
    return [row.name for row in reader.fetch_rows(sa.select(metadata.c.name))]


def set_value(commit: Transaction, key: str, value: Any) -> None:
    commit.upsert(metadata, [{"name": key, "value": value}])


def has_table(reader: Reader) -> bool:
    with reader.open_connection() as connection:
        return sa.inspect(connection).has_table(metadata.name)
