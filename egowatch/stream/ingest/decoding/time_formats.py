"""Parses the times that Arrow cannot cast, with DuckDB's `try_strptime`.

A result is in microseconds since 1970, or null if the text does not match.
"""

import re
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.errors import EgowatchError
from egowatch.expressions import quote_text
from egowatch.expressions.engine import QueryError, compute_column
from egowatch.stream.ingest.decoding.values import to_numpy_mask

# In these formats, a space stands for any of `_SEPARATOR_PATTERN`.
ISO_DATE, DAY_FIRST, MONTH_FIRST = "%Y %m %d", "%d %m %Y", "%m %d %Y"
UNAMBIGUOUS_DATES = (
    *(ISO_DATE, "%Y.%m.%d", "%d.%m.%Y", "%d%b%Y"),
    *("%d %b %Y", "%b %d %Y", "%a %d %b %Y", "%a %b %d %Y"),
)
_SEPARATOR_PATTERN = r"([a-zA-Z])\.[-/, ]*|[-/, ]+"
# `try_strptime` needs a format for each combination of these parts, and refuses Z and leap seconds.
_DATE_TIME_PATTERN = (
    r"(?i)^(?P<date>.+?)(?:(?:t|,? +)(?P<hour>[01]?\d|2[0-3])"
    r"(?::(?P<minute>[0-5]?\d)(?::(?P<second>[0-5]?\d|60)?(?:[.,](?P<fraction>\d{1,6})\d*)?)?)?"
    r" ?(?:(?P<period>[ap])m)? ?(?:z|utc|gmt|(?:utc|gmt)?"
    r"(?P<sign>[+-])(?P<zone_hour>[01]?\d|2[0-3])(?::?(?P<zone_minute>[0-5]\d))?(?: utc)?)?)?$"
)
_COMPACT_PATTERN = r"^(\d{4})(\d\d)(\d\d)[Tt](\d\d)(\d\d)(\d\d)?"
_DIRECTIVE_ALIASES = {"F": "%Y-%m-%d", "e": "%d", "Z": "%z", "B": "%b", "A": "%a"}


def parse_date_times(text: pa.Array, *date_formats: str) -> pa.Array:
    """Parse a date in one of `date_formats` with a four-digit year, and an optional time of day."""
    text = _normalise_spaces(text)
    if ISO_DATE in date_formats:
        text = pc.replace_substring_regex(text, _COMPACT_PATTERN, r"\1-\2-\3 \4:\5:\6")
    dates, clock_times = _split_date_times(text)
    encoded_dates = dates.dictionary_encode()
    tokens = pc.replace_substring_regex(encoded_dates.dictionary, _SEPARATOR_PATTERN, r"\1 ")
    # %Y accepts fewer digits, and a space in the text would pass for the separator of a date.
    is_date = pc.and_not(
        pc.match_substring_regex(tokens, r"\d{4}"),
        pc.match_substring_regex(encoded_dates.dictionary, r"^[-/\d]*[, ][-/\d, ]*$"),
    )
    tokens = pc.if_else(is_date, tokens, None)
    return pc.add(_run_strptime(tokens, date_formats).take(encoded_dates.indices), clock_times)


def parse_formatted_times(text: pa.Array, time_format: str) -> pa.Array:
    """Parse `text` with --time-format. A format of only a date also accepts a time of day."""
    text, time_format = _normalise_spaces(text), translate_time_format(time_format)
    if "%z" in time_format:
        text = pc.replace_substring_regex(text, r"(?i)(?:utc|gmt)([+-])", r"\1")
        text = pc.replace_substring_regex(text, r"(?i)([\d ])(?:z|utc|gmt)\b", r"\1+00")
    if "%f" in time_format:
        text = pc.replace_substring_regex(text, r"([.,]\d{6})\d+", r"\1")
    times = _run_strptime(text, (time_format,))
    if times.null_count and not re.search("%-?[HIMSTfgnpzcX]", time_format):
        # A time of day after a T belongs to ISO 8601, whose date has another format.
        text = pc.if_else(pc.match_substring_regex(text, r"\d[Tt]\d"), None, text)
        dates, clock_times = _split_date_times(text)
        times = pc.coalesce(times, pc.add(_run_strptime(dates, (time_format,)), clock_times))
    return times


@lru_cache
def translate_time_format(time_format: str) -> str:
    """Return `time_format` in DuckDB's directives. Raises `EgowatchError` if it is invalid."""
    if not re.search("%-?[YyFGcx]", time_format):
        raise EgowatchError(
            f"--time-format {time_format!r} must include the year, as in '%d/%m/%Y %H:%M'"
        )
    translated_format = re.sub(
        "%(.)", lambda match: _DIRECTIVE_ALIASES.get(match[1], match[0]), time_format
    )
    translated_format = " ".join(translated_format.split())
    try:
        _run_strptime(pa.array(["0"]), (translated_format,))
    except QueryError as error:
        raise EgowatchError(f"--time-format {time_format!r} is not supported: {error}") from None
    return translated_format


def _normalise_spaces(text: pa.Array) -> pa.Array:
    """Many locales put a no-break space before AM and PM."""
    is_plain = pc.ascii_is_printable(text)
    return pc.replace_substring_regex(text, r"[\pZ\s]", " ") if is_plain.false_count else text


def _run_strptime(text: pa.Array, time_formats: tuple[str, ...]) -> pa.Array:
    # `try_strptime` reads the words epoch and infinity as times in any format.
    text = pc.if_else(pc.match_substring_regex(text, r"\d"), text, None)
    if any("%b" in time_format for time_format in time_formats):
        text = pc.replace_substring_regex(text, r"(?i)\bsept\b", "sep")
    variants = dict.fromkeys(
        time_format.replace("%b", month).replace("%a", weekday)
        for time_format in time_formats
        for month in ("%b", "%B")
        for weekday in ("%a", "%A")
    )
    sql = f"epoch_us(try_strptime(text, [{', '.join(map(quote_text, variants))}]))"
    return compute_column(pa.table({"text": text}), sql)


def _split_date_times(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the text of each date, and the microseconds from its start in UTC."""
    matches = pc.extract_regex(text, _DATE_TIME_PATTERN)
    groups = dict(zip(matches.type.names, matches.flatten(), strict=True))

    def parse_group(name: str) -> NDArray[np.int64]:
        return np.asarray(pc.ascii_lpad(groups[name].fill_null(""), 1, "0").cast(pa.int64()))

    def compare_group(name: str, *expected: str) -> NDArray[np.bool_]:
        return to_numpy_mask(pc.is_in(groups[name], pa.array(expected)))

    groups["fraction"] = pc.ascii_rpad(groups["fraction"], 6, "0")
    hours, is_pm = parse_group("hour"), compare_group("period", "p", "P")
    has_period = is_pm | compare_group("period", "a", "A")
    is_invalid = has_period & (hours > 12)
    hours = np.where(has_period, hours % 12 + 12 * is_pm, hours)
    offsets = parse_group("zone_hour") * 60 + parse_group("zone_minute")
    minutes = (
        hours * 60 + parse_group("minute") + np.where(compare_group("sign", "-"), offsets, -offsets)
    )
    microseconds = (minutes * 60 + parse_group("second")) * 10**6 + parse_group("fraction")
    return groups["date"], pa.array(microseconds, mask=is_invalid)
