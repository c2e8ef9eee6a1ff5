"""Selects the rows that alert. Its state is committed with those alerts."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import kernel
from egowatch.snapshots.kernels.hashing import hash_pairs
from egowatch.snapshots.slices import MIN_SLICE
from egowatch.stream.alerting.admission import CANDIDATE, StreamRows, admit_candidates
from egowatch.stream.alerting.budget import (
    BUDGET_STATE,
    INITIAL_BUDGET,
    BudgetLimits,
    compute_required_priority,
)
from egowatch.stream.alerting.priority import (
    INITIAL_HISTORY,
    SCORE_HISTORY,
    SCORE_SCALE,
    compute_priorities,
    fill_scale,
    restore_scores,
)
from egowatch.stream.alerting.recent import RecentAlerts
from egowatch.stream.alerting.scored_rows import DetectorScores, ScoredRows

_Fields = dict[str, int | float | str]


class SelectorState(msgspec.Struct, frozen=True):
    """The fields of `BUDGET_STATE`, and of each detector's `SCORE_HISTORY`. Arrays are base64."""

    budget: _Fields = {}
    histories: dict[str, _Fields] = {}


class Selection(NamedTuple):
    alerts: Array
    """`CANDIDATE` records in the order of the stream. `detector` is an index into the input."""
    thresholds: Array
    """The score that each alert needed, on its model's scale."""
    suppressed_count: int
    state: SelectorState


def select_alerts(
    scores: Sequence[DetectorScores],
    ids: IdIndex,
    limits: BudgetLimits,
    state: SelectorState,
    recent: RecentAlerts,
) -> Selection:
    """`ids` has the entities of `scores`."""
    histories, by_detector = dict(state.histories), []
    for index, (name, model_version, rows, min_priority) in enumerate(scores):
        history = _load_history(state, name, model_version)
        by_detector.append(_find_candidates(rows, history, limits, min_priority))
        by_detector[-1]["detector"], by_detector[-1]["model_version"] = index, model_version
        histories[name] = _dump_record(history)
    candidates = _sort_candidates(np.concatenate(by_detector, dtype=CANDIDATE), limits.seed)

    entities, candidates["entity"] = np.unique(candidates["entity"], return_inverse=True)
    last_alerts = recent.get_last_alerts(ids.get_ids(entities))
    budget = _load_record(INITIAL_BUDGET | state.budget, BUDGET_STATE)
    stream_rows = _merge_rows([detector.rows for detector in scores])
    suppressed_count = admit_candidates(stream_rows, candidates, limits, budget, last_alerts)
    alerts = candidates[candidates["is_alert"]]
    alerts["entity"] = entities[alerts["entity"]]

    required = restore_scores(
        alerts["required_priority"], alerts["is_probability"], alerts["scale"]
    )
    # The minimum only corrects rounding.
    thresholds = np.where(alerts["explore"], required, np.minimum(required, alerts["score"]))
    next_state = SelectorState(_dump_record(budget), histories)
    return Selection(alerts, thresholds, suppressed_count, next_state)


def compute_threshold(
    state: SelectorState, limits: BudgetLimits, detector: str, is_probability: bool
) -> float:
    """Return the score that the next row of `detector` would need, outside any cool-down."""
    history = _load_record(INITIAL_HISTORY | state.histories.get(detector, {}), SCORE_HISTORY)
    budget, scale = (
        _load_record(INITIAL_BUDGET | state.budget, BUDGET_STATE),
        np.zeros(1, SCORE_SCALE),
    )
    priority = _get_required_priority(history, budget, limits, is_probability, scale)
    return float(restore_scores(np.array([priority]), np.array([is_probability]), scale)[0])


@kernel
def _get_required_priority(
    histories: Array, budgets: Array, limits: BudgetLimits, is_probability: bool, scales: Array
) -> float:
    fill_scale(histories[0], is_probability, scales[0])
    if budgets[0].last_slice == MIN_SLICE:
        return float(scales[0].min_priority)
    return float(max(compute_required_priority(budgets[0], limits), scales[0].min_priority))


def _find_candidates(
    rows: ScoredRows, history: Array, limits: BudgetLimits, min_priority: float
) -> Array:
    priorities, scales = np.empty(len(rows.tick)), np.empty(len(rows.tick), SCORE_SCALE)
    compute_priorities(rows, limits.history_slices, history, priorities, scales)
    scales["min_priority"] = np.maximum(scales["min_priority"], min_priority)
    indices = np.flatnonzero(priorities > scales["min_priority"])
    regular_count = len(indices)
    if limits.explore_share:
        scored_nodes = np.flatnonzero(_is_node(rows) & ~np.isnan(priorities))
        indices = np.concatenate([indices, scored_nodes])
    candidates = np.zeros(len(indices), CANDIDATE)
    columns = rows._asdict() | {"slice": rows.slices, "priority": priorities, "scale": scales}
    for name in columns.keys() & set(CANDIDATE.names or ()):
        candidates[name] = columns[name][indices]
    candidates["explore"][regular_count:] = True
    return candidates


def _sort_candidates(candidates: Array, seed: int) -> Array:
    """In each tick, --explore draws last, in random order. A hash also orders equal priorities."""
    ranks = np.where(candidates["explore"], np.inf, -candidates["priority"])
    hashes = hash_pairs(candidates["key"], np.full(len(candidates), seed))
    return candidates[np.lexsort((hashes, ranks, candidates["tick"]))]


def _merge_rows(by_detector: list[ScoredRows]) -> StreamRows:
    parts = []
    for rows in by_detector:
        node_counts = np.zeros(len(rows.tick), np.int64)
        if _is_node(rows)[:1].any():
            counts = np.unique(rows.slices, return_counts=True)[1]
            node_counts = counts.repeat(counts)
        parts.append((rows.tick, rows.slices, rows.entity_hash, node_counts))
    columns = list(map(np.concatenate, zip(*parts, strict=True)))
    order = np.argsort(columns[0], kind="stable")
    return StreamRows(*(column[order] for column in columns))


def _is_node(rows: ScoredRows) -> Array:
    return np.asarray(rows.tick & 1, np.bool_)


def _load_history(state: SelectorState, detector: str, model_version: int) -> Array:
    """A new model starts a new sample. Until that is large enough, the last quantiles apply."""
    fields = INITIAL_HISTORY | state.histories.get(detector, {})
    if fields.get("model_version") != model_version:
        fields |= {"model_version": model_version, "sample_size": 0, "score_count": 0}
    return _load_record(fields, SCORE_HISTORY)


def _load_record(fields: Mapping[str, Any], dtype: np.dtype[Any]) -> Array:
    """Return an array of one record. Missing fields are 0."""
    record = np.zeros(1, dtype)
    for name, value in fields.items():
        is_array = isinstance(value, str)
        record[name] = np.frombuffer(b64decode(value), dtype[name].base) if is_array else value
    return record


def _dump_record(record: Array) -> _Fields:
    values = {name: record[name][0] for name in record.dtype.names or ()}
    return {
        name: b64encode(value.tobytes()).decode() if value.ndim else value.item()
        for name, value in values.items()
    }
