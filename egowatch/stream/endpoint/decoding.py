"""Decodes one edge event as the topic's messages are decoded.

`MessageDecoder` takes milliseconds for a single message, so plain events take a direct route. That
route never rejects: anything unusual goes to `MessageDecoder`. A property test compares the two.
"""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from egowatch.config.entities import KIND_SEPARATOR
from egowatch.config.reading import ReadSettings
from egowatch.snapshots.events import CONTEXT_PREFIX, ENTITY_PREFIX, NUMBER_PREFIX, TEXT_PREFIX
from egowatch.stream.endpoint.replies import InvalidEventError
from egowatch.stream.ingest.decoding import limits, times
from egowatch.stream.ingest.decoding.field_types import FieldType
from egowatch.stream.ingest.decoding.fields import resolve_layout
from egowatch.stream.ingest.decoding.inventory import FieldInventory, TypeRecord
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder
from egowatch.stream.ingest.decoding.values import (
    FEATURE_VALUE_BY_TOKEN,
    NULL_IDS,
    LocaleFormat,
    parse_feature,
)

DecodedEvent = dict[str, Any]
"""The non-null cells of a row of the edges table. `ts` is in microseconds."""

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_MICROSECONDS_PER_UNIT = {None: 10**6, "s": 10**6, "ms": 10**3, "us": 1}
_ISO_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[+-]\d\d:[0-5]\d)?", re.A)
_PLAIN_NUMBER = re.compile(r"-?\d{1,15}(\.\d{1,15})?", re.A)
_PLAIN_TEXT = re.compile(r"[A-Za-z]([ -~]*[!-~])?")
_NULL_IDS = frozenset(["", *NULL_IDS.to_pylist()])
_INEXACT_ID = re.compile(r"[\d.]+[eE]\+\d+")
# Debezium's and Kafka Connect's envelopes are decoded by rules of their own.
_ENVELOPE_FIELD = re.compile(r"(__)?op|(after|payload|schema)\..*")
_MAX_CACHED_TEXT_LENGTH = 256


class _UnusualEventError(Exception):
    """The event needs `MessageDecoder`."""


class _FieldUse(NamedTuple):
    column: str
    """A column of the edges table, another role, or for a feature its name without a prefix."""
    is_feature: bool = False
    is_excluded: bool = False
    id_prefix: str = ""


class EventDecoder:
    """`field_types` are by stored name. Any other field has the type of its value."""

    def __init__(self, settings: ReadSettings, field_types: Mapping[str, FieldType]) -> None:
        self.settings, self.field_types = settings, field_types
        self._has_expressions = MessageDecoder(settings).has_expressions
        self._find_uses = lru_cache(256)(self._resolve_uses)

    def decode_event(self, event: Mapping[str, Any]) -> DecodedEvent:
        """Raises `InvalidEventError` with the reason that a reject would have."""
        max_time = time.time_ns() // 1000 + self.settings.max_future
        return self.decode_plain_event(event, max_time) or self.decode_as_message(event, max_time)

    def decode_as_message(self, event: Mapping[str, Any], max_time: int) -> DecodedEvent:
        try:
            message = msgspec.json.encode(event, enc_hook=_convert_object)
        except RecursionError:
            raise InvalidEventError(limits.NESTING_DEPTH_MESSAGE) from None
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidEventError(f"the event cannot be written as JSON: {error}") from None
        # A new inventory each time, so that one request cannot decide a type for the next.
        inventory = FieldInventory(self.settings, is_live=True)
        for name, field_type in self.field_types.items():
            inventory.set_type("edges", name, TypeRecord(field_type, is_fixed=True))
        decoder = MessageDecoder(self.settings, None, inventory)
        events = decoder.decode_messages("edges", [message], str, max_time)
        if len(events.rejects):
            raise InvalidEventError(events.rejects["reason"][0].as_py())
        if not len(events.edges):
            raise InvalidEventError("the event does not satisfy --where, so it is never scored")
        row = events.edges.drop_columns("ts").to_pylist()[0] | {"ts": events.edges["ts"][0].value}
        return {name: value for name, value in row.items() if value is not None}

    def decode_plain_event(self, event: Mapping[str, Any], max_time: int) -> DecodedEvent | None:
        """Return None unless the event is valid and every value has a plain form."""
        if self._has_expressions or not isinstance(event, dict):
            return None
        fields: dict[str, Any] = {}
        decoded: DecodedEvent = {}
        try:
            _flatten_object(event, "", fields)
            for field, use in self._find_uses(tuple(fields)):
                self._decode_field(use, fields[field], decoded)
        except _UnusualEventError:
            return None
        has_ends = "src" in decoded and "dst" in decoded
        max_time = min(max_time, times.MAX_TIME - 1)
        is_in_range = times.MIN_TIME <= decoded.get("ts", times.MISSING) <= max_time
        return decoded if has_ends and is_in_range else None

    def _resolve_uses(self, fields: tuple[str, ...]) -> list[tuple[str, _FieldUse]]:
        layout, kinds = resolve_layout("edges", fields, self.settings), self.settings.entity_kinds
        uses = [
            (field, _FieldUse(name, True, field in layout.excluded_fields))
            for field, name in layout.features.items()
        ]
        for column, names in (layout.roles | layout.linked_fields).items():
            linked_kind = kinds.by_linked_field.get(column.removeprefix(ENTITY_PREFIX))
            kind = linked_kind if column in layout.linked_fields else kinds.by_role.get(column)
            prefix = kind + KIND_SEPARATOR if kind else ""
            uses += [(field, _FieldUse(column, id_prefix=prefix)) for field in names]
        has_conflict = len({use[:2] for _, use in uses}) < len(uses)
        if has_conflict or layout.label_like_fields or not all(map(_is_plain_name, fields)):
            raise _UnusualEventError
        return uses

    def _decode_field(self, use: _FieldUse, value: Any, decoded: DecodedEvent) -> None:
        if use.is_feature:
            self._decode_feature(use, value, decoded)
        elif use.column == "ts":
            decoded["ts"] = self._parse_time(value)
        elif use.column not in ("label", "known_at"):
            if (text := _parse_id(value)) is not None:
                decoded[use.column] = use.id_prefix + text.removeprefix(use.id_prefix)
        elif use.column == "known_at" or value not in (0, 1) or type(value) is float:
            raise _UnusualEventError

    def _decode_feature(self, use: _FieldUse, value: Any, decoded: DecodedEvent) -> None:
        parsed = _parse_text(value) if type(value) is str else float(value)
        field_type = self.field_types.get(use.column)
        if type(parsed) is str:
            may_be_marked_number = not self.field_types and not parsed.isalpha()
            if not use.is_excluded and (field_type == "number" or may_be_marked_number):
                raise _UnusualEventError
            decoded[(CONTEXT_PREFIX if use.is_excluded else TEXT_PREFIX) + use.column] = parsed
        elif parsed is None or use.is_excluded:
            return
        elif field_type != "text":
            decoded[NUMBER_PREFIX + use.column] = parsed
        elif type(value) in (str, int):
            decoded[TEXT_PREFIX + use.column] = str(value).strip(" ")
        else:
            raise _UnusualEventError

    def _parse_time(self, value: Any) -> int:
        if not self.settings.time_format:
            scale = _MICROSECONDS_PER_UNIT.get(self.settings.time_unit)
            if scale and type(value) in (int, float):
                floor = math.floor(value)
                return int(floor * scale + round((value - floor) * scale))
            if type(value) is str and _ISO_TIME.fullmatch(value):
                with suppress(ValueError):
                    parsed = datetime.fromisoformat(value)
                    return (parsed.replace(tzinfo=parsed.tzinfo or UTC) - _EPOCH) // _MICROSECOND
        return int(times.parse_times(pa.array([value]), self.settings, lambda: None)[0])


