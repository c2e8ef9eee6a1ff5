"""Detects ids that two tables spell differently, so that their rows would never be joined."""

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from egowatch.errors import EgowatchError
from egowatch.expressions import format_derive_option, quote_field, quote_text
from egowatch.snapshots.events import TableName
from egowatch.stream.ingest.decoding.inventory import FieldInventory

_MAX_SAMPLE_ROWS = 200_000
_MAX_COMPARED_ROWS = 10_000
_MAX_MISMATCH_FRACTION = 0.05  # case-sensitive ids, such as base64, may collide by chance


class _Spelling(NamedTuple):
    difference: str
    removed_pattern: str | None
    """Matches what only one spelling has. None compares ids in lower case."""

    def normalise_ids(self, ids: pa.Array) -> pa.Array:
        if self.removed_pattern is None:
            return pc.utf8_lower(ids)
        # The first group keeps the prefix that --entity adds.
        return pc.replace_substring_regex(ids, self.removed_pattern, r"\1")

    def format_expression(self, field: str) -> str:
        if self.removed_pattern is None:
            return f"lower({quote_field(field)})"
        pattern = quote_text(self.removed_pattern)
        return rf"regexp_replace({quote_field(field)}::VARCHAR, {pattern}, '\1', 'g')"


_SPELLINGS = (
    _Spelling("letter case", None),
    _Spelling("leading zeros", r"(^|:)0+\B"),
    _Spelling("a 0x prefix", r"(^|:)0x"),
    _Spelling("hyphens, spaces or quotes", r"(.)[- ']|^'"),
)


class IdSpellingCheck:
    """Compares the first rows of each table's ids with those of the edges."""

    def __init__(self, inventory: FieldInventory) -> None:
        self._inventory = inventory
        self._samples: dict[tuple[TableName, str], pa.ChunkedArray] = {}

    def add_rows(self, table: TableName, rows: pa.Table) -> None:
        for role in {"src", "dst", "id", "event_id"} & set(rows.column_names):
            chunks = sample.chunks if (sample := self._samples.get((table, role))) else []
            if sum(map(len, chunks)) < _MAX_SAMPLE_ROWS:
                new_ids = rows[role][:_MAX_SAMPLE_ROWS].drop_null()
                self._samples[table, role] = pa.chunked_array(chunks + new_ids.chunks, pa.string())

    def check_spellings(self) -> None:
        """Raise if many ids match another table's, or the other end's, only when respelt."""
        ends: list[tuple[TableName, str]] = [("edges", "src"), ("edges", "dst")]
        self._compare_ids(ends[1], ends[:1], _SPELLINGS[:1], _MAX_COMPARED_ROWS)
        self._compare_ids(("nodes", "id"), ends, _SPELLINGS)
        self._compare_ids(("labels", "id"), [*ends, ("nodes", "id")], _SPELLINGS)
        self._compare_ids(("labels", "event_id"), [("edges", "event_id")], _SPELLINGS)

    def _compare_ids(
        self,
        column: tuple[TableName, str],
        references: list[tuple[TableName, str]],
        spellings: tuple[_Spelling, ...],
        max_reference_rows: int = _MAX_SAMPLE_ROWS,
    ) -> None:
        samples = [
            self._samples[key][:max_reference_rows] for key in references if key in self._samples
        ]
        if not any(samples) or not self._samples.get(column):
            return
        ids = self._samples[column][:_MAX_COMPARED_ROWS].unique()
        known_ids = pa.concat_arrays([sample.unique() for sample in samples])
        unmatched = ids.filter(pc.invert(pc.is_in(ids, known_ids)))
        max_count = _MAX_MISMATCH_FRACTION * (len(ids) - len(unmatched))
        for spelling in spellings if len(unmatched) > max_count else ():
            indices = pc.index_in(*map(spelling.normalise_ids, (unmatched, known_ids)))
            if len(indices) - indices.null_count > max(
                max_count, _MAX_MISMATCH_FRACTION * min(len(ids), len(known_ids))
            ):
                example = unmatched.filter(indices.is_valid())[0].as_py()
                counterpart = known_ids[indices.drop_null()[0].as_py()].as_py()
                options = " ".join(self._format_options([column, *references], spelling))
                raise EgowatchError(
                    f"{'.'.join(column)} has ids such as {example!r} that differ from"
                    f" {counterpart!r} only in {spelling.difference}, so they would not match:"
                    f" pass {options}"
                )

    def _format_options(
        self, columns: list[tuple[TableName, str]], spelling: _Spelling
    ) -> list[str]:
        return [
            format_derive_option(f"{table}.{field}", spelling.format_expression(field))
            for table, role in columns
            for field, record in self._inventory.fields[table].items()
            if (record.use, record.detail) == ("role", role)
        ]
