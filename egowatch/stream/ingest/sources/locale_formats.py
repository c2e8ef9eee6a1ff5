"""Infers a file's date order and decimal mark, for ambiguous cells such as 01/02/2024 and 1,234.

The first ambiguous cell triggers an extra pass over the file, so the result does not depend on the
order of rows.
"""

from collections.abc import Callable, Iterator
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from egowatch.errors import EgowatchError
from egowatch.stream.ingest.decoding import times
from egowatch.stream.ingest.decoding.records import Records
from egowatch.stream.ingest.decoding.time_formats import DAY_FIRST, MONTH_FIRST
from egowatch.stream.ingest.decoding.values import LocaleFormat, may_contain, trim_strings

# The thousands separators that cannot be decimal marks: apostrophes and spaces.
_GROUP_SEPARATOR = r"[' \x{2019}\x{a0}\x{202f}]"
_UNIT_SYMBOL = rf"(?:{_GROUP_SEPARATOR}?[$€£¥₹%]{_GROUP_SEPARATOR}?)?"
_AMOUNT_PATTERN = (
    rf"^(?P<leading_sign>[-+(\x{{2212}}]?){_UNIT_SYMBOL}(?P<inner_sign>[-(]?)"
    rf"(?P<digits>\d(?:(?:[\d.,]|{_GROUP_SEPARATOR})*\d)?)(?P<exponent>(?:[eE][-+]?\d+)?)"
    rf"{_UNIT_SYMBOL}(?P<trailing_sign>[-)]?)$"
)
_DECIMAL_POINT_PATTERN = (
    rf"^(\d+|[1-9]\d?\d?((,|{_GROUP_SEPARATOR})\d{{3}})+|[1-9]\d?(,\d\d)+,\d{{3}})(\.\d+)?$"
)
_DECIMAL_COMMA_PATTERN = rf"^(\d+|[1-9]\d?\d?((\.|{_GROUP_SEPARATOR})\d{{3}})+)(,\d+)?$"
_DEFINITE_POINT_PATTERN = r"\.(\d\d?|\d{4,})$|^-?(0|\d{4,})\."
_IP_ADDRESS_PATTERN = r"^(1?\d\d?|2[0-4]\d|25[0-5])(\.(1\d\d|2[0-4]\d|25[0-5])){3}$"


class FileLocaleFormat(LocaleFormat):
    """Infers each field's date order from all of its values in the file."""

    def __init__(self, read_records: Callable[[], Iterator[Records]]) -> None:
        self._read_records = read_records
        self._date_orders: dict[str, str | None] = {}

    def infer_date_order(self, field: str) -> str | None:
        if field not in self._date_orders:
            candidates = [DAY_FIRST, MONTH_FIRST]
            for records in self._read_records():
                for cells in filter(_is_string_array, records.get_columns([field])):
                    dates = trim_strings(cells).unique()
                    valid_day_first, valid_month_first = (
                        times.match_times(dates, order) >= times.MIN_TIME
                        for order in (DAY_FIRST, MONTH_FIRST)
                    )
                    counterexamples = {
                        DAY_FIRST: valid_month_first & ~valid_day_first,
                        MONTH_FIRST: valid_day_first & ~valid_month_first,
                    }
                    candidates = [order for order in candidates if not counterexamples[order].any()]
            self._date_orders[field] = candidates[0] if len(candidates) == 1 else None
        return self._date_orders[field]


