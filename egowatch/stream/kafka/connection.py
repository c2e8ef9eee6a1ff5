"""Creates clients of both Kafka libraries from `KafkaSettings`, and translates their errors."""

import asyncio
import logging
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import aiokafka.errors
import kafka.errors
from aiokafka import AIOKafkaConsumer
from aiokafka.conn import collect_hosts, create_conn

from egowatch.config.kafka import KafkaSettings
from egowatch.config.secrets import read_secret
from egowatch.errors import EgowatchError, UnavailableError

REQUEST_TIMEOUT_MS = 15_000
_CONNECT_TIMEOUT_SECONDS = 6
_MAX_PRODUCER_BATCH_BYTES = 256 << 10
_RECONNECT_OPTIONS = {"bootstrap_timeout_ms": REQUEST_TIMEOUT_MS, "reconnect_backoff_max_ms": 1000}
_CLIENT_ERRORS = (kafka.errors.KafkaError, aiokafka.errors.KafkaError)
# Keyed by broker error code, because the two libraries have separate exception classes.
_NON_RETRIABLE_ERRORS = {
    10: "a message is larger than the topic's max.message.bytes",
    17: "the topic name is invalid",
    29: "the user is not authorised for the topic",
    30: "the user is not authorised for the consumer group",
    31: "the user lacks a cluster-level permission",
    37: "the partition count is invalid",
    38: "the cluster has too few brokers for its default replication factor",
    44: "the request violates a broker policy",
    53: "the user is not authorised for the transactional id",
    87: "the records are invalid for the topic; check whether it is compacted",
}

# Both libraries log every failed attempt, and kafka-python logs its password at debug level.
for _logger_name in ("aiokafka", "kafka"):
    logging.getLogger(_logger_name).setLevel(logging.CRITICAL)


def force_close_producer(producer: kafka.KafkaProducer) -> None:
    """Close `producer` immediately, discarding unsent messages."""
    try:
        producer.close(timeout=0)
    except kafka.errors.KafkaTimeoutError:
        # With messages pending, `close` raises before it has stopped the sender thread.
        producer._sender.force_close()


