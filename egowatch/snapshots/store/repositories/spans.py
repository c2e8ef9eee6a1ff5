"""Spans: the runs of closed slices that stages process as a unit."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from egowatch.errors import FencedError
from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE
from egowatch.snapshots.store.catalogue.tables import spans
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction

MAX_SPAN_EVENTS = 250_000
"""Bounds the memory of each stage. A span of one slice may exceed it."""

COUNT_COLUMNS = ("edges", "nodes", "labels", "late", "duplicates")

_SELECT_SPANS = (
    spans.select()
    .where(spans.c.last_slice.between(sa.bindparam("first"), sa.bindparam("last")))
    .order_by(spans.c.last_slice)
    .limit(sa.bindparam("limit", type_=sa.BigInteger))
)
_SELECT_SPAN = spans.select().filter_by(id=sa.bindparam("span_id"))


@dataclass(frozen=True)
class Span:
    """A span lies in one segment, and each detector scores it with one model.

    A provisional span is one slice that was closed only by the end of input. Closing that slice
    again replaces the span, its snapshot and its scores, and rewinds every cursor to before it.
    """

    id: int
    first_slice: int
    last_slice: int
    segment: int
    provisional: bool
    edges: int
    nodes: int
    labels: int
    late: int
    duplicates: int
    closed_at: float
    assigned: bool
    model_versions: dict[str, int]
    """By detector name, once `assigned`. A detector that has no model is absent."""

    @property
    def event_count(self) -> int:
        return self.edges + self.nodes + self.labels


def list_spans(
    reader: Reader, first: int = MIN_SLICE, last: int = MAX_SLICE, limit: int | None = None
) -> list[Span]:
    """Return the spans that end in slices `first` to `last`, oldest first."""
    limit = MAX_SLICE if limit is None else limit
    rows = reader.fetch_rows(_SELECT_SPANS, first=first, last=last, limit=limit)
    return [Span(*row) for row in rows]


def get_last_span(reader: Reader) -> Span | None:
    rows = reader.fetch_rows(spans.select().order_by(spans.c.last_slice.desc()).limit(1))
    return Span(*rows[0]) if rows else None


def find_span(reader: Reader, span_id: int) -> Span | None:
    rows = reader.fetch_rows(_SELECT_SPAN, span_id=span_id)
    return Span(*rows[0]) if rows else None


def reload_span(reader: Reader, span: Span) -> Span:
    """Return the current record of `span`. Raises `FencedError` if it has been replaced."""
    if current := find_span(reader, span.id):
        return current
    raise FencedError(f"span {span.id} was replaced while it was being processed")


def count_spans_after(reader: Reader, slice_number: int) -> int:
    query = sa.select(sa.func.count()).where(spans.c.last_slice > slice_number)
    return int(reader.fetch_scalar(query))


def get_event_totals(reader: Reader) -> dict[str, int]:
    """Return the sum of each of `COUNT_COLUMNS` over all spans."""
    (sums,) = reader.fetch_rows(sa.select(*(sa.func.sum(spans.c[name]) for name in COUNT_COLUMNS)))
    return {name: int(total or 0) for name, total in zip(COUNT_COLUMNS, sums, strict=True)}


def insert_span(
    commit: Transaction,
    first_slice: int,
    last_slice: int,
    segment: int,
    provisional: bool,
    counts: Mapping[str, int],
) -> None:
    """`counts` has a value for each of `COUNT_COLUMNS`."""
    row = {"first_slice": first_slice, "last_slice": last_slice, "segment": segment, **counts}
    commit.execute(spans.insert(), [row | {"provisional": provisional, "closed_at": time.time()}])


def delete_span(commit: Transaction, span: Span) -> None:
    commit.execute(spans.delete().filter_by(id=span.id))


def set_model_versions(commit: Transaction, span: Span, model_versions: dict[str, int]) -> None:
    update = spans.update().filter_by(id=span.id)
    commit.execute(update.values(assigned=True, model_versions=model_versions))


def merge_spans(commit: Transaction, consecutive: Sequence[Span]) -> None:
    """Replace `consecutive` with one span that has the id of the last."""
    first, last = consecutive[0], consecutive[-1]
    is_earlier = spans.c.last_slice.between(first.last_slice, last.last_slice - 1)
    commit.execute(spans.delete().where(is_earlier))
    sums = {name: sum(getattr(span, name) for span in consecutive) for name in COUNT_COLUMNS}
    update = spans.update().filter_by(id=last.id)
    commit.execute(update.values(first_slice=first.first_slice, **sums))
