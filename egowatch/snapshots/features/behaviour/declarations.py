"""Declares the behaviour features of a layout's scopes, and the grammar of their keys.

A key is `COLUMN[+COLUMN].STATISTIC[.FIELD]`, such as `src.z_score.amount`. Models store keys.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from egowatch.snapshots.events import ENTITY_PREFIX, NUMBER_PREFIX, TEXT_PREFIX
from egowatch.snapshots.features.behaviour.scopes import Scope, ScopeType
from egowatch.snapshots.features.behaviour.statistics import (
    COUNTERPARTIES,
    STATISTICS,
    TIME,
    Statistic,
)
from egowatch.snapshots.features.feature import Feature

FeatureGroup = Literal["fields", "behaviour", "labels", "adaen", "graph"]


@dataclass(frozen=True)
class BehaviourFeature(Feature):
    group: FeatureGroup = "behaviour"
    scope: Scope | None = None
    statistic: str = ""
    number: str | None = None
    """The numeric column that the feature summarises."""


_GROUPS: dict[ScopeType, FeatureGroup] = {
    ScopeType.LABELS: "labels",
    ScopeType.GRAPH_SCORE: "graph",
}
_TIME_FEATURES = tuple(
    BehaviourFeature(f"ts.{key}", display_name, description, unit, statistic=key)
    for key, display_name, description, unit in TIME
)
DEFAULT_ENTITY_NAMES = {"src": "sender", "dst": "receiver", "id": "node"}

_COLUMN_PATTERN = f"src|dst|id|kind|(?:{ENTITY_PREFIX}|{TEXT_PREFIX}).*?"
_STATISTIC_PATTERN = "|".join(
    statistic.key for statistic in chain(COUNTERPARTIES, *chain(*STATISTICS.values()))
)
_KEY_PATTERN = re.compile(
    rf"(?P<first>{_COLUMN_PATTERN})(?:\+(?P<second>{_COLUMN_PATTERN}))?"
    rf"\.(?:reverse_)?(?:{_STATISTIC_PATTERN})(?:\.(?P<field>.*))?",
    re.DOTALL,
)


def declare_features(
    scopes: Sequence[Scope], entity_names: Mapping[str, str]
) -> tuple[BehaviourFeature, ...]:
    if not scopes:
        return ()
    features = list(_TIME_FEATURES)
    for scope in scopes:
        features += _declare_scope(scope, _name_scope(scope, entity_names))
    return tuple(features)


def build_feature_key(
    columns: Sequence[str], statistic: str, number: str | None = None, is_reverse: bool = False
) -> str:
    suffix = f".{number.removeprefix(NUMBER_PREFIX)}" if number else ""
    return f"{'+'.join(columns)}.{'reverse_' * is_reverse}{statistic}{suffix}"


def parse_feature_key(
    key: str, entity_names: Mapping[str, str] = DEFAULT_ENTITY_NAMES
) -> BehaviourFeature | None:
    """Return the declaration of `key` without a layout, or None if it is no behaviour feature."""
    candidates = list(_TIME_FEATURES)
    if match := _KEY_PATTERN.fullmatch(key):
        columns = tuple(filter(None, match.group("first", "second")))
        numbers = () if match["field"] is None else (NUMBER_PREFIX + match["field"],)
        is_entity = len(columns) == 1 and not columns[0].startswith((TEXT_PREFIX, "kind"))
        for scope_type in ScopeType:
            if not (is_entity and scope_type == ScopeType.GROUP):
                scope = Scope(scope_type, columns, numbers, pair=columns)
                candidates += _declare_scope(scope, _name_scope(scope, entity_names))
    return next((feature for feature in candidates if feature.key == key), None)


def _declare_scope(scope: Scope, name: str) -> Iterator[BehaviourFeature]:
    statistics, number_statistics = STATISTICS[scope.type]
    entries: list[tuple[Statistic, str | None]] = [
        (statistic, None) for statistic in statistics + (COUNTERPARTIES if scope.pair else [])
    ]
    entries += [(statistic, number) for number in scope.numbers for statistic in number_statistics]
    is_reverse = scope.type == ScopeType.REVERSE
    for statistic, number in entries:
        field = (number or "").removeprefix(NUMBER_PREFIX)
        yield BehaviourFeature(
            key=build_feature_key(scope.columns, statistic.key, number, is_reverse),
            display_name=statistic.display_name.format(of=name, field=field),
            description=statistic.description.format(of=name, field=field),
            unit=statistic.unit,
            group=_GROUPS.get(scope.type, "behaviour"),
            scope=scope,
            statistic=statistic.key,
            number=number,
        )


def _name_scope(scope: Scope, entity_names: Mapping[str, str]) -> str:
    names = [
        entity_names.get(column) or column.removeprefix(TEXT_PREFIX).removeprefix(ENTITY_PREFIX)
        for column in scope.columns
    ]
    if scope.type == ScopeType.REVERSE:
        direction = "incoming" if scope.columns == ("src",) else "outgoing"
        return " back to ".join(names) if len(names) > 1 else f"{names[0]} ({direction})"
    return " with this ".join(names)
