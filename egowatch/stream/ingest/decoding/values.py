"""Parses cells as ids, labels and features. No result depends on the other cells of its batch."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from egowatch.stream.ingest.decoding import limits

RejectCallback = Callable[[pa.BooleanArray, str], None]
"""Rejects the rows in a mask. The string follows the field name in the reason, as in "is empty"."""

_NUMBER_PATTERN = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?"

_NULL_STRING = pa.scalar(None, pa.string())
_NULL_FLOAT = pa.scalar(None, pa.float64())
_EXACT_INTEGER_LIMIT = 2.0**53
_INEXACT_ID_MESSAGE = (
    "is a floating-point number, which may have lost precision; use a string or an integer"
)
NULL_TOKENS = ["", "-", "na", "n/a", "#n/a", "<na>", "null", "none", "\\n", "nan", "+nan", "-nan"]
_SPREADSHEET_ERROR_TOKENS = ["#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"]
_INFINITY_TOKENS = [sign + token for sign in ("", "+", "-") for token in ("inf", "infinity")]
FEATURE_VALUE_BY_TOKEN = {"true": 1.0, "false": 0.0} | dict.fromkeys(
    [*NULL_TOKENS, "?", "(null)", "undefined", *_SPREADSHEET_ERROR_TOKENS, *_INFINITY_TOKENS]
)
# Only the spellings that programs write, since Nan and Null are also names.
NULL_IDS = pa.array(
    [
        *("\\N", "-", "?", "NULL", "null", "(null)", "<null>", "nil", "<nil>", "None", "none"),
        *("undefined", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan"),
        *map(str.upper, _SPREADSHEET_ERROR_TOKENS),
    ]
)
_MAX_NULL_ID_BYTES = max(map(len, NULL_IDS.to_pylist()))
_LABEL_BY_TOKEN = (
    dict.fromkeys(["1", "true", "t", "yes", "y", "fraud", "illicit", "anomalous"], 1)
    | dict.fromkeys(["0", "false", "f", "no", "n", "normal", "licit", "legitimate"], 0)
    | dict.fromkeys([*NULL_TOKENS, "unknown"])
)


class LocaleFormat:
    """The date and number formats of an input.

    Subclasses infer them from a whole file. This base class infers nothing and is used for
    messages.
    """

    reads_separators = False
    """Whether `normalise_numbers` understands decimal commas and thousands separators."""

    def infer_date_order(self, field: str) -> str | None:
        """Return the pattern for dates such as 01/02/2024 in `field`, or None if undetermined."""
        return None

    def may_have_thousands_points(self, cells: pa.Array) -> bool:
        """Return whether the point in a cell such as 1.234 may be a thousands separator."""
        return False

    def normalise_ids(self, field: str, cells: pa.Array) -> pa.Array:
        """Return `cells` with 7.0 rewritten as 7, if all ids in `field` were saved as floats."""
        return cells

    def normalise_numbers(self, field: str, cells: pa.Array) -> pa.Array:
        """Return `cells` with numbers such as 1.234,50 € rewritten as 1234.50."""
        return cells


def to_numpy_mask(flags: pa.BooleanArray) -> NDArray[np.bool_]:
    """Convert `flags` to a NumPy mask in which nulls are False."""
    return np.asarray(flags.fill_null(False))


def trim_strings(cells: pa.Array) -> pa.Array:
    """Remove NUL characters and surrounding whitespace, and replace empty strings with null."""
    text = cells
    # As signed integers, NUL and the bytes of all whitespace are at most a space.
    if _get_data_bytes(cells).min(initial=127) <= ord(" "):
        if may_contain(cells, "\0"):
            # Fixed-width exports pad with NUL, which PostgreSQL cannot store.
            text = pc.replace_substring(text, "\0", "")
        text = pc.utf8_trim_whitespace(text)
    lengths = pc.binary_length(text)
    if pc.min(lengths).as_py() == 0:
        return pc.if_else(pc.equal(lengths, 0), _NULL_STRING, text)
    return text


def parse_ids(cells: pa.Array, reject_rows: RejectCallback) -> pa.Array:
    if types.is_floating(cells.type):
        # pandas converts an integer column to floats if it has a missing value.
        is_exact = pc.and_(
            pc.equal(pc.floor(cells), cells), pc.less(pc.abs(cells), _EXACT_INTEGER_LIMIT)
        )
        reject_rows(pc.invert(pc.or_(is_exact, pc.is_nan(cells))), _INEXACT_ID_MESSAGE)
        cells = pc.if_else(is_exact, cells, _NULL_FLOAT).cast(pa.int64())
    if not types.is_string(cells.type):
        return cells.cast(pa.string())
    ids = trim_strings(cells)
    if _may_have_null_markers(ids):
        ids = pc.if_else(pc.is_in(ids, NULL_IDS), _NULL_STRING, ids)
    is_too_long = pc.greater(pc.binary_length(ids), limits.MAX_ID_BYTES)
    reject_rows(is_too_long, f"is longer than the limit of {limits.MAX_ID_BYTES} bytes")
    if may_contain(ids, "+"):
        reject_rows(pc.match_substring_regex(ids, r"^\d(\.\d+)?[eE]\+\d+$"), _INEXACT_ID_MESSAGE)
    return ids


def parse_labels(cells: pa.Array, reject_rows: RejectCallback) -> pa.Array:
    encoded_cells = cells.cast(pa.string()).dictionary_encode()
    tokens = pc.utf8_lower(pc.utf8_trim_whitespace(encoded_cells.dictionary))
    tokens = pc.replace_substring_regex(tokens, r"^([01])([.,]0+)?(e[+-]?0+)?$", r"\1")
    token_indices = pc.index_in(tokens, pa.array(_LABEL_BY_TOKEN.keys(), pa.string()))
    is_invalid = token_indices.is_null().take(encoded_cells.indices)
    reject_rows(is_invalid, "is not 1, 0, true, false or empty")
    distinct_labels = pa.array(_LABEL_BY_TOKEN.values(), pa.int8()).take(token_indices)
    return distinct_labels.take(encoded_cells.indices)


def parse_feature(
    field: str, cells: pa.Array, locale_format: LocaleFormat
) -> tuple[pa.Array | None, pa.Array | None]:
    """Split `cells` into a numeric and a text column. A column of only nulls is None."""
    if not types.is_string(cells.type) and not types.is_temporal(cells.type):
        return _omit_if_all_null(_mask_non_finite(cells.cast(pa.float64(), safe=False))), None
    text = trim_strings(cells.cast(pa.string()))
    with suppress(pa.ArrowInvalid):
        # A failing cast is slow and still visits every cell, so try a short prefix first.
        text[:16].cast(pa.float64())
        if not locale_format.may_have_thousands_points(text):
            return _omit_if_all_null(_mask_non_finite(text.cast(pa.float64()))), None

    encoded_text = text.dictionary_encode()
    tokens = encoded_text.dictionary
    if pc.string_is_ascii(tokens).false_count:
        tokens = trim_strings(pc.utf8_normalize(tokens, "NFKC"))
    tokens = locale_format.normalise_numbers(field, tokens)
    is_numeric = pc.match_substring_regex(tokens, f"^{_NUMBER_PATTERN}$")
    token_indices = pc.index_in(
        pc.ascii_lower(tokens), pa.array(FEATURE_VALUE_BY_TOKEN.keys(), pa.string())
    )
    numbers = pc.coalesce(
        _mask_non_finite(pc.if_else(is_numeric, tokens, _NULL_STRING).cast(pa.float64())),
        pa.array(FEATURE_VALUE_BY_TOKEN.values(), pa.float64()).take(token_indices),
    )
    strings = pc.if_else(pc.or_(is_numeric, token_indices.is_valid()), _NULL_STRING, tokens)
    return (
        None if _omit_if_all_null(numbers) is None else numbers.take(encoded_text.indices),
        None if _omit_if_all_null(strings) is None else strings.take(encoded_text.indices),
    )


def may_contain(text: pa.Array, character: str) -> bool:
    """Search the data buffer of `text` for `character`, which is faster than a per-cell search."""
    return character.encode() in _get_data_bytes(text).tobytes()


def _get_data_bytes(text: pa.Array) -> NDArray[np.int8]:
    _, offsets_buffer, data_buffer = text.buffers()
    if not len(text) or data_buffer is None:
        return np.empty(0, np.int8)
    offsets = np.frombuffer(offsets_buffer, np.int32, text.offset + len(text) + 1)
    return np.frombuffer(data_buffer, np.int8)[offsets[text.offset] : offsets[-1]]


def _may_have_null_markers(ids: pa.Array) -> bool:
    """Whether any id is short and does not end in a digit, which is faster to test than a set."""
    _, offsets_buffer, data_buffer = ids.buffers()
    if not len(ids) or data_buffer is None or not data_buffer.size:
        return False
    offsets = np.frombuffer(offsets_buffer, np.int32, len(ids) + 1, 4 * ids.offset)
    short_ends = offsets[1:][np.diff(offsets) <= _MAX_NULL_ID_BYTES]
    last_bytes = np.frombuffer(data_buffer, np.uint8)[short_ends - 1]
    return bool(((last_bytes < ord("0")) | (last_bytes > ord("9"))).any())


def _mask_non_finite(numbers: pa.Array) -> pa.Array:
    is_finite = pc.is_finite(numbers)
    return pc.if_else(is_finite, numbers, _NULL_FLOAT) if is_finite.false_count else numbers


def _omit_if_all_null(cells: pa.Array) -> pa.Array | None:
    return None if cells.null_count == len(cells) else cells
