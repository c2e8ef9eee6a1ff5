"""Rejected records, each stored as JSON with `origin`, `reason` and `record`."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from egowatch.snapshots.store.catalogue.tables import rejects
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction

_PAGE_SIZE = 10_000


class StoredReject(NamedTuple):
    seq: int
    payload: str


def read_rejects(reader: Reader, after_seq: int, limit: int) -> list[StoredReject]:
    query = rejects.select().where(rejects.c.seq > after_seq).order_by(rejects.c.seq).limit(limit)
    return list(map(StoredReject._make, reader.fetch_rows(query)))


def iterate_rejects(reader: Reader) -> Iterator[StoredReject]:
    after_seq = 0
    while page := read_rejects(reader, after_seq, _PAGE_SIZE):
        yield from page
        after_seq = page[-1].seq


def insert_rejects(commit: Transaction, payloads: Iterable[str]) -> None:
    if rows := [{"payload": payload} for payload in payloads]:
        commit.execute(rejects.insert(), rows)


def delete_reject(commit: Transaction, seq: int) -> None:
    commit.execute(rejects.delete().filter_by(seq=seq))
