"""Decides which candidates alert, one at a time, so that batch boundaries have no effect."""

from typing import Any, NamedTuple

import numpy as np

from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.stream.alerting.budget import (
    BudgetLimits,
    advance_budget,
    close_slice,
    compute_required_priority,
    count_event,
    count_nodes,
    count_tokens,
    record_candidate,
    spend_token,
)
from egowatch.stream.alerting.priority import SCORE_SCALE

# An entity's last alert on one subject, from any detector, by columns of the `alerts` table.
LAST_ALERT = np.dtype(
    [("slice", "i8"), ("model_version", "i8"), ("score", "f8"), ("threshold_margin", "f8")]
)
# A row that is above its minimum priority, or that --explore may draw.
CANDIDATE = np.dtype(
    [
        ("tick", "i8"),
        ("key", "u8"),
        ("slice", "i8"),
        ("model_version", "i8"),
        ("priority", "f8"),
        ("required_priority", "f8"),  # an output
        ("entity", "i4"),
        ("score", "f4"),
        ("scale", SCORE_SCALE),
        ("detector", "i2"),
        ("is_probability", "?"),
        ("explore", "?"),
        ("is_alert", "?"),  # an output
    ],
    align=True,
)

_MIN_ESCALATION = 1.0  # the increase in priority that overrides a cool-down
_MAX_ESCALATION_BASE = 3.0  # no probability escalates from one of .95


class StreamRows(NamedTuple):
    """The rows of all detectors by `tick`, whether they are candidates or not."""

    tick: Array
    slices: Array
    entity_hash: Array
    node_count: Array
    """For a node, the number of nodes in its slice. For an event, 0."""


@kernel
def admit_candidates(
    rows: StreamRows, candidates: Array, limits: BudgetLimits, budgets: Array, last_alerts: Array
) -> int:
    """Set the outputs of `candidates`, and return the number that were suppressed.

    They are sorted by tick and descending priority. `last_alerts` is [entity, is node].
    """
    budget, index, suppressed_count = budgets[0], 0, 0
    for row in range(len(rows.tick)):
        tick, slice_number, node_count = rows.tick[row], rows.slices[row], rows.node_count[row]
        advance_budget(budget, limits, slice_number, (tick + 1) >> 1)
        if node_count:
            count_nodes(budget, limits, node_count)
        else:
            count_event(budget, limits, rows.entity_hash[row])
        if row + 1 < len(rows.tick) and rows.tick[row + 1] == tick:
            continue
        # The nodes of a provisional slice return when it is closed again, but count only once.
        is_repeated = node_count > 0 and slice_number <= budget.last_closed_slice
        if node_count and not is_repeated:
            close_slice(budget, limits)
        while index < len(candidates) and candidates[index].tick == tick:
            candidate = candidates[index]
            _admit_candidate(candidate, last_alerts[candidate.entity], budget, limits, is_repeated)
            suppressed_count += not (candidate.is_alert or candidate.explore or is_repeated)
            index += 1
    return suppressed_count


@inline_kernel
def _admit_candidate(
    candidate: Any, last_alerts: Array, budget: Any, limits: BudgetLimits, is_repeated: bool
) -> None:
    # A node's score may repeat an alert on one of its events. An event is new to any node alert.
    is_node = candidate.tick & 1
    for index in range(is_node + 1):
        is_recent = last_alerts[index].slice > candidate.slice - limits.cool_down_slices
        if is_recent and (candidate.explore or not _is_escalation(candidate, last_alerts[index])):
            return
    if candidate.explore and min(budget.explore_tokens, count_tokens(budget)) < 1:
        return
    required = compute_required_priority(budget, limits)
    candidate.required_priority = max(required, candidate.scale.min_priority)
    if candidate.explore:
        candidate.is_alert = True
        budget.explore_tokens -= 1
    else:
        has_token = count_tokens(budget) - np.floor(budget.explore_tokens) >= 1
        candidate.is_alert = has_token and candidate.priority >= required
        if candidate.is_alert or not is_repeated:
            record_candidate(budget, limits, candidate.priority, candidate.is_alert)
    if candidate.is_alert:
        spend_token(budget)
        last_alert = last_alerts[is_node]
        last_alert.slice, last_alert.model_version = candidate.slice, candidate.model_version
        last_alert.score, last_alert.threshold_margin = candidate.score, candidate.priority


@inline_kernel
def _is_escalation(candidate: Any, last_alert: Any) -> bool:
    # An equal score may have a higher priority later, since the history that it is compared
    # with changes.
    if candidate.model_version == last_alert.model_version and candidate.score == last_alert.score:
        return False
    if candidate.is_probability and last_alert.threshold_margin >= _MAX_ESCALATION_BASE:
        return False
    return bool(candidate.priority > last_alert.threshold_margin + _MIN_ESCALATION)
