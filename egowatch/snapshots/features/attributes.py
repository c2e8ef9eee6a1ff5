"""Each version's node attributes: the latest value of every field of its node events."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.features.declarations import RESERVED_NAME_PATTERN, build_node_category_key
from egowatch.snapshots.features.fields import (
    MAX_CATEGORIES,
    MAX_NODE_NUMERIC_FIELDS,
    FieldRegistry,
)
from egowatch.snapshots.features.request import (
    FeatureOutput,
    FeatureRequest,
    get_prefetch_version,
    write_feature,
)
from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.kernels.compilation import kernel
from egowatch.snapshots.kernels.intrinsics import prefetch
from egowatch.snapshots.ragged import compute_index_map, compute_offsets, expand_ranges
from egowatch.snapshots.timeline.versions import NODE_EVENT, Changes


class NodeAttributes:
    """Attribute records, each with a value for every field registered when it was written.

    A version without node events shares the record of its previous version.
    """

    def __init__(self) -> None:
        self.registry = FieldRegistry(MAX_NODE_NUMERIC_FIELDS, RESERVED_NAME_PATTERN)
        self.record_indices = GrowableArray(np.int32)  # by version; -1 if it has no record
        self.offsets = GrowableArray(np.int64)  # of each record in `values`
        self.offsets.grow_by(1)
        self.values = GrowableArray(np.float32)

    def apply_changes(self, changes: Changes, event_values: Array) -> None:
        """`event_values` is the result of `registry.encode_table` for the node events."""
        self.record_indices.grow_by(len(changes.slices))
        if not self.registry.fields:
            self.record_indices.used[changes.first_version :] = -1
            return
        self.offsets.reserve_capacity(len(event_values))
        self.values.reserve_capacity(event_values.size)
        buffers = (self.record_indices.data, self.offsets.data, self.values.data)
        record_count = _apply_changes(*buffers, self.offsets.size - 1, event_values, changes)
        self.offsets.size = record_count + 1
        self.values.size = int(self.offsets.used[-1])

    def iterate_outputs(self) -> Iterator[FeatureOutput]:
        offsets = self.registry.get_code_offsets().tolist()
        for (column, field), offset in zip(self.registry.fields.items(), offsets, strict=False):
            if field.categories is None:
                yield FeatureOutput(field.name, offset, column, field.first_slice)
            for index, (value, first_slice) in enumerate((field.categories or {}).items(), offset):
                key = build_node_category_key(field.name, value)
                yield FeatureOutput(key, index, column, first_slice, field.end_slice)

    @property
    def output_count(self) -> int:
        return int(self.registry.get_code_offsets()[-1])

    def fill_features(self, request: FeatureRequest, columns: Array) -> None:
        buffers = (self.record_indices.data, self.offsets.data, self.values.data)
        text_mask, code_offsets = self.registry.get_text_mask(), self.registry.get_code_offsets()
        _fill_features(*buffers, request, text_mask, code_offsets, columns)

    def erase_entity(self, entity_id: str, versions: Array) -> None:
        """Erase the values of the entity's `versions`, and the categories that identify it.

        These are its categories that no other node has. A wide field may contain names whose
        records have been released, so there every category that no other node has is erased.
        """
        records = np.setdiff1d(self.record_indices.used[versions], [-1])
        entity_mask = self._find_categories(records)
        starts, lengths = self.offsets.used[records], self._compute_record_lengths()[records]
        self.values.used[expand_ranges(starts, lengths)] = np.nan
        shared_mask = self._find_categories(np.arange(self.offsets.size - 1))
        erase_mask = (entity_mask | self.registry.get_wide_mask()) & ~shared_mask
        self.registry.erase_categories(entity_id, erase_mask)

    def _find_categories(self, records: Array) -> NDArray[np.bool_]:
        """Return a mask, by output index, of the categories that occur in `records`."""
        category_mask = np.zeros(self.output_count, np.bool_)
        code_offsets = self.registry.get_code_offsets()
        starts, lengths = self.offsets.used[records], self._compute_record_lengths()[records]
        for field in np.flatnonzero(self.registry.get_text_mask()):
            codes = self.values.used[starts[lengths > field] + field]
            category_mask[code_offsets[field] + codes[codes < MAX_CATEGORIES].astype(int)] = True
        return category_mask

    def retain_versions(self, version_mask: NDArray[np.bool_]) -> None:
        record_indices = self.record_indices.used[version_mask]
        lengths = self._compute_record_lengths()
        record_mask = np.zeros(len(lengths), np.bool_)
        record_mask[record_indices[record_indices >= 0]] = True
        self.record_indices.replace_data(compute_index_map(record_mask)[record_indices])
        self.values.replace_data(self.values.used[np.repeat(record_mask, lengths)])
        self.offsets.replace_data(compute_offsets(lengths[record_mask]))

    def _compute_record_lengths(self) -> Array:
        return np.diff(self.offsets.used)


@kernel
def _apply_changes(
    record_indices: Array,
    offsets: Array,
    values: Array,
    record_count: int,
    event_values: Array,
    changes: Changes,
) -> int:
    """Return the updated `record_count`."""
    field_count = event_values.shape[1]
    for index in range(len(changes.slices)):
        previous_version = changes.previous_versions[index]
        old_record = record = record_indices[previous_version] if previous_version >= 0 else -1
        for change in range(changes.offsets[index], changes.offsets[index + 1]):
            if changes.types[change] != NODE_EVENT:
                continue
            if record == old_record:  # copy on write
                record, record_count = record_count, record_count + 1
                offsets[record_count] = offsets[record] + field_count
                old_length = offsets[old_record + 1] - offsets[old_record] if old_record >= 0 else 0
                for field in range(field_count):
                    value = values[offsets[old_record] + field] if field < old_length else np.nan
                    values[offsets[record] + field] = value
            for field in range(field_count):
                if not np.isnan(event_values[changes.rows[change], field]):
                    values[offsets[record] + field] = event_values[changes.rows[change], field]
        record_indices[changes.first_version + index] = record
    return record_count


@kernel
def _fill_features(
    record_indices: Array,
    offsets: Array,
    values: Array,
    request: FeatureRequest,
    text_mask: Array,
    code_offsets: Array,
    columns: Array,
) -> None:
    for row in range(len(request.features)):
        record = record_indices[request.versions[row]] if request.versions[row] >= 0 else -1
        if record < 0:
            continue
        prefetch(record_indices, get_prefetch_version(request, row, 3))
        prefetch(offsets, record_indices[get_prefetch_version(request, row, 2)])
        prefetch_offset = offsets[record_indices[get_prefetch_version(request, row)]]
        prefetch(values, prefetch_offset)
        prefetch(values, prefetch_offset + len(text_mask) - 1)
        for field in range(offsets[record + 1] - offsets[record]):
            value = values[offsets[record] + field]
            if not text_mask[field]:
                write_feature(request.features, row, columns[code_offsets[field]], value)
            elif value < MAX_CATEGORIES:
                write_feature(request.features, row, columns[code_offsets[field] + int(value)], 1.0)
