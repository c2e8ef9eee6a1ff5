"""Chooses the numeric field that is shown as an event's amount. No model depends on the choice."""

import re
from collections.abc import Iterable

from egowatch.snapshots.events import NUMBER_PREFIX

_KEYWORDS = ("amount", "amt", "value")
_WORD_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


def find_amount_column(column_names: Iterable[str]) -> str | None:
    """Return the numeric column with the first of `_KEYWORDS` as a word, and the shortest name."""
    candidates = [
        (_KEYWORDS.index(word), len(name), name)
        for name in column_names
        if name.startswith(NUMBER_PREFIX)
        for word in map(str.lower, _WORD_PATTERN.findall(name))
        if word in _KEYWORDS
    ]
    return min(candidates)[2] if candidates else None
