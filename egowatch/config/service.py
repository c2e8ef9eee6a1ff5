"""Settings for the live service: its role, timeouts, Schema Registry and monitoring."""

from typing import TYPE_CHECKING, Annotated, Literal

from msgspec import Meta, Struct

from egowatch.config.detector_names import DETECTOR_NAMES
from egowatch.config.units import Duration

if TYPE_CHECKING:
    Role = str
else:
    # Each detector's scoring workers are a role of their own.
    Role = Literal["ingest", *DETECTOR_NAMES, "train", "alert", "score", "console"]

_DEFAULT_LATENESS = Duration.parse("5s")


class ServiceSettings(Struct, frozen=True, kw_only=True):
    role: Annotated[
        Role | None, Meta(description="Run as one worker of a cluster. Default: run every role.")
    ] = None
    session_timeout: Annotated[
        Duration, Meta(description="Reassign a worker's tasks if it is unresponsive for this long.")
    ] = Duration.parse("15s")
    allowed_lateness: Annotated[
        Duration | None,
        Meta(description="Keep a slice open this long past its end. Default: 5s, at most a slice."),
    ] = None
    idle_timeout: Annotated[
        Duration, Meta(description="Stop waiting for a partition that has been idle this long.")
    ] = Duration.parse("10s")
    skip_lost_events: Annotated[
        bool, Meta(description="Continue if Kafka has deleted events that were not read yet.")
    ] = False
    tolerate_rejects: Annotated[
        bool, Meta(description="Continue if the settings match none of a topic's messages.")
    ] = False
    publish_scores: Annotated[
        bool, Meta(description="Send every graph score to the scores topic.")
    ] = False
    publish_event_scores: Annotated[
        bool, Meta(description="Send every event's score to the event-scores topic.")
    ] = False
    group: Annotated[
        str | None,
        Meta(description="The consumer group for lag monitoring. Default: the topic prefix."),
    ] = None
    schema_registry: Annotated[
        str | None, Meta(description="The URL of a Schema Registry, for Avro messages.")
    ] = None
    registry_ca: Annotated[
        str | None, Meta(description="A PEM file of CA certificates for the Schema Registry.")
    ] = None
    registry_username: Annotated[
        str | None,
        Meta(
            description="The Schema Registry user. The password is read from"
            " EGOWATCH_REGISTRY_PASSWORD[_FILE]."
        ),
    ] = None
    http_host: Annotated[
        str, Meta(description="The listen address for health checks, metrics and /v1/score.")
    ] = "127.0.0.1"
    http_port: Annotated[
        int,
        Meta(
            ge=0,
            le=65535,
            description="The listen port. 0 selects a free one, which `egowatch status` shows.",
        ),
    ] = 0
    log_level: Annotated[
        Literal["info", "warning", "error"], Meta(description="The minimum level that is logged.")
    ] = "info"

    def get_allowed_lateness(self, slice_width: int) -> int:
        if self.allowed_lateness is None:
            return min(_DEFAULT_LATENESS, slice_width)
        return self.allowed_lateness
