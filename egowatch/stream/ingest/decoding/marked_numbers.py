"""Recognises text that is a number with a currency, a unit or separators, and how to mend it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from egowatch.expressions import quote_field, quote_text

_CELL_PATTERN = re.compile(r"(\D{0,12})(\d(?:[\d.,'\u2019 ]*\d)?)(\D{0,12})")
_POINT_PATTERN = re.compile(
    r"(\d+|\d{1,3}([,'\u2019 ]\d{2,3})*[,'\u2019 ]\d{3})(\.(?P<fraction>\d+))?"
)
_COMMA_PATTERN = re.compile(r"(\d+|\d{1,3}([.'\u2019 ]\d{3})+)(,(?P<fraction>\d+))?")
_SIGN_CHARACTERS = " -\N{MINUS SIGN}()"
_CURRENCY_PATTERN = re.compile(
    r"(aed|ars|aud|bdt|bgn|brl|btc|cad|chf|clp|cny|cop|czk|dkk|egp|eth|eur|gbp|hkd|huf|idr|ils|inr"
    r"|jpy|kes|krw|mxn|myr|ngn|nok|nzd|php|pkr|pln|rmb|ron|rub|sar|sek|sgd|thb|try|twd|uah|usd[ct]?"
    r"|vnd|zar|euros?|dollars|kr|zł|kč|ft|lei|rs|rp|元|円|원)[.]?"
)
_EXPONENT_BY_SUFFIX = {"k": 3, "K": 3, "M": 6, "G": 9, "bn": 9, "T": 12}
_EXPONENT_BY_SUFFIX |= {"kB": 3, "KB": 3, "MB": 6, "GB": 9, "TB": 12}
_MAX_MARK_COUNT = 8
_MAX_LEVEL_COUNT = 12  # a field with so few values, such as "36 months", works as a category


class MarkedNumber(NamedTuple):
    text: str
    digits: str
    marks: tuple[str, ...]
    is_amount: bool
    """Whether it has a currency or two decimals, so that it cannot be a code."""


def find_marked_numbers(texts: Sequence[str]) -> list[MarkedNumber]:
    """Return the measurements among `texts`, a sample of one field, but not codes such as C52."""
    numbers = [number for text in texts if (number := _parse_cell(text))]
    mark_counts = Counter(number.marks for number in numbers).most_common(_MAX_MARK_COUNT)
    has_few_marks = sum(count for _, count in mark_counts) >= 0.9 * len(numbers)
    is_varied = len({number.digits for number in numbers}) > _MAX_LEVEL_COUNT
    return [number for number in numbers if number.is_amount or (has_few_marks and is_varied)]


def build_mending_expression(
    field: str, texts: Sequence[str], reads_separators: bool
) -> str | None:
    """Return the SQL that makes the marked `texts` numbers, or None if there are none.

    It removes only the marks that it has seen, so any other text in the field is still rejected.
    `reads_separators` is whether the file's reader understands decimal commas and grouping.
    """
    numbers = [number for text in texts if (number := _parse_cell(text))]
    if not numbers:
        return None
    marks = sorted(
        {mark for number in numbers for mark in number.marks}, key=lambda m: (-len(m), m)
    )
    expression = quote_field(field)

    def add_replacement(pattern: str, replacement: str) -> None:
        nonlocal expression
        expression = f"regexp_replace({expression}, {quote_text(pattern)}, '{replacement}', 'g')"

    if "DR" in marks:
        add_replacement("(.*)DR", r"-\1")
    scales = [mark for mark in marks if mark in _EXPONENT_BY_SUFFIX]
    if removed := [re.sub(r"([][\\.^$*+?{}|()])", r"\\\1", m) for m in marks if m not in scales]:
        add_replacement(f" ?({'|'.join(removed)}) ?", "")
    for scale in scales:
        add_replacement(f" ?{scale}$", f"e{_EXPONENT_BY_SUFFIX[scale]}")
    if not reads_separators:
        all_digits = [number.digits for number in numbers]
        uses_comma = not all(map(_POINT_PATTERN.fullmatch, all_digits))
        if separators := set(
            re.findall(r"[^\d,]" if uses_comma else r"[^\d.]", "".join(all_digits))
        ):
            add_replacement(f"[{''.join(sorted(separators))}]".replace(" ", r"\pZ"), "")
        if uses_comma:
            add_replacement(",", ".")
        if any(number.text.endswith((")", "-")) for number in numbers):
            add_replacement(r"^\(?(.*)[)-]$", r"-\1")
    return None if expression == quote_field(field) else expression


def _parse_cell(text: str) -> MarkedNumber | None:
    if not (match := _CELL_PATTERN.fullmatch(text)):
        return None
    prefix, digits, suffix = match.groups()
    number = _POINT_PATTERN.fullmatch(digits) or _COMMA_PATTERN.fullmatch(digits)
    if number is None or re.search(r"[<>+#]", prefix.lstrip("+") + suffix):
        return None
    fraction = number["fraction"] or ""
    prefix, suffix = prefix.strip(_SIGN_CHARACTERS + "+"), suffix.strip(_SIGN_CHARACTERS)
    marks = tuple(filter(None, (prefix, suffix)))
    if any(map(_is_currency, marks)) and not (prefix.isalpha() and digits.startswith("00")):
        return MarkedNumber(text, digits, marks, is_amount=True)
    if prefix:
        # A word before a number makes a code or a version, and quotes around an integer keep one.
        is_code_like = any(map(str.isalpha, prefix)) and not re.fullmatch("[A-Z]{3}", prefix)
        is_number = bool(fraction) and not is_code_like
    else:
        is_number = bool(suffix or fraction or "," in digits)
    return MarkedNumber(text, digits, marks, is_amount=len(fraction) == 2) if is_number else None


def _is_currency(mark: str) -> bool:
    has_symbol = any(unicodedata.category(character) == "Sc" for character in mark)
    return has_symbol or bool(_CURRENCY_PATTERN.fullmatch(mark.casefold()))
