"""Converts events, labels and graph scores to the arrays that the kernel reads."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.snapshots.events import ENTITY_PREFIX, TableName
from egowatch.snapshots.features.arithmetic import MAX_MAGNITUDE
from egowatch.snapshots.features.behaviour.kernel import SCOPE_DTYPE, get_record_width
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.features.behaviour.records import NO_KEY
from egowatch.snapshots.features.behaviour.scopes import Scope, ScopeType
from egowatch.snapshots.ids import hash_strings, hash_texts
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import kernel
from egowatch.snapshots.kernels.hashing import hash_pair, hash_pairs

EFFECTIVE_TIME = "effective_time"
_OPPOSITE_ENDS = {"src": "dst", "dst": "src"}


def _create_empty_table() -> pa.Table:
    return pa.table({})


@dataclass(frozen=True)
class StreamUpdates:
    """Each table is sorted by its int64 column `effective_time`, in microseconds."""

    edges: pa.Table = field(default_factory=_create_empty_table)
    nodes: pa.Table = field(default_factory=_create_empty_table)
    labels: pa.Table = field(default_factory=_create_empty_table)
    node_scores: pa.Table = field(default_factory=_create_empty_table)
    """The columns are `id`, `score` and `is_probability`."""


class EncodedEvents(NamedTuple):
    """Rows of one table, for one layout. The functions of this module return them."""

    times: NDArray[np.float64]
    """[B, 2] The effective time and `ts`, in microseconds."""
    values: NDArray[np.float64]
    """[B, numeric columns]"""
    keys: NDArray[np.uint64]
    """[B, scopes] Two events affect each other's features only if they have a key in common."""

    def take(self, indices: Array) -> "EncodedEvents":
        return EncodedEvents(self.times[indices], self.values[indices], self.keys[indices])


NO_ROWS = EncodedEvents(np.empty((0, 2)), np.empty((0, 0)), np.empty((0, 0), np.uint64))


@lru_cache(maxsize=64)
def compile_scopes(layout: BehaviourLayout, table_name: TableName) -> Array:
    """Return the table's scopes as an array of `SCOPE_DTYPE`."""
    table = layout.get_table(table_name)
    first_features: dict[Scope | None, int] = {}
    for index, feature in enumerate(layout.get_features(table_name)):
        first_features.setdefault(feature.scope, index)
    scopes = table.list_scopes()
    pair_features = {s.columns: first_features[s] for s in scopes if s.type == ScopeType.GROUP}
    rows = [
        (
            scope.type,
            _compute_salt(scope, table_name),
            table.key_columns.index(scope.columns[0]),
            table.key_columns.index(scope.columns[1]) if len(scope.columns) > 1 else -1,
            len(scope.numbers),
            get_record_width(scope),
            first_features[scope],
            pair_features.get(scope.pair, -1),
        )
        for scope in scopes
    ]
    return np.array(rows, SCOPE_DTYPE)


def encode_events(layout: BehaviourLayout, table_name: TableName, rows: pa.Table) -> EncodedEvents:
    table = layout.get_table(table_name)
    if not (len(rows) and table.entities):
        return NO_ROWS
    values = np.full((len(rows), len(table.numbers)), np.nan)
    for index, name in enumerate(table.numbers):
        if name in rows.schema.names:
            values[:, index] = rows[name].to_numpy()
    hashes = np.column_stack([_hash_column(rows, name) for name in table.key_columns])
    return _build_events(compile_scopes(layout, table_name), _get_times(rows), values, hashes)


def encode_event(
    layout: BehaviourLayout, table_name: TableName, event: Mapping[str, Any], time: int
) -> EncodedEvents:
    """Encode one event, given by column name, without Arrow. `time` is its `ts`."""
    table = layout.get_table(table_name)
    texts = [event.get(name) for name in table.key_columns]
    hashes = hash_texts([text or "" for text in texts])
    if None in texts:
        hashes[[text is None for text in texts]] = NO_KEY
    values = np.array([[event.get(name) for name in table.numbers]], np.float64)
    times = np.array([[time, time]], np.float64)
    return _build_events(compile_scopes(layout, table_name), times, values, hashes[None])


