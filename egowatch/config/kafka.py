"""Kafka connection settings and topic names. No setting contains a secret."""

import re
from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

TopicRole = Literal["edges", "nodes", "labels", "alerts", "rejects", "scores", "event-scores"]


class KafkaSettings(Struct, frozen=True, kw_only=True):
    bootstrap: Annotated[str | None, Meta(description="Brokers, as host:port,host:port.")] = None
    topic_prefix: Annotated[str, Meta(description="Topics are PREFIX.edges and so on.")] = (
        "egowatch"
    )
    edges_topic: Annotated[str | None, Meta(description="Overrides PREFIX.edges.")] = None
    nodes_topic: Annotated[str | None, Meta(description="Overrides PREFIX.nodes.")] = None
    labels_topic: Annotated[str | None, Meta(description="Overrides PREFIX.labels.")] = None
    alerts_topic: Annotated[str | None, Meta(description="Overrides PREFIX.alerts.")] = None
    rejects_topic: Annotated[str | None, Meta(description="Overrides PREFIX.rejects.")] = None
    scores_topic: Annotated[str | None, Meta(description="Overrides PREFIX.scores.")] = None
    event_scores_topic: Annotated[
        str | None, Meta(description="Overrides PREFIX.event-scores.")
    ] = None
    security_protocol: Annotated[
        Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"] | None,
        Meta(description="Default: SASL_SSL with a user name, SSL with a TLS file."),
    ] = None
    tls_ca: Annotated[
        str | None, Meta(description="A PEM file of CA certificates. Default: the system's.")
    ] = None
    tls_cert: Annotated[str | None, Meta(description="A PEM certificate, for mutual TLS.")] = None
    tls_key: Annotated[
        str | None,
        Meta(
            description="The PEM private key of --tls-cert. Its password is read from"
            " EGOWATCH_TLS_KEY_PASSWORD[_FILE]."
        ),
    ] = None
    sasl_mechanism: Annotated[
        Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"],
        Meta(description="The SASL authentication mechanism."),
    ] = "PLAIN"
    sasl_username: Annotated[
        str | None,
        Meta(description="The SASL user. The password is read from EGOWATCH_SASL_PASSWORD[_FILE]."),
    ] = None

    def __post_init__(self) -> None:
        topics = {role: self.get_topic(role) for role in get_args(TopicRole)}
        for role, topic in topics.items():
            if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", topic):
                raise ValueError(
                    f"{topic!r} is not a valid name for the {role} topic: use 1 to 249 letters,"
                    " digits, . _ and -"
                )
            roles = [other_role for other_role in topics if topics[other_role] == topic]
            if len(roles) > 1:
                raise ValueError(
                    f"the topic {topic!r} is named for two purposes: {roles[0]} and {roles[1]}"
                )
        if self.effective_protocol.startswith("SASL") != bool(self.sasl_username):
            raise ValueError(
                "--sasl-username is required with a SASL --security-protocol, and invalid with any"
                f" other; got {self.effective_protocol}"
            )
        if (self.tls_ca or self.tls_cert) and not self.effective_protocol.endswith("SSL"):
            raise ValueError(
                "--tls-ca and --tls-cert require --security-protocol SSL or SASL_SSL;"
                f" got {self.effective_protocol}"
            )
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key requires --tls-cert")

    @property
    def effective_protocol(self) -> str:
        """`security_protocol`, or its default for the other settings."""
        non_sasl_protocol = "SSL" if self.tls_ca or self.tls_cert else "PLAINTEXT"
        return self.security_protocol or ("SASL_SSL" if self.sasl_username else non_sasl_protocol)

    def get_topic(self, role: TopicRole) -> str:
        return self.get_topic_override(role) or f"{self.topic_prefix}.{role}"

    def get_topic_override(self, role: TopicRole) -> str | None:
        name: str | None = getattr(self, f"{role}_topic".replace("-", "_"))
        return name
