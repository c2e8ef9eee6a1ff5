"""The alert budget: tokens for two hard limits, and the priority that the next token requires.

Raising an alert consumes one token. Two rules keep tokens for the highest priorities:

- Each priority level has a leaky bucket, which drains at the budget's rate and is filled by the
  alerts of that level and by the candidates of all higher levels. A level whose bucket is
  full raises no alert. So the threshold follows the quantile that the budget allows.
- The last tokens are a reserve: once a fraction p of it is spent, an alert needs a probability p.
  For an event, the tokens that higher nodes needed at the last slice's close count as spent.
"""

from typing import Any, NamedTuple, Self

import numpy as np

from egowatch.config.settings import Settings
from egowatch.config.units import Duration
from egowatch.snapshots.kernels.compilation import inline_kernel
from egowatch.snapshots.slices import MIN_SLICE
from egowatch.stream.alerting.priority import compute_log_odds

_WEEK = Duration.parse("7d")
_MIN_COOL_DOWN_SLICES = 3
_LEVEL_COUNT = 64
_LEVEL_WIDTH = 0.25  # in log-odds; the levels are centred on even odds
_LEVEL_PRIORITIES = (np.arange(_LEVEL_COUNT) - _LEVEL_COUNT // 2) * _LEVEL_WIDTH
_LEVEL_PROBABILITIES = 1 / (1 + np.exp(-_LEVEL_PRIORITIES))
# In periods: a burst may take from half a budget at a low probability, to two at certainty.
_BUCKET_SIZES = 0.5 + 1.5 * _LEVEL_PROBABILITIES
_RESERVE_FRACTION = 0.5  # of the tokens of one period, and of the share tokens of one slice
_MIN_SHARE_RESERVE = 2.0
_MIN_SHARE_CAPACITY = 10.0  # the `share_tokens` that even a very small budget may accumulate
_BITMAP_WORDS = 64

# The field names are stored keys. Times are event times in microseconds.
BUDGET_STATE = np.dtype(
    [
        ("last_slice", "i8"),  # the last slice that had rows
        ("last_closed_slice", "i8"),  # the last slice whose nodes were considered
        ("time", "i8"),
        ("period_tokens", "f8"),  # left under --alert-budget, including those carried over
        ("share_tokens", "f8"),  # left under --alert-share
        ("explore_tokens", "f8"),  # the part of both that is set aside for --explore
        ("row_count", "i8"),  # the entities of `last_slice` that have been counted
        ("previous_row_count", "i8"),
        ("entity_bitmap", "<u8", _BITMAP_WORDS),  # by hash, for the entities of its events
        ("drain_times", "<f8", _LEVEL_COUNT),  # when each level's bucket will be empty
        # For each level, the candidates above it among the nodes of `last_closed_slice`.
        ("closing_counts", "<u4", _LEVEL_COUNT),
    ],
    align=True,
)
# With one share token, --alert-share is rounded up, so that even a tiny stream can alert.
INITIAL_BUDGET = {
    "last_slice": MIN_SLICE,
    "last_closed_slice": MIN_SLICE,
    "time": -(2**62),
    "share_tokens": 1,
    "drain_times": -np.inf,
}


class BudgetLimits(NamedTuple):
    """The settings in a form that kernels accept. Durations are in microseconds."""

    max_carryover: float
    """The --alert-budget count."""
    alerts_per_period: float
    """More than `max_carryover` if a slice is longer than the period, and so becomes the period."""
    period_length: int
    slice_width: int
    max_row_share: float
    explore_share: float
    history_slices: int
    cool_down_slices: int
    case_window_slices: int
    seed: int

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        pipeline, alerting = settings.pipeline, settings.alerting
        budget = alerting.alert_budget
        period_length = int(max(budget.period, pipeline.slice))
        cool_down = default_cool_down = max(pipeline.count_slices(_WEEK), _MIN_COOL_DOWN_SLICES)
        if alerting.cool_down is not None:
            cool_down = pipeline.count_slices(alerting.cool_down)
        return cls(
            max_carryover=float(budget.alert_count),
            alerts_per_period=budget.alert_count * period_length / int(budget.period),
            period_length=period_length,
            slice_width=int(pipeline.slice),
            max_row_share=float(alerting.alert_share),
            explore_share=float(alerting.explore),
            history_slices=default_cool_down,
            cool_down_slices=max(cool_down, 1),  # an entity never repeats itself within a slice
            case_window_slices=max(cool_down, default_cool_down),
            seed=settings.detector.seed % 2**63,
        )


@inline_kernel
def advance_budget(budget: Any, limits: BudgetLimits, slice_number: int, time: int) -> None:
    """`time` goes backwards only after a provisional slice, whose end is then kept."""
    budget.time = max(budget.time, time)
    if slice_number <= budget.last_slice:
        return
    period_gap = _get_period(limits, slice_number) - _get_period(limits, budget.last_slice)
    if budget.last_slice == MIN_SLICE:
        budget.period_tokens = limits.alerts_per_period
    elif period_gap:
        unused_tokens = budget.period_tokens if period_gap == 1 else np.inf
        budget.period_tokens = min(unused_tokens, limits.max_carryover) + limits.alerts_per_period
    else:  # a restart may have lowered the budget
        budget.period_tokens = min(budget.period_tokens, 2 * limits.alerts_per_period)
    budget.share_tokens = min(budget.share_tokens, _get_share_capacity(limits))
    budget.last_slice = slice_number
    budget.previous_row_count, budget.row_count = budget.row_count, 0
    for index in range(_BITMAP_WORDS):
        budget.entity_bitmap[index] = 0


@inline_kernel
def count_event(budget: Any, limits: BudgetLimits, entity_hash: int) -> None:
    """Count an entity once per slice. The bitmap undercounts, which `count_nodes` corrects."""
    word = entity_hash % np.uint64(_BITMAP_WORDS)
    mask = np.uint64(1) << (entity_hash >> np.uint64(58))
    if not budget.entity_bitmap[word] & mask:
        budget.entity_bitmap[word] |= mask
        count_nodes(budget, limits, budget.row_count + 1)


@inline_kernel
def count_nodes(budget: Any, limits: BudgetLimits, node_count: int) -> None:
    """Add the share tokens for a slice that is now known to have `node_count` entities."""
    if node_count > budget.row_count:
        budget.share_tokens += limits.max_row_share * (node_count - budget.row_count)
        budget.row_count = node_count


@inline_kernel
def close_slice(budget: Any, limits: BudgetLimits) -> None:
    """Prepare for the nodes of `last_slice`, and set aside the --explore part of both limits."""
    slice_count = budget.last_slice - budget.last_closed_slice
    budget.last_closed_slice = budget.last_slice
    for level in range(_LEVEL_COUNT):
        budget.closing_counts[level] = 0
    elapsed_periods = min(slice_count * (limits.slice_width / limits.period_length), 1.0)
    token_count = min(
        limits.alerts_per_period * elapsed_periods, limits.max_row_share * budget.row_count
    )
    budget.explore_tokens = min(budget.explore_tokens, 1.0) + limits.explore_share * token_count


@inline_kernel
def count_tokens(budget: Any) -> float:
    return float(min(budget.period_tokens, budget.share_tokens))


@inline_kernel
def spend_token(budget: Any) -> None:
    budget.period_tokens -= 1
    budget.share_tokens -= 1


@inline_kernel
def compute_required_priority(budget: Any, limits: BudgetLimits) -> float:
    """Return the lowest priority that can have a token now. It is finite even if there is none."""
    # The next token is priced at its middle, so that the last one does not require certainty.
    set_aside = 0.5 + np.floor(budget.explore_tokens)
    slice_tokens = limits.max_row_share * max(budget.row_count, budget.previous_row_count)
    share_reserve = _RESERVE_FRACTION * min(slice_tokens, _get_share_capacity(limits))
    unspent = (budget.share_tokens - set_aside) / max(share_reserve, _MIN_SHARE_RESERVE)
    period_tokens = budget.period_tokens - set_aside
    period_end = (_get_period(limits, budget.last_slice) + 1) * limits.period_length
    if budget.time >= period_end and period_tokens > limits.max_carryover:
        return compute_log_odds(1 - unspent)  # these period tokens would otherwise expire
    period_reserve = _RESERVE_FRACTION * limits.alerts_per_period
    required = compute_log_odds(1 - min(unspent, period_tokens / period_reserve))
    interval, is_open = _get_drain_interval(limits), budget.last_closed_slice < budget.last_slice
    # Nothing outranks the last level, so only the tokens limit it.
    for level in range(_LEVEL_COUNT - 2, -1, -1):
        capacity = max(_BUCKET_SIZES[level] * limits.period_length - interval, 0.0)
        closing_count = budget.closing_counts[level] * is_open
        is_needed_later = closing_count > 0 and (
            period_tokens - closing_count < period_reserve * (1 - _LEVEL_PROBABILITIES[level])
        )
        if is_needed_later or budget.drain_times[level] > budget.time + capacity:
            return float(max(required, _LEVEL_PRIORITIES[level + 1]))
    return required


@inline_kernel
def record_candidate(budget: Any, limits: BudgetLimits, priority: float, has_token: bool) -> None:
    """A candidate that got no token does not fill its own level, or ties would block each other."""
    level = min(int(np.floor(priority / _LEVEL_WIDTH)) + _LEVEL_COUNT // 2, _LEVEL_COUNT - 1)
    interval = _get_drain_interval(limits)
    is_closing = budget.last_closed_slice == budget.last_slice
    for index in range(max(level, 0) + has_token):
        budget.closing_counts[index] += is_closing and index < level
        # A bucket overfills by at most one period, so the threshold recovers soon after a burst.
        max_time = budget.time + (_BUCKET_SIZES[index] + 1) * limits.period_length
        budget.drain_times[index] = min(
            max(budget.drain_times[index], budget.time) + interval, max_time
        )


@inline_kernel
def _get_drain_interval(limits: BudgetLimits) -> float:
    return limits.period_length / (limits.alerts_per_period * (1 - limits.explore_share))


@inline_kernel
def _get_share_capacity(limits: BudgetLimits) -> float:
    return max(limits.alerts_per_period, _MIN_SHARE_CAPACITY)


@inline_kernel
def _get_period(limits: BudgetLimits, slice_number: int) -> int:
    return slice_number * limits.slice_width // limits.period_length
