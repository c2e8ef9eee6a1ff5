"""Decodes Kafka message values into events."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import msgspec

from egowatch.config.reading import ReadSettings
from egowatch.snapshots.events import Events, TableName
from egowatch.stream.ingest.decoding.arrow_records import ARROW_STREAM_PREFIX, parse_arrow_message
from egowatch.stream.ingest.decoding.derivation import apply_steps, list_steps, parse_steps
from egowatch.stream.ingest.decoding.fields import parse_map
from egowatch.stream.ingest.decoding.inventory import FieldInventory
from egowatch.stream.ingest.decoding.json_records import parse_json_records
from egowatch.stream.ingest.decoding.limits import InvalidRecordError
from egowatch.stream.ingest.decoding.preparation import prepare_records
from egowatch.stream.ingest.decoding.records import Records, Reject, build_reject_table
from egowatch.stream.ingest.decoding.rejects import MessageOrigin, Origin
from egowatch.stream.ingest.decoding.time_formats import translate_time_format
from egowatch.stream.ingest.decoding.validation import EMPTY_EVENTS, validate_records

REGISTRY_HEADER_BYTES = 5


class MessageDecoder:
    """Decodes JSON objects and Arrow IPC streams. An invalid message becomes a reject.

    `deserialise_framed` converts a message with a Schema Registry header to JSON or a dict, and
    raises ValueError if the message is invalid. Its other exceptions, such as those of a registry
    outage, propagate. By default the header is removed and the body is read as JSON.
    """

    def __init__(
        self,
        settings: ReadSettings,
        deserialise_framed: Callable[[bytes], bytes | dict[str, Any]] | None = None,
        inventory: FieldInventory | None = None,
    ) -> None:
        # Raise for invalid settings at start-up, not on the first batch.
        parse_map(settings.map)
        parse_steps(settings.derive, settings.where)
        if settings.time_format:
            translate_time_format(settings.time_format)
        self._settings = settings
        self._inventory = inventory or FieldInventory(settings, is_live=True)
        self._deserialise_framed = deserialise_framed or _strip_registry_header

    @property
    def has_expressions(self) -> bool:
        return bool(self._settings.derive or self._settings.where)

    def decode_messages(
        self,
        table: TableName,
        values: Sequence[bytes | None],
        format_origin: Callable[[int], str],
        max_event_time: int | None = None,
        applied_steps: bytes | None = None,
    ) -> Events:
        """Decode `values` as events of `table`.

        A reject's `message_index` is the index of its message in `values`, and `format_origin`
        converts that index to the reject's `origin`. Edges and nodes later than `max_event_time`,
        in microseconds, are rejected. `applied_steps` is the messages' `APPLIED_STEPS_HEADER`.
        """
        validate = partial(self._validate_records, table, max_event_time, applied_steps)

        def decode_json(documents: Sequence[bytes], get_origin: Callable[[int], Origin]) -> Events:
            return validate(parse_json_records(documents, get_origin, keep_nulls=table == "labels"))

        def get_origin(message_index: int) -> MessageOrigin:
            return MessageOrigin(message_index, format_origin(message_index))

        if _are_all_json(values):
            return decode_json(cast(Sequence[bytes], values), get_origin)
        batches: list[Events] = []
        documents_by_index: dict[int, bytes] = {}
        rejects: list[Reject] = []
        for index, value in enumerate(values):
            try:
                if value is None:
                    raise InvalidRecordError("the message is a tombstone: its value is null")
                if value.startswith(ARROW_STREAM_PREFIX):
                    batches.append(validate(parse_arrow_message(value, get_origin(index))))
                elif value.startswith(b"\0"):
                    documents_by_index[index] = self._convert_framed_to_json(value)
                else:
                    documents_by_index[index] = value
            except InvalidRecordError as error:
                rejects.append((get_origin(index), str(error), value or b""))
        if documents_by_index:
            message_indices = list(documents_by_index)
            json_events = decode_json(
                list(documents_by_index.values()),
                lambda document_index: get_origin(message_indices[document_index]),
            )
            batches.append(json_events)
        if rejects:
            batches.append(replace(EMPTY_EVENTS, rejects=build_reject_table(rejects)))
        return batches[0] if len(batches) == 1 else Events.concat(batches)

    def _validate_records(
        self,
        table: TableName,
        max_event_time: int | None,
        applied_steps: bytes | None,
        records: Records,
    ) -> Events:
        steps = list_steps(self._settings, table)
        if applied_steps is None:
            records = prepare_records(table, records, steps, self._settings, None)
        else:
            steps = [step for step in steps if step.digest.encode() not in applied_steps]
            records = apply_steps(table, records, steps, self._settings, None)
        return validate_records(
            table, records, self._settings, None, max_event_time, self._inventory
        )

    def _convert_framed_to_json(self, value: bytes) -> bytes:
        try:
            record = self._deserialise_framed(value)
            return (
                record if isinstance(record, bytes) else msgspec.json.encode(record, enc_hook=str)
            )
        except (ValueError, RecursionError) as error:
            raise InvalidRecordError(str(error)) from None


def _strip_registry_header(value: bytes) -> bytes:
    return value[REGISTRY_HEADER_BYTES:]


def _are_all_json(values: Sequence[Any]) -> bool:
    """Check only the extremes: registry frames sort before all JSON, and Arrow streams after."""
    return bool(
        all(values)
        and min(values, default=b"{") >= b"\1"
        and max(values, default=b"{") < ARROW_STREAM_PREFIX
    )
