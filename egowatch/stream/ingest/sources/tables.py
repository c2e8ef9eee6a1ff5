"""Reads users' data: a stream directory of edges, nodes and labels, or a single edges file."""

import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from egowatch.config.reading import ReadSettings
from egowatch.snapshots.events import Events
from egowatch.stream.ingest.decoding.inventory import FieldInventory
from egowatch.stream.ingest.decoding.validation import validate_records
from egowatch.stream.ingest.sources.checks import (
    check_column_layout,
    check_configured_fields_exist,
    require_unambiguous_times,
    require_valid_record,
)
from egowatch.stream.ingest.sources.discovery import find_table_files
from egowatch.stream.ingest.sources.entity_kinds import check_id_collisions
from egowatch.stream.ingest.sources.files import InputFile
from egowatch.stream.ingest.sources.formats import (
    TableReader,
    check_expression_fields,
    open_table_files,
)
from egowatch.stream.ingest.sources.id_matching import IdSpellingCheck
from egowatch.stream.ingest.sources.record_checks import require_readable_records
from egowatch.stream.ingest.sources.source import Source


def open_tables(path: Path, files: list[InputFile], read_settings: ReadSettings) -> Source:
    tables = [
        open_table_files(table_files, table, read_settings)
        for table, table_files in find_table_files(path, files).items()
    ]
    readers = list(chain(*tables))
    check_expression_fields(readers, read_settings)

    inventory = FieldInventory(read_settings)

    def read_batches() -> Iterator[Events]:
        inventory.clear()
        spelling_check = IdSpellingCheck(inventory)
        names_by_reader: list[tuple[TableReader, set[str]]] = []
        for parts in tables:
            batches = require_readable_records(
                parts, _read_events(parts, names_by_reader, inventory)
            )
            batches = require_valid_record(parts[0].file, batches)
            for events in require_unambiguous_times(parts[0], batches):
                spelling_check.add_rows(parts[0].table, events[parts[0].table])
                yield events
        check_configured_fields_exist(read_settings, names_by_reader)
        spelling_check.check_spellings()

    paths = list(dict.fromkeys(reader.file.path for reader in readers))
    return Source(paths, read_batches, inventory=inventory)


def _read_events(
    parts: list[TableReader],
    names_by_reader: list[tuple[TableReader, set[str]]],
    inventory: FieldInventory,
) -> Iterator[Events]:
    """Yield a table's events, and add each part with its field names to `names_by_reader`."""
    for reader in parts:
        field_names: set[str] = set()
        names_by_reader.append((reader, field_names))
        for batch_index, records in enumerate(reader.read_records()):
            field_names.update(records.field_names)
            check_column_layout(reader, records)
            if reader.table == "edges" and batch_index == 0:
                check_id_collisions(str(reader.file), records, reader.read_settings)
            max_event_time = time.time_ns() // 1000 + reader.read_settings.max_future
            yield validate_records(
                reader.table,
                records,
                reader.read_settings,
                reader.locale_format,
                max_event_time,
                inventory,
            )
