"""The scorer's reply and errors. This module imports no numerical library."""

from typing import Annotated

import msgspec
from msgspec import Meta

from egowatch.errors import EgowatchError
from egowatch.stream.alerting.alert import Reason


class InvalidEventError(EgowatchError):
    """The service would have rejected the event, or filtered it out."""


class Reply(msgspec.Struct, gc=False):
    """The score of one event."""

    score: Annotated[
        float | None, Meta(description="Higher is more anomalous. Null if there is no model.")
    ]
    probability: Annotated[
        float | None, Meta(description="The score, if labels trained the model for this kind.")
    ]
    threshold: Annotated[
        float | None,
        Meta(description="The score that an alert now needs. Null if none could be raised."),
    ]
    model_version: int | None
    reasons: list[Reason]
    note: Annotated[str | None, Meta(description="Why `score` is null, or `reasons` empty.")] = None


class ErrorReply(msgspec.Struct):
    """The body of every response whose status is not 200."""

    error: str
    index: Annotated[int | None, Meta(description="The invalid event's index in the list.")] = None
