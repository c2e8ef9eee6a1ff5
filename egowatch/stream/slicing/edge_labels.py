"""Converts labels that name only an `event_id` into labels on the edges that have it."""

from collections.abc import Iterable

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.settings import Settings
from egowatch.config.units import Duration
from egowatch.snapshots.events import ENTITY_PREFIX, REJECT_SCHEMA, Events, concat_tables
from egowatch.snapshots.labels import LABEL_COLUMNS
from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import DataFile
from egowatch.stream.ingest.event_buffer import EventBuffer, PendingFiles
from egowatch.stream.slicing.edge_index import (
    EdgeIndex,
    Hashes,
    compute_sorted_hashes,
    has_intersection,
)

EDGE_TIMEOUT = Duration.parse("7d")
"""How long, in event time, a label waits for its edge."""

_DEADLINE = "deadline_slice"
"""The column, in a waiting label's buffer file, of the `before_slice` that rejects the label."""


class EdgeLabelResolver:
    """A label without a matching edge stays in the buffer until `EDGE_TIMEOUT` has passed."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._edge_index = EdgeIndex(store)
        self._waiting_hashes: dict[DataFile, Hashes] = {}
        self._searched_slice = MIN_SLICE

    def resolve_labels(self, before_slice: int) -> None:
        """Convert the labels known before `before_slice`. With `MAX_SLICE`, no label waits."""
        files = self._store.files.list_files("inbox_edge_labels", last=before_slice - 1)
        if before_slice != self._searched_slice:
            # More labels are due, some may have timed out, and an edge that another process has
            # moved out of the buffer may have been missed.
            self._waiting_hashes, self._searched_slice = {}, before_slice
        if not files:
            return
        new_edges = self._edge_index.index_new_buffer_files()
        self._waiting_hashes = {
            file: hashes
            for file in files
            if (hashes := self._waiting_hashes.get(file)) is not None
            and not any(has_intersection(hashes, edges) for edges in new_edges)
        }
        if unsearched := [file for file in files if file not in self._waiting_hashes]:
            self._resolve_files(unsearched, before_slice)

    def _resolve_files(self, files: list[DataFile], before_slice: int) -> None:
        store, pipeline = self._store, self._settings.pipeline
        tables = PendingFiles(store, files).iterate_tables(before_slice)
        labels_by_file = dict(zip(files, tables, strict=True))
        labels = concat_tables(labels_by_file.values())
        edges = self._edge_index.find_edges(labels["event_id"])
        is_matched = np.asarray(pc.is_in(labels["event_id"], edges["event_id"].combine_chunks()))
        deadline = min(before_slice + pipeline.count_slices(EDGE_TIMEOUT), MAX_SLICE)

        waiting_hashes, replacements, expired, offset = {}, {}, [], 0
        for file, table in labels_by_file.items():
            unmatched = _set_deadline(table, deadline).filter(~is_matched[offset:][: len(table)])
            offset += len(table)
            expired.append(unmatched.filter(pc.field(_DEADLINE) <= before_slice))
            waiting = unmatched.filter(pc.field(_DEADLINE) > before_slice)
            waiting_file: DataFile | None = file
            if not waiting.equals(table):
                waiting_file = replacements[file] = store.files.stage_replacement(file, waiting)
            if waiting_file:
                waiting_hashes[waiting_file] = compute_sorted_hashes(waiting["event_id"])
        if replacements:
            resolved = _join_edges(labels, edges, self._settings.reading.label_side)
            events = Events(labels=resolved, rejects=_build_rejects(expired, before_slice))
            staged = EventBuffer(store, pipeline).stage_events(events)
            pending = PendingFiles(store, list(replacements))
            with store.commit() as commit:
                pending.consume_before(commit, before_slice)
                commit.add_files(replacements.values())
                staged.add_to_commit(commit)
        self._waiting_hashes |= waiting_hashes


def _set_deadline(labels: pa.Table, deadline: int) -> pa.Table:
    """Set the deadline of the rows that have none or a later one."""
    deadlines = np.full(len(labels), deadline)
    if _DEADLINE in labels.column_names:
        deadlines = np.minimum(deadlines, labels[_DEADLINE].fill_null(deadline))
    return labels.select([*LABEL_COLUMNS, "slice"]).append_column(_DEADLINE, [deadlines])


def _join_edges(labels: pa.Table, edges: pa.Table, label_side: str) -> pa.Table:
    """Return a label per matching edge and labelled end, with the edge's time and entities."""
    edges = edges.rename_columns({end: ENTITY_PREFIX + end for end in ("src", "dst")})
    edges = edges.append_column("edge", [np.arange(len(edges))])
    rows = labels.select(["event_id", "label", "known_at"]).join(
        edges, "event_id", join_type="inner", use_threads=False
    )
    # Labels that precede their edge all become known at its `ts`, so only the last is kept.
    rows = rows.sort_by([(key, "ascending") for key in ("edge", "known_at", "label")])
    is_early = np.asarray(pc.less_equal(rows["known_at"], rows["ts"]), np.bool_)
    is_replaced = np.zeros(len(rows), np.bool_)
    is_replaced[:-1] = is_early[1:] & (np.diff(np.asarray(rows["edge"])) == 0)
    rows = rows.filter(~is_replaced).drop_columns("edge")
    ends = ("src", "dst") if label_side == "both" else (label_side,)
    return concat_tables(rows.append_column("id", rows[ENTITY_PREFIX + end]) for end in ends)


def _build_rejects(tables: Iterable[pa.Table], before_slice: int) -> pa.Table:
    suffix = "" if before_slice == MAX_SLICE else f" after a wait of {EDGE_TIMEOUT}"
    records = [
        {
            "origin": "labels",
            "reason": f"no edge has the event_id {label['event_id']!r}{suffix}",
            "record": msgspec.json.encode(label).decode(),
        }
        for labels in tables
        for label in labels.select(LABEL_COLUMNS).to_pylist()
    ]
    return pa.Table.from_pylist(records, REJECT_SCHEMA)
