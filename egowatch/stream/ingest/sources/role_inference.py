"""Chooses the field for a role, from the fields' names and a sample of their values."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.field_meanings import is_label_like
from egowatch.config.field_names import normalise_name
from egowatch.config.reading import ReadSettings
from egowatch.stream.ingest.decoding import times
from egowatch.stream.ingest.decoding.values import parse_labels

# The words in a column name that suggest each role. Strong keywords score 2, and weak ones 1.
_STRONG_KEYWORDS = {
    "src": "src from source sender snd payer payor orig origin originator debtor dbtr debit"
    " remitter rater",
    "dst": "dst to target dest destination receiver rcv recv recipient resp payee bene benef"
    " beneficiary creditor cdtr counterparty cpty ratee",
    "id": "account acct node customer user entity address",
    "ts": "ts timestamp datetime time when",
    "event_id": "transaction txn tx trans tran payment event order",
    "known_at": "known reported confirmed",
}
_WEAK_KEYWORDS = {
    "src": "customer user buyer card cc client account acct",
    "dst": "merchant seller terminal item server account acct",
    "id": "id",
    "ts": "date created day step seen start",
    "event_id": "id hash reference ref uuid",
    "known_at": "",
}
# A name with one of these words, such as "From Bank", scores 0.
_ATTRIBUTE_KEYWORDS = (
    "bank balance amount amt currency country city zip zipcode type lat long port bytes packets"
    " pkts mask zone birth"
)
_IDENTIFIER_KEYWORDS = "id ip addr address account acct number no iban email"
_SUFFIX_PATTERN = re.compile(r"(?<=[a-z]{2})(addr(ess)?|acc(oun)?t|hash|port|(?<=src|dst)(ip|id))$")


def split_words(name: str) -> list[str]:
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return [part for word in words for part in _SUFFIX_PATTERN.sub(r" \g<0>", word).split()]


def extract_numbers(strings: pa.Array) -> np.ndarray | None:
    """Return the numeric strings as floats, or None unless more than half are numeric."""
    numeric = strings.filter(pc.match_substring_regex(strings, r"^-?\d+(\.\d+)?([eE][-+]?\d+)?$"))
    return np.asarray(numeric.cast(pa.float64())) if 2 * len(numeric) > len(strings) else None


def select_field(
    role: str, candidates: dict[str, pa.Array], is_required: bool, src_ids: pa.Array | None
) -> str | None:
    """Return the best candidate with plausible values, by name and then by its values.

    `candidates` are trimmed strings without nulls. The first wins a tie.
    """
    ranks = {}
    for name, cells in candidates.items():
        score = _score_name(role, name)
        if (score or is_required) and _has_plausible_values(role, cells, score > 0):
            ranks[name] = _rank_field(role, name, score, cells, src_ids)
    return max(ranks, key=ranks.__getitem__, default=None)


def _has_keyword(name: str, keywords: str) -> bool:
    return not set(split_words(name)).isdisjoint(keywords.split())


def _score_name(role: str, name: str) -> int:
    if role == "label":
        return is_label_like(name)
    if _has_keyword(name, _ATTRIBUTE_KEYWORDS):
        return 0
    is_strong = _has_keyword(name, _STRONG_KEYWORDS[role]) or (
        role == "ts" and normalise_name(name).endswith(("stamp", "datetime"))
    )
    return 2 * is_strong + _has_keyword(name, _WEAK_KEYWORDS[role])


def _rank_field(
    role: str, name: str, score: int, cells: pa.Array, src_ids: pa.Array | None
) -> tuple[int, ...]:
    if role == "ts":
        # A calendar time is preferable to an offset such as elapsed_time.
        numbers = extract_numbers(cells)
        return int(score > 0), int(numbers is None or np.median(numbers) > 1e7), score
    if role not in ("src", "dst"):
        return (score,)
    distinct_values = cells.unique()
    # Small integers overlap by chance, so overlap counts only after the names.
    has_overlap = src_ids is not None and pc.is_in(distinct_values, src_ids).true_count > 0
    return (
        score,
        not _has_keyword(name, _ATTRIBUTE_KEYWORDS),
        len(distinct_values) < len(cells),
        score > 0 and _has_keyword(name, _IDENTIFIER_KEYWORDS),
        has_overlap,
    )


def _has_plausible_values(role: str, cells: pa.Array, name_matches: bool) -> bool:
    if role == "label":
        reject_counts: list[int] = []
        parse_labels(cells, lambda mask, _: reject_counts.append(mask.true_count))
        return sum(reject_counts) <= len(cells) // 20
    if role in ("ts", "known_at"):
        numbers = extract_numbers(cells)
        if numbers is not None:
            return name_matches or bool(np.median(numbers) > 1e8)
        parsed_times = times.parse_times(cells, ReadSettings(), lambda: None)
        is_time = (parsed_times >= times.MIN_TIME) | (parsed_times == times.AMBIGUOUS)
        return 2 * int(is_time.sum()) > len(cells)
    fraction_count = pc.match_substring_regex(cells, r"^-?\d*[.,]\d+$").true_count
    distinct_count = pc.count_distinct(cells).as_py()
    if role == "event_id":
        # A few duplicates are expected. With many, a label by event_id would be ambiguous.
        return not fraction_count and distinct_count > 0.99 * len(cells) > 0
    return not fraction_count and (name_matches or distinct_count > min(10, len(cells) // 4))
