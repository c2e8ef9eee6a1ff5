"""Parses --entity KIND=FIELD."""

import re
from dataclasses import dataclass
from functools import lru_cache

from egowatch.config.field_names import (
    format_column_name,
    format_stored_name,
    is_column_index,
    normalise_selector,
)

KIND_SEPARATOR = ":"
MAX_KINDS = 16
MAX_LINKED_FIELDS = 16

_KIND_PATTERN = re.compile(r"[^\W\d][\w-]{0,31}")
_ID_TARGETS = {"src": "edges", "dst": "edges", "nodes.id": "nodes", "labels.id": "labels"}


@dataclass(frozen=True)
class EntityKinds:
    by_role: dict[str, str]
    """The kinds of "src", "dst", "nodes.id" and "labels.id", where they are declared."""
    by_linked_field: dict[str, str]
    """The kind of each other field, by its stored name."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted({*self.by_role.values(), *self.by_linked_field.values()}))

    def remove_kind(self, entity_id: str) -> str:
        """Return `entity_id` as records spell it: without its prefix, if that is a kind."""
        kind, _, value = entity_id.partition(KIND_SEPARATOR)
        return value if value and kind in self.names else entity_id

    def format_entries(self, include_ids: bool = True) -> list[str]:
        """Return equivalent --entity values that do not depend on --map."""
        return sorted(
            f"{kind}={field}"
            for field, kind in (self.by_role | self.by_linked_field).items()
            if include_ids or field not in ("nodes.id", "labels.id")
        )


@lru_cache(maxsize=64)
def parse_entities(entries: tuple[str, ...], map_entries: tuple[str, ...]) -> EntityKinds:
    """Resolve the --entity `entries` against the --map `map_entries`, or raise ValueError."""
    mapping = {
        target.strip().lower().lstrip("."): normalise_selector(field.strip())
        for target, _, field in (entry.partition("=") for entry in map_entries)
    }
    by_role: dict[str, str] = {}
    by_linked_field: dict[str, str] = {}
    for entry in entries:
        kind, _, field = (token.strip() for token in entry.partition("="))
        if not normalise_selector(field) or not _KIND_PATTERN.fullmatch(kind):
            raise ValueError(
                f"--entity {entry}: expected KIND=FIELD, as in card=src or device=device_id. KIND"
                " is at most 32 letters, digits, _ or -, and starts with a letter"
            )
        roles = _find_roles(normalise_selector(field), mapping)
        name = format_column_name(field) if is_column_index(field) else format_stored_name(field)
        kinds = by_role if roles else by_linked_field
        for key in roles or [name]:
            if kinds.setdefault(key, kind) != kind:
                raise ValueError(f"--entity {entry}: {key} already has the kind {kinds[key]}")
    entity_kinds = EntityKinds(by_role, by_linked_field)
    if len(entity_kinds.names) > MAX_KINDS or len(by_linked_field) > MAX_LINKED_FIELDS:
        raise ValueError(
            f"--entity allows {MAX_KINDS} kinds and {MAX_LINKED_FIELDS} linked fields; got"
            f" {len(entity_kinds.names)} and {len(by_linked_field)}"
        )
    return entity_kinds


def _find_roles(field_key: str, mapping: dict[str, str]) -> list[str]:
    """Return the keys of `_ID_TARGETS` that `field_key` names, directly or through `mapping`."""
    roles = []
    for target, table in _ID_TARGETS.items():
        role = target.rpartition(".")[2]
        mapped_key = mapping.get(f"{table}.{role}", mapping.get(role))
        if field_key in (role, f"{table}.{role}", mapped_key):
            roles.append(target)
    return roles
