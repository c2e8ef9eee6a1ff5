"""Records the use and the type of every field that a stream has had."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import msgspec
import pyarrow as pa

from egowatch.config.reading import ReadSettings
from egowatch.snapshots.events import TableName
from egowatch.stream.ingest.decoding.field_types import FieldSample, FieldType
from egowatch.stream.ingest.decoding.limits import MAX_FIELD_COUNT

INVENTORY_KEY = "fields"
"""The metadata key of `FieldInventory.to_json`."""

MIN_TYPE_SAMPLE_SIZE = 100
"""A field's type is fixed once it has had this many values. Until then it follows all of them."""

Use = Literal["role", "entity", "feature", "context", "dropped"]


class FieldRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    use: Use
    detail: str = ""
    """The role, the kind of entity, or the cause of dropping the field."""
    stored_name: str = ""
    """For a feature, the name of its column without the prefix."""


CONTEXT = FieldRecord("context")
UNSELECTED = FieldRecord("dropped", "--features does not name it")


class TypeRecord(msgspec.Struct, frozen=True, omit_defaults=True):
    type: FieldType
    is_fixed: bool = False
    note: str = ""


class _StoredInventory(msgspec.Struct):
    derive: tuple[str, ...]
    fields: dict[TableName, dict[str, FieldRecord]]
    types: dict[TableName, dict[str, TypeRecord]]


class FieldInventory:
    """It tracks up to `MAX_FIELD_COUNT` fields per table. Any others are typed batch by batch."""

    def __init__(self, settings: ReadSettings | None = None, *, is_live: bool = False) -> None:
        self.is_live = is_live
        self._derive = settings.derive if settings else ()
        self.fields: dict[TableName, dict[str, FieldRecord]] = defaultdict(dict)
        """By the name that the records use."""
        self.types: dict[TableName, dict[str, TypeRecord]] = defaultdict(dict)
        """By stored name."""
        self.has_changed = False
        self._samples: dict[tuple[TableName, str], FieldSample] = {}

    @classmethod
    def from_json(cls, value: Any, settings: ReadSettings | None = None) -> Self:
        """Continue a stored inventory live. Pass the `settings` if it is to decode messages."""
        inventory = cls(settings, is_live=True)
        inventory.merge_json(value, check_expressions=settings is not None)
        return inventory

    def merge_json(self, value: Any, *, check_expressions: bool = True) -> None:
        """Adopt what another process has stored. Its fixed types take precedence.

        An inventory of other --derive expressions is ignored, since they may change any type.
        """
        stored = msgspec.convert(value, _StoredInventory | None)
        if stored is None or (check_expressions and stored.derive != self._derive):
            return
        for table, fields in stored.fields.items():
            self.fields[table] = fields | self.fields[table]
        for table, types in stored.types.items():
            fixed_types = {name: record for name, record in types.items() if record.is_fixed}
            self.types[table] = types | self.types[table] | fixed_types

    def clear(self) -> None:
        self.fields.clear()
        self.types.clear()
        self._samples.clear()

    def to_json(self) -> Any:
        return msgspec.to_builtins(
            _StoredInventory(self._derive, dict(self.fields), dict(self.types))
        )

    def add_fields(self, table: TableName, records: Mapping[str, FieldRecord]) -> None:
        for field, record in records.items():
            # A field is context once any batch has had text in it.
            if record != UNSELECTED or self.fields[table].get(field) != CONTEXT:
                self._set_record(self.fields[table], field, record)

    def get_fixed_type(self, table: TableName, name: str) -> FieldType | None:
        record = self.types[table].get(name)
        return record.type if record and record.is_fixed else None

    def has_fixed_types(self, table: TableName) -> bool:
        return any(record.is_fixed for record in self.types[table].values())

    def extend_sample(
        self, table: TableName, name: str, columns: Iterable[pa.Array]
    ) -> FieldSample:
        """Add parsed cells to the sample of a field whose type is not fixed, and return it."""
        sample = self._samples.get((table, name), FieldSample())
        if len(self._samples) < MAX_FIELD_COUNT:
            self._samples[table, name] = sample
        for cells in columns:
            sample.add_cells(cells)
        return sample

    def set_type(self, table: TableName, name: str, record: TypeRecord) -> None:
        self._set_record(self.types[table], name, record)
        if record.is_fixed:
            self._samples.pop((table, name), None)

    def _set_record(self, records: dict[str, Any], key: str, record: object) -> None:
        if records.get(key) != record and (key in records or len(records) < MAX_FIELD_COUNT):
            records[key], self.has_changed = record, True