class Connection:
    def __init__(self, settings: KafkaSettings) -> None:
        if not settings.bootstrap:
            raise EgowatchError("--bootstrap is required: set it to the brokers, as host:port")
        self.settings = settings
        self._servers = [server.strip() for server in settings.bootstrap.split(",")]
        self._security_options = _build_security_options(settings)

    def create_consumer(self, **overrides: Any) -> AIOKafkaConsumer:
        """Create a `read_committed` consumer with no automatic offset reset or offset commit."""
        defaults = {
            "auto_offset_reset": "none",
            "enable_auto_commit": False,
            "fetch_max_wait_ms": 100,
        }
        return AIOKafkaConsumer(
            **self._build_client_options(isolation_level="read_committed", **defaults | overrides)
        )

    def create_producer(self, max_message_bytes: int, **options: Any) -> kafka.KafkaProducer:
        """Create a producer, which the caller must close with `force_close_producer`."""
        return kafka.KafkaProducer(
            **self._build_client_options(
                **_RECONNECT_OPTIONS,
                max_request_size=max_message_bytes,
                # The broker applies max.message.bytes to a whole record batch.
                batch_size=min(max_message_bytes, _MAX_PRODUCER_BATCH_BYTES),
                linger_ms=20,
                allow_auto_create_topics=False,
                metrics_enabled=False,
                **options,
            )
        )

    def create_admin_client(self) -> kafka.KafkaAdminClient:
        return kafka.KafkaAdminClient(**self._build_client_options(**_RECONNECT_OPTIONS))

    def check_connectivity(self) -> None:
        """Connect and authenticate once, and raise `EgowatchError` with the cause of a failure.

        The clients themselves would retry a wrong password, and report only a timeout.
        """
        try:
            addresses = collect_hosts(self._servers, randomize=False)
        except ValueError as error:
            raise EgowatchError(f"--bootstrap takes host:port,host:port ({error})") from error
        asyncio.run(self._probe_brokers([(host, port) for host, port, _ in addresses]))

    @contextmanager
    def translate_errors(self, operation: str) -> Iterator[None]:
        """Convert client errors to `UnavailableError` if retriable, and else to `EgowatchError`.

        `operation` is a verb phrase for the error message, such as "list topics".
        """
        try:
            yield
        except _CLIENT_ERRORS as error:
            causes = (error, *error.args)
            for code in (getattr(cause, "errno", None) for cause in causes):
                if code in _NON_RETRIABLE_ERRORS:
                    raise EgowatchError(
                        f"Kafka rejected the request to {operation}: {_NON_RETRIABLE_ERRORS[code]}"
                    ) from error
            raise UnavailableError(
                f"Kafka at {self.settings.bootstrap} failed to {operation}: {error}"
            ) from error

    def _build_client_options(self, **overrides: Any) -> dict[str, Any]:
        """Merge `overrides` into the keyword arguments that all clients accept."""
        common_options = {
            "bootstrap_servers": self._servers,
            "client_id": "egowatch",
            "request_timeout_ms": REQUEST_TIMEOUT_MS,
        }
        return common_options | self._security_options | overrides

    async def _probe_brokers(self, addresses: list[tuple[str, int]]) -> None:
        """Return as soon as one broker accepts a connection."""
        error_messages = []
        for probe in asyncio.as_completed([self._probe_broker(*address) for address in addresses]):
            if (error_message := await probe) is None:
                return
            error_messages.append(error_message)
        raise EgowatchError("; ".join(error_messages))

    async def _probe_broker(self, host: str, port: int) -> str | None:
        """Return an error message, or None if the connection succeeds."""
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
                options = self._security_options
                (await create_conn(host, port, client_id="egowatch", **options)).close()
        except (OSError, ValueError, aiokafka.errors.KafkaError) as error:
            return f"cannot connect to Kafka at {host}:{port}: {self._describe_error(error)}"
        return None

    def _describe_error(self, error: Exception) -> str:
        settings = self.settings
        protocol_hint = (
            f"check that the broker uses {settings.effective_protocol}; see --security-protocol"
        )
        match error:
            case ssl.SSLCertVerificationError():
                return f"its certificate is not trusted ({error.verify_message}); see --tls-ca"
            case aiokafka.errors.SaslAuthenticationFailed():
                return f"authentication failed for {settings.sasl_username}: wrong user or password"
            case aiokafka.errors.UnsupportedSaslMechanismError():
                return f"the broker does not support --sasl-mechanism {settings.sasl_mechanism}"
            case ConnectionRefusedError():
                return "the connection was refused"
            case TimeoutError():
                return (
                    f"no response within {_CONNECT_TIMEOUT_SECONDS} s. "
                    f"If the broker is running, {protocol_hint}"
                )
            case ssl.SSLError() | ConnectionError() | aiokafka.errors.KafkaError():
                uses_tls = "SSL" in settings.effective_protocol
                tls_hint = ", and --tls-cert if it requires mutual TLS" if uses_tls else ""
                return f"the handshake failed: {protocol_hint}{tls_hint}"
        return str(error)


def _build_security_options(settings: KafkaSettings) -> dict[str, Any]:
    options: dict[str, Any] = {"security_protocol": settings.effective_protocol}
    if settings.effective_protocol.endswith("SSL"):
        options["ssl_context"] = _create_tls_context(settings)
    if settings.sasl_username:
        if not (password := read_secret("EGOWATCH_SASL_PASSWORD")):
            raise EgowatchError(
                "--sasl-username requires a password: "
                "set EGOWATCH_SASL_PASSWORD or EGOWATCH_SASL_PASSWORD_FILE"
            )
        options["sasl_mechanism"] = settings.sasl_mechanism
        options["sasl_plain_username"] = settings.sasl_username
        options["sasl_plain_password"] = password
    return options


def _create_tls_context(settings: KafkaSettings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.tls_ca)
    except OSError as error:
        raise EgowatchError(f"cannot load --tls-ca {settings.tls_ca}: {error}") from error
    if settings.tls_cert:
        # With `password=None`, OpenSSL would prompt for one on the terminal.
        password = read_secret("EGOWATCH_TLS_KEY_PASSWORD") or ""
        try:
            context.load_cert_chain(settings.tls_cert, settings.tls_key, password)
        except OSError as error:
            raise EgowatchError(
                f"cannot load --tls-cert {settings.tls_cert} with its key ({error}); "
                "an encrypted key requires EGOWATCH_TLS_KEY_PASSWORD"
            ) from error
    return context
