"""Administrative requests: topic metadata, topic creation and offsets."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Literal, Self

import kafka
from aiokafka import TopicPartition
from kafka import errors
from kafka.admin import ConfigResource
from kafka.protocol.consumer import IsolationLevel, OffsetSpec

from egowatch.errors import EgowatchError
from egowatch.snapshots.events import TABLES
from egowatch.stream.kafka.connection import REQUEST_TIMEOUT_MS, Connection

Offsets = dict[TopicPartition, int]

_DEFAULT_MAX_MESSAGE_BYTES = 1_000_000
_OFFSET_QUERIES = {
    "start": (OffsetSpec.EARLIEST, IsolationLevel.READ_UNCOMMITTED),
    "committed": (OffsetSpec.LATEST, IsolationLevel.READ_COMMITTED),
    "end": (OffsetSpec.LATEST, IsolationLevel.READ_UNCOMMITTED),
}
# The broker does not reveal whether a topic exists to a user who has no permission on it.
_MISSING_TOPIC_ERRORS = (errors.UnknownTopicOrPartitionError, errors.TopicAuthorizationFailedError)


class Admin:
    """A blocking, thread-safe admin client."""

    def __init__(self, connection: Connection) -> None:
        connection.check_connectivity()
        self.connection = connection
        with connection.translate_errors("connect"):
            self._client = connection.create_admin_client()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def list_partitions(
        self, required_topics: Collection[str], optional_topics: Collection[str] = ()
    ) -> dict[TopicPartition, str]:
        """Map each partition of the topics to its topic id. Optional topics may be missing."""
        with self.connection.translate_errors("list topics"):
            topics = self._client.describe_topics([*required_topics, *optional_topics])
        topic_ids = {}
        for topic in topics:
            name, error_type = topic["name"], errors.for_code(topic["error_code"])
            if name in optional_topics and error_type in _MISSING_TOPIC_ERRORS:
                continue
            if error_type is errors.UnknownTopicOrPartitionError:
                raise EgowatchError(
                    f"the topic {name} does not exist at {self.connection.settings.bootstrap}: "
                    "create it, or check --topic-prefix"
                )
            if error_type is not errors.NoError:
                with self.connection.translate_errors(f"describe {name}"):
                    raise error_type(name)
            for partition in topic["partitions"]:
                topic_id = str(topic.get("topic_id") or "")
                topic_ids[TopicPartition(name, partition["partition_index"])] = topic_id
        return topic_ids

    def list_input_partitions(self) -> dict[TopicPartition, str]:
        """Map each partition of the input topics to its topic id.

        The nodes and labels topics are optional, unless the settings override their names.
        """
        settings = self.connection.settings
        required_topics = [
            settings.get_topic(table)
            for table in TABLES
            if table == "edges" or settings.get_topic_override(table)
        ]
        optional_topics = {settings.get_topic(table) for table in TABLES} - set(required_topics)
        return self.list_partitions(required_topics, optional_topics)

    def get_offsets(
        self,
        partitions: Collection[TopicPartition],
        boundary: Literal["start", "committed", "end"],
    ) -> Offsets:
        """Return each partition's offset at `boundary`.

        "committed" is the last stable offset: the start of the oldest open transaction, or the end
        offset if no transaction is open.
        """
        spec, isolation_level = _OFFSET_QUERIES[boundary]
        request = {kafka.TopicPartition(*partition): spec for partition in partitions}
        with self.connection.translate_errors("list offsets"):
            response = (
                self._client.list_partition_offsets(request, isolation_level) if request else {}
            )
        return {TopicPartition(*partition): result.offset for partition, result in response.items()}

    def create_topics(self, topics: Collection[str], partition_count: int | None = None) -> None:
        """Create the `topics` that do not exist. Unspecified options take the cluster defaults."""
        existing_topics = {partition.topic for partition in self.list_partitions((), topics)}
        for name in set(topics) - existing_topics:
            with self.connection.translate_errors(f"create {name}"):
                with suppress(errors.TopicAlreadyExistsError):
                    self._client.create_topics({name: {"num_partitions": partition_count or -1}})
                self._client.wait_for_topics([name], timeout_ms=2 * REQUEST_TIMEOUT_MS)

    def get_max_message_bytes(self, topic: str) -> int:
        with self.connection.translate_errors(f"describe {topic}"):
            try:
                resource = ConfigResource("topic", topic, {"max.message.bytes": None})
                configs = self._client.describe_configs([resource], config_filter="all")
                return int(configs["topic"][topic]["max.message.bytes"]["value"])
            except (errors.TopicAuthorizationFailedError, KeyError):
                return _DEFAULT_MAX_MESSAGE_BYTES

    def commit_group_offsets(self, group_id: str, offsets: Mapping[tuple[str, int], int]) -> None:
        """Commit `offsets` for lag dashboards. The service never reads them back."""
        request = {
            kafka.TopicPartition(*partition): kafka.OffsetAndMetadata(offset, "", -1)
            for partition, offset in offsets.items()
        }
        with self.connection.translate_errors(f"commit offsets for {group_id}"):
            self._client.alter_group_offsets(group_id, request)
