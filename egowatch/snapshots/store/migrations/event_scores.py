"""The part of version 3 that changes data files. It runs after the catalogue's revisions.

Before version 3, an event score referred to its event by row index and was written when its span
closed. The events of a provisional span were not marked as ordered.
"""

import numpy as np
import pyarrow as pa

from egowatch.snapshots.effective_time import (
    EFFECTIVE_TIME,
    get_effective_times,
    set_effective_times,
)
from egowatch.snapshots.event_ids import compute_event_keys, get_event_ids
from egowatch.snapshots.events import ACTIVITY_TABLES, ID_COLUMNS, TableName, concat_tables
from egowatch.snapshots.slices import MIN_SLICE, get_slice_numbers, select_slices
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.data_files import BUFFER_KIND_BY_TABLE, EVENT_SCORE_SCHEMA, DataFile
from egowatch.snapshots.store.files import StoreFiles
from egowatch.snapshots.store.repositories.cursors import ALERT_STAGE, get_completed_slice
from egowatch.snapshots.store.repositories.event_batches import (
    insert_batch,
    list_batches,
    set_batch_models,
)
from egowatch.snapshots.store.repositories.settings import read_settings
from egowatch.snapshots.store.repositories.spans import Span, list_spans
from egowatch.snapshots.store.storage import FileStorage

_SCHEDULE_KEY = "schedule"


def convert_event_scores(commit: Commit, storage: FileStorage) -> None:
    """Rewrite the scores that have raised their alerts. The others are computed again."""
    files = StoreFiles(storage, commit)
    # Users read this directory as one table, and an interrupted migration has left files there.
    commit.obsolete_paths += storage.list_directory("event_scores.parquet")
    if not (spans := list_spans(commit)):
        return
    slice_width = int(read_settings(commit, {}).pipeline.slice)
    alerted_slice = get_completed_slice(commit, ALERT_STAGE)
    old_files = files.list_files("event_scores")
    for detector in sorted({file.detector for file in old_files}):
        score_files = [file for file in old_files if file.detector == detector]
        for name in ACTIVITY_TABLES:
            for file in files.list_files(name, last=alerted_slice):
                events = select_slices(files.read_file(file), MIN_SLICE, alerted_slice)
                scores = _align_scores(files, score_files, name, events)
                table = _build_scores(name, events, scores, spans, detector, slice_width)
                commit.add_files([files.stage_table("event_scores", table, detector=detector)])
    commit.remove_files(old_files)
    for span in spans:
        stop_time = (span.last_slice + 1) * slice_width
        if span.provisional:
            stop_time = _mark_rows_ordered(commit, files, span, slice_width)
        if span.last_slice > alerted_slice and span.edges + span.nodes:
            insert_batch(commit, span.first_slice * slice_width, stop_time, slice_width)
            if span.assigned:
                set_batch_models(commit, list_batches(commit)[-1], span.model_versions)


def _align_scores(
    files: StoreFiles, score_files: list[DataFile], name: TableName, events: pa.Table
) -> pa.Array:
    slices, aligned = get_slice_numbers(events), np.full(len(events), np.nan, np.float32)
    for file in score_files:
        if file.first_slice <= slices[-1] and file.last_slice >= slices[0]:
            scores = select_slices(files.read_file(file), slices[0], slices[-1])
            scores = scores.filter(np.asarray(scores["is_edge"]) == (name == "edges"))
            indices = slices.searchsorted(get_slice_numbers(scores)) + np.asarray(scores["row"])
            aligned[indices] = np.asarray(scores["score"])
    return pa.array(aligned, from_pandas=True)


def _build_scores(
    name: TableName,
    events: pa.Table,
    scores: pa.Array,
    spans: list[Span],
    detector: str,
    slice_width: int,
) -> pa.Table:
    keys = compute_event_keys(events)
    versions = pa.array([span.model_versions.get(detector) for span in spans], pa.int64())
    span_indices = np.searchsorted([span.last_slice for span in spans], get_slice_numbers(events))
    columns = {
        "event_id": get_event_ids(events, keys),
        "score": scores,
        "is_probability": np.zeros(len(events), np.bool_),
        "model_version": versions.take(span_indices),
        "event_key": keys,
        EFFECTIVE_TIME: get_effective_times(events, slice_width),
    }
    columns |= {column: events[column] for column in ("ts", *ID_COLUMNS[name], "slice")}
    return concat_tables([EVENT_SCORE_SCHEMA.empty_table(), pa.table(columns)])


def _mark_rows_ordered(commit: Commit, files: StoreFiles, span: Span, slice_width: int) -> int:
    """Replace the buffered copies of a provisional span's events. Return the stream's position."""
    position = span.first_slice * slice_width
    for name in ACTIVITY_TABLES:
        if not len(events := files.read_slices(name, span.first_slice, span.last_slice)):
            continue
        kind, times = BUFFER_KIND_BY_TABLE[name], get_effective_times(events, slice_width)
        old_files = files.list_files(kind, last=span.last_slice)
        buffered = concat_tables(map(files.read_file, old_files)).sort_by("ts")
        is_later = ~np.isin(compute_event_keys(buffered), compute_event_keys(events))
        tables = (buffered.filter(is_later), set_effective_times(events, times))
        commit.remove_files(old_files)
        commit.add_files(files.stage_table(kind, table) for table in tables)
        position = max(position, int(times.max()) + 1)
    # The position stays inside the open slice.
    position = min(position, (span.last_slice + 1) * slice_width - 1)
    state = {"position": position, "open_counts": {"late": span.late}}
    commit.set_metadata(_SCHEDULE_KEY, commit.get_metadata(_SCHEDULE_KEY) | state)
    return position
