"""Resolves settings that refer to a CSV column by position, as in `--map src=0`."""

from msgspec.structs import replace

from egowatch.config.field_names import is_column_index
from egowatch.config.reading import ReadSettings
from egowatch.snapshots.events import TableName
from egowatch.stream.ingest.decoding.fields import REQUIRED_ROLES, parse_map, resolve_layout


def resolve_column_positions(
    read_settings: ReadSettings, table: TableName, column_names: tuple[str, ...]
) -> ReadSettings:
    """Return `read_settings` with each position replaced by its name in `column_names`.

    Positions meant for the edges do not apply to another table whose header names the role.
    """
    missing_roles = resolve_layout(table, column_names, read_settings).missing_roles
    mapping = parse_map(read_settings.map)
    id_role = REQUIRED_ROLES[table][0][0]
    is_positional = table == "edges" or is_column_index(mapping.get(("", id_role), ""))

    def resolve_field(field: str) -> str:
        is_in_range = is_column_index(field) and int(field) < len(column_names)
        return column_names[int(field)] if is_in_range else field

    def format_map_entry(scope: str, role: str, field: str) -> str:
        applies_to_table = scope == table or is_positional or role in missing_roles
        return f"{scope}.{role}={(resolve_field(field) if applies_to_table else field) or field}"

    return replace(
        read_settings,
        map=tuple(format_map_entry(scope, role, field) for (scope, role), field in mapping.items()),
        entity=tuple(
            f"{kind}={resolve_field(field.strip())}"
            for kind, _, field in (entry.partition("=") for entry in read_settings.entity)
        ),
        features=tuple(map(resolve_field, read_settings.features)),
        ignore=tuple(map(resolve_field, read_settings.ignore)),
    )
