"""Finds the files of the edges, nodes and labels tables in a directory or zip archive."""

import re
import zipfile
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from egowatch.errors import EgowatchError
from egowatch.snapshots.events import TABLES, TableName
from egowatch.stream.ingest.sources.files import InputFile, is_hidden
from egowatch.stream.ingest.sources.formats import (
    JSON_SUFFIXES,
    PARQUET_SUFFIXES,
    SUPPORTED_SUFFIXES,
)

# A .txt or .log file beside other parts is usually a note.
_PART_FORMATS = (PARQUET_SUFFIXES, (".csv", ".tsv", *JSON_SUFFIXES), SUPPORTED_SUFFIXES)
_LOG_PATTERNS = {
    "Delta Lake": re.compile(r"(?:^|/)(_delta_log)(?:/|$)"),
    "Apache Iceberg": re.compile(r"(?:^|/)(metadata/[^/]*\.metadata\.json)"),
    "Apache Hudi": re.compile(r"(?:^|/)(\.hoodie)(?:/|$)"),
}


def find_table_files(path: Path, files: list[InputFile]) -> dict[TableName, list[InputFile]]:
    """Group `files`, the listing of `path`, by table.

    If none is named after the edges table, a single file or a set of parts is read as edges.
    """
    if files and files[0].zip_member and path.is_file():
        with zipfile.ZipFile(path) as archive:
            _check_no_table_log(path, archive.namelist())
    supported_files = [file for file in files if file.base_name.suffix in SUPPORTED_SUFFIXES]
    # Beside other data, a log is usually that of the export.
    supported_files = [
        file
        for file in supported_files
        if file.base_name.suffix != ".log" or file.base_name.stem in TABLES
    ] or supported_files
    files_by_table = {
        table: matches
        for table in TABLES
        if (matches := _match_table_name(table, path, supported_files))
    }
    if "edges" in files_by_table:
        return files_by_table
    if path.is_file() and len(supported_files or files) == 1:
        return {"edges": supported_files or files}
    if not files_by_table:
        parts = _list_parts(path) if path.is_dir() else _select_parts(supported_files)
        if parts and set(supported_files) <= set(parts):
            return {"edges": parts}
    raise EgowatchError(
        f"{path} contains no edges.parquet, edges.csv or edges.jsonl; to read an edges file with"
        " another name, pass its path"
    )


def _match_table_name(table: TableName, path: Path, files: list[InputFile]) -> list[InputFile]:
    """Return the file named after `table`, or the parts in the directory named after it."""
    directories = [path / f"{table}{suffix}" for suffix in ("", *SUPPORTED_SUFFIXES)]
    named_files = [file for file in files if file.base_name.stem == table]
    zipped_files = _select_parts(
        file
        for file in files
        if file.zip_member and PurePosixPath(file.zip_member).parent.stem == table
        # An archive of a stream directory may itself be named after a table.
        if file.base_name.stem not in TABLES or file.base_name.suffix in PARQUET_SUFFIXES
    )
    candidates = [
        *(_list_parts(directory) for directory in directories if directory.is_dir()),
        zipped_files,
        *([file] for file in named_files if file not in zipped_files),
    ]
    matches = [candidate for candidate in candidates if candidate]
    if len(matches) > 1:
        raise EgowatchError(
            f"both {matches[0][0]} and {matches[1][0]} match the table {table}: keep one"
        )
    return matches[0] if matches else []


def _list_parts(directory: Path) -> list[InputFile]:
    # The directory may be a partition of a table, or its data directory.
    for parent in directory.resolve().parents:
        entries = [parent / "_delta_log", parent / ".hoodie", *parent.glob("metadata/*.json")]
        _check_no_table_log(parent, (entry.as_posix() for entry in entries if entry.exists()))
    paths = [path.relative_to(directory) for path in sorted(directory.rglob("*"))]
    _check_no_table_log(directory, map(Path.as_posix, paths))
    return _select_parts(
        InputFile(directory / path)
        for path in paths
        if (directory / path).is_file() and not any(map(is_hidden, path.parts))
    )


def _select_parts(files: Iterable[InputFile]) -> list[InputFile]:
    candidates = list(files)
    for suffixes in _PART_FORMATS:
        if parts := [file for file in candidates if file.base_name.suffix in suffixes]:
            return parts
    return []


def _check_no_table_log(location: Path, relative_paths: Iterable[str]) -> None:
    for relative_path in relative_paths:
        for table_format, pattern in _LOG_PATTERNS.items():
            if match := pattern.search(relative_path):
                raise EgowatchError(
                    f"{location} has {match[1]}, so it is a table of {table_format}, whose files"
                    " include deleted and replaced rows: export its current version as Parquet"
                )
