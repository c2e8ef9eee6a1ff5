"""Assigns a record's fields to roles and features, using --map, --features and --ignore.

A role is a standard field of an event, such as `src` or `ts`.
"""

import difflib
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from egowatch.config.field_meanings import is_label_like
from egowatch.config.field_names import (
    format_stored_name,
    is_column_index,
    normalise_name,
    normalise_selector,
)
from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.snapshots.events import ENTITY_PREFIX, TABLES, TableName
from egowatch.stream.ingest.decoding.inventory import UNSELECTED, FieldRecord

ROLES: dict[TableName, tuple[str, ...]] = {
    "edges": ("src", "dst", "ts", "kind", "event_id", "label", "known_at"),
    "nodes": ("id", "ts", "kind", "event_id", "label", "known_at"),
    "labels": ("id", "ts", "label", "known_at", "event_id", "kind"),
}
REQUIRED_ROLES: dict[TableName, tuple[tuple[str, ...], ...]] = {
    "edges": (("src",), ("dst",), ("ts",)),
    "nodes": (("id",), ("ts",)),
    "labels": (("id", "event_id"), ("ts", "known_at"), ("label",)),
}
"""A table requires at least one role from each group."""

_ALL_ROLES = sorted({role for roles in ROLES.values() for role in roles})
_UNNAMED_COLUMN_PATTERN = re.compile(r"(unnamed:\d+|indexlevel\d+)?")


@dataclass(frozen=True)
class FieldLayout:
    """The use of each field. A field in neither `roles` nor `features` is dropped."""

    roles: dict[str, list[str]]
    """The candidate fields for each role, in order of precedence."""
    features: dict[str, str]
    """The feature name of each field that has no role."""
    excluded_fields: frozenset[str]
    """The keys of `features` that --features does not select. Their text is kept as context."""
    label_like_fields: list[str]
    """Fields that are named like a label and that no option mentions."""
    missing_roles: list[str]
    """The first role of each required group that no field provides."""
    linked_fields: dict[str, list[str]]
    """The fields of each linked entity column, such as `entity_device`. They are not features."""


class _RoleRule(NamedTuple):
    """Assigns `role` to the fields whose normalised name is `field_key`."""

    role: str
    field_key: str
    overrides_ignore: bool


def parse_map(entries: Iterable[str]) -> dict[tuple[str, str], str]:
    """Parse --map `entries` into {(table, role): field}. The table is "" if an entry has none."""
    mapping: dict[tuple[str, str], str] = {}
    for entry in entries:
        target, _, field = (token.strip() for token in entry.partition("="))
        table, _, role = target.lower().rpartition(".")
        if not field or table not in ("", *TABLES):
            raise EgowatchError(
                f"--map {entry}: expected ROLE=FIELD, as in src=From, or TABLE.ROLE=FIELD for one"
                " table, as in labels.ts=When"
            )
        roles = next((ROLES[name] for name in TABLES if name == table), _ALL_ROLES)
        if role not in roles:
            closest_role = difflib.get_close_matches(role, roles, n=1, cutoff=0)[0]
            raise EgowatchError(
                f"--map {entry}: there is no standard field {role!r}; did you mean"
                f" {closest_role!r}? The name before '=' must be one of {', '.join(roles)}"
            )
        earlier_field = mapping.setdefault((table, role), field)
        if normalise_selector(earlier_field) != normalise_selector(field):
            raise EgowatchError(
                f"--map {target}={earlier_field} and --map {entry} give {role} two fields: keep"
                f" one, or combine them, as in --derive '{role}=coalesce(A, B)'"
            )
    return mapping


@lru_cache(maxsize=64)
def resolve_layout(
    table: TableName, field_names: tuple[str, ...], settings: ReadSettings
) -> FieldLayout:
    """Assign each of `field_names` to a role of `table`, to a feature, or to neither."""
    rules = _build_role_rules(table, settings)
    ignored_keys = [normalise_selector(selector) for selector in settings.ignore]
    table_prefix = f"{table}."
    table_ignored_keys = [
        ignored_key.removeprefix(table_prefix)
        for ignored_key in ignored_keys
        if ignored_key.startswith(table_prefix)
    ]
    unassigned_keys = {
        name: normalise_name(name)
        for name in sorted(field_names)
        if not _is_selected(normalise_name(name), table_ignored_keys)
    }
    roles: dict[str, list[str]] = {}
    for rule in rules:
        matching_names = [
            name for name, field_key in unassigned_keys.items() if field_key == rule.field_key
        ]
        for name in matching_names:
            if rule.overrides_ignore or not _is_selected(rule.field_key, ignored_keys):
                roles.setdefault(rule.role, []).append(name)
                del unassigned_keys[name]
    missing_roles = [
        group[0] for group in REQUIRED_ROLES[table] if not any(role in roles for role in group)
    ]
    if table == "labels":
        return FieldLayout(roles, {}, frozenset(), [], missing_roles, {})

    linked_fields = {
        ENTITY_PREFIX + field: names
        for field in sorted(settings.entity_kinds.by_linked_field)
        if (
            names := [name for name in field_names if normalise_name(name) == normalise_name(field)]
        )
    }
    for name in itertools.chain(*linked_fields.values()):
        unassigned_keys.pop(name, None)

    reserved_keys = {rule.field_key for rule in rules}
    selected_keys = [normalise_selector(selector) for selector in settings.features]
    features = {
        name: _build_feature_name(name, reserved_keys)
        for name, field_key in unassigned_keys.items()
        if not _is_selected(field_key, ignored_keys)
        and not _UNNAMED_COLUMN_PATTERN.fullmatch(field_key)
    }
    unselected_fields = [
        name for name in features if not _is_selected(unassigned_keys[name], selected_keys)
    ]
    excluded_fields = frozenset(unselected_fields if selected_keys else ())
    label_like_fields = [name for name in unselected_fields if is_label_like(name)]
    return FieldLayout(
        roles, features, excluded_fields, label_like_fields, missing_roles, linked_fields
    )


