"""The list of a store's files."""

from collections.abc import Collection
from dataclasses import asdict
from typing import NamedTuple

import sqlalchemy as sa

from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE
from egowatch.snapshots.store.catalogue.tables import data_files
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction
from egowatch.snapshots.store.data_files import BUFFER_KINDS, DataFile, FileKind

_SELECT_FILES = (
    data_files.select()
    .filter_by(kind=sa.bindparam("kind"))
    .where(data_files.c.last_slice >= sa.bindparam("first"))
    .where(data_files.c.first_slice <= sa.bindparam("last"))
    .order_by("last_slice", "first_slice", "last_time", "path")
)
_SELECT_FILES_SINCE = _SELECT_FILES.where(data_files.c.last_time >= sa.bindparam("since"))


class Backlog(NamedTuple):
    """The edges and nodes in the event buffer."""

    event_count: int
    first_slice: int
    """The lowest slice number among them, or 0 if there are none."""


def list_data_files(
    reader: Reader,
    kind: FileKind,
    first: int = MIN_SLICE,
    last: int = MAX_SLICE,
    since: int | None = None,
) -> list[DataFile]:
    query = _SELECT_FILES if since is None else _SELECT_FILES_SINCE
    rows = reader.fetch_rows(query, kind=kind, first=first, last=last, since=since)
    return [DataFile(*row) for row in rows]


def list_newest_files(reader: Reader, kind: FileKind, last: int, limit: int) -> list[DataFile]:
    """Return the newest `limit` files that end at or before slice `last`, oldest first."""
    columns = data_files.c
    query = data_files.select().where(columns.kind == kind, columns.last_slice <= last)
    newest_first = query.order_by(
        columns.last_slice.desc(), columns.first_slice.desc(), columns.last_time.desc()
    )
    return [DataFile(*row) for row in reversed(reader.fetch_rows(newest_first.limit(limit)))]


def list_files_since(reader: Reader, kinds: Collection[FileKind], first: int) -> list[DataFile]:
    query = data_files.select().where(
        data_files.c.kind.in_(kinds), data_files.c.last_slice >= first
    )
    return [DataFile(*row) for row in reader.fetch_rows(query)]


def list_all_paths(reader: Reader) -> set[str]:
    return {row.path for row in reader.fetch_rows(sa.select(data_files.c.path))}


def get_data_file(reader: Reader, path: str) -> DataFile:
    (row,) = reader.fetch_rows(data_files.select().filter_by(path=path))
    return DataFile(*row)


def count_buffered_events(reader: Reader) -> int:
    total = sa.select(sa.func.sum(data_files.c.row_count - data_files.c.consumed_row_count))
    return int(reader.fetch_scalar(total.where(data_files.c.kind.in_(BUFFER_KINDS))) or 0)


def read_backlog(reader: Reader) -> Backlog:
    query = sa.select(
        sa.func.sum(data_files.c.row_count - data_files.c.consumed_row_count),
        sa.func.min(data_files.c.first_slice),
    ).where(data_files.c.kind.in_(["inbox_edges", "inbox_nodes"]))
    event_count, first_slice = reader.fetch_rows(query)[0]
    return Backlog(int(event_count or 0), first_slice or 0)


def insert_data_file(commit: Transaction, file: DataFile) -> None:
    commit.execute(data_files.insert(), [asdict(file)])


def delete_data_file(commit: Transaction, file: DataFile) -> None:
    commit.execute_fenced(data_files.delete().where(_build_unchanged_condition(file)), file.path)


def consume_rows(commit: Transaction, file: DataFile, row_count: int, first_slice: int) -> None:
    """Mark the next `row_count` rows as consumed. The remaining ones start at `first_slice`."""
    changes = {
        "consumed_row_count": file.consumed_row_count + row_count,
        "first_slice": first_slice,
    }
    update = data_files.update().where(_build_unchanged_condition(file)).values(changes)
    commit.execute_fenced(update, file.path)


def _build_unchanged_condition(file: DataFile) -> sa.ColumnElement[bool]:
    columns = data_files.c
    return (columns.path == file.path) & (columns.consumed_row_count == file.consumed_row_count)
