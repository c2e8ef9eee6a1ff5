"""Size limits on input. docs/events.md documents the same values."""

MIB = 1 << 20

MAX_RECORD_BYTES = MIB
"""Maximum size of one JSON message, or of one record in a text file."""

MAX_JSON_ARRAY_BYTES = 64 * MIB
"""Maximum size of a .json file that is a single array. JSON Lines files have no size limit."""

MAX_ARROW_MESSAGE_BYTES = 64 * MIB
MAX_ARROW_MESSAGE_ROWS = 1_000_000

MAX_DECOMPRESSED_BYTES = 256 * MIB
"""Maximum size of one Arrow message or Parquet batch after decompression and flattening."""

MAX_COMPRESSION_RATIO = 200
"""Maximum compression ratio of a file whose decompressed size exceeds `MAX_DECOMPRESSED_BYTES`."""

MAX_NESTING_DEPTH = 16
MAX_FIELD_COUNT = 4096
"""Maximum field count of a record, and of a batch. Each item of a numeric list is one field."""

MAX_NAME_LENGTH = 256
MAX_ID_BYTES = 1024

MAX_REJECT_RECORD_BYTES = 2048
"""The copy of a record in its reject is truncated to this size."""

NESTING_DEPTH_MESSAGE = f"the record's nesting depth exceeds the limit of {MAX_NESTING_DEPTH}"
FIELD_COUNT_MESSAGE = f"the field count exceeds the limit of {MAX_FIELD_COUNT}"
NAME_LENGTH_MESSAGE = f"a field name exceeds the limit of {MAX_NAME_LENGTH} characters"


class InvalidRecordError(Exception):
    """A record, message or file is invalid. The caller adds its location to the message."""


def build_size_error(subject: str, max_bytes: int) -> InvalidRecordError:
    return InvalidRecordError(f"{subject} is larger than the limit of {max_bytes // MIB} MiB")