@lru_cache(maxsize=64)
def describe_fields(
    table: TableName, field_names: tuple[str, ...], settings: ReadSettings, is_sparse: bool
) -> dict[str, FieldRecord]:
    """Return the use of each of `field_names`. A role of sparse records may have several."""
    layout, records = resolve_layout(table, field_names, settings), {}
    for name in field_names:
        if name in layout.excluded_fields:
            records[name] = UNSELECTED
        elif name in layout.features:
            records[name] = FieldRecord("feature", stored_name=layout.features[name])
        elif table == "labels":
            is_edge_id = name.startswith(ENTITY_PREFIX)
            records[name] = (
                FieldRecord("entity")
                if is_edge_id
                else FieldRecord("dropped", "labels have no features")
            )
        elif _UNNAMED_COLUMN_PATTERN.fullmatch(normalise_name(name)):
            records[name] = FieldRecord("dropped", "it is an unnamed column")
        else:
            records[name] = FieldRecord("dropped", "--ignore names it")
    for column, names in layout.linked_fields.items():
        kind = settings.entity_kinds.by_linked_field[column.removeprefix(ENTITY_PREFIX)]
        records |= dict.fromkeys(names, FieldRecord("entity", kind))
    for role, names in layout.roles.items():
        records |= dict.fromkeys(names, FieldRecord("dropped", f"{names[0]} is {role} instead"))
        records |= dict.fromkeys(names if is_sparse else names[:1], FieldRecord("role", role))
    return records


def matches_any_field(selector: str, field_names: Iterable[str]) -> bool:
    """Return whether `selector`, from --map, --features or --ignore, matches a field name."""
    return any(
        _is_selected(normalise_name(name), [normalise_selector(selector)]) for name in field_names
    )


def _build_role_rules(table: TableName, settings: ReadSettings) -> list[_RoleRule]:
    """Return the rules for `table` in order of precedence.

    All three tables share `settings`. A role therefore falls back to its standard name, and
    neither --map event_id=id nor --ignore id removes `id` from a table that requires it.
    """
    mapping = parse_map(settings.map)
    required_roles = [group[0] for group in REQUIRED_ROLES[table]]
    optional_roles = [role for role in ROLES[table] if role not in required_roles]

    def build_mapped_rules(scope: str, roles: Iterable[str]) -> list[_RoleRule]:
        return [
            _RoleRule(role, normalise_selector(mapping[scope, role]), overrides_ignore=True)
            for role in roles
            if (scope, role) in mapping
        ]

    def build_standard_rules(roles: Iterable[str]) -> list[_RoleRule]:
        return [
            _RoleRule(role, normalise_name(role), overrides_ignore=role in required_roles)
            for role in roles
        ]

    return [
        *build_mapped_rules(table, ROLES[table]),
        *build_mapped_rules("", required_roles),
        *build_standard_rules(required_roles),
        *build_mapped_rules("", optional_roles),
        # An edge's `label` field is often its type, so only --map assigns the label role.
        *build_standard_rules(role for role in optional_roles if role != "label"),
    ]


def _is_selected(field_key: str, selector_keys: list[str]) -> bool:
    """A selector that names an object or a list also selects the fields nested in it."""
    return any(
        field_key in (selector_key, f"features.{selector_key}")
        or field_key.startswith(f"{selector_key}.")
        for selector_key in selector_keys
    )


def _build_feature_name(field_name: str, reserved_keys: set[str]) -> str:
    full_name = format_stored_name(field_name)
    short_name = full_name.removeprefix("features.")
    # Keep the prefix if a message with the short name would not decode to the same feature.
    needs_prefix = (
        normalise_name(short_name) in reserved_keys
        or _UNNAMED_COLUMN_PATTERN.fullmatch(normalise_name(short_name))
        or short_name.startswith("features")
        or is_column_index(short_name)
    )
    return full_name if needs_prefix else short_name
