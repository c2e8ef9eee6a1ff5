"""Parses Arrow IPC messages into records, checking declared sizes before decompression."""

import struct

import pyarrow as pa

from egowatch.stream.ingest.decoding import limits
from egowatch.stream.ingest.decoding.flattening import flatten_record_batch
from egowatch.stream.ingest.decoding.limits import InvalidRecordError
from egowatch.stream.ingest.decoding.records import Records
from egowatch.stream.ingest.decoding.rejects import MessageOrigin

ARROW_STREAM_PREFIX = b"\xff\xff\xff\xff"
_MAX_BATCH_COUNT = 10_000


def parse_arrow_message(message: bytes, origin: MessageOrigin) -> Records:
    if len(message) > limits.MAX_ARROW_MESSAGE_BYTES:
        raise limits.build_size_error("the Arrow message", limits.MAX_ARROW_MESSAGE_BYTES)

    def get_row_origin(row_index: int) -> MessageOrigin:
        return MessageOrigin(origin.message_index, f"{origin.text} row {row_index + 1}")

    try:
        _check_declared_sizes(message)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        reader = pa.ipc.open_stream(message, options=options)
        batches = list(reader)
        for batch in batches:
            batch.validate(full=True)
        batches = batches or [pa.RecordBatch.from_pylist([], reader.schema)]
        combined_batch = pa.concat_batches(batches) if len(batches) > 1 else batches[0]
        return flatten_record_batch(combined_batch, get_row_origin)
    except (pa.ArrowException, OSError, ValueError, OverflowError, struct.error) as error:
        raise InvalidRecordError(f"not a valid Arrow IPC stream: {str(error)[:200]}") from None


def _check_declared_sizes(message: bytes) -> None:
    """Check the row counts and buffer sizes in the IPC metadata against the limits.

    pyarrow allocates the sizes that a batch declares and has no API to read them first. The slot
    numbers are those of Message, DictionaryBatch and RecordBatch in Arrow's Message.fbs.
    """
    row_count = cell_count = decompressed_bytes = 0
    for index, ipc_message in enumerate(pa.ipc.MessageReader.open_stream(message)):
        if index > _MAX_BATCH_COUNT:
            raise InvalidRecordError(
                f"the message's batch count exceeds the limit of {_MAX_BATCH_COUNT}"
            )
        if ipc_message.type == "schema":
            continue
        root = _FlatBufferTable(ipc_message.metadata.to_pybytes(), 0)
        if ipc_message.type == "dictionary":
            batch = root.read_table(2).read_table(1)
        else:
            batch = root.read_table(2)
            row_count += abs(batch.read_int64(0))
        cell_count += sum(abs(length) for length, _ in batch.read_int64_pairs(1))
        # Format version 4 could declare compression in the custom metadata.
        is_compressed = batch.has_slot(3) or b"ARROW:experimental_compression" in root.buffer
        for offset, length in batch.read_int64_pairs(2):
            decompressed_bytes += abs(length)
            if is_compressed and length:
                declared_bytes = struct.unpack_from("<q", ipc_message.body or b"", offset)[0]
                decompressed_bytes += max(0, declared_bytes)
        if row_count > limits.MAX_ARROW_MESSAGE_ROWS:
            raise InvalidRecordError(
                f"the message's row count exceeds the limit of {limits.MAX_ARROW_MESSAGE_ROWS:,}"
            )
        if max(decompressed_bytes, 8 * cell_count) > limits.MAX_DECOMPRESSED_BYTES:
            raise limits.build_size_error("the decompressed data", limits.MAX_DECOMPRESSED_BYTES)


class _FlatBufferTable:
    """A FlatBuffers table, located by the relative offset that is stored at `pointer`."""

    def __init__(self, buffer: bytes, pointer: int) -> None:
        self.buffer = buffer
        self._table_offset = pointer + self._unpack_integer("<I", pointer)
        self._vtable_offset = self._table_offset - self._unpack_integer("<i", self._table_offset)

    def has_slot(self, slot: int) -> bool:
        return self._get_slot_offset(slot) != self._table_offset

    def read_int64(self, slot: int) -> int:
        return self._unpack_integer("<q", self._get_slot_offset(slot)) if self.has_slot(slot) else 0

    def read_table(self, slot: int) -> "_FlatBufferTable":
        return _FlatBufferTable(self.buffer, self._get_slot_offset(slot))

    def read_int64_pairs(self, slot: int) -> list[tuple[int, ...]]:
        if not self.has_slot(slot):
            return []
        pointer = self._get_slot_offset(slot)
        start = pointer + self._unpack_integer("<I", pointer) + 4
        end = start + 16 * self._unpack_integer("<I", start - 4)
        return list(struct.iter_unpack("<qq", self.buffer[start:end]))

    def _get_slot_offset(self, slot: int) -> int:
        """Return the offset of the value of `slot`, or of the table if the slot is absent."""
        entry_offset = 4 + 2 * slot
        if entry_offset >= self._unpack_integer("<H", self._vtable_offset):
            return self._table_offset
        return self._table_offset + self._unpack_integer("<H", self._vtable_offset + entry_offset)

    def _unpack_integer(self, struct_format: str, offset: int) -> int:
        return int(struct.unpack_from(struct_format, self.buffer, offset)[0])
