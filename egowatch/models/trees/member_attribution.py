"""Distributes the contribution of each table column among the members of the ego-graph."""

import numpy as np
from numpy.typing import NDArray

from egowatch.models.trees.aggregates import EgoGraphArrays, compute_member_masks
from egowatch.models.trees.features import COUNT, MEAN
from egowatch.models.trees.table import ColumnSet
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.kernels.intrinsics import find_lowest_bit


def compute_member_contributions(
    columns: ColumnSet, graphs: EgoGraphArrays, table: Array, baseline: Array, contributions: Array
) -> NDArray[np.float32]:
    """Return one contribution per member, preserving each graph's total of `contributions`.

    `table` and `contributions` are [graphs, columns], and `baseline` is [columns].
    """
    centre_count = len(columns.centre_features)
    member_contributions = np.zeros(len(graphs.member_rows), np.float32)
    member_contributions[graphs.member_offsets[:-1]] = contributions[:, :centre_count].sum(axis=1)
    _distribute_aggregate_contributions(
        graphs,
        compute_member_masks(graphs),
        columns.role_indices,
        columns.statistic_indices,
        columns.source_indices,
        table[:, centre_count:].copy(),
        baseline[centre_count:].copy(),
        contributions[:, centre_count:].copy(),
        member_contributions,
    )
    return member_contributions


@kernel
def _distribute_aggregate_contributions(
    graphs: EgoGraphArrays,
    member_masks: Array,
    role_indices: Array,
    statistic_indices: Array,
    source_indices: Array,
    aggregates: Array,
    baseline: Array,
    contributions: Array,
    member_contributions: Array,
) -> None:
    for graph_index in range(len(aggregates)):
        centre = graphs.member_offsets[graph_index]
        for column in range(len(role_indices)):
            contribution = contributions[graph_index, column]
            if contribution == 0:
                continue
            # The edge count is the only column that has no member mask.
            has_mask = role_indices[column] < member_masks.shape[1]
            member_mask = member_masks[graph_index, role_indices[column]] if has_mask else 0
            column_arguments = (
                statistic_indices[column],
                source_indices[column],
                aggregates[graph_index, column],
                baseline[column],
            )
            total_weight, remaining_mask = 0.0, member_mask
            while remaining_mask:
                member = centre + find_lowest_bit(remaining_mask)
                total_weight += _compute_member_weight(graphs, member, *column_arguments)
                remaining_mask &= remaining_mask - 1
            if total_weight == 0:  # no member explains the value, for example in an empty role
                member_contributions[centre] += contribution
                continue
            while member_mask:
                member = centre + find_lowest_bit(member_mask)
                weight = _compute_member_weight(graphs, member, *column_arguments)
                member_contributions[member] += contribution * weight / total_weight
                member_mask &= member_mask - 1


@inline_kernel
def _compute_member_weight(
    graphs: EgoGraphArrays,
    member: int,
    statistic_index: int,
    source_index: int,
    aggregate_value: float,
    baseline: float,
) -> float:
    """Return the unnormalised weight of `member` in one aggregate.

    Members have equal weight in a count, and those that attain a minimum or maximum share it. In a
    mean, the weight is the member's deviation from `baseline` in the direction of the mean.
    """
    if statistic_index == COUNT:
        return 1.0
    value = graphs.values[graphs.member_rows[member], source_index]
    if statistic_index != MEAN:
        return 1.0 if value == aggregate_value else 0.0
    if aggregate_value > baseline or aggregate_value < baseline:  # false if either is NaN
        deviation = value - baseline if aggregate_value > baseline else baseline - value
        return float(deviation) if deviation > 0 else 0.0
    return 0.0 if np.isnan(value) else 1.0
