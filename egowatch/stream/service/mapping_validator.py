"""Stops the service if its read settings would turn a whole topic into rejects.

The store records the topics for which the current settings have not yet produced a valid event.
Only those topics can stop the service. A faulty producer therefore cannot stop a service whose
settings have worked, or prevent it from restarting.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec
import pyarrow as pa
from aiokafka import TopicPartition

from egowatch.config.settings import Settings, dump_options
from egowatch.errors import EgowatchError
from egowatch.snapshots.events import TABLES
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.repositories.partitions import read_positions
from egowatch.stream.kafka.admin import Admin

_STATE_KEY = "reading_trial"
_FATAL_REJECT_COUNT = 100


class _VerificationState(msgspec.Struct, frozen=True):
    """The value of `_STATE_KEY` in the store's metadata."""

    encoded_settings: str = msgspec.field(name="settings")
    unverified_topics: list[str] = msgspec.field(name="doubted")


class _RejectKey(NamedTuple):
    topic: str
    cause: str
    field: str


class MappingValidator:
    def __init__(self, store: Store, settings: Settings, admin: Admin) -> None:
        self._tolerate_rejects = settings.service.tolerate_rejects
        self._reject_counts: Counter[_RejectKey] = Counter()
        self._reason_texts: dict[_RejectKey, str] = {}
        self._all_topics_verified = False
        topics = [settings.kafka.get_topic(table) for table in TABLES]
        initial_state = _VerificationState(
            encoded_settings=msgspec.json.encode([topics, dump_options(settings.reading)]).decode(),
            unverified_topics=sorted(
                {settings.kafka.get_topic("edges"), *_find_unread_topics(store, admin)}
            ),
        )
        with store.commit() as commit:
            if commit.get_metadata(_STATE_KEY) is None or (
                _load_state(commit).encoded_settings != initial_state.encoded_settings
            ):
                _save_state(commit, initial_state)

    def check_batch(
        self,
        commit: Commit,
        event_counts: Mapping[TopicPartition, int],
        topic_rejects: Iterable[tuple[str, pa.Table]],
    ) -> None:
        """Mark the topics that have valid events in `event_counts` as verified.

        Raises EgowatchError once a topic that is still unverified has had `_FATAL_REJECT_COUNT`
        rejects with the same fixable cause and field, unless --tolerate-rejects is set.
        """
        if self._all_topics_verified:
            return
        state = _load_state(commit)
        verified_topics = {partition.topic for partition, count in event_counts.items() if count}
        unverified_topics = [
            topic for topic in state.unverified_topics if topic not in verified_topics
        ]
        _save_state(commit, _VerificationState(state.encoded_settings, unverified_topics))
        # Use the state as it was loaded, because this commit may still be rolled back.
        self._all_topics_verified = not state.unverified_topics
        if not self._tolerate_rejects:
            for topic, rejects in topic_rejects:
                if topic in unverified_topics:
                    self._count_fixable_rejects(topic, rejects)
            self._check_reject_counts(unverified_topics)

    def _count_fixable_rejects(self, topic: str, rejects: pa.Table) -> None:
        for reject in rejects.select(["fixable_cause", "fixable_field", "reason"]).to_pylist():
            if reject["fixable_cause"] is not None:
                reject_key = _RejectKey(topic, reject["fixable_cause"], reject["fixable_field"])
                self._reject_counts[reject_key] += 1
                self._reason_texts.setdefault(reject_key, reject["reason"])

    def _check_reject_counts(self, unverified_topics: list[str]) -> None:
        for reject_key, count in self._reject_counts.most_common():
            if count >= _FATAL_REJECT_COUNT and reject_key.topic in unverified_topics:
                raise EgowatchError(
                    f"topic {reject_key.topic!r} has had no valid message, and {count:,} records"
                    f" were rejected because {self._reason_texts[reject_key]}. If the options are"
                    " correct and the messages are invalid, pass --tolerate-rejects"
                )


def _load_state(commit: Commit) -> _VerificationState:
    return msgspec.convert(commit.get_metadata(_STATE_KEY), _VerificationState)


def _save_state(commit: Commit, state: _VerificationState) -> None:
    commit.set_metadata(_STATE_KEY, msgspec.to_builtins(state))


def _find_unread_topics(store: Store, admin: Admin) -> set[str]:
    """Return the input topics that have messages after the store's offsets."""
    next_offsets = {
        partition: position.next_offset for partition, position in read_positions(store).items()
    }
    end_offsets = admin.get_offsets(admin.list_input_partitions(), "end")
    return {
        partition.topic
        for partition, end_offset in end_offsets.items()
        if end_offset > next_offsets.get(partition, 0)
    }