def _flatten_object(event: dict[str, Any], prefix: str, fields: dict[str, Any]) -> None:
    """Add to `fields` the values that are None, booleans, int64, finite or printable."""
    if len(event) > limits.MAX_FIELD_COUNT // 2 - len(fields):
        raise _UnusualEventError
    for name, value in event.items():
        if type(name) is not str or (path := prefix + name) in fields:
            raise _UnusualEventError
        if isinstance(value, np.generic | datetime):
            value = _convert_object(value)
        value_type = type(value)
        if value_type is dict and path.count(".") < limits.MAX_NESTING_DEPTH // 2:
            _flatten_object(value, f"{path}.", fields)
        elif value is None or (value_type is float and not math.isfinite(value)):
            continue
        elif (
            value_type in (float, bool)
            or (value_type is int and abs(value) < 2**63)
            or (value_type is str and len(value) <= _MAX_CACHED_TEXT_LENGTH and value.isprintable())
        ):
            fields[path] = value
        else:
            raise _UnusualEventError


def _is_plain_name(field: str) -> bool:
    is_escaped = not field.isprintable() or '"' in field or "\\" in field
    is_list_item = field.endswith(".0")
    is_long = len(field) > limits.MAX_NAME_LENGTH
    return not (is_escaped or is_list_item or is_long or _ENVELOPE_FIELD.fullmatch(field))


def _parse_id(value: Any) -> str | None:
    if type(value) is int:
        return str(value)
    if type(value) is not str or _INEXACT_ID.fullmatch(text := value.strip(" ")):
        raise _UnusualEventError
    return None if text in _NULL_IDS else text


def _parse_text(text: str) -> float | str | None:
    if _PLAIN_NUMBER.fullmatch(text):
        return float(text)
    if _PLAIN_TEXT.fullmatch(text) and text.lower() not in FEATURE_VALUE_BY_TOKEN:
        return text
    return _parse_cell(text)


@lru_cache(maxsize=16_384)
def _parse_cell(text: str) -> float | str | None:
    columns = parse_feature("", pa.array([text]), LocaleFormat())
    return next((cells[0].as_py() for cells in columns if cells is not None), None)


def _convert_object(value: Any) -> Any:
    """Convert the values of NumPy and pandas, so that a row of a data frame is a valid event."""
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, np.generic | np.ndarray) and not isinstance(value, np.datetime64):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else str(value)