def encode_labels(labels: pa.Table) -> EncodedEvents:
    """Return a key for each entity of each label. A withdrawal has none.

    A label on an edge counts once for each of the edge's entities, whichever ends it labels.
    """
    if not len(labels):
        return NO_ROWS
    sender_column = f"{ENTITY_PREFIX}src"
    ids, senders = _hash_column(labels, "id"), _hash_column(labels, sender_column)
    is_on_edge, times = senders != NO_KEY, _get_times(labels)
    classes = np.asarray(labels["label"].fill_null(-1))
    others = sorted(
        {n for n in labels.schema.names if n.startswith(ENTITY_PREFIX)} - {sender_column}
    )
    hashes = np.column_stack(
        [np.where(is_on_edge, senders, ids), *(_hash_column(labels, name) for name in others)]
    )
    is_on_sender = is_on_edge & (ids == senders)
    if is_on_sender.any() and (is_on_receiver := is_on_edge & ~is_on_sender).any():
        identities = hash_pairs(_hash_column(labels, "event_id"), times[:, 0])
        hashes[is_on_receiver & np.isin(identities, identities[is_on_sender])] = NO_KEY
    hashes[classes < 0] = NO_KEY
    values = np.column_stack([classes, is_on_edge]).astype(np.float64)
    return EncodedEvents(times, values, _compute_entity_keys(ScopeType.LABELS, hashes))


def encode_node_scores(scores: pa.Table) -> EncodedEvents:
    if not len(scores):
        return NO_ROWS
    columns = [scores["score"].to_numpy(), scores["is_probability"].fill_null(False).to_numpy()]
    values = np.column_stack(columns).astype(np.float64)
    hashes = np.where(np.isnan(values[:, 0]), np.uint64(NO_KEY), _hash_column(scores, "id"))
    keys = _compute_entity_keys(ScopeType.GRAPH_SCORE, hashes[:, None])
    return EncodedEvents(_get_times(scores), values, keys)


def _compute_salt(scope: Scope, table_name: TableName) -> int:
    columns: Sequence[str] = scope.columns
    if scope.type in (ScopeType.LABELS, ScopeType.GRAPH_SCORE):
        return int(scope.type)
    if scope.type == ScopeType.REVERSE:
        columns = [_OPPOSITE_ENDS[column] for column in columns]
    return zlib.crc32("\0".join([table_name, *columns]).encode())


def _get_times(rows: pa.Table) -> NDArray[np.float64]:
    names = rows.schema.names
    columns = [EFFECTIVE_TIME if EFFECTIVE_TIME in names else "ts"]
    columns.append("ts" if "ts" in names else EFFECTIVE_TIME)
    times = [np.asarray(rows[name].cast(pa.int64())) for name in columns]
    return np.column_stack(times).astype(np.float64)


def _hash_column(rows: pa.Table, name: str) -> NDArray[np.uint64]:
    if name not in rows.schema.names or rows[name].null_count == len(rows):
        return np.full(len(rows), NO_KEY, np.uint64)
    hashes = hash_strings(rows[name])
    if rows[name].null_count:
        hashes[np.asarray(pc.is_null(rows[name]))] = NO_KEY
    return hashes


def _build_events(scopes: Array, times: Array, values: Array, hashes: Array) -> EncodedEvents:
    keys = np.empty((len(hashes), len(scopes)), np.uint64)
    _fill_keys(scopes, hashes, keys)
    return EncodedEvents(times, values.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), keys)


def _compute_entity_keys(scope_type: ScopeType, hashes: Array) -> NDArray[np.uint64]:
    scopes = np.zeros(hashes.shape[1], SCOPE_DTYPE)
    scopes["salt"], scopes["second_column"] = int(scope_type), -1
    scopes["first_column"] = np.arange(len(scopes))
    keys = np.empty(hashes.shape, np.uint64)
    _fill_keys(scopes, np.ascontiguousarray(hashes), keys)
    return keys


@kernel
def _fill_keys(scopes: Array, hashes: Array, keys: Array) -> None:
    for row in range(len(keys)):
        for index, scope in enumerate(scopes):
            first = second = hashes[row, scope["first_column"]]
            key = hash_pair(scope["salt"], first)
            if scope["second_column"] >= 0:
                second = hashes[row, scope["second_column"]]
                key = hash_pair(key, second)
            keys[row, index] = np.uint64(NO_KEY) if first == NO_KEY or second == NO_KEY else key
