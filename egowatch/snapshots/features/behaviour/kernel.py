"""The kernel that applies events, labels and graph scores to the records, in time order."""

from typing import NamedTuple

import numpy as np

from egowatch.snapshots.features.behaviour import activity, outcomes
from egowatch.snapshots.features.behaviour.activity import COUNT, DAY, LAST_TIME
from egowatch.snapshots.features.behaviour.records import NO_SCOPE
from egowatch.snapshots.features.behaviour.scopes import Scope, ScopeType
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.kernels.intrinsics import prefetch

SCOPE_DTYPE = np.dtype(
    [
        ("type", np.int64),
        ("salt", np.uint64),  # equal for scopes that share records
        ("first_column", np.int64),
        ("second_column", np.int64),  # -1 if there is none
        ("number_count", np.int64),
        ("width", np.int64),
        ("first_feature", np.int64),
        ("pair_feature", np.int64),  # the index of the pair's count of earlier events, or -1
    ]
)
_REVERSE, _GROUP, _ENTITY, _LABELS, _ = map(int, ScopeType)
_PREFETCH_DISTANCE = 2  # rows
_VALUES_PER_CACHE_LINE = 8
_EPOCH_WEEKDAY = 3


class EventArrays(NamedTuple):
    scopes: Array  # [S] of `SCOPE_DTYPE`
    start_time: float  # of the table's first event in the stream
    times: Array  # [B, 2] the effective time and `ts`
    values: Array  # [B, F]
    offsets: Array  # [B, S] of each scope's record
    output_rows: Array  # [B] the row of `features` for each event, or -1
    features: Array  # [selected rows, K]


class OutcomeArrays(NamedTuple):
    """Labels, or graph scores."""

    times: Array  # [B, 2] the effective time and `ts`
    values: Array  # [B, 2] the label and whether it is on an edge, or score and `is_probability`
    offsets: Array  # [B, entities]


class Scratch(NamedTuple):
    features: Array  # [K] float64, for one event
    logs: Array  # [F]
    empty_record: Array  # zeros, as long as the widest record


def get_record_width(scope: Scope) -> int:
    number_count = len(scope.numbers)
    entity_width = activity.ENTITY_WIDTH + number_count * activity.ENTITY_NUMBER_WIDTH
    return {
        ScopeType.REVERSE: entity_width,
        ScopeType.GROUP: activity.GROUP_WIDTH + number_count * activity.GROUP_NUMBER_WIDTH,
        ScopeType.ENTITY: entity_width,
        ScopeType.LABELS: outcomes.LABELS_WIDTH,
        ScopeType.GRAPH_SCORE: outcomes.GRAPH_SCORE_WIDTH,
    }[scope.type]


@kernel
def apply_rows(
    records: Array,
    retention: float,
    edges: EventArrays,
    nodes: EventArrays,
    labels: OutcomeArrays,
    scores: OutcomeArrays,
    scratch: Scratch,
) -> None:
    """Merge the four inputs by time. At equal times: scores, edges, node events, then labels."""
    edge_row = node_row = label_row = score_row = 0
    for _ in range(len(edges.times) + len(nodes.times) + len(labels.times) + len(scores.times)):
        edge_time, node_time = _get_time(edges.times, edge_row), _get_time(nodes.times, node_row)
        event_time, label_time = min(edge_time, node_time), _get_time(labels.times, label_row)
        score_time = _get_time(scores.times, score_row)
        if score_time <= min(event_time, label_time):
            _apply_score(records, scores, score_row)
            score_row += 1
        elif event_time <= label_time:
            is_edge = edge_time <= node_time
            events, row = (edges, edge_row) if is_edge else (nodes, node_row)
            _apply_event(records, retention, events, row, scratch)
            edge_row, node_row = edge_row + is_edge, node_row + (not is_edge)
        else:
            _apply_label(records, retention, labels, label_row)
            label_row += 1


