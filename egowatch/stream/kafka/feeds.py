"""Encodes the entries of each outbox as Kafka messages within the topic's size limit."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from typing import ClassVar

import msgspec

from egowatch.config.detector_names import GRAPH_DETECTOR, TABULAR_DETECTOR
from egowatch.config.service import ServiceSettings
from egowatch.errors import EgowatchError
from egowatch.snapshots.effective_time import EFFECTIVE_TIME
from egowatch.snapshots.event_reader import read_score_range
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.alerts import read_alerts
from egowatch.snapshots.store.repositories.event_batches import list_batches
from egowatch.snapshots.store.repositories.outboxes import (
    OutboxName,
    count_outbox_entries,
    create_missing_outboxes,
    delete_outboxes_except,
    get_last_event_score_time,
    get_last_reject_seq,
    get_last_score_seq,
    list_score_entries,
)
from egowatch.snapshots.store.repositories.rejects import read_rejects

Message = tuple[bytes | None, bytes]
"""A key and a value."""

_MAX_ENTRIES_PER_READ = 2000
_SCORE_COLUMNS = ["id", "slice_start", "segment", "score", "model_version"]
_INTERNAL_EVENT_SCORE_COLUMNS = ["event_key", EFFECTIVE_TIME, "slice"]


@dataclass(frozen=True)
class Entry:
    """Messages that are published atomically. `seq` increases in commit order."""

    seq: int
    id: str
    messages: list[Message]


class Feed(ABC):
    """The source of one outbox's entries."""

    name: ClassVar[OutboxName]

    @abstractmethod
    def get_initial_seq(self, store: Store) -> int:
        """Return the `seq` after which a new outbox starts, so that it skips a replay's entries."""

    @abstractmethod
    def read_entries(self, store: Store, after_seq: int, max_message_bytes: int) -> list[Entry]:
        """Return the next page of entries. `max_message_bytes` limits a key plus its value."""

    def count_entries(self, store: Store, after_seq: int) -> int:
        return count_outbox_entries(store, self.name, after_seq)


class AlertFeed(Feed):
    name = "alerts"

    def get_initial_seq(self, store: Store) -> int:
        return 0  # `live_only` excludes a replay's alerts

    def read_entries(self, store: Store, after_seq: int, max_message_bytes: int) -> list[Entry]:
        entries = []
        for alert in read_alerts(store, after_seq, _MAX_ENTRIES_PER_READ, live_only=True):
            truncations = _iterate_alert_truncations(alert.payload)
            message = _build_message(alert.entity.encode(), truncations, max_message_bytes)
            entries.append(Entry(alert.seq, alert.alert_id, [message]))
        return entries


class RejectFeed(Feed):
    name = "rejects"

    def get_initial_seq(self, store: Store) -> int:
        return get_last_reject_seq(store)

    def read_entries(self, store: Store, after_seq: int, max_message_bytes: int) -> list[Entry]:
        entries = []
        for reject in read_rejects(store, after_seq, _MAX_ENTRIES_PER_READ):
            truncations = _iterate_reject_truncations(reject.payload)
            message = _build_message(b"egowatch", truncations, max_message_bytes)
            entries.append(Entry(reject.seq, str(reject.seq), [message]))
        return entries


class ScoreFeed(Feed):
    """Each entry is a span, so a provisional slice that is rescored is published again."""

    name = "scores"

    def get_initial_seq(self, store: Store) -> int:
        return get_last_score_seq(store)

    def read_entries(self, store: Store, after_seq: int, max_message_bytes: int) -> list[Entry]:
        entries = []
        for span in list_score_entries(store, after_seq, limit=1):
            scores = store.files.read_slices(
                "node_scores", span.first_slice, span.last_slice, detector=GRAPH_DETECTOR
            )
            messages: list[Message] = [
                (row["id"].encode(), msgspec.json.encode(row))
                for row in scores.select(_SCORE_COLUMNS).to_pylist()
            ]
            entries.append(Entry(span.seq, str(span.seq), messages))
        return entries


