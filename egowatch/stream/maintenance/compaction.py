"""Merges small files and old span records, so that their number stays bounded."""

from collections.abc import Iterator
from itertools import groupby
from operator import attrgetter

from egowatch.config.pipeline import PipelineSettings
from egowatch.snapshots.effective_time import get_time_column
from egowatch.snapshots.events import concat_tables
from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import BUFFER_KINDS, SLICED_KINDS, DataFile
from egowatch.snapshots.store.repositories.cursors import ALERT_STAGE, get_completed_slice
from egowatch.snapshots.store.repositories.data_files import list_newest_files
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.spans import (
    MAX_SPAN_EVENTS,
    Span,
    get_last_span,
    list_spans,
    merge_spans,
)
from egowatch.stream.maintenance.retention import delete_expired_files

_MAX_FILES_PER_MERGE = 16
_TARGET_FILE_BYTES = 32 << 20
# Older files were merged when they were new, and their number is unbounded.
_MAX_EXAMINED_FILES = 2000
_UNMERGED_SPAN_COUNT = 1000
_MERGED_THROUGH_KEY = "spans_merged_through"


def compact_store(store: Store, settings: PipelineSettings, *leases: Lease) -> None:
    """Also applies --disk-retention. One process may call it concurrently with other stages."""
    final_slice, last_span = get_completed_slice(store, ALERT_STAGE), get_last_span(store)
    if last_span and last_span.provisional:
        final_slice = min(final_slice, last_span.first_slice - 1)
    for kind in SLICED_KINDS:
        # Event scores are never replaced, and the open slice gains a file with every batch.
        last_slice = MAX_SLICE if kind == "event_scores" else final_slice
        files = list_newest_files(store, kind, last_slice, _MAX_EXAMINED_FILES)
        _merge_small_files(store, sorted(files, key=attrgetter("detector")), leases)
    _merge_old_spans(store, final_slice, leases)
    delete_expired_files(store, settings, final_slice, *leases)


def compact_buffer(store: Store, *leases: Lease) -> None:
    """Wide slices and delayed labels keep files buffered. Call it between snapshot writer steps."""
    for kind in BUFFER_KINDS:
        _merge_small_files(store, sorted(store.files.list_files(kind), key=_get_merge_key), leases)


def _get_merge_key(file: DataFile) -> tuple[bool, int, str, bool]:
    """Only files of equal merge level are merged, so a row is rewritten O(log n) times."""
    is_large = file.row_count >= MAX_SPAN_EVENTS // 2 or file.size_bytes >= _TARGET_FILE_BYTES // 2
    return is_large, file.merge_level, file.detector, _is_unordered(file)


def _is_unordered(file: DataFile) -> bool:
    """Whether its rows are not yet in an event batch. They are consumed in order of time."""
    return file.kind in BUFFER_KINDS and file.last_time is None


def _merge_small_files(store: Store, files: list[DataFile], leases: tuple[Lease, ...]) -> None:
    for group in _group_small_files(files):
        table, first = concat_tables(map(store.files.read_file, group)), group[0]
        sort_key = get_time_column(table) if _is_unordered(first) else "slice"
        table = table.sort_by(sort_key).combine_chunks()
        merged = store.files.stage_table(
            first.kind, table, merge_level=first.merge_level + 1, detector=first.detector
        )
        with store.commit(*leases) as commit:
            commit.remove_files(group)
            commit.add_files([merged])


def _group_small_files(files: list[DataFile]) -> Iterator[list[DataFile]]:
    for (is_large, *_), adjacent in groupby(files, _get_merge_key):
        group: list[DataFile] = []
        for file in () if is_large else adjacent:
            group.append(file)
            if (
                len(group) == _MAX_FILES_PER_MERGE
                or sum(member.row_count for member in group) >= MAX_SPAN_EVENTS
                or sum(member.size_bytes for member in group) >= _TARGET_FILE_BYTES
            ):
                yield group
                group = []


def _merge_old_spans(store: Store, final_slice: int, leases: tuple[Lease, ...]) -> None:
    """Without this, one-second slices would add a catalogue row every second."""
    merged_through = store.get_metadata(_MERGED_THROUGH_KEY)
    spans = list_spans(
        store, MIN_SLICE if merged_through is None else merged_through + 1, final_slice
    )
    if len(spans) < 2 * _UNMERGED_SPAN_COUNT:
        return
    old_spans = spans[:-_UNMERGED_SPAN_COUNT]
    with store.commit(*leases) as commit:
        for group in _group_spans(old_spans):
            merge_spans(commit, group)
        commit.set_metadata(_MERGED_THROUGH_KEY, old_spans[-1].last_slice)


def _group_spans(spans: list[Span]) -> Iterator[list[Span]]:
    for _, adjacent in groupby(spans, attrgetter("segment", "model_versions")):
        group, event_count = [], 0
        for span in adjacent:
            group.append(span)
            event_count += span.event_count
            if event_count >= MAX_SPAN_EVENTS:
                yield group
                group, event_count = [], 0
        if group:
            yield group
