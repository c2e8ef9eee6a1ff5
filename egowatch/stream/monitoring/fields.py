"""Accounts for every field that was read. `inspect`, the report and `status` show the result."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from egowatch.snapshots.events import NUMBER_PREFIX, TABLES, TEXT_PREFIX, TableName
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.metadata import SCREENING_KEY, UNUSED_BY_GRAPH_KEY
from egowatch.stream.ingest.decoding.inventory import INVENTORY_KEY, FieldInventory, Use

_MAX_LISTED_NAMES = 20


class FieldStatus(Struct, frozen=True):
    """Its attribute names are public JSON."""

    table: TableName
    field: str
    use: Use
    detail: str
    """The role, the feature's type, or the cause of dropping the field."""


def read_field_statuses(store: Store) -> list[FieldStatus]:
    return list_field_statuses(
        FieldInventory.from_json(store.get_metadata(INVENTORY_KEY)),
        store.get_metadata(SCREENING_KEY) or {},
        store.get_metadata(UNUSED_BY_GRAPH_KEY) or {},
    )


def list_field_statuses(
    inventory: FieldInventory,
    causes: Mapping[TableName, Mapping[str, str]],
    unused_by_graph: Mapping[TableName, Sequence[str]],
) -> list[FieldStatus]:
    """`causes` has the reason why each screened column was left out, or "" if it was not."""
    return [
        status
        for table in TABLES
        for status in _iterate_statuses(
            table, inventory, causes.get(table, {}), set(unused_by_graph.get(table, ()))
        )
    ]


def summarise_field_statuses(statuses: Sequence[FieldStatus]) -> list[str]:
    """Return a line for each table's roles, and for each other use and detail.

    Every dropped field is named. A long list of features is abbreviated.
    """
    names_by_heading: dict[tuple[str, str, str], list[str]] = {}
    for status in statuses:
        if status.use in ("role", "entity"):
            heading, name = (status.table, "role", ""), f"{status.field} as {status.detail}"
        else:
            heading, name = (status.table, status.use, status.detail), status.field
        names_by_heading.setdefault(heading, []).append(name)
    lines = []
    for (table, use, detail), names in names_by_heading.items():
        if use == "feature" and len(names) > _MAX_LISTED_NAMES:
            names[_MAX_LISTED_NAMES:] = [f"and {len(names) - _MAX_LISTED_NAMES:,} more"]
        lines.append(f"{table}, {use}{f' ({detail})' if detail else ''}: {', '.join(names)}")
    return lines


def _iterate_statuses(
    table: TableName, inventory: FieldInventory, causes: Mapping[str, str], unused: set[str]
) -> Iterator[FieldStatus]:
    def describe_feature(field: str, column: str, note: str = "") -> FieldStatus:
        if cause := causes.get(column):
            return FieldStatus(table, field, "dropped", cause)
        type_name = "number" if column.startswith(NUMBER_PREFIX) else "text"
        notes = (type_name, "not selected for the graph model" * (column in unused), note)
        return FieldStatus(table, field, "feature", "; ".join(filter(None, notes)))

    records = inventory.fields[table]
    for field, record in records.items():
        if record.use != "feature":
            yield FieldStatus(table, field, record.use, record.detail)
        elif type_record := inventory.types[table].get(record.stored_name):
            prefix = NUMBER_PREFIX if type_record.type == "number" else TEXT_PREFIX
            yield describe_feature(field, prefix + record.stored_name, type_record.note)
        else:
            yield FieldStatus(table, field, "dropped", "it has no values")
    # The readers of published data sets keep no inventory, and nor did earlier releases.
    stored_names = {record.stored_name for record in records.values()}
    for column in causes:
        if (name := column.partition("_")[2]) not in stored_names:
            yield describe_feature(name, column)
