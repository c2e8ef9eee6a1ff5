"""The behaviour state of a stream: its records, and their checkpoint."""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Self

import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load, save

from egowatch.errors import EgowatchError
from egowatch.snapshots.events import ACTIVITY_TABLES, TableName
from egowatch.snapshots.features.behaviour.encoding import (
    NO_ROWS,
    EncodedEvents,
    StreamUpdates,
    compile_scopes,
    encode_events,
    encode_labels,
    encode_node_scores,
)
from egowatch.snapshots.features.behaviour.kernel import (
    EventArrays,
    OutcomeArrays,
    Scratch,
    apply_rows,
)
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.features.behaviour.outcomes import GRAPH_SCORE_WIDTH, LABELS_WIDTH
from egowatch.snapshots.features.behaviour.records import RecordStore
from egowatch.snapshots.features.behaviour.scopes import ScopeType

CHECKPOINT_VERSION = 1
"""Increment this when the fields of a record, or the keys, change."""
_MIN_RECORDS_TO_PRUNE = 1024


class _Header(msgspec.Struct):
    version: int
    layout: BehaviourLayout
    time: float | None
    start_times: dict[TableName, float]


class BehaviourState:
    """Computes each event's features from the events, labels and graph scores before it.

    An event sees itself, earlier events, labels with an earlier effective time, and node scores
    with an earlier or equal one. Results do not depend on how the stream is cut between two times.
    A record that is not updated for more than `retention` microseconds is forgotten. A state must
    not be read while another thread updates it.
    """

    def __init__(self, layout: BehaviourLayout, retention: int | None = None) -> None:
        self.layout = layout
        self.retention = retention
        self._records = RecordStore()
        self._time = -math.inf
        self._start_times: dict[TableName, float] = {}
        self._pruned_size = _MIN_RECORDS_TO_PRUNE

    @property
    def record_count(self) -> int:
        return len(self._records)

    @property
    def time(self) -> float:
        """The latest effective time that was applied, or -inf."""
        return self._time

    def apply_updates(
        self, updates: StreamUpdates, selected: Mapping[TableName, NDArray[np.int64]] | None = None
    ) -> dict[TableName, NDArray[np.float32]]:
        """Return the [rows, K] features of the edges and the node events.

        With `selected`, only those of its sorted row indices: none for a table that it lacks.
        """
        tables = dict(zip(ACTIVITY_TABLES, (updates.edges, updates.nodes), strict=True))
        events = {name: encode_events(self.layout, name, rows) for name, rows in tables.items()}
        indices = {
            name: np.arange(len(rows)) if selected is None else selected.get(name, np.arange(0))
            for name, rows in tables.items()
        }
        labels, scores = encode_labels(updates.labels), encode_node_scores(updates.node_scores)
        return self._apply_rows(events, indices, labels, scores)

    def apply_events(
        self,
        table_name: TableName,
        events: EncodedEvents,
        labels: EncodedEvents = NO_ROWS,
        scores: EncodedEvents = NO_ROWS,
    ) -> NDArray[np.float32]:
        """Apply encoded rows, and return the features of `events`. It uses no Arrow."""
        selected = {table_name: np.arange(len(events.times))}
        return self._apply_rows({table_name: events}, selected, labels, scores)[table_name]

    def copy_entities(self, *events: EncodedEvents) -> Self:
        """Return an independent state with only the records that `events` read or update."""
        state = type(self)(self.layout, self.retention)
        state.import_entities(self, *events)
        return state

    def import_entities(self, source: Self, *events: EncodedEvents) -> None:
        """Copy from `source` the records of `events` that this state lacks."""
        for rows in events:
            self._records.import_records(source._records, rows.keys.ravel())
        self._time = max(self._time, source._time)
        self._start_times |= source._start_times

    def clear(self) -> None:
        """Forget everything, which is faster than creating another state."""
        self._records.clear()
        self._time, self._start_times = -math.inf, {}

    def to_bytes(self) -> bytes:
        self._prune_records()
        time = self._time if math.isfinite(self._time) else None
        header = msgspec.json.encode(
            _Header(CHECKPOINT_VERSION, self.layout, time, self._start_times)
        )
        return save({"header": np.frombuffer(header, np.uint8), **self._records.get_arrays()})

    @classmethod
    def from_bytes(cls, data: bytes, retention: int | None = None) -> Self:
        """Raises EgowatchError if `data` is corrupt, or has another `CHECKPOINT_VERSION`."""
        try:
            arrays = load(bytes(data))
            header = msgspec.json.decode(arrays["header"].tobytes(), type=_Header)
            records = RecordStore.from_arrays(arrays)
        except (SafetensorError, KeyError, msgspec.DecodeError) as error:
            raise EgowatchError(f"the behaviour checkpoint is corrupt ({error})") from error
        if header.version != CHECKPOINT_VERSION:
            raise EgowatchError(
                f"the behaviour checkpoint has version {header.version}; "
                f"expected {CHECKPOINT_VERSION}"
            )
        state = cls(header.layout, retention)
        state._records, state._start_times = records, header.start_times
        state._time = -math.inf if header.time is None else header.time
        return state

    def _prune_records(self) -> None:
        """The kernel treats an idle record as empty, so the timing of this affects no feature."""
        if self.retention is not None:
            self._records = self._records.drop_idle_records(self._time - self.retention)
        self._pruned_size = max(self.record_count, _MIN_RECORDS_TO_PRUNE)

    def _apply_rows(
        self,
        events: Mapping[TableName, EncodedEvents],
        selected: Mapping[TableName, NDArray[np.int64]],
        labels: EncodedEvents,
        scores: EncodedEvents,
    ) -> dict[TableName, NDArray[np.float32]]:
        # The records of labels and scores must exist before the events look them up.
        label_arrays = self._resolve_outcomes(labels, LABELS_WIDTH)
        score_arrays = self._resolve_outcomes(scores, GRAPH_SCORE_WIDTH)
        edges, nodes = (
            self._resolve_events(name, events.get(name, NO_ROWS), selected.get(name, np.arange(0)))
            for name in ACTIVITY_TABLES
        )
        # A table has more features than numeric columns, and than any record has values.
        size = 2 * max(edges.features.shape[1], nodes.features.shape[1])
        scratch = Scratch(*np.zeros((3, size)))
        retention = math.inf if self.retention is None else float(self.retention)
        records = self._records.values.data
        apply_rows(records, retention, edges, nodes, label_arrays, score_arrays, scratch)
        for rows in (*events.values(), labels, scores):
            if len(rows.times):
                self._time = max(self._time, float(rows.times[-1, 0]))
        if self.record_count > 2 * self._pruned_size:
            self._prune_records()
        return {"edges": edges.features, "nodes": nodes.features}

    def _resolve_outcomes(self, rows: EncodedEvents, width: int) -> OutcomeArrays:
        if not len(rows.times):
            return OutcomeArrays(rows.times, rows.values, rows.keys.view(np.int64))
        offsets = self._records.resolve_keys(rows.keys, np.full(rows.keys.shape[1], width))
        return OutcomeArrays(rows.times, rows.values, offsets)

    def _resolve_events(
        self, table_name: TableName, rows: EncodedEvents, selected: NDArray[np.int64]
    ) -> EventArrays:
        empty = _build_empty_events(self.layout, table_name)
        features = np.empty((len(selected), empty.features.shape[1]), np.float32)
        if not len(rows.times):
            # An untracked table has no encoded rows, so each selected row has zero features.
            return empty._replace(features=features) if len(selected) else empty
        output_rows = np.full(len(rows.times), -1)
        output_rows[selected] = np.arange(len(selected))
        offsets = self._records.resolve_keys(
            rows.keys, _get_created_widths(self.layout, table_name)
        )
        start_time = self._start_times.setdefault(table_name, float(rows.times[0, 0]))
        return EventArrays(
            empty.scopes, start_time, rows.times, rows.values, offsets, output_rows, features
        )


@lru_cache(maxsize=64)
def _build_empty_events(layout: BehaviourLayout, table_name: TableName) -> EventArrays:
    features = np.empty((0, len(layout.get_features(table_name))), np.float32)
    offsets, output_rows = NO_ROWS.keys.view(np.int64), np.empty(0, np.int64)
    scopes = compile_scopes(layout, table_name)
    return EventArrays(scopes, 0.0, NO_ROWS.times, NO_ROWS.values, offsets, output_rows, features)


@lru_cache(maxsize=64)
def _get_created_widths(layout: BehaviourLayout, table_name: TableName) -> NDArray[np.int64]:
    """Return each scope's record width, or 0 if an event only reads its record."""
    scopes = compile_scopes(layout, table_name)
    is_updated = np.isin(scopes["type"], [ScopeType.GROUP.value, ScopeType.ENTITY.value])
    return np.asarray(scopes["width"] * is_updated)
