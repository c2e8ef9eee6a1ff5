"""Applies --derive and --where to records, before their fields are mapped to roles."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.field_names import normalise_name
from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.expressions import Expression, ExpressionTypeError
from egowatch.snapshots.events import TABLES, TableName
from egowatch.stream.ingest.decoding.expression_inputs import (
    is_field_or_child,
    iterate_type_groups,
    mark_complete_rows,
    normalise_text,
)
from egowatch.stream.ingest.decoding.flattening import flatten_array
from egowatch.stream.ingest.decoding.limits import InvalidRecordError
from egowatch.stream.ingest.decoding.records import Column, Records
from egowatch.stream.ingest.decoding.rejects import FixableCause, FixableReason
from egowatch.stream.ingest.decoding.values import LocaleFormat, to_numpy_mask

APPLIED_STEPS_HEADER = "egowatch-applied"
"""The Kafka header in which `publish` lists the digests of the steps that it has applied."""

_TABLE_PATTERN = "|".join(TABLES)
_DERIVE_PATTERN = re.compile(rf"(?s)\s*(?:({_TABLE_PATTERN})\.)?([^=]*[^=\s])\s*=(.*\S.*)")
_WHERE_PATTERN = re.compile(rf"(?s)(?:\s*({_TABLE_PATTERN})\s*:(?!:))?(.*)")


@dataclass(frozen=True)
class Step:
    """One --derive or --where."""

    table: str | None
    """The table that the option names. Without one, it applies to those that have its fields."""
    derived_field: str | None
    """None for --where."""
    expression: Expression
    digest: str
    """Identifies the option in the header of a message to which it has been applied."""

    @property
    def option(self) -> str:
        return "--where" if self.derived_field is None else f"--derive {self.derived_field}"

    def can_apply_to(self, table: TableName) -> bool:
        if self.table or not self.expression.fields:
            return table == (self.table or "edges")
        return True


@lru_cache(maxsize=16)
def parse_steps(derive: tuple[str, ...], where: tuple[str, ...]) -> tuple[Step, ...]:
    """Return the steps in order of application. Raises `EgowatchError` for an invalid one.

    A condition goes first unless it uses a derived field, so that a record that it removes is not
    rejected for a field that cannot be derived.
    """
    derivations = list(map(_parse_derivation, derive))
    derived_fields = [step.derived_field for step in derivations if step.derived_field]
    conditions = list(map(_parse_condition, where))
    late_conditions = [
        step
        for step in conditions
        if any(
            is_field_or_child(field, derived_field)
            for field in step.expression.fields
            for derived_field in derived_fields
        )
    ]
    early_conditions = [step for step in conditions if step not in late_conditions]
    return (*early_conditions, *derivations, *late_conditions)


def format_applied_steps(settings: ReadSettings) -> bytes:
    return ",".join(step.digest for step in parse_steps(settings.derive, settings.where)).encode()


def list_steps(settings: ReadSettings, table: TableName) -> list[Step]:
    steps = parse_steps(settings.derive, settings.where)
    return [step for step in steps if step.can_apply_to(table)]


def apply_steps(
    table: TableName,
    records: Records,
    steps: Iterable[Step],
    settings: ReadSettings,
    locale_format: LocaleFormat | None,
) -> Records:
    """Return `records` with their derived fields, and without those that fail or are filtered.

    `locale_format` is None for messages. A topic has no list of fields, so a step that names no
    table applies to every edge, and to each node or label that has its fields.
    """
    for step in steps:
        selected = np.ones(records.row_count, bool)
        if locale_format is None and table != "edges" and not step.table:
            selected = mark_complete_rows(records, step.expression.fields)
        # An empty table still gets the column, so that the checks of its header find it.
        if selected.any() or not records.row_count:
            records = _apply_step(
                step, records, selected, settings, locale_format or LocaleFormat()
            )
    return records


def _parse_derivation(entry: str) -> Step:
    if not (match := _DERIVE_PATTERN.fullmatch(entry)):
        raise EgowatchError(
            f"--derive {entry}: expected NAME=EXPRESSION, as in 'amount=cents / 100', or"
            " TABLE.NAME=EXPRESSION for one table"
        )
    table, field, text = match[1], match[2].strip('"'), match[3].strip()
    return Step(table, field, Expression(text, f"--derive {field}"), _compute_digest(field, text))


def _parse_condition(entry: str) -> Step:
    match = _WHERE_PATTERN.fullmatch(entry)
    assert match
    text = match[2].strip()
    return Step(
        match[1], None, Expression(text, "--where", is_condition=True), _compute_digest("", text)
    )


def _compute_digest(field: str, text: str) -> str:
    """Identify a derivation by its field alone: deriving it again would use the derived value."""
    return hashlib.sha256((normalise_name(field) or f"={text}").encode()).hexdigest()[:12]


def _apply_step(
    step: Step,
    records: Records,
    selected: NDArray[np.bool_],
    settings: ReadSettings,
    locale_format: LocaleFormat,
) -> Records:
    expression, row_count = step.expression, records.row_count
    normalise = partial(normalise_text, records.field_names, settings, locale_format)
    failed = np.zeros(row_count, bool)
    columns: list[Column] = []
    for row_indices, inputs in iterate_type_groups(records, expression.fields, selected):
        try:
            values, group_failed = expression.evaluate_rows(inputs, len(row_indices), normalise)
            group_columns = list(flatten_array(step.derived_field or "", _convert_result(values)))
        except (ExpressionTypeError, InvalidRecordError, pa.ArrowException):
            failed[row_indices] = True
            continue
        failed[row_indices] = to_numpy_mask(group_failed)
        columns += [
            (name, _scatter_cells(cells, row_indices, row_count)) for name, cells in group_columns
        ]

    reason = FixableReason(
        FixableCause.FAILED_EXPRESSION,
        step.option,
        f"{step.option} fails on the record: a value of {', '.join(expression.fields) or 'it'}"
        " cannot be converted, or is out of range",
    )
    if step.derived_field is not None:
        kept_columns = _remove_field(records.columns, step.derived_field, selected)
        derived_records = replace(records, columns=[*kept_columns, *_merge_columns(columns)])
        return derived_records.drop_rows(failed, reason)
    is_filtered = selected & ~failed
    for _, cells in columns:
        is_filtered &= ~to_numpy_mask(cells.cast(pa.bool_()))
    records = replace(records, filtered_count=records.filtered_count + int(is_filtered.sum()))
    return records.drop_rows(failed, reason).drop_rows(is_filtered[~failed])


def _convert_result(values: pa.Array) -> pa.Array:
    """Convert the types that have no reading as a field, or a wrong one."""
    if pa.types.is_decimal(values.type) and values.type.scale:
        # As text, 1.234 would be read with the file's decimal mark.
        return values.cast(pa.string()).cast(pa.float64())
    if pa.types.is_interval(values.type):
        layout = np.dtype([("months", "<i4"), ("days", "<i4"), ("nanoseconds", "<i8")])
        parts = np.frombuffer(values.buffers()[1], layout, len(values), 16 * values.offset)
        seconds = (parts["months"] * 30.0 + parts["days"]) * 86_400 + parts["nanoseconds"] / 1e9
        return pa.array(seconds, mask=to_numpy_mask(values.is_null()))
    return values


def _scatter_cells(cells: pa.Array, row_indices: NDArray[np.intp], row_count: int) -> pa.Array:
    if len(row_indices) == row_count:
        return cells
    cell_indices = np.full(row_count, -1)
    cell_indices[row_indices] = np.arange(len(row_indices))
    return cells.take(pa.array(cell_indices, mask=cell_indices < 0))


def _merge_columns(columns: Sequence[Column]) -> list[Column]:
    """Return one column for each name and type."""
    merged: dict[tuple[str, pa.DataType], pa.Array] = {}
    for name, cells in columns:
        previous_cells = merged.get((name, cells.type))
        merged[name, cells.type] = (
            cells if previous_cells is None else pc.coalesce(previous_cells, cells)
        )
    return [(name, cells) for (name, _), cells in merged.items()]


def _remove_field(columns: list[Column], field: str, selected: NDArray[np.bool_]) -> list[Column]:
    """Remove the values of `field`, and of the fields nested in it, from the `selected` rows."""
    if selected.all():
        return [(name, cells) for name, cells in columns if not is_field_or_child(name, field)]
    return [
        (name, pc.if_else(selected, None, cells) if is_field_or_child(name, field) else cells)
        for name, cells in columns
    ]
