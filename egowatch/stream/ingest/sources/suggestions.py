"""Infers read settings from the first records of each table. Only `egowatch inspect` uses it."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from egowatch.config.field_names import normalise_name
from egowatch.config.reading import ReadSettings
from egowatch.expressions import quote_field
from egowatch.snapshots.events import TableName
from egowatch.stream.ingest.decoding import times
from egowatch.stream.ingest.decoding.fields import resolve_layout
from egowatch.stream.ingest.decoding.values import trim_strings
from egowatch.stream.ingest.sources.discovery import find_table_files
from egowatch.stream.ingest.sources.entity_kinds import suggest_entities
from egowatch.stream.ingest.sources.files import list_files
from egowatch.stream.ingest.sources.formats import TableReader, open_table
from egowatch.stream.ingest.sources.role_inference import extract_numbers, select_field, split_words

_SAMPLE_ROWS = 5_000
_OPTIONAL_ROLES: dict[TableName, tuple[str, ...]] = {
    "edges": ("label", "event_id"),
    "nodes": ("label",),
    "labels": ("label", "known_at"),
}
_ROLE_DISPLAY_ORDER = ("src", "dst", "id", "ts", "event_id", "label", "known_at")
_TimeUnit = Literal["d", "h", "m", "s", "ms", "us", "ns"]
# Numeric times have the first unit whose threshold their median exceeds.
_TIME_UNIT_THRESHOLDS: dict[_TimeUnit, float] = {"ns": 1e17, "us": 1e14, "ms": 1e11, "s": 1e8}
_TIME_UNIT_BY_WORD: dict[str, _TimeUnit] = {"day": "d", "hour": "h", "minute": "m", "second": "s"}
_TIME_OF_DAY_PATTERN = r"(?i)^\d\d?:\d\d(:\d\d(\.\d+)?)?(\s?[AP]M)?$"
_ZONE_PATTERN = r"^(Z|UTC|GMT|[A-Z]{1,3}[SDE]T|[+-]\d\d(:?\d\d)?)$"
# Each zone with its daylight saving time, which a sample may lack.
_ZONE_OFFSETS = (
    {"PST": "-08", "PDT": "-07"},
    {"MST": "-07", "MDT": "-06"},
    {"CST": "-06", "CDT": "-05"},
    {"EST": "-05", "EDT": "-04"},
    {"GMT": "+00", "BST": "+01"},
    {"WET": "+00", "WEST": "+01"},
    {"CET": "+01", "CEST": "+02"},
    {"EET": "+02", "EEST": "+03"},
    {"AEST": "+10", "AEDT": "+11"},
)


class Suggestion(NamedTuple):
    settings: ReadSettings
    unitless_time_field: str | None = None
    """A field of times that count steps of a length that only the user knows."""


def suggest_read_settings(path: Path, user_settings: ReadSettings) -> Suggestion:
    """Extend `user_settings` with the settings inferred from the files at `path`."""
    read_settings, unitless_time_field = user_settings, None
    files_by_table = find_table_files(path, list_files(path))
    for table, files in files_by_table.items():
        reader = open_table(files[0], table, read_settings)
        read_settings, field = _suggest_table_settings(reader, read_settings)
        unitless_time_field = unitless_time_field or field
    if "edges" in files_by_table and not read_settings.entity:
        reader = open_table(files_by_table["edges"][0], "edges", read_settings)
        if records := next(reader.read_records(), None):
            entity = suggest_entities(records, reader.read_settings, len(files_by_table) > 1)
            read_settings = replace(read_settings, entity=entity)
    return Suggestion(read_settings, None if read_settings.time_unit else unitless_time_field)


def _suggest_table_settings(reader: TableReader, read_settings: ReadSettings) -> Suggestion:
    records = next(reader.read_records(), None)
    if records is None:
        return Suggestion(read_settings)
    layout = resolve_layout(reader.table, records.field_names, reader.read_settings)
    sample = {
        name: trim_strings(cells[:_SAMPLE_ROWS].cast(pa.string())).drop_null()
        for name, cells in records.columns
    }
    assigned_names = {field for fields in layout.roles.values() for field in fields}
    candidates = {
        name: cells
        for name, cells in sample.items()
        if normalise_name(name)
        and name not in assigned_names
        and (reader.table == "labels" or name in layout.features)
    }
    # Assign `ts` first: a time column is easy to recognise, and would otherwise pass as an id.
    unassigned_roles = sorted(
        (role for role in layout.missing_roles if role != "label"), key=lambda role: role != "ts"
    )
    unassigned_roles += [role for role in _OPTIONAL_ROLES[reader.table] if role not in layout.roles]
    given_fields = {role: fields[0] for role, fields in layout.roles.items()}
    new_fields: dict[str, str] = {}
    for role in unassigned_roles:
        src_ids = sample.get((given_fields | new_fields).get("src", ""))
        if field := select_field(role, candidates, role in layout.missing_roles, src_ids):
            new_fields[role] = field
            del candidates[field]

    scope = "" if reader.table == "edges" else f"{reader.table}."
    ignored = [name for name in layout.label_like_fields if name in candidates]
    time_field = (given_fields | new_fields).get("ts")
    needs_time_settings = not (read_settings.time_unit or read_settings.time_format)
    if "ts" in new_fields and needs_time_settings:
        expression, joined_fields = _join_date_and_time(new_fields["ts"], sample, candidates)
        if expression:
            derive = f"{reader.table}.ts={expression}"
            read_settings = replace(read_settings, derive=(*read_settings.derive, derive))
            ignored += [f"{reader.table}.{name}" for name in (new_fields.pop("ts"), *joined_fields)]
    map_entries = (
        re.sub(r"=column_(\d+)$", r"=\1", f"{scope}{role}={new_fields[role]}")
        for role in sorted(new_fields, key=_ROLE_DISPLAY_ORDER.index)
    )
    read_settings = replace(
        read_settings,
        map=(*read_settings.map, *map_entries),
        ignore=(*read_settings.ignore, *ignored),
    )
    if time_field and needs_time_settings:
        return _suggest_time_settings(read_settings, time_field, sample[time_field])
    return Suggestion(read_settings)


def _join_date_and_time(
    date_field: str, sample: dict[str, pa.Array], candidates: dict[str, pa.Array]
) -> tuple[str | None, list[str]]:
    """If `date_field` has no time of day and another field has, return the SQL that joins them.

    Also return the other fields that it uses.
    """

    def find_field(pattern: str) -> str | None:
        matches = [
            name
            for name, cells in candidates.items()
            if pc.match_substring_regex(cells, pattern).true_count > 0.9 * len(cells)
        ]
        return max(matches, key=lambda name: "time" in normalise_name(name), default=None)

    dates = sample[date_field]
    has_time = pc.match_substring_regex(dates, r"\d:\d\d|\dT\d").true_count
    if has_time or extract_numbers(dates) is not None:
        return None, []
    if not (time_field := find_field(_TIME_OF_DAY_PATTERN)):
        return None, []
    fields, terms = [time_field], [quote_field(date_field), quote_field(time_field)]
    if (zone_field := find_field(_ZONE_PATTERN)) and re.search(
        "zone|tz|offset", zone_field.lower()
    ):
        zones, zone = set(candidates[zone_field].unique().to_pylist()), quote_field(zone_field)
        branches = " ".join(
            f"WHEN '{name}' THEN '{offset}'"
            for offsets in _ZONE_OFFSETS
            for name, offset in offsets.items()
            if not zones.isdisjoint(offsets)
        )
        fields.append(zone_field)
        terms.append(f"CASE {zone} {branches} ELSE {zone} END" if branches else zone)
    return " || ' ' || ".join(terms), fields


def _suggest_time_settings(read_settings: ReadSettings, field: str, cells: pa.Array) -> Suggestion:
    numbers = extract_numbers(cells)
    if numbers is None:
        return Suggestion(read_settings)
    median = np.median(numbers)
    if 19e6 < median < 21e6 and (numbers % 100 <= 31).all():
        return Suggestion(replace(read_settings, time_format="%Y%m%d"))
    if times.MIN_EXCEL_SERIAL <= numbers.min() <= numbers.max() < times.MAX_EXCEL_SERIAL:
        return Suggestion(replace(read_settings, time_unit="excel"))
    units = [unit for unit, threshold in _TIME_UNIT_THRESHOLDS.items() if median > threshold]
    words = (word.removesuffix("s") for word in split_words(field))
    units += [_TIME_UNIT_BY_WORD[word] for word in words if word in _TIME_UNIT_BY_WORD]
    if not units:
        # The manual defines the unit of the standard field.
        return Suggestion(read_settings, None if field == "ts" else field)
    return Suggestion(replace(read_settings, time_unit=None if units[0] == "s" else units[0]))