@inline_kernel
def _get_time(times: Array, row: int) -> float:
    return times[row, 0] if row < len(times) else np.inf


@inline_kernel
def _is_expired(record: Array, time: float, retention: float) -> bool:
    return bool(record[COUNT] > 0 and time - record[LAST_TIME] > retention)


@inline_kernel
def _clear_record(record: Array, width: int) -> None:
    for index in range(width):
        record[index] = 0


@inline_kernel
def _apply_score(records: Array, scores: OutcomeArrays, row: int) -> None:
    offset, values = scores.offsets[row, 0], scores.values[row]
    if offset >= 0:
        outcomes.update_graph_score(records[offset:], scores.times[row, 0], values[0], values[1])


@inline_kernel
def _apply_label(records: Array, retention: float, labels: OutcomeArrays, row: int) -> None:
    time, offsets = labels.times[row, 0], labels.offsets[row]
    for entity, offset in enumerate(offsets):
        is_skipped = offset < 0
        for earlier_entity in range(entity):  # such as the second end of a self-loop
            is_skipped |= offsets[earlier_entity] == offset
        if not is_skipped:
            record = records[offset:]
            if _is_expired(record, time, retention):
                _clear_record(record, outcomes.LABELS_WIDTH)
            is_fraud, is_sender = (
                labels.values[row, 0] > 0,
                labels.values[row, 1] > 0 and not entity,
            )
            outcomes.update_labels(record, time, labels.times[row, 1], is_fraud, is_sender)


@inline_kernel
def _apply_event(
    records: Array, retention: float, events: EventArrays, row: int, scratch: Scratch
) -> None:
    time, values, output_row = events.times[row, 0], events.values[row], events.output_rows[row]
    features, logs, feature_count = scratch.features, scratch.logs, events.features.shape[1]
    for index, value in enumerate(values):
        logs[index] = activity.compute_signed_log(value)
    clock = activity.compute_clock(events.times[row, 1])
    features[0], features[1] = clock[0], (np.floor(events.times[row, 1] / DAY) + _EPOCH_WEEKDAY) % 7
    shares = activity.compute_shares(time - events.start_time)
    next_offsets = events.offsets[min(row + _PREFETCH_DISTANCE, len(events.offsets) - 1)]
    for index, scope in enumerate(events.scopes):
        is_updated = scope["type"] == _GROUP or scope["type"] == _ENTITY
        if output_row < 0 and not is_updated:
            continue
        for line in range(0, scope["width"], _VALUES_PER_CACHE_LINE):
            prefetch(records, next_offsets[index] + line)
        offset, column = events.offsets[row, index], scope["first_feature"]
        if offset == NO_SCOPE:
            is_last = index + 1 == len(events.scopes)
            stop = feature_count if is_last else events.scopes[index + 1]["first_feature"]
            for missing_column in range(column, stop):
                features[missing_column] = np.nan
            continue
        record = records[offset:] if offset >= 0 else scratch.empty_record[0:]
        if _is_expired(record, time, retention):
            if is_updated:
                _clear_record(record, scope["width"])
            else:
                record = scratch.empty_record[0:]
        if scope["type"] == _REVERSE:
            activity.read_reverse(record, time, values, scope["number_count"], features, column)
        elif scope["type"] == _GROUP:
            scope_logs = logs[: scope["number_count"]]
            activity.update_group(record, time, shares, scope_logs, features, column)
        elif scope["type"] == _ENTITY:
            pair_feature = scope["pair_feature"]
            new_count = -1.0 if pair_feature < 0 else 1.0 * (features[pair_feature] == 0)
            activity.update_entity(
                record, time, clock, shares, values, logs, new_count, features, column
            )
        elif scope["type"] == _LABELS:
            outcomes.read_labels(record, time, features, column)
        else:
            outcomes.read_graph_score(record, features, column)
    for column in range(feature_count if output_row >= 0 else 0):
        events.features[output_row, column] = features[column]