class EventScoreFeed(Feed):
    """An entry's id does not depend on batches or files, so each score is published once."""

    name = "event-scores"

    def get_initial_seq(self, store: Store) -> int:
        return get_last_event_score_time(store)

    def read_entries(self, store: Store, after_seq: int, max_message_bytes: int) -> list[Entry]:
        files = store.files.list_files(
            "event_scores", detector=TABULAR_DETECTOR, since=after_seq + 1
        )
        if not files:
            return []
        # One file bounds the size of a page. Batches are listed second, so that its own exist.
        last_time, last_slice = files[0].last_time, files[0].last_slice
        assert last_time is not None
        unscored = (
            batch for batch in list_batches(store) if batch.get_pending_shards(TABULAR_DETECTOR)
        )
        stop_time = min([last_time + 1, *(batch.start_time for batch in unscored)])
        if stop_time <= after_seq + 1:
            return []
        scores = read_score_range(store, TABULAR_DETECTOR, after_seq + 1, stop_time, last_slice)
        rows = scores.drop_columns(_INTERNAL_EVENT_SCORE_COLUMNS).to_pylist()
        messages = ((row["event_id"].encode(), msgspec.json.encode(row)) for row in rows)
        timed_messages = zip(scores[EFFECTIVE_TIME].to_pylist(), messages, strict=True)
        return [
            Entry(time, str(time), [message for _, message in group])
            for time, group in groupby(timed_messages, itemgetter(0))
        ]


FEEDS: dict[str, Feed] = {
    feed.name: feed for feed in (AlertFeed(), RejectFeed(), ScoreFeed(), EventScoreFeed())
}


def open_feeds(store: Store, settings: ServiceSettings, *, is_publisher: bool = True) -> list[Feed]:
    """Return the enabled feeds, and create their outboxes. Call it before storing live events.

    Only a process with `is_publisher` set deletes the outboxes of disabled feeds.
    """
    is_enabled = {"scores": settings.publish_scores, "event-scores": settings.publish_event_scores}
    feeds = [feed for name, feed in FEEDS.items() if is_enabled.get(name, True)]
    initial_seqs = {feed.name: feed.get_initial_seq(store) for feed in feeds}
    with store.commit() as commit:
        create_missing_outboxes(commit, initial_seqs)
        if is_publisher:
            delete_outboxes_except(commit, initial_seqs.keys())
    return feeds


def _build_message(key: bytes, candidates: Iterable[bytes], max_message_bytes: int) -> Message:
    """Pair `key` with the first of the `candidates` that is within `max_message_bytes`."""
    for value in candidates:
        if len(key) + len(value) <= max_message_bytes:
            return key, value
    raise EgowatchError(
        f"a message of {len(value)} bytes exceeds its topic's size limit even when truncated: "
        "raise max.message.bytes on the alerts and rejects topics. The message stays in the store, "
        "and is published once the limit allows it"
    )


def _iterate_alert_truncations(payload: str) -> Iterator[bytes]:
    """Yield the alert, then ever shorter truncations. The stored alert is not changed."""
    yield payload.encode()
    alert = msgspec.json.decode(payload) | {"truncated": True}
    centre_only = {name: items[:1] for name, items in alert["evidence"]["ego_graph"].items()}
    alert["evidence"]["ego_graph"] = centre_only | {"edges": []}
    yield msgspec.json.encode(alert)
    alert["evidence"] |= {"event": None, "edges": [], "neighbours": []}
    yield msgspec.json.encode(alert)
    yield msgspec.json.encode(alert | {"reasons": []})


def _iterate_reject_truncations(payload: str) -> Iterator[bytes]:
    yield payload.encode()
    yield msgspec.json.encode(msgspec.json.decode(payload) | {"record": ""})
