"""Parses cells as microseconds since 1970, UTC. A cell without a valid time gets an error code."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from egowatch.config.reading import ReadSettings
from egowatch.snapshots.events import TIME_TYPE
from egowatch.stream.ingest.decoding.rejects import FixableCause
from egowatch.stream.ingest.decoding.time_formats import (
    ISO_DATE,
    UNAMBIGUOUS_DATES,
    parse_date_times,
    parse_formatted_times,
)
from egowatch.stream.ingest.decoding.values import to_numpy_mask, trim_strings

Times = NDArray[np.int64]

# pandas can represent this range, and it is narrow enough to detect milliseconds read as seconds.
# The maximum is exclusive.
MIN_TIME = int(np.datetime64("1700-01-01", "us").astype(np.int64))
MAX_TIME = int(np.datetime64("2250-01-01", "us").astype(np.int64))
# Excel serial dates count days from 1900. These are 2000-01-01 and, exclusive, 2040-01-01.
MIN_EXCEL_SERIAL, MAX_EXCEL_SERIAL = 36_526, 51_136

# The error codes are smaller than any valid time.
MISSING, UNPARSABLE, AMBIGUOUS, OUT_OF_RANGE, WRONG_UNIT, FORMAT_MISMATCH = range(
    -(2**63), 6 - 2**63
)
ERROR_MESSAGES = {
    UNPARSABLE: "is not a time: use ISO 8601 or a number, or pass its pattern with --time-format",
    AMBIGUOUS: "has an ambiguous order of day and month: pass --time-format,"
    " such as '%d/%m/%Y' or '%m/%d/%Y'",
    FORMAT_MISMATCH: "does not match --time-format",
    OUT_OF_RANGE: "is not between the years 1700 and 2250",
    WRONG_UNIT: "is out of range for its time unit: for milliseconds, pass"
    " --time-unit ms (or us, ns)",
}
FIXABLE_CAUSES = {
    UNPARSABLE: FixableCause.UNPARSABLE_TIME,
    FORMAT_MISMATCH: FixableCause.UNPARSABLE_TIME,
    AMBIGUOUS: FixableCause.AMBIGUOUS_DATE,
    WRONG_UNIT: FixableCause.WRONG_TIME_UNIT,
}

_NANOSECONDS_PER_UNIT = {
    "excel": 86_400 * 10**9,
    "d": 86_400 * 10**9,
    "h": 3_600 * 10**9,
    "m": 60 * 10**9,
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}
_EXCEL_DAYS_TO_1970 = 25_569
_AMBIGUOUS_DATE_REGEX = r"^\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?(?:\D|$)"


def parse_times(
    cells: pa.Array, settings: ReadSettings, get_date_order: Callable[[], str | None]
) -> Times:
    """Return a time or an error code for each cell.

    `get_date_order` is called only if a date such as 01/02/2024 occurs. It returns `DAY_FIRST`,
    `MONTH_FIRST`, or None if the order is undetermined.
    """
    data_type = cells.type
    if types.is_timestamp(data_type):
        return _convert_integers(cells.view(pa.int64()), data_type.unit, OUT_OF_RANGE)
    if types.is_date(data_type):
        unit, storage_type = ("d", pa.int32()) if types.is_date32(data_type) else ("ms", pa.int64())
        return _convert_integers(cells.view(storage_type).cast(pa.int64()), unit, OUT_OF_RANGE)
    if not settings.time_format:
        if types.is_signed_integer(data_type):
            return _convert_integers(cells.cast(pa.int64()), settings.time_unit or "s", WRONG_UNIT)
        if types.is_floating(data_type):
            return _convert_floats(cells, settings.time_unit or "s")
    return _parse_strings(trim_strings(cells.cast(pa.string())), settings, get_date_order)


def match_times(text: pa.Array, *date_formats: str) -> Times:
    """Parse dates in `date_formats` with optional times of day. Other cells get `MISSING`."""
    return _convert_integers(parse_date_times(text, *date_formats), "us", OUT_OF_RANGE)


def _parse_strings(
    text: pa.Array, settings: ReadSettings, get_date_order: Callable[[], str | None]
) -> Times:
    unit = settings.time_unit or "s"
    if not settings.time_format and (times := _try_arrow_cast(text, unit)) is not None:
        return times

    # Each parser is applied to the cells for which all earlier parsers returned MISSING.
    parse_numbers = partial(_parse_numeric_strings, unit=unit)
    parsers: list[Callable[[pa.Array], Times]] = [
        parse_numbers,
        partial(_parse_dates, get_date_order=get_date_order),
    ]
    if settings.time_format:
        parsers = [partial(_parse_formatted_strings, time_format=settings.time_format)]
        parsers += [parse_numbers] if settings.time_unit else []
    times = np.full(len(text), MISSING)
    unparsed_rows = np.flatnonzero(to_numpy_mask(text.is_valid()))
    for parser in parsers:
        if len(unparsed_rows):
            times[unparsed_rows] = parser(text.take(unparsed_rows))
            unparsed_rows = unparsed_rows[times[unparsed_rows] == MISSING]
    times[unparsed_rows] = FORMAT_MISMATCH if settings.time_format else UNPARSABLE
    return times


def _parse_formatted_strings(text: pa.Array, time_format: str) -> Times:
    """ISO 8601 is accepted too, since `publish` writes it and the other tables may use it."""
    times = parse_formatted_times(text, time_format)
    if times.null_count:
        # With a format such as %Y-%d-%m, a value that does not match may be a wrong date.
        pattern = r"^\d{4}-\d\d-\d\d" + ("T.*Z$" if re.match(r"\s*%Y.?%d", time_format) else "")
        iso_text = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
        times = pc.coalesce(times, parse_date_times(iso_text, ISO_DATE))
    return _convert_integers(times, "us", OUT_OF_RANGE)


def _try_arrow_cast(text: pa.Array, unit: str) -> Times | None:
    """Fast path for a column in a single format that Arrow can cast. Otherwise return None."""
    for data_type in (TIME_TYPE, pa.timestamp("us"), pa.int64(), pa.float64()):
        with suppress(pa.ArrowInvalid):
            # A failing cast is slow and still visits every cell, so try a short prefix first.
            text[:4].cast(data_type)
            cells = text.cast(data_type)
            if types.is_timestamp(data_type):
                return _convert_integers(cells.view(pa.int64()), "us", OUT_OF_RANGE)
            if types.is_integer(data_type):
                hexadecimal_count = pc.starts_with(pc.ascii_lower(text), "0x").true_count
                return None if hexadecimal_count else _convert_integers(cells, unit, WRONG_UNIT)
            is_exact = pc.less(pc.abs(cells), 2.0**53)
            return None if is_exact.false_count else _convert_floats(cells, unit)
    return None


def _parse_dates(text: pa.Array, get_date_order: Callable[[], str | None]) -> Times:
    is_ambiguous = to_numpy_mask(pc.match_substring_regex(text, _AMBIGUOUS_DATE_REGEX))
    needs_order = pc.match_substring_regex(text.filter(is_ambiguous), r"^\d+[-/]").true_count
    date_order = get_date_order() if needs_order else None
    times = match_times(text, *UNAMBIGUOUS_DATES, *([date_order] if date_order else []))
    return np.where(is_ambiguous & (times == MISSING), AMBIGUOUS, times)


def _parse_numeric_strings(text: pa.Array, unit: str) -> Times:
    times = np.full(len(text), MISSING)
    is_numeric = to_numpy_mask(
        pc.match_substring_regex(text, r"^[+-]?(\d+[.,]?\d*|\.\d+)([eE][+-]?\d+)?$")
    )
    floats = pc.replace_substring(text.filter(is_numeric), ",", ".").cast(pa.float64())
    times[is_numeric] = _convert_floats(floats, unit)
    # Nanosecond timestamps exceed the precision of float64, so parse them as integers.
    is_long_integer = to_numpy_mask(pc.match_substring_regex(text, r"^-?[1-8]?\d{16,18}$"))
    integers = text.filter(is_long_integer).cast(pa.int64())
    times[is_long_integer] = _convert_integers(integers, unit, WRONG_UNIT)
    return times


def _convert_integers(cells: pa.Array, unit: str, out_of_range_code: int) -> Times:
    values = (cells.fill_null(0) if cells.null_count else cells).to_numpy()
    if unit == "ns":
        values, unit = values // 1000, "us"
    elif unit == "excel":
        values = values - _EXCEL_DAYS_TO_1970
    scale = _NANOSECONDS_PER_UNIT[unit] // 1000
    is_in_range = (values >= MIN_TIME // scale) & (values < MAX_TIME // scale)
    times = np.where(is_in_range, values * scale, out_of_range_code)
    if cells.null_count:
        times[to_numpy_mask(cells.is_null())] = MISSING
    return times


def _convert_floats(cells: pa.Array, unit: str) -> Times:
    values = cells.to_numpy(zero_copy_only=False)
    is_missing = np.isnan(values)
    values = np.clip(np.where(is_missing, 0, values), -9e18, 9e18)
    floors = np.floor(values)
    times = _convert_integers(pa.array(floors.astype(np.int64), mask=is_missing), unit, WRONG_UNIT)
    fractions = np.rint((values - floors) * (_NANOSECONDS_PER_UNIT[unit] // 1000)).astype(np.int64)
    return np.where(times < MIN_TIME, times, times + fractions)
