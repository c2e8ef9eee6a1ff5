"""Each version's counts, sums and maxima of its edges' fields, by direction.

A series is one numeric field, or one category of a text field, in one direction. A version has
counters only for the series that occur on its edges: per text field and direction, those of its own
slice and the `BLOCK_SIZE` most recently seen others. So memory does not grow with cardinality.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.events import TEXT_PREFIX
from egowatch.snapshots.features.aggregate_updates import update_counters
from egowatch.snapshots.features.arithmetic import clip_value
from egowatch.snapshots.features.declarations import (
    DIRECTIONS,
    EdgeStatistic,
    build_edge_category_key,
    build_edge_statistic_key,
)
from egowatch.snapshots.features.fields import (
    BLOCK_SIZE,
    MAX_CATEGORIES,
    MAX_EDGE_NUMERIC_FIELDS,
    FieldRegistry,
)
from egowatch.snapshots.features.request import (
    FeatureOutput,
    FeatureRequest,
    add_to_feature,
    get_prefetch_version,
    write_feature,
)
from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.kernels.compilation import kernel
from egowatch.snapshots.kernels.intrinsics import prefetch
from egowatch.snapshots.ragged import compute_offsets, expand_ranges
from egowatch.snapshots.timeline.versions import Changes

# The outputs of a series are its count and then these, in the order of `_fill_features`.
_STATISTICS = (
    EdgeStatistic.TOTAL,
    EdgeStatistic.MEAN,
    EdgeStatistic.MAXIMUM,
    EdgeStatistic.SLICE_TOTAL,
)
_SLICE_OUTPUT = 1 + len(_STATISTICS)  # the last output: a category's count in one slice
_OUTPUTS_PER_SERIES = _SLICE_OUTPUT + 1

# `series` is 2 * slot + direction, with a slot of `FieldRegistry.get_slots`. A category's count in
# the version's own slice is a second counter, whose `series` is the bitwise complement.
COUNTER = np.dtype([("series", "i4"), ("count", "u4")])
# One per counter, once any edge has had a numeric field. `slice_total` covers the version's slice.
SUMMARY = np.dtype(
    [("total", "f8"), ("maximum", "f4"), ("slice_total", "f4"), ("newest_entry", "i4")]
)
EDGE_VALUE = np.dtype([("value", "f8"), ("series", "i4")])  # `value` is NaN for a category
# One edge value in one direction's queue. On the back stack, `total` and `maximum` cover the values
# up to and including this one. On the front stack, they cover that stack's newer values.
QUEUE_ENTRY = np.dtype(
    [("total", "f8"), ("maximum", "f4"), ("previous", "i4"), ("is_front", "i1")], align=True
)


class EdgeAggregates:
    def __init__(self, has_retention: bool) -> None:
        self.has_retention = has_retention
        self.registry = FieldRegistry(MAX_EDGE_NUMERIC_FIELDS)
        self.counter_offsets = GrowableArray(np.int64)  # by version
        self.counter_offsets.grow_by(1)
        self.counters, self.summaries = GrowableArray(COUNTER), GrowableArray(SUMMARY)
        self.value_offsets = GrowableArray(np.int64)  # by row of the edge log
        self.value_offsets.grow_by(1)
        self.values = GrowableArray(EDGE_VALUE)
        self.queue_entries = GrowableArray(QUEUE_ENTRY)  # two per value, under retention only

    def append_edges(self, edge_values: Array) -> None:
        """Store the result of `registry.encode_table` for the edges appended to the edge log."""
        if not self.registry.fields:
            self.value_offsets.extend(np.zeros(len(edge_values), np.int64))
            return
        text_mask = self.registry.get_text_mask()
        present_mask = edge_values < np.where(text_mask, MAX_CATEGORIES, np.inf)
        fields, present_values = np.nonzero(present_mask)[1], edge_values[present_mask]
        values = np.zeros(len(present_values), EDGE_VALUE)
        values["value"] = np.where(text_mask[fields], np.nan, present_values)
        codes = np.where(text_mask[fields], present_values, 0).astype(np.int64)
        slots = self.registry.get_slots()
        values["series"] = 2 * slots[self.registry.get_code_offsets()[fields] + codes]
        self.value_offsets.extend(self.values.size + np.cumsum(present_mask.sum(axis=1)))
        self.values.extend(values)
        self.queue_entries.grow_by(2 * len(values) * self.has_retention)

    def apply_changes(self, changes: Changes) -> None:
        version_count, index = len(changes.slices), 0
        self.counter_offsets.grow_by(version_count)
        if not self.registry.fields:
            self.counter_offsets.used[changes.first_version + 1 :] = 0
            return
        counter_indices = np.full(2 * self.output_count // _OUTPUTS_PER_SERIES, -1, np.int64)
        field_buffers = (
            np.array(self.registry.block_fields, np.int64),
            np.array(list(map(_has_slice_counts, self.registry.fields))),
            np.empty(2 * len(self.registry.fields), np.int64),
        )
        value_buffers = (self.value_offsets.data, self.values.data, self.queue_entries.used)
        has_numeric_fields = not self.registry.get_text_mask().all()
        while index < version_count:
            self.counters.grow_by(len(counter_indices) + 2 * (version_count - index))
            self.summaries.grow_by((self.counters.size - self.summaries.size) * has_numeric_fields)
            index = update_counters(
                *self._get_counter_buffers(),
                *value_buffers,
                changes,
                index,
                counter_indices,
                *field_buffers,
            )
            self.counters.size = int(self.counter_offsets.data[changes.first_version + index])
            self.summaries.size = self.counters.size * has_numeric_fields

    def _get_counter_buffers(self) -> tuple[Array, Array, Array]:
        return self.counter_offsets.data, self.counters.used, self.summaries.used

    def iterate_outputs(self) -> Iterator[FeatureOutput]:
        slots, offsets = self.registry.get_slots(), self.registry.get_code_offsets()
        for (column, field), offset in zip(self.registry.fields.items(), offsets, strict=False):
            for direction_bit, direction in enumerate(DIRECTIONS):
                series = 2 * slots[offset : offset + field.code_count] + direction_bit
                indices = (series * _OUTPUTS_PER_SERIES).tolist()
                if field.categories is None:
                    for index, statistic in enumerate(_STATISTICS, indices[0] + 1):
                        key = build_edge_statistic_key(field.name, statistic, direction)
                        yield FeatureOutput(key, index, column, field.first_slice)
                    continue
                for is_slice_count in (False, True)[: 1 + _has_slice_counts(column)]:
                    for index, (value, first) in zip(
                        indices, field.categories.items(), strict=False
                    ):
                        key = build_edge_category_key(
                            field.name, value, direction, is_slice_count=is_slice_count
                        )
                        output_index = index + _SLICE_OUTPUT * is_slice_count
                        yield FeatureOutput(key, output_index, column, first, field.end_slice)

    @property
    def output_count(self) -> int:
        """The number of output indices, including unused ones."""
        return 2 * len(self.registry.block_fields) * BLOCK_SIZE * _OUTPUTS_PER_SERIES

    def fill_features(self, request: FeatureRequest, versions: Array, columns: Array) -> None:
        columns_by_series = columns.reshape(-1, _OUTPUTS_PER_SERIES)
        _fill_features(*self._get_counter_buffers(), versions, request, columns_by_series)

    def erase_entity(self, entity_id: str, versions: Array) -> None:
        """Erase any category equal to `entity_id`, and a wide field's text if no other edge has it.

        Other edge values remain, because they also belong to the edge's other node.
        """
        offsets, counters = self.counter_offsets.used, self.counters.used
        lengths = offsets[versions + 1] - offsets[versions]
        entity_counters = counters[expand_ranges(offsets[versions], lengths)]
        entity_counts, entity_edges = self._sum_counters(entity_counters)
        all_counts, all_edges = self._sum_counters(counters)
        is_shared = all_edges.min(axis=1) > entity_edges.sum(axis=1)
        # A category that no version has may have come from the entity's released versions.
        may_identify = entity_counts.any(axis=1) | ~all_counts.any(axis=1)
        erase_mask = self.registry.get_wide_mask() & may_identify & ~is_shared
        self.registry.erase_categories(entity_id, erase_mask)

    def _sum_counters(self, counters: Array) -> Array:
        """Return the sums of the cumulative and of the slice counts, by code and direction."""
        series_count = self.output_count // _OUTPUTS_PER_SERIES
        sums = np.zeros(2 * series_count, np.int64)
        np.add.at(sums, counters["series"], counters["count"])
        by_slot = np.stack([sums[:series_count], sums[series_count:][::-1]]).reshape(
            2, series_count // 2, 2
        )
        return by_slot[:, self.registry.get_slots()]

    def drop_edges(self, edge_count: int) -> None:
        """Drop the values of the oldest `edge_count` edges, as the edge log drops those edges."""
        value_count = int(self.value_offsets.used[edge_count])
        self.value_offsets.drop_first(edge_count)
        self.value_offsets.used[:] -= value_count
        self.values.drop_first(value_count)
        if self.has_retention:
            self.queue_entries.drop_first(2 * value_count)
            for links in (self.queue_entries.used["previous"], self.summaries.used["newest_entry"]):
                np.maximum(links - 2 * value_count, -1, out=links)

    def retain_versions(self, version_mask: NDArray[np.bool_]) -> None:
        lengths = np.diff(self.counter_offsets.used)
        for array in (self.counters, self.summaries):
            if array.size:
                array.replace_data(array.used[np.repeat(version_mask, lengths)])
        self.counter_offsets.replace_data(compute_offsets(lengths[version_mask]))


def _has_slice_counts(column: str) -> bool:
    return column.startswith(TEXT_PREFIX)


@kernel
def _fill_features(
    counter_offsets: Array,
    counters: Array,
    summaries: Array,
    versions: Array,
    request: FeatureRequest,
    columns: Array,
) -> None:
    features = request.features
    for row in range(len(features)):
        version = request.versions[row]
        if version < 0:
            continue
        prefetch(counter_offsets, get_prefetch_version(request, row, 2))
        prefetch(counters, counter_offsets[get_prefetch_version(request, row)])
        prefetch(summaries, counter_offsets[get_prefetch_version(request, row)])
        is_same_slice = versions[version].slice == request.slices[row]
        for index in range(counter_offsets[version], counter_offsets[version + 1]):
            series, count = counters[index].series, counters[index].count
            if series < 0:
                add_to_feature(
                    features, row, columns[~series, _SLICE_OUTPUT], count * is_same_slice
                )
                continue
            add_to_feature(features, row, columns[series, 0], count)
            if count and len(summaries):
                summary = summaries[index]
                write_feature(features, row, columns[series, 1], clip_value(summary.total))
                write_feature(features, row, columns[series, 2], summary.total / count)
                write_feature(features, row, columns[series, 3], summary.maximum)
                slice_total = summary.slice_total if is_same_slice else 0.0
                write_feature(features, row, columns[series, 4], slice_total)
