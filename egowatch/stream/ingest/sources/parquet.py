"""Reads Parquet files into records, in batches of bounded size."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import product

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from egowatch.stream.ingest.decoding import limits
from egowatch.stream.ingest.decoding.fields import matches_any_field
from egowatch.stream.ingest.decoding.flattening import flatten_record_batch
from egowatch.stream.ingest.decoding.records import Records
from egowatch.stream.ingest.sources import files
from egowatch.stream.ingest.sources.files import InputFile
from egowatch.stream.ingest.sources.origins import format_origin

_MAX_BATCH_CELLS = 1 << 21


def read_parquet(file: InputFile, ignore: tuple[str, ...]) -> Iterator[Records]:
    with file.open_seekable() as stream:
        # Use only the row groups' metadata: pyarrow aborts the process on a corrupt column's.
        metadata = pq.read_metadata(stream)
        decompressed_size = sum(
            metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups)
        )
        files.check_compression_ratio(decompressed_size, stream.seek(0, os.SEEK_END))
        cell_count = max(metadata.num_rows * metadata.num_columns, decompressed_size // 16, 1)
        batch_size = max(
            1, min(files.BATCH_ROWS, _MAX_BATCH_CELLS * metadata.num_rows // cell_count)
        )
        open_parquet = partial(
            pq.ParquetFile,
            stream,
            metadata=metadata,
            buffer_size=limits.MIB,
            pre_buffer=False,
            # In nanoseconds, the default, a year outside 1677 to 2262 overflows into that range.
            coerce_int96_timestamp_unit="us",
            arrow_extensions_enabled=True,
        )
        parquet_file = open_parquet(
            read_dictionary=_find_large_dictionary_columns(open_parquet, metadata)
        )
        # A map can have more keys than the field limit allows, so an ignored one is not split.
        ignored_maps = [
            field.name
            for field in parquet_file.schema_arrow
            if pa.types.is_map(field.type)
            and any(matches_any_field(selector, [field.name]) for selector in ignore)
        ]
        row_number = 1
        for batch in parquet_file.iter_batches(batch_size, use_threads=False):
            batch.validate(full=True)
            get_origin = partial(format_origin, f"{file} row ", row_number)
            yield flatten_record_batch(batch, get_origin, ignored_maps)
            row_number += len(batch)


def _find_large_dictionary_columns(
    open_parquet: Callable[..., pq.ParquetFile], metadata: pq.FileMetaData
) -> list[str]:
    """Return the columns in which a repeated value could make one batch exceed the size limit.

    Parquet stores a repeated value once. Reading such a column as a dictionary lets its expanded
    size be checked before the value is copied to every row.
    """
    binary_names = [
        column.path
        for column in map(metadata.schema.column, range(metadata.num_columns))
        if column.physical_type == "BYTE_ARRAY" and column.path == column.name
    ]
    parquet_file, large_names = open_parquet(read_dictionary=binary_names), set()
    for name, row_group in product(binary_names, range(metadata.num_row_groups)):
        # Arrow cannot read delta-encoded columns as dictionaries. They have none to check.
        with suppress(OSError, NotImplementedError, StopIteration):
            cells = next(parquet_file.iter_batches(1, [row_group], [name], use_threads=False))[0]
            if pa.types.is_dictionary(cells.type):
                max_length = pc.max(pc.binary_length(cells.dictionary)).as_py() or 0
                if max_length * files.BATCH_ROWS > limits.MAX_DECOMPRESSED_BYTES:
                    large_names.add(name)
    return sorted(large_names)
