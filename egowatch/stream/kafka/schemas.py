"""Deserialises the Schema Registry wire format: a zero byte, a schema id, then JSON or Avro."""

import io
import json
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec

from egowatch.config.secrets import read_secret
from egowatch.config.settings import Settings
from egowatch.errors import EgowatchError, UnavailableError
from egowatch.stream.ingest.decoding.canonical_text import (
    format_bytes,
    format_decimal,
    format_unscaled_decimal,
)
from egowatch.stream.ingest.decoding.message_decoder import REGISTRY_HEADER_BYTES

_NOT_FOUND_ERROR_CODES = (40401, 40402, 40403)  # subject, version, schema id
_MAX_SCHEMA_ID = 2**31 - 1
_JSON_TYPES = frozenset({str, int, float, bool, type(None)})
_JSON_SCHEMA = object()
"""Sentinel for any JSON schema: such a message body needs no conversion."""
_HEXADECIMAL_TYPE = "egowatch-hexadecimal"
"""The logical type that is given to a plain `fixed`, which fastavro would return like `bytes`."""


class SchemaRegistry:
    def __init__(self, settings: Settings) -> None:
        try:
            import fastavro
            from confluent_kafka.schema_registry import SchemaRegistryClient, SchemaRegistryError
        except ImportError as error:
            raise EgowatchError("--schema-registry requires the `registry` extra") from error
        self._url = settings.service.schema_registry or ""
        self._fastavro = fastavro
        fastavro.read.LOGICAL_READERS[f"fixed-{_HEXADECIMAL_TYPE}"] = lambda data, *_: data.hex()
        self._registry_error_type = SchemaRegistryError
        try:
            self._client = SchemaRegistryClient(_build_client_options(self._url, settings))
        except ValueError as error:
            raise EgowatchError(f"--schema-registry: {error}") from error
        self._get_cached_schema = lru_cache(maxsize=1024)(self._fetch_schema)

    def deserialise_message(self, message: bytes) -> bytes:
        """Return the body of `message` as JSON.

        Raises ValueError if the message is invalid, and EgowatchError or UnavailableError if a
        request to the registry fails.
        """
        if len(message) < REGISTRY_HEADER_BYTES:
            raise ValueError("the message is too short for a Schema Registry header")
        schema_id = int.from_bytes(message[1:REGISTRY_HEADER_BYTES])
        body = message[REGISTRY_HEADER_BYTES:]
        schema = self._get_cached_schema(schema_id)
        if schema is _JSON_SCHEMA:
            return body
        try:
            record = self._fastavro.schemaless_reader(io.BytesIO(body), schema)
            return msgspec.json.encode(_convert_avro_value(record))
        except Exception as error:  # invalid bytes can make fastavro raise any exception type
            raise ValueError(f"the message does not match Avro schema {schema_id}") from error

    def _fetch_schema(self, schema_id: int) -> Any:
        if schema_id > _MAX_SCHEMA_ID:
            # The registry's response to such an id is the same as to a wrong URL.
            raise ValueError(f"the Schema Registry has no schema {schema_id}")
        schema = self._call_registry(self._client.get_schema, schema_id)
        if schema.schema_type == "JSON":
            return _JSON_SCHEMA
        if schema.schema_type not in (None, "AVRO"):
            raise ValueError(f"schema {schema_id} is {schema.schema_type}, not JSON or Avro")
        return self._parse_avro_schema(schema, {})

    def _parse_avro_schema(self, schema: Any, named_schemas: dict[str, Any]) -> Any:
        """Parse `schema` after its references. fastavro adds each named type to `named_schemas`."""
        for reference in schema.references or ():
            if reference.name not in named_schemas:
                registered_schema = self._call_registry(
                    self._client.get_version, reference.subject, reference.version
                )
                self._parse_avro_schema(registered_schema.schema, named_schemas)
        try:
            definition = json.loads(schema.schema_str, object_hook=_annotate_fixed_type)
            return self._fastavro.parse_schema(definition, named_schemas)
        except Exception as error:  # fastavro's exceptions have no common base class
            raise ValueError(f"the message's Avro schema is invalid: {error}") from error

    def _call_registry(self, client_method: Any, *arguments: object) -> Any:
        """Call `client_method` and translate its errors. `arguments[0]` identifies the schema."""
        location = f"the Schema Registry at {self._url}"
        try:
            return client_method(*arguments)
        except self._registry_error_type as error:
            if error.error_code in _NOT_FOUND_ERROR_CODES:
                raise ValueError(f"the Schema Registry has no schema {arguments[0]}") from error
            is_transient = error.http_status_code >= 500 or error.http_status_code in (408, 429)
            error_type = UnavailableError if is_transient else EgowatchError
            raise error_type(f"{location} returned HTTP status {error.http_status_code}") from error
        except Exception as error:  # the client does not wrap its HTTP library's exceptions
            raise UnavailableError(f"{location} did not respond: {error}") from error


def _annotate_fixed_type(definition: dict[str, Any]) -> dict[str, Any]:
    if definition.get("type") == "fixed" and "size" in definition:
        definition.setdefault("logicalType", _HEXADECIMAL_TYPE)
    return definition


def _convert_avro_value(value: Any) -> Any:
    """Give decimals and bytes the text that they have in Parquet. msgspec encodes the rest."""
    if isinstance(value, dict):
        if value.keys() == {"scale", "value"} and isinstance(value["value"], bytes):
            # Debezium's VariableScaleDecimal.
            return format_unscaled_decimal(value["value"], value["scale"])
        return {
            name: item if type(item) in _JSON_TYPES else _convert_avro_value(item)
            for name, item in value.items()
        }
    if isinstance(value, list):
        # Only a list of numbers becomes a feature for each index.
        return [
            float(item) if isinstance(item, Decimal) else _convert_avro_value(item)
            for item in value
        ]
    if isinstance(value, Decimal):
        return format_decimal(value)
    return format_bytes(value) if isinstance(value, bytes) else value


def _build_client_options(url: str, settings: Settings) -> dict[str, Any]:
    if "@" in url:
        # The message omits the URL, which may contain a password.
        raise EgowatchError(
            "--schema-registry must not contain credentials: pass --registry-username"
        )
    options: dict[str, Any] = {"url": url, "timeout": 10, "max.retries": 0}
    if settings.service.registry_ca:
        options["ssl.ca.location"] = settings.service.registry_ca
    if username := settings.service.registry_username:
        if not (password := read_secret("EGOWATCH_REGISTRY_PASSWORD")):
            raise EgowatchError(
                "--registry-username requires a password: set EGOWATCH_REGISTRY_PASSWORD or"
                " EGOWATCH_REGISTRY_PASSWORD_FILE"
            )
        options["basic.auth.user.info"] = f"{username}:{password}"
    return options
