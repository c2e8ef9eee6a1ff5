"""The publishing state of each outbox, and the queries that list and count its entries.

Entries have a sequence number, `seq`, that increases in commit order.

    outbox         entry                                        seq
    alerts         an alert raised by the live service          the alert's `seq`
    rejects        a rejected record                            the reject's `seq`
    scores         a span that the graph stage has completed    the span's `id`
    event-scores   the event scores of one effective time       that time
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal

import sqlalchemy as sa

from egowatch.config.detector_names import GRAPH_DETECTOR, TABULAR_DETECTOR
from egowatch.snapshots.effective_time import MIN_TIME
from egowatch.snapshots.store.catalogue.tables import alerts, data_files, outboxes, rejects, spans
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction
from egowatch.snapshots.store.repositories.cursors import get_completed_slice

OutboxName = Literal["alerts", "rejects", "scores", "event-scores"]

_IS_EVENT_SCORE_FILE = (data_files.c.kind == "event_scores") & (
    data_files.c.detector == TABULAR_DETECTOR
)


@dataclass(frozen=True)
class OutboxState:
    name: OutboxName
    published_seq: int
    """Every entry up to this sequence number is in the topic."""
    topic: str | None
    """None until the outbox first connects to a topic."""
    offsets: dict[str, int]
    """By partition number: the offset from which entries after `published_seq` can occur."""
    delivered_ids: list[str]
    """The ids of entries after `published_seq` that are already in the topic."""


@dataclass(frozen=True)
class ScoreEntry:
    seq: int
    first_slice: int
    last_slice: int


def get_outbox_state(reader: Reader, name: OutboxName) -> OutboxState:
    (row,) = reader.fetch_rows(outboxes.select().filter_by(name=name))
    return OutboxState(name, row.published_seq, row.topic, row.offsets, row.delivered_ids)


def save_outbox_state(commit: Transaction, state: OutboxState) -> None:
    update = outboxes.update().filter_by(name=state.name)
    commit.execute(
        update.values(
            published_seq=state.published_seq,
            topic=state.topic,
            offsets=state.offsets,
            delivered_ids=state.delivered_ids,
        )
    )


def create_missing_outboxes(commit: Transaction, initial_seqs: Mapping[OutboxName, int]) -> None:
    """Add each outbox that does not exist, with its initial `published_seq`."""
    rows = [{"name": name, "published_seq": seq} for name, seq in initial_seqs.items()]
    commit.insert_missing(outboxes, rows)


def delete_outboxes_except(commit: Transaction, names: Collection[OutboxName]) -> None:
    commit.execute(outboxes.delete().where(outboxes.c.name.not_in(list(names))))


def count_unpublished(reader: Reader) -> dict[str, int]:
    """Return the number of unpublished entries of each existing outbox, in name order."""
    rows = reader.fetch_rows(outboxes.select().order_by(outboxes.c.name))
    return {row.name: count_outbox_entries(reader, row.name, row.published_seq) for row in rows}


def count_outbox_entries(reader: Reader, name: OutboxName, after_seq: int) -> int:
    query = sa.select(sa.func.count())
    match name:
        case "alerts":
            query = query.where(alerts.c.seq > after_seq, alerts.c.live)
        case "rejects":
            query = query.where(rejects.c.seq > after_seq)
        case "scores":
            query = query.where(_build_score_filter(reader, after_seq))
        case "event-scores":
            # The catalogue records only files, so this also counts a file's published rows.
            query = sa.select(sa.func.sum(data_files.c.row_count)).where(
                _IS_EVENT_SCORE_FILE, data_files.c.last_time > after_seq
            )
    return int(reader.fetch_scalar(query) or 0)


def get_last_reject_seq(reader: Reader) -> int:
    """Return 0 if the store has no rejects."""
    return int(reader.fetch_scalar(sa.select(sa.func.max(rejects.c.seq))) or 0)


def get_last_score_seq(reader: Reader) -> int:
    """Return 0 if the graph stage has completed no span."""
    query = sa.select(sa.func.max(spans.c.id)).where(_build_score_filter(reader, after_seq=0))
    return int(reader.fetch_scalar(query) or 0)


def get_last_event_score_time(reader: Reader) -> int:
    query = sa.select(sa.func.max(data_files.c.last_time)).where(_IS_EVENT_SCORE_FILE)
    last_time: int | None = reader.fetch_scalar(query)
    return MIN_TIME if last_time is None else last_time


def list_score_entries(reader: Reader, after_seq: int, limit: int) -> list[ScoreEntry]:
    query = sa.select(spans.c.id, spans.c.first_slice, spans.c.last_slice)
    query = query.where(_build_score_filter(reader, after_seq)).order_by(spans.c.id).limit(limit)
    return [ScoreEntry(*row) for row in reader.fetch_rows(query)]


def _build_score_filter(reader: Reader, after_seq: int) -> sa.ColumnElement[bool]:
    completed_slice = get_completed_slice(reader, GRAPH_DETECTOR)
    return sa.and_(spans.c.id > after_seq, spans.c.last_slice <= completed_slice)
