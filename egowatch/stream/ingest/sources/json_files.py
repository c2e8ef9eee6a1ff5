"""Reads JSON Lines files, and files that are one JSON array, into records."""

import io
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from functools import partial
from typing import IO

import msgspec

from egowatch.stream.ingest.decoding import limits
from egowatch.stream.ingest.decoding.json_records import parse_json_records
from egowatch.stream.ingest.decoding.limits import InvalidRecordError
from egowatch.stream.ingest.decoding.records import Records
from egowatch.stream.ingest.sources import files
from egowatch.stream.ingest.sources.files import InputFile
from egowatch.stream.ingest.sources.origins import format_origin

_MAX_BATCH_DOCUMENTS = 1 << 13


def read_json(file: InputFile, keep_nulls: bool) -> Iterator[Records]:
    head = _read_head(file)
    with file.open_stream() as stream:
        document_blocks: Iterable[list[bytes]] = _read_lines(stream, head)
        origin_prefix, first_number = f"{file} line ", 1
        # In JSON Lines, a first line such as [1, 2] is only an invalid record.
        if re.match(rb"\[" if file.base_name.suffix == ".json" else rb"\[\s*\{", head):
            origin_prefix, document_blocks = f"{file} item ", [_read_array_items(stream)]
        for documents in document_blocks:
            for start in range(0, len(documents), _MAX_BATCH_DOCUMENTS):
                batch = documents[start : start + _MAX_BATCH_DOCUMENTS]
                yield _parse_documents(origin_prefix, first_number + start, batch, keep_nulls)
            first_number += len(documents)


def starts_with_object(file: InputFile) -> bool:
    return _read_head(file).startswith(b"{")


def _read_head(file: InputFile) -> bytes:
    with file.open_stream() as stream:
        return stream.read(limits.MAX_RECORD_BYTES).removeprefix(BOM_UTF8).lstrip()


def _read_lines(stream: IO[bytes], head: bytes) -> Iterator[list[bytes]]:
    block_size = files.BLOCK_BYTES // 2
    blocks = files.read_line_blocks(stream, b"\n", block_size)
    if re.match(rb"[^\n]*\}\r+\{", head):
        # The lines end in a carriage return. Latin-1 maps each byte to itself.
        text_blocks = files.read_line_blocks(io.TextIOWrapper(stream, "latin-1"), "\n", block_size)
        blocks = (block.encode("latin-1") for block in text_blocks)
    return (block.split(b"\n")[:-1] for block in blocks)


def _read_array_items(stream: IO[bytes]) -> list[bytes]:
    """An array cannot be parsed incrementally, so the entire file is loaded."""
    text = stream.read(limits.MAX_JSON_ARRAY_BYTES + 1)
    if len(text) > limits.MAX_JSON_ARRAY_BYTES:
        subject = "this JSON array, unlike JSON Lines, has to be loaded at once, and"
        raise limits.build_size_error(subject, limits.MAX_JSON_ARRAY_BYTES)
    try:
        items = msgspec.json.decode(text.removeprefix(BOM_UTF8), type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidRecordError(f"it is not a valid JSON array: {error}") from error
    return list(map(bytes, items))


def _parse_documents(
    origin_prefix: str, first_number: int, documents: list[bytes], keep_nulls: bool
) -> Records:
    """Parse `documents`. Blank ones are skipped, but still count in the origins' numbers."""
    get_origin = partial(format_origin, origin_prefix, first_number)
    if all(documents) and not any(map(bytes.isspace, documents)):
        return parse_json_records(documents, get_origin, keep_nulls)
    non_blank_indices = [index for index, document in enumerate(documents) if document.strip()]
    return parse_json_records(
        [documents[index] for index in non_blank_indices],
        lambda index: get_origin(non_blank_indices[index]),
        keep_nulls,
    )
