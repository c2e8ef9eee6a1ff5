"""The text of decimals, UUIDs and binary values, so that an id is the same in every format."""

import re
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

# UTF-8 (RFC 3629) without control characters, but for whitespace and trailing NUL padding.
_TEXT_PATTERN = (
    r"^(?:(?:[\t\n\r\x20-\x7e]|[\xc2-\xdf][\x80-\xbf]"
    r"|(?:\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef][\x80-\xbf]|\xed[\x80-\x9f])[\x80-\xbf]"
    r"|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]{2})+\x00*)?$"
)
_MAX_DECIMAL_SIZE = 1000
_UUID_HYPHEN_OFFSETS = (20, 16, 12, 8)


def format_decimal(value: Decimal) -> str:
    """Return the digits of `value` without trailing zeros, so that its scale has no effect."""
    text = f"{value:f}"
    return text.rstrip("0").removesuffix(".") if "." in text else text


def format_unscaled_decimal(unscaled: bytes, scale: int) -> str:
    """Format a decimal in the encoding of Avro and Kafka Connect: big-endian two's complement."""
    if max(len(unscaled), abs(scale)) > _MAX_DECIMAL_SIZE:
        raise ValueError(f"a decimal's scale or byte count exceeds {_MAX_DECIMAL_SIZE}")
    return format_decimal(Decimal(f"{int.from_bytes(unscaled, signed=True)}e{-scale}"))


def format_decimals(decimals: pa.Array) -> pa.Array:
    """Apply `format_decimal` to a column. Text keeps ids exact, and parses like a CSV cell."""
    text = decimals.cast(pa.string())
    text = pc.replace_substring_regex(text, r"(?:(\.\d*[1-9])0+|\.0+)$", r"\1")
    # Arrow uses an exponent for zero, for tiny values and for negative scales.
    has_exponent = pc.match_substring(text, "E").fill_null(False)
    if not has_exponent.true_count:
        return text
    encoded = text.filter(has_exponent).dictionary_encode()
    expanded = [format_decimal(Decimal(value)) for value in encoded.dictionary.to_pylist()]
    return pc.replace_with_mask(text, has_exponent, pa.array(expanded).take(encoded.indices))


def format_bytes(value: bytes) -> str:
    """Return `value` as it is if it is text, and otherwise in hexadecimal."""
    return value.decode() if re.fullmatch(_TEXT_PATTERN.encode(), value) else value.hex()


def format_binary(values: pa.Array) -> pa.Array:
    """Apply `format_bytes` to a column."""
    values = values.cast(pa.binary())
    is_text = pc.match_substring_regex(values, _TEXT_PATTERN)
    if is_text.false_count:
        values = pc.if_else(is_text, values, format_hexadecimal(values).cast(pa.binary()))
    return values.cast(pa.string())


def format_hexadecimal(values: pa.Array) -> pa.Array:
    present = values.drop_null().cast(pa.binary())
    if not len(present):
        return pa.nulls(len(values), pa.string())
    _, offsets_buffer, data = present.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int32, len(present) + 1, 4 * present.offset)
    digits = memoryview(data)[offsets[0] : offsets[-1]].hex().encode()
    text = pa.StringArray.from_buffers(
        len(present), pa.py_buffer(2 * (offsets - offsets[0])), pa.py_buffer(digits)
    )
    return pc.replace_with_mask(pa.nulls(len(values), pa.string()), values.is_valid(), text)


def format_uuids(values: pa.Array) -> pa.Array:
    """Return 16-byte `values` in the hyphenated form of RFC 9562."""
    text = format_hexadecimal(values)
    for offset in _UUID_HYPHEN_OFFSETS:
        text = pc.binary_replace_slice(text, offset, offset, "-")
    return text
