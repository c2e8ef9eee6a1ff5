"""The kernel that derives each new version's edge counters from those of its previous version.

An expiry does not subtract from a sum, because subtracting 1e30 would lose every smaller term, and
a maximum has no inverse. Instead, the values of a series form a two-stack queue, and the sum and
maximum are recombined from the partial results of the two stacks.
"""

from typing import Any

import numpy as np

from egowatch.snapshots.features.arithmetic import clip_value
from egowatch.snapshots.features.fields import BLOCK_SIZE
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.timeline.versions import EDGE_IN, EDGE_OUT, Changes


@kernel
def update_counters(
    counter_offsets: Array,
    counters: Array,
    summaries: Array,
    value_offsets: Array,
    values: Array,
    queue_entries: Array,
    changes: Changes,
    index: int,
    counter_indices: Array,
    block_fields: Array,
    slice_count_mask: Array,
    inherited_counts: Array,
) -> int:
    """Process the new versions from `index` until `counters` is nearly full. Return the next index.

    `counter_indices` is scratch space by series, and contains only -1 before and after the call.
    `inherited_counts` is scratch space by field and direction. A version's counters are ordered
    from the most to the least recently changed.
    """
    while index < len(changes.slices):
        start = end = counter_offsets[changes.first_version + index]
        if start + len(counter_indices) > len(counters):
            break
        first_change, end_change = changes.offsets[index], changes.offsets[index + 1]
        while end_change > first_change and changes.types[end_change - 1] > EDGE_IN:
            end_change -= 1
        for change in range(end_change - 1, first_change - 1, -1):
            change_type, edge = changes.types[change], changes.rows[change]
            if change_type < EDGE_OUT:
                break
            for value_index in range(value_offsets[edge], value_offsets[edge + 1]):
                series = values[value_index].series + (change_type & 1)
                end = _allocate_counter(counters, counter_indices, series, end)
                field = block_fields[series // (2 * BLOCK_SIZE)]
                if slice_count_mask[field]:
                    end = _allocate_counter(counters, counter_indices, ~series, end)
                    counters[counter_indices[~series]].count += 1
        previous = changes.previous_versions[index]
        inherited_counts[:] = 0
        for inherited in range(counter_offsets[max(previous, 0)], counter_offsets[previous + 1]):
            series = np.int64(counters[inherited].series)
            if series < 0 or not counters[inherited].count:
                continue
            if counter_indices[series] < 0:
                group = 2 * block_fields[series // (2 * BLOCK_SIZE)] + (series & 1)
                if inherited_counts[group] == BLOCK_SIZE:
                    continue
                inherited_counts[group] += 1
                end = _allocate_counter(counters, counter_indices, series, end)
            counters[counter_indices[series]] = counters[inherited]
            if len(summaries):
                summaries[counter_indices[series]] = summaries[inherited]
                summaries[counter_indices[series]].slice_total = 0
        for change in range(first_change, end_change):
            change_type, edge = changes.types[change], changes.rows[change]
            for value_index in range(value_offsets[edge], value_offsets[edge + 1]):
                counter_index = counter_indices[values[value_index].series + (change_type & 1)]
                if counter_index < 0:  # the category was evicted before its edge expired
                    continue
                counter, value = counters[counter_index], values[value_index].value
                entry_index = 2 * value_index + (change_type & 1)
                if change_type >= EDGE_OUT:
                    if not np.isnan(value):
                        summary, is_first = summaries[counter_index], counter.count == 0
                        _add_value(summary, is_first, value, queue_entries, entry_index)
                    counter.count += 1
                elif counter.count:
                    if not np.isnan(value):
                        _expire_value(summaries[counter_index], values, queue_entries, entry_index)
                    counter.count -= 1
        for written in range(start, end):
            counter_indices[counters[written].series] = -1
        index += 1
        counter_offsets[changes.first_version + index] = end
    return index


@inline_kernel
def _allocate_counter(counters: Array, counter_indices: Array, series: Any, end: int) -> int:
    """Give `series` the counter at `end` unless it has one, and return the new end."""
    if counter_indices[series] >= 0:
        return end
    counter_indices[series] = end
    counters[end].series, counters[end].count = series, 0
    return end + 1


@inline_kernel
def _add_value(
    summary: Any, is_first: bool, value: float, entries: Array, entry_index: int
) -> None:
    """Add `value` to `summary` and, under retention, push it onto the back stack."""
    if is_first:
        summary.total, summary.maximum = 0.0, -np.inf
        summary.slice_total, summary.newest_entry = 0.0, -1
    summary.total += value
    summary.slice_total = clip_value(summary.slice_total + value)
    summary.maximum = max(summary.maximum, value)
    if len(entries):
        entry = entries[entry_index]
        entry.total, entry.maximum = value, value
        entry.previous, entry.is_front = summary.newest_entry, 0
        if summary.newest_entry >= 0 and not entries[summary.newest_entry].is_front:
            entry.total += entries[summary.newest_entry].total
            entry.maximum = max(entry.maximum, entries[summary.newest_entry].maximum)
        summary.newest_entry = entry_index


@inline_kernel
def _expire_value(summary: Any, values: Array, entries: Array, oldest_index: int) -> None:
    """Recompute `summary` without its oldest entry, refilling the front stack if it is empty."""
    entry_index, total, maximum = np.int64(summary.newest_entry), 0.0, -np.inf
    while not entries[oldest_index].is_front:
        entry, value = entries[entry_index], values[entry_index >> 1].value
        entry.total, entry.maximum, entry.is_front = total, maximum, 1
        entry_index, total, maximum = np.int64(entry.previous), total + value, max(maximum, value)
    summary.total, summary.maximum = entries[oldest_index].total, entries[oldest_index].maximum
    if not entries[summary.newest_entry].is_front:
        summary.total += entries[summary.newest_entry].total
        summary.maximum = max(summary.maximum, entries[summary.newest_entry].maximum)
