"""A scope is one record that an event reads or updates, such as its sender's or its pair's."""

from enum import IntEnum
from typing import NamedTuple


class ScopeType(IntEnum):
    REVERSE = 0
    """Reads the record of an edge's end, or of its pair, in the opposite direction."""
    GROUP = 1
    """A pair of entities, a category, or an entity's events in one category."""
    ENTITY = 2
    LABELS = 3
    GRAPH_SCORE = 4


class Scope(NamedTuple):
    type: ScopeType
    columns: tuple[str, ...]
    """The one or two columns whose values identify the record."""
    numbers: tuple[str, ...] = ()
    """The numeric columns that the record summarises: a prefix of the table's."""
    pair: tuple[str, ...] = ()
    """Of an `ENTITY` scope: the pair whose first event counts as a new counterparty."""