class CsvLocaleFormat(FileLocaleFormat):
    """Also infers the number format, since a spreadsheet exports numbers as it displays them."""

    reads_separators = True

    def __init__(
        self,
        read_records: Callable[[], Iterator[Records]],
        file_name: str,
        separator: str,
        decimal_mark: str | None,
    ) -> None:
        super().__init__(read_records)
        self._file_name = file_name
        self._separator = separator
        self._configured_mark = decimal_mark
        self._has_float_ids: dict[str, bool] = {}
        self._defaults_to_point = not decimal_mark and separator == ","

    def may_have_thousands_points(self, cells: pa.Array) -> bool:
        # In most columns, the first few cells show the decimal point.
        if self._configured_mark == "point" or (
            self._defaults_to_point
            and _has_true(pc.match_substring_regex(cells[:64], _DEFINITE_POINT_PATTERN))
        ):
            return False
        return may_contain(cells, ".") and _has_true(pc.match_substring_regex(cells, r"\.\d{3}$"))

    def normalise_ids(self, field: str, cells: pa.Array) -> pa.Array:
        if not _is_string_array(cells):
            return cells
        # pandas writes an integer column as floats (7.0) if any of its values is missing.
        if field not in self._has_float_ids:
            self._has_float_ids[field] = _are_integral_floats(cells) and all(
                _are_integral_floats(cells)
                for records in self._read_records()
                for cells in filter(_is_string_array, records.get_columns([field]))
            )
        if not self._has_float_ids[field]:
            return cells
        return pc.replace_substring_regex(cells, r"[.,]0\s*$", "")

    def normalise_numbers(self, field: str, cells: pa.Array) -> pa.Array:
        amounts = _ParsedAmounts(cells)
        if not _has_true(pc.or_(amounts.valid_with_point, amounts.valid_with_comma)):
            return cells
        has_comma = amounts.contains_mark(",")
        is_ambiguous = pc.and_(amounts.valid_with_point, has_comma)
        if self._configured_mark != "point":
            is_ambiguous = pc.or_(is_ambiguous, pc.and_not(amounts.contains_mark("."), has_comma))
        is_ambiguous = pc.and_(is_ambiguous, amounts.valid_with_comma)
        uses_comma = pc.and_not(pc.and_(amounts.valid_with_comma, has_comma), is_ambiguous)
        if (
            _has_true(is_ambiguous)
            and self._resolve_decimal_mark(field, cells, is_ambiguous) == "comma"
        ):
            uses_comma = pc.or_(uses_comma, is_ambiguous)
        return pc.coalesce(amounts.format_canonical(uses_comma), cells)

    def _resolve_decimal_mark(
        self, field: str, cells: pa.Array, is_ambiguous: pa.BooleanArray
    ) -> str:
        """Return "point" or "comma", from --decimal, else the column, else the other columns."""
        if self._configured_mark:
            return self._configured_mark
        column_marks = self._marks_by_field.get(field)
        marks = column_marks or set().union(*self._marks_by_field.values())
        unresolved = cells.filter(pc.and_(is_ambiguous, _ParsedAmounts(cells).valid_with_point))
        with_comma = unresolved.filter(pc.match_substring(unresolved, ","))
        # Between commas, only its own column can show that the point in 1.234 is no decimal mark.
        is_doubtful = self._defaults_to_point and not column_marks and not len(with_comma)
        if len(marks) == 1 and not (is_doubtful and marks == {"comma"}):
            return next(iter(marks))
        if self._defaults_to_point and not marks:
            return "point"
        if (self._defaults_to_point and "point" in marks) or (not marks and self._separator != ";"):
            unresolved = with_comma
        if len(unresolved):
            raise EgowatchError(
                f"{self._file_name}: {unresolved[0].as_py()} in the column {field!r} could have a"
                " decimal mark or a thousands separator: pass --decimal point or --decimal comma"
            )
        return "point"

    @cached_property
    def _marks_by_field(self) -> dict[str, set[str]]:
        """For each column, the decimal marks of its unambiguous cells."""
        marks: dict[str, set[str]] = {}
        for records in self._read_records():
            for field, cells in records.columns:
                if not _is_string_array(cells):
                    continue
                marked_cells = cells.filter(pc.match_substring_regex(cells, r"\d[.,]\d"))
                amounts = _ParsedAmounts(trim_strings(marked_cells.unique()))
                if _has_true(pc.and_not(amounts.valid_with_point, amounts.valid_with_comma)):
                    marks.setdefault(field, set()).add("point")
                comma_only = pc.and_not(amounts.valid_with_comma, amounts.valid_with_point)
                has_mark = pc.match_substring_regex(amounts.digits, r",|\..*\.")
                if _has_true(pc.and_(comma_only, has_mark)):
                    marks.setdefault(field, set()).add("comma")
        return marks


class _ParsedAmounts:
    """The components of cells that match `_AMOUNT_PATTERN`. They are null for any other cell."""

    def __init__(self, cells: pa.Array) -> None:
        groups = pc.extract_regex(cells, _AMOUNT_PATTERN).flatten()
        leading_sign, inner_sign, self.digits, self.exponent, trailing_sign = groups
        self.signs = pc.binary_join_element_wise(leading_sign, inner_sign, trailing_sign, "")
        self.valid_with_point = pc.match_substring_regex(self.digits, _DECIMAL_POINT_PATTERN)
        self.valid_with_comma = pc.and_not(
            pc.match_substring_regex(self.digits, _DECIMAL_COMMA_PATTERN),
            pc.match_substring_regex(cells, _IP_ADDRESS_PATTERN),
        )

    def contains_mark(self, mark: str) -> pa.BooleanArray:
        return pc.match_substring(self.digits, mark)

    def format_canonical(self, uses_comma: pa.BooleanArray) -> pa.Array:
        """Return strings such as -1234.50. `uses_comma` marks the cells with a decimal comma."""
        comma_digits = pc.replace_substring(pc.replace_substring(self.digits, ".", ""), ",", ".")
        point_digits = pc.if_else(self.valid_with_point, self.digits, None)
        digits = pc.if_else(uses_comma, comma_digits, point_digits)
        digits = pc.replace_substring_regex(digits, r"[^\d.]", "")
        sign_indices = pc.index_in(self.signs, pa.array(["", "+", "-", "\N{MINUS SIGN}", "()"]))
        signs = pa.array(["", "", "-", "-", "-"]).take(sign_indices)
        return pc.binary_join_element_wise(signs, digits, self.exponent, "")


def _are_integral_floats(cells: pa.Array) -> bool:
    """Return whether every cell is blank or like 7.0. A short prefix is tested first, for speed."""
    pattern = r"^\s*(-?\d+[.,]0)?\s*$"
    return not any(
        pc.match_substring_regex(subset, pattern).false_count for subset in (cells[:16], cells)
    )


def _has_true(mask: pa.BooleanArray) -> bool:
    return bool(mask.true_count)


def _is_string_array(cells: pa.Array) -> bool:
    return bool(pa.types.is_string(cells.type))
