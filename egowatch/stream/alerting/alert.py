"""An alert, as it is stored and published. docs/schemas/alert.json is generated from these."""

from datetime import datetime
from typing import Any, Literal

import msgspec

SCHEMA_VERSION: Literal[1] = 1

ERASED = "(erased)"
"""Replaces an id that `egowatch forget` has erased."""


class _Record(msgspec.Struct, frozen=True, gc=False):
    """`gc=False`, since alerts are numerous and contain no reference cycles."""


class Reason(_Record, frozen=True):
    """A feature that raised the score, by `weight`. A null value is a missing one.

    `key` identifies the feature, whatever its wording. `usual` is that of all normal rows, unless
    `usual_for` names the entity whose own history it is from.
    """

    feature: str
    value: float | str | None
    usual: float | str | None
    weight: float
    key: str | None = None
    usual_for: str | None = None


class Neighbour(_Record, frozen=True):
    """A node of the ego-graph that raised the score, with its last known label."""

    id: str
    hop: int
    weight: float
    label: int | None


class Link(_Record, frozen=True):
    """A directed edge of the ego-graph.

    It has `event_count` events in the alert's slice, and the other fields describe the last one.
    In an alert on an event, only that event is counted.
    """

    src: str
    dst: str
    event_count: int = 0
    ts: datetime | None = None
    event_id: str | None = None
    fields: dict[str, float] = {}


class EgoGraph(_Record, frozen=True):
    """The entity's surroundings. Each list but `edges` has one item per node, the entity first.

    An edge is a pair of positions in `nodes`, from and to.
    """

    nodes: list[str]
    hops: list[int]
    weights: list[float]
    labels: list[int | None]
    edges: list[tuple[int, int]]


class Event(_Record, frozen=True):
    """The event that an event detector scored. A node event has no `src` or `dst`.

    `entities` has the ids that --entity links to it, by field.
    """

    table: Literal["edges", "nodes"]
    src: str | None
    dst: str | None
    ts: datetime
    kind: str | None
    event_id: str | None
    fields: dict[str, float | str]
    entities: dict[str, str] | None = None


class Evidence(_Record, frozen=True):
    """The highest-weighted neighbours and edges. `event` is null in an alert on a node."""

    neighbours: list[Neighbour]
    edges: list[Link]
    ego_graph: EgoGraph
    event: Event | None


class Alert(_Record, frozen=True):
    """An entity in a slice, or one of its events. With `explore` it was drawn at random.

    `truncated` is present only on the topic, in an alert that was cut to the size limit.
    """

    schema_version: Literal[1]
    alert_id: str
    case_id: str
    detector: str
    entity: str
    slice_start: datetime
    score: float
    threshold: float
    probability: float | None
    model_version: int
    explore: bool
    reasons: list[Reason]
    evidence: Evidence
    entity_kind: str | None = None
    truncated: bool | msgspec.UnsetType = msgspec.UNSET


decode_alert = msgspec.json.Decoder(Alert).decode


def build_json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Alert)}
