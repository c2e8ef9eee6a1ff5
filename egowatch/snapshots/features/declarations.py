"""The grammar of node feature keys: how a key is built, and the declaration that it identifies.

A stored model contains only keys, so a declaration is derived from the key alone, and the grammar
must not change. It relies on two rules that `build_field_name` enforces: no field name contains
"=", and no node field is named like a built-in feature or an edge statistic.
"""

import re
from collections.abc import Container, Sequence
from enum import Enum
from functools import cache
from typing import NamedTuple

from egowatch.snapshots.features.built_in import BUILT_IN_FEATURES
from egowatch.snapshots.features.entities import LINK_FEATURES
from egowatch.snapshots.features.feature import Category, Feature

DIRECTIONS = ("out", "in")
"""The directions of an edge as they appear in keys, indexed by the low bit of a change type."""


class EdgeStatistic(Enum):
    """A statistic of a numeric edge field. The value is the template of its key."""

    TOTAL = "total {field} {direction}"
    MEAN = "mean {field} {direction}"
    MAXIMUM = "largest {field} {direction}"
    SLICE_TOTAL = "total {field} {direction} this slice"


class _TextTemplates(NamedTuple):
    display_name: str
    description: str


_EDGE_STATISTIC_TEXTS = {
    EdgeStatistic.TOTAL: _TextTemplates(
        display_name="total {field} {direction}",
        description="The sum of {field} over the edges that the node {verb}.",
    ),
    EdgeStatistic.MEAN: _TextTemplates(
        display_name="mean {field} {direction}",
        description="The mean of {field} over the edges that the node {verb}.",
    ),
    EdgeStatistic.MAXIMUM: _TextTemplates(
        display_name="largest {field} {direction}",
        description="The maximum of {field} over the edges that the node {verb}.",
    ),
    EdgeStatistic.SLICE_TOTAL: _TextTemplates(
        display_name="total {field} {direction} this slice",
        description="The sum of {field} over the edges that the node {verb} in this slice.",
    ),
}
_VALUE_SEPARATOR = "\x1f"
_MAX_DISPLAYED_VALUES = 5
_DIRECTION_VERBS = {"out": "sent", "in": "received"}

_BUILT_IN_BY_KEY = {feature.key: feature for feature in (*BUILT_IN_FEATURES, *LINK_FEATURES)}
_EDGE_STATISTIC_PATTERNS = {
    statistic: re.compile(statistic.value.format(field="(.*)", direction="(out|in)"), re.DOTALL)
    for statistic in EdgeStatistic
}
_EDGE_CATEGORY_PATTERN = re.compile("edges (out|in) (this slice )?with ([^=]*)=(.*)", re.DOTALL)

RESERVED_NAME_PATTERN = "|".join(
    (
        *_BUILT_IN_BY_KEY,
        r"(total|mean|largest) .* (out|in)( this slice)?",
        r"edges (out|in) (this slice )?with [^(]*",
    )
)
"""Matches the names that a node field cannot have, because they belong to other features."""


def build_field_name(name: str, used_names: Container[str], reserved_pattern: str) -> str:
    """Return the name under which the user's field `name` appears in keys.

    For a numeric node field, the result is the whole key.
    """
    name = name.replace("=", ":")
    while name in used_names or re.fullmatch(reserved_pattern, name):
        name += " (field)"
    return name


def build_node_category_key(field: str, value: str) -> str:
    return f"{field}={value}"


def build_edge_category_key(
    field: str, value: str, direction: str, *, is_slice_count: bool = False
) -> str:
    return f"edges {direction} {'this slice ' * is_slice_count}with {field}={value}"


def build_group_key(category_keys: Sequence[str]) -> str:
    """Return the key of the sum of `category_keys`, which must differ only in their values."""
    values = sorted(key.partition("=")[2] for key in category_keys)
    return f"{category_keys[0].partition('=')[0]}={_VALUE_SEPARATOR.join(values)}"


def expand_group_key(key: str) -> list[str]:
    """The inverse of `build_group_key`. Any other key expands to itself."""
    prefix, separator, values = key.partition("=")
    return [prefix + separator + value for value in values.split(_VALUE_SEPARATOR)]


def build_edge_statistic_key(field: str, statistic: EdgeStatistic, direction: str) -> str:
    return statistic.value.format(field=field, direction=direction)


@cache
def get_feature(key: str) -> Feature:
    """Return the declaration of the node feature `key`. An unknown key is a numeric node field.

    The result does not depend on any graph, so a default value is the same before and after the
    field first appears. The keys of a node's text field whose name starts with "edges out with " or
    "edges in with " are indistinguishable from edge category keys, and are declared as such.
    """
    if key in _BUILT_IN_BY_KEY:
        return _BUILT_IN_BY_KEY[key]
    if len(category_keys := expand_group_key(key)) > 1:
        return _declare_group(key, category_keys)
    if match := _EDGE_CATEGORY_PATTERN.fullmatch(key):
        direction, period, field, value = match.groups()
        return _declare_edge_category(field, value, direction, is_slice_count=bool(period))
    field, separator, value = key.partition("=")
    if separator:
        return _declare_node_category(field, value)
    for statistic, pattern in _EDGE_STATISTIC_PATTERNS.items():
        if match := pattern.fullmatch(key):
            field, direction = match.groups()
            return _declare_edge_statistic(field, statistic, direction)
    return _declare_node_number(key)


def _declare_group(key: str, category_keys: list[str]) -> Feature:
    values = [category_key.partition("=")[2] for category_key in category_keys]
    text = ", ".join(values[:_MAX_DISPLAYED_VALUES])
    if (hidden_count := len(values) - _MAX_DISPLAYED_VALUES) > 0:
        text += f" and {hidden_count} more"
    prefix = key.partition("=")[0]
    member = get_feature(f"{prefix}=one of {text}")
    return Feature(key, f"{prefix} among {text}", member.description, member.unit, default_value=0)


def _declare_node_number(field: str) -> Feature:
    return Feature(
        key=field, display_name=field, description=f"The node's latest value of {field}."
    )


def _declare_node_category(field: str, value: str) -> Feature:
    return Feature(
        key=build_node_category_key(field, value),
        display_name=f"{field}={value}",
        description=f"1 if the node's latest value of {field} is {value}, else 0.",
        default_value=0.0,
        category=Category(field, value),
    )


def _declare_edge_category(field: str, value: str, direction: str, is_slice_count: bool) -> Feature:
    key = build_edge_category_key(field, value, direction, is_slice_count=is_slice_count)
    verb = _DIRECTION_VERBS[direction] + " in this slice" * is_slice_count
    return Feature(
        key=key,
        display_name=key,
        description=f"The number of edges that the node {verb} whose {field} is {value}.",
        unit="edges",
        default_value=0.0,
    )


def _declare_edge_statistic(field: str, statistic: EdgeStatistic, direction: str) -> Feature:
    texts = _EDGE_STATISTIC_TEXTS[statistic]
    return Feature(
        key=build_edge_statistic_key(field, statistic, direction),
        display_name=texts.display_name.format(field=field, direction=direction),
        description=texts.description.format(field=field, verb=_DIRECTION_VERBS[direction]),
    )
