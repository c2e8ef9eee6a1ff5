"""Typed origins and reasons of rejects, so that no caller has to parse their text."""

from enum import StrEnum

import msgspec


class MessageOrigin(msgspec.Struct, frozen=True, gc=False):
    """The origin of a record that came from a message."""

    message_index: int
    """The index of the message among those that were decoded together."""
    text: str


class FixableCause(StrEnum):
    """A cause of rejection that a command-line option could remove."""

    MISSING_FIELD = "missing_field"
    LABEL_LIKE_FIELD = "label_like_field"
    MARKED_NUMBERS = "marked_numbers"
    UNPARSABLE_TIME = "unparsable_time"
    AMBIGUOUS_DATE = "ambiguous_date"
    WRONG_TIME_UNIT = "wrong_time_unit"
    FUTURE_TIME = "future_time"
    FAILED_EXPRESSION = "failed_expression"
    CHANGE_EVENT = "change_event"
    ENCODED_DECIMAL = "encoded_decimal"
    UNKNOWN_LABEL = "unknown_label"
    LATE_KNOWLEDGE = "late_knowledge"


class FixableReason(msgspec.Struct, frozen=True):
    """The reason for a reject that a command-line option could prevent."""

    cause: FixableCause
    field: str
    """The role that failed validation, or the name of the label-like field."""
    text: str


Origin = str | MessageOrigin
Reason = str | FixableReason
