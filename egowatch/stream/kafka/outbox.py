"""Publishes a feed's entries to its topic, exactly once for `read_committed` consumers.

1. Start a transactional producer with a stable transactional id. This fences any earlier producer
   and resolves the transaction that it left open.
2. Read the topic from the recorded offsets, and collect the ids of the entries already delivered.
3. Send the next entries, except those already delivered, in one transaction.
4. Record the last published sequence number and the topic's offsets in the catalogue.

Step 2 recovers from a crash between steps 3 and 4. After any failure the outbox restarts at step 1.
"""

import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

from aiokafka import ConsumerRecord
from kafka import KafkaProducer
from kafka.errors import KafkaTimeoutError

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.outboxes import (
    OutboxState,
    get_outbox_state,
    save_outbox_state,
)
from egowatch.stream.kafka.admin import Admin
from egowatch.stream.kafka.connection import REQUEST_TIMEOUT_MS, force_close_producer
from egowatch.stream.kafka.feeds import Entry, Feed
from egowatch.stream.kafka.tail import read_offset_ranges

STORE_HEADER = "egowatch-store"
ENTRY_HEADER = "egowatch-entry"

_COMMIT_TIMEOUT_SECONDS = 10
_MESSAGE_OVERHEAD_BYTES = 256  # the record batch header, the record fields and the two headers


@dataclass
class _ProducerSession:
    """A producer, and its progress in the same terms as `OutboxState`."""

    producer: KafkaProducer
    max_message_bytes: int
    published_seq: int = 0
    offsets: dict[str, int] = field(default_factory=dict)
    delivered_ids: set[str] = field(default_factory=set)


class Outbox:
    def __init__(self, store: Store, admin: Admin, feed: Feed) -> None:
        self._store = store
        self._admin = admin
        self._feed = feed
        self._topic = admin.connection.settings.get_topic(feed.name)
        self._session: _ProducerSession | None = None

    def run_step(self, *leases: Lease) -> bool:
        """Publish the next page of entries. Return False if there are none."""
        try:
            with self._admin.connection.translate_errors(f"accept messages for {self._topic}"):
                session = self._session or self._open_session(leases)
                entries = self._feed.read_entries(
                    self._store, session.published_seq, session.max_message_bytes
                )
                if not entries:
                    return False
                undelivered = [entry for entry in entries if entry.id not in session.delivered_ids]
                self._send_entries(session, undelivered)
            session.published_seq = entries[-1].seq
            session.delivered_ids -= {entry.id for entry in entries}
            self._save_progress(session, leases)
        except BaseException:
            self.close()
            raise
        return True

    def is_empty(self) -> bool:
        state = get_outbox_state(self._store, self._feed.name)
        return not self._feed.count_entries(self._store, state.published_seq)

    def close(self) -> None:
        session, self._session = self._session, None
        if session:
            force_close_producer(session.producer)

    def _open_session(self, leases: tuple[Lease, ...]) -> _ProducerSession:
        # Check the leases first: a replaced instance must not fence its successor's producer.
        with self._store.commit(*leases):
            pass
        self._admin.create_topics([self._topic])
        topic_max_bytes = self._admin.get_max_message_bytes(self._topic)
        producer = self._admin.connection.create_producer(
            topic_max_bytes,
            # The id includes the topic, because copies of one replay have the same store id.
            transactional_id=f"egowatch-{self._store.id}-{self._topic}",
            retry_backoff_ms=20,
            max_block_ms=2 * REQUEST_TIMEOUT_MS,
        )
        session = _ProducerSession(producer, topic_max_bytes - _MESSAGE_OVERHEAD_BYTES)
        self._session = session
        producer.init_transactions()
        self._recover_progress(session)
        self._save_progress(session, leases)
        return session

    def _recover_progress(self, session: _ProducerSession) -> None:
        state, store_id = get_outbox_state(self._store, self._feed.name), self._store.id.encode()
        partitions = self._admin.list_partitions([self._topic])
        end_offsets = self._admin.get_offsets(partitions, "end")

        def collect_delivered_ids(records: list[ConsumerRecord]) -> None:
            for headers in (dict(record.headers) for record in records):
                if headers.get(STORE_HEADER) == store_id:
                    session.delivered_ids.add(headers[ENTRY_HEADER].decode())

        if state.topic == self._topic:
            session.delivered_ids.update(state.delivered_ids)
            start_offsets = {}
            for partition in partitions:
                offset = state.offsets.get(str(partition.partition), 0)
                # An offset beyond the end offset was recorded before the topic was recreated.
                start_offsets[partition] = offset if offset <= end_offsets[partition] else 0
            read_offset_ranges(self._admin, start_offsets, end_offsets, collect_delivered_ids)
        session.published_seq = state.published_seq
        session.offsets = {str(key.partition): offset for key, offset in end_offsets.items()}

    def _send_entries(self, session: _ProducerSession, entries: list[Entry]) -> None:
        if not any(entry.messages for entry in entries):
            return
        producer, futures = session.producer, []
        producer.begin_transaction()
        for entry in entries:
            headers = [(STORE_HEADER, self._store.id.encode()), (ENTRY_HEADER, entry.id.encode())]
            futures += [
                producer.send(self._topic, value, key, headers) for key, value in entry.messages
            ]
        producer.flush(timeout=2 * REQUEST_TIMEOUT_MS / 1000)
        results = [future.get() for future in futures]
        _commit_transaction(producer)
        session.offsets |= {str(result.partition): result.offset + 1 for result in results}

    def _save_progress(self, session: _ProducerSession, leases: tuple[Lease, ...]) -> None:
        state = OutboxState(
            self._feed.name,
            session.published_seq,
            self._topic,
            session.offsets,
            sorted(session.delivered_ids),
        )
        with self._store.commit(*leases) as commit:
            save_outbox_state(commit, state)


def _commit_transaction(producer: KafkaProducer) -> None:
    """Commit with a timeout.

    If the transaction coordinator is down, kafka-python 3.0 drops the request and blocks for ever.
    """
    future: Future[None] = Future()

    def run_commit() -> None:
        try:
            future.set_result(producer.commit_transaction())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_commit, daemon=True).start()
    try:
        future.result(_COMMIT_TIMEOUT_SECONDS)
    except TimeoutError:
        raise KafkaTimeoutError(
            f"the transaction commit timed out after {_COMMIT_TIMEOUT_SECONDS} s"
        ) from None
