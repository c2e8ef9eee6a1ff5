"""Evaluates an expression on Arrow columns.

Records have no declared schema, so each reference to a field gets the first type with which the
expression binds. `amount * 2` and `replace(amount, ',', '')` both work on text and on numbers.
"""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from egowatch.errors import EgowatchError
from egowatch.expressions.engine import QueryError, bind_condition, compute_column
from egowatch.expressions.parsing import (
    PLACEHOLDER_PREFIX,
    InvalidExpressionError,
    Reference,
    parse_expression,
)

TextKind = Literal["number", "time"]
TextNormaliser = Callable[[str, pa.Array, TextKind], pa.Array]
"""Rewrites a field's text in the form that SQL casts to a number or a time: 1.234,5 as 1234.5."""

_TEXT_KINDS: tuple[TextKind, ...] = ("number", "time")
# In order of precedence. {} is the field's column, and {}_KIND is its normalised text.
_NUMBER_CAST = "{}_number::DOUBLE"
_SCALAR_CASTS = (
    "{}",
    "{}::VARCHAR",
    _NUMBER_CAST,
    "{}_number::BIGINT",
    "{}_time::TIMESTAMP",
    "{}_number::INTEGER",
    "{}::BOOLEAN",
)
_LIST_CASTS = ("{}::VARCHAR[]", "{}::DOUBLE[]", "{}::BIGINT[]", "{}::INTEGER[]")


class ExpressionTypeError(EgowatchError):
    """No choice of casts lets an expression bind to the types of its fields."""


class Expression:
    """A deterministic function of one row. `option`, such as "--where", starts error messages."""

    def __init__(self, text: str, option: str, *, is_condition: bool = False) -> None:
        self._message_prefix = f"{option}: in `{text}`,"
        try:
            sql, self._references = parse_expression(text)
        except (InvalidExpressionError, QueryError, RecursionError, UnicodeError) as error:
            raise EgowatchError(f"{self._message_prefix} {error}") from None
        self.fields = list(dict.fromkeys(reference.field for reference in self._references))
        """The distinct names that the expression refers to. `payer.id` is one name."""
        # The list is null where the expression fails, but not where its value is null.
        self._template = f"try([({sql}){'::BOOLEAN' if is_condition else ''}])"
        self._get_bound_sql = lru_cache(maxsize=256)(self._bind_sql)
        self._get_bound_sql((pa.string(),) * len(self.fields))

    def evaluate_rows(
        self,
        columns: Mapping[str, pa.Array],
        row_count: int,
        normalise_text: TextNormaliser = lambda field, text, kind: text,
    ) -> tuple[pa.Array, pa.BooleanArray]:
        """Return the value of each row, and a mask of the rows on which the expression fails.

        `columns` has an array for each of `fields`. Raises `ExpressionTypeError` for their types.
        """
        sql = self._get_bound_sql(tuple(columns[field].type for field in self.fields))
        inputs = {"placeholder": pa.nulls(row_count, pa.bool_())}
        for index, field in enumerate(self.fields):
            inputs[f"column{index}"] = columns[field]
            for kind in _TEXT_KINDS:
                if f"(column{index}_{kind}::" in sql:
                    text = columns[field].cast(pa.string())
                    inputs[f"column{index}_{kind}"] = normalise_text(field, text, kind)
        lists = _compute_isolating_errors(pa.table(inputs), sql)
        return pc.list_element(lists, 0), lists.is_null()

    def _bind_sql(self, field_types: tuple[pa.DataType, ...]) -> str:
        """Choose the casts in order of reference. A reference that has none yet is NULL."""
        schema_fields = [("placeholder", pa.bool_())]
        for index, data_type in enumerate(field_types):
            schema_fields.append((f"column{index}", data_type))
            schema_fields += [(f"column{index}_{kind}", pa.string()) for kind in _TEXT_KINDS]
        schema, casts = pa.schema(schema_fields), ["NULL"] * len(self._references)

        def format_sql() -> str:
            pattern = rf"{PLACEHOLDER_PREFIX}(\d+)"
            return re.sub(pattern, lambda match: casts[int(match[1])], self._template)

        def find_bind_error() -> QueryError | None:
            try:
                bind_condition(schema, f"{format_sql()} IS NULL")
            except QueryError as error:
                return error
            return None

        unbound_positions = []
        for index, reference in enumerate(self._references):
            field_index = self.fields.index(reference.field)
            candidates = [
                f"({cast.format(f'column{field_index}')})"
                for cast in _list_casts(reference, field_types[field_index])
            ]
            for candidate in candidates:
                casts[index] = candidate
                if not find_bind_error():
                    break
            else:
                casts[index] = candidates[0]
                unbound_positions.append(reference.position)
        if error := find_bind_error():
            position = min(unbound_positions, default=1)
            raise ExpressionTypeError(f"{self._message_prefix} near character {position}: {error}")
        return format_sql()


def _list_casts(reference: Reference, data_type: pa.DataType) -> tuple[str, ...]:
    if pa.types.is_list(data_type):
        return ("{}", *_LIST_CASTS, "{}::VARCHAR")
    if pa.types.is_string(data_type) and reference.usage == "number":
        return (_NUMBER_CAST, *_SCALAR_CASTS)
    if reference.usage == "list":
        return (*_LIST_CASTS, *_SCALAR_CASTS)
    return (*_SCALAR_CASTS, *_LIST_CASTS)


def _compute_isolating_errors(table: pa.Table, sql: str) -> pa.Array:
    """Find by bisection the rows with errors that TRY does not catch, such as an unknown zone."""
    try:
        return compute_column(table, sql)
    except QueryError:
        if len(table) <= 1:
            return pa.nulls(len(table), pa.list_(pa.null()))
    middle = len(table) // 2
    halves = [_compute_isolating_errors(half, sql) for half in (table[:middle], table[middle:])]
    list_type = next((half.type for half in halves if half.null_count < len(half)), halves[0].type)
    return pa.concat_arrays(
        [half if half.null_count < len(half) else pa.nulls(len(half), list_type) for half in halves]
    )
