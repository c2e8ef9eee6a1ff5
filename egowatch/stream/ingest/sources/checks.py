"""File-level checks, which raise an error where rejecting single records would hide the cause."""

import difflib
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from egowatch.config.entities import parse_entities
from egowatch.config.field_names import format_column_name
from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.snapshots.events import Events
from egowatch.stream.ingest.decoding.fields import (
    ROLES,
    matches_any_field,
    parse_map,
    resolve_layout,
)
from egowatch.stream.ingest.decoding.records import Records
from egowatch.stream.ingest.decoding.times import MAX_EXCEL_SERIAL, MIN_EXCEL_SERIAL
from egowatch.stream.ingest.decoding.validation import format_label_leak_message
from egowatch.stream.ingest.sources.files import InputFile
from egowatch.stream.ingest.sources.formats import DELIMITED_SUFFIXES, TableReader

_MAX_LEADING_REJECTS = 200_000
"""Reading stops if this many records are rejected before the first valid one."""

_MAX_LISTED_NAMES = 30


def require_valid_record(file: InputFile, batches: Iterable[Events]) -> Iterator[Events]:
    """Yield `batches`, or raise with the most frequent reason if all their records are rejected."""
    remaining_batches = iter(batches)
    buffered_batches: list[Events] = []
    for events in remaining_batches:
        buffered_batches.append(events)
        if len(events):
            yield from buffered_batches
            buffered_batches.clear()
            yield from remaining_batches
        elif sum(len(batch.rejects) for batch in buffered_batches) >= _MAX_LEADING_REJECTS:
            break
    rejects = Events.concat(buffered_batches).rejects
    if len(rejects):
        reasons = rejects["reason"].to_pylist()
        reason = Counter(reasons).most_common(1)[0][0]
        example = rejects.slice(reasons.index(reason), 1).to_pylist()[0]
        raise EgowatchError(
            f"{file} has no valid record: {reason}"
            f"\nThe first is at {example['origin']}: {example['record'][:200]!r}"
        )
    yield from buffered_batches


def require_unambiguous_times(reader: TableReader, batches: Iterable[Events]) -> Iterator[Events]:
    """Yield `batches`, then raise if every time, read as Unix seconds, could also be a date.

    The dates in question are Excel serial numbers (45688) and YYYYMMDD numbers (20250131).
    """
    read_settings = reader.read_settings
    may_be_excel = reader.file.base_name.suffix in DELIMITED_SUFFIXES and reader.table == "edges"
    may_be_yyyymmdd = is_ambiguous = not (read_settings.time_unit or read_settings.time_format)
    example = None
    for events in batches:
        if is_ambiguous and len(events[reader.table]):
            seconds = np.asarray(events[reader.table]["ts"].cast(pa.int64())) / 1e6
            example = seconds[0]
            may_be_excel &= bool(
                seconds.min() >= MIN_EXCEL_SERIAL and seconds.max() < MAX_EXCEL_SERIAL
            )
            may_be_yyyymmdd &= bool(seconds.min() >= 19e6 and seconds.max() < 21e6) and bool(
                ((seconds % 100 <= 31) & (seconds % 10_000 // 100 <= 12)).all()
            )
            is_ambiguous = may_be_excel or may_be_yyyymmdd
        yield events
    if is_ambiguous and example is not None:
        option = "--time-unit excel" if may_be_excel else "--time-format %Y%m%d"
        raise EgowatchError(
            f"{reader.file}: times such as {example:.10g} look like dates, not seconds since 1970:"
            f" pass {option} if they are dates, or --time-unit s"
        )


def check_column_layout(reader: TableReader, records: Records) -> None:
    """Raise if a required role has no column, or if a label column would become a feature."""
    layout = resolve_layout(reader.table, records.field_names, reader.read_settings)
    if layout.missing_roles and not records.is_sparse:
        mapping = parse_map(reader.read_settings.map)
        mapped_fields = {
            role: mapping.get((reader.table, role)) or mapping.get(("", role))
            for role in layout.missing_roles
        }
        missing_roles = " or ".join(
            f"{role} ({field!r})" if field else role for role, field in mapped_fields.items()
        )
        scope = "" if reader.table == "edges" else f"{reader.table}."
        is_headerless = records.field_names[:1] == (format_column_name(0),)
        placeholder = "N" if is_headerless else "NAME"
        options = " ".join(f"--map {scope}{role}={placeholder}" for role in mapped_fields)
        column_hint = (
            "It has no header, so N is a zero-based index into its "
            f"{len(records.field_names)} columns"
            if is_headerless
            else f"Its columns are {_format_names(records.field_names)}"
        )
        raise EgowatchError(
            f"{reader.file} has no column for {missing_roles}: pass {options}. {column_hint}."
            " `egowatch inspect` suggests a mapping"
        )
    if layout.label_like_fields:
        raise EgowatchError(
            f"{reader.file}: {format_label_leak_message(layout.label_like_fields[0])}"
        )


def check_configured_fields_exist(
    read_settings: ReadSettings, names_by_reader: list[tuple[TableReader, set[str]]]
) -> None:
    """Raise if --map, --entity or --features names a field that no file has.

    A misspelt name would otherwise silently drop the labels or a feature.
    """
    all_names = sorted({name for _, names in names_by_reader for name in names})

    def build_error(option: str, field: str) -> EgowatchError:
        closest_name = difflib.get_close_matches(field, all_names, n=1, cutoff=0)[0]
        return EgowatchError(
            f"{option}: there is no field {field!r}; did you mean {closest_name!r}?"
        )

    if not all_names:
        return
    for (scope, role), field in parse_map(read_settings.map).items():
        in_scope = [
            (reader, names)
            for reader, names in names_by_reader
            if scope in ("", reader.table) and role in ROLES[reader.table]
        ]
        if in_scope and not any(
            matches_any_field(parse_map(reader.read_settings.map)[scope, role], names)
            for reader, names in in_scope
        ):
            raise build_error(f"--map {role}={field}", field)
    for index, entry in enumerate(read_settings.entity):
        is_linked = parse_entities((entry,), read_settings.map).by_linked_field
        if is_linked and not any(
            matches_any_field(reader.read_settings.entity[index].partition("=")[2].strip(), names)
            for reader, names in names_by_reader
        ):
            raise build_error(f"--entity {entry}", entry.partition("=")[2])
    for index, field in enumerate(read_settings.features):
        if not any(
            matches_any_field(reader.read_settings.features[index], names)
            for reader, names in names_by_reader
        ):
            raise build_error("--features", field)


def _format_names(names: tuple[str, ...]) -> str:
    text = ", ".join(repr(name[:40]) for name in names[:_MAX_LISTED_NAMES])
    return text + (", …" if len(names) > _MAX_LISTED_NAMES else "")
