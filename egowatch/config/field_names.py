"""Compares the field names in options with those in records."""

import re
from unicodedata import normalize


def normalise_name(name: str) -> str:
    """Normalise `name` for comparison: NFKC, case-folded, without whitespace, `_` and `-`."""
    return re.sub(r"[\s_-]+", "", normalize("NFKC", name)).casefold()


def format_column_name(column_index: int | str) -> str:
    """Return the generated name of a column in a file without a header."""
    return f"column_{column_index}"


def is_column_index(field: str) -> bool:
    return field.isascii() and field.isdigit()


def normalise_selector(selector: str) -> str:
    """Normalise an option value that is a field name or a column index."""
    return normalise_name(format_column_name(selector) if is_column_index(selector) else selector)


def format_stored_name(field: str) -> str:
    """Return `field` as it is written after the prefix of a stored column."""
    return re.sub(r"[\s\x00-\x1f\"\\-]+", "_", normalize("NFKC", field).strip()).casefold()
