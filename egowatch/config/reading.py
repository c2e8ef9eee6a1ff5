"""Settings for decoding records into events, from both files and topics."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from egowatch.config.entities import EntityKinds, parse_entities
from egowatch.config.units import Duration


class ReadSettings(Struct, frozen=True, kw_only=True):
    map: Annotated[
        tuple[str, ...],
        Meta(
            description="Your name for a field, as in src=From, labels.ts=When for one table,"
            " or src=0 with no header."
        ),
    ] = ()
    derive: Annotated[
        tuple[str, ...],
        Meta(
            description="Add or replace a field with SQL over the record's fields, before --map,"
            " as in 'amount=cents / 100'."
        ),
    ] = ()
    where: Annotated[
        tuple[str, ...],
        Meta(description="Read only the records for which this SQL is true, as in 'amount > 0'."),
    ] = ()
    entity: Annotated[
        tuple[str, ...],
        Meta(
            description="The kind of entity that a field names, as in card=src. A field other"
            " than src and dst, as in device=device_id, links one more entity to the event."
        ),
    ] = ()
    features: Annotated[
        tuple[str, ...], Meta(description="Use only these fields as features.")
    ] = ()
    ignore: Annotated[tuple[str, ...], Meta(description="Drop these fields.")] = ()
    time_unit: Annotated[
        Literal["d", "h", "m", "s", "ms", "us", "ns", "excel"] | None,
        Meta(description="The unit of times given as numbers. Default: s."),
    ] = None
    time_format: Annotated[
        str | None, Meta(description="The strptime pattern of times that are not ISO 8601.")
    ] = None
    max_future: Annotated[
        Duration, Meta(description="Reject events dated further than this ahead of the clock.")
    ] = Duration.parse("10m")
    label_side: Annotated[
        Literal["src", "dst", "both"],
        Meta(description="The endpoint that a label on an edge applies to."),
    ] = "src"
    decimal: Annotated[
        Literal["point", "comma"] | None,
        Meta(description="The decimal mark of a CSV file whose numbers are ambiguous."),
    ] = None
    encoding: Annotated[str, Meta(description="The text encoding of CSV files.")] = "utf-8"

    def __post_init__(self) -> None:
        parse_entities(self.entity, self.map)

    @property
    def entity_kinds(self) -> EntityKinds:
        return parse_entities(self.entity, self.map)
