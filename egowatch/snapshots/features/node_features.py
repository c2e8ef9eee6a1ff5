"""All groups of node features, and the mapping from their outputs to the requested columns."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from egowatch.snapshots.events import TableName
from egowatch.snapshots.features.aggregates import EdgeAggregates
from egowatch.snapshots.features.attributes import NodeAttributes
from egowatch.snapshots.features.built_in import (
    BUILT_IN_FEATURES,
    LABEL_FEATURES,
    PATH_FEATURES,
    STRUCTURE_FEATURES,
)
from egowatch.snapshots.features.declarations import expand_group_key, get_feature
from egowatch.snapshots.features.entities import LINK_FEATURE_BY_STRUCTURE_KEY
from egowatch.snapshots.features.feature import Feature
from egowatch.snapshots.features.labels import LabelFeatures
from egowatch.snapshots.features.paths import PathFeatures
from egowatch.snapshots.features.request import FeatureOutput, FeatureRequest
from egowatch.snapshots.features.structure import StructureFeatures
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.timeline.versions import UNBOUNDED

_BUILT_IN_KEYS = tuple(feature.key for feature in BUILT_IN_FEATURES)


class _ColumnLayout(NamedTuple):
    """Where the groups write their outputs, for one tuple of requested keys."""

    registry_size: int  # the layout is stale once more fields or categories are registered
    default_values: Array
    # The column of each output index, or -1 if that output was not requested:
    structure_columns: Array
    link_columns: Array
    path_columns: Array
    label_columns: Array
    attribute_columns: Array
    aggregate_columns: Array


class NodeFeatures:
    def __init__(self, slice_width: int, has_retention: bool, has_links: bool) -> None:
        self.structure = StructureFeatures()
        self.link_structure = StructureFeatures() if has_links else None
        self.paths = PathFeatures()
        self.labels = LabelFeatures()
        self.attributes = NodeAttributes()
        self.aggregates = EdgeAggregates(has_retention)
        self._slice_width = float(slice_width)
        self._layouts: dict[tuple[str, ...], _ColumnLayout] = {}

    def get_keys(self, as_of: int) -> tuple[str, ...]:
        """Return the keys of the features that exist at the end of slice `as_of`."""
        by_table = self.list_field_outputs(as_of)
        keys = (output.key for outputs in by_table.values() for output in outputs)
        return tuple(dict.fromkeys((*_BUILT_IN_KEYS, *keys)))

    def list_field_outputs(self, as_of: int) -> dict[TableName, list[FeatureOutput]]:
        """Return the features of each table's fields that exist at the end of slice `as_of`."""
        as_of = min(as_of, UNBOUNDED - 1)

        def select_outputs(outputs: Iterable[FeatureOutput]) -> list[FeatureOutput]:
            return [output for output in outputs if output.first_slice <= as_of < output.end_slice]

        return {
            "nodes": select_outputs(self.attributes.iterate_outputs()),
            "edges": select_outputs(self.aggregates.iterate_outputs()),
        }

    def compute_features(
        self, keys: tuple[str, ...], versions: Array, version_indices: Array, slices: Array
    ) -> Array:
        """Return one row per index into the timeline's `versions`, as of the end of its slice."""
        layout = self._layouts.get(keys)
        if layout is None or layout.registry_size != self._count_fields_and_categories():
            layout = self._layouts[keys] = self._build_layout(keys)
        features = np.empty((len(version_indices), len(keys)), np.float32)
        features[:] = layout.default_values
        request = FeatureRequest(features, version_indices, slices, self._slice_width)
        self.structure.fill_features(request, versions, layout.structure_columns)
        if self.link_structure:
            self.link_structure.fill_features(request, versions, layout.link_columns)
        self.paths.fill_features(request, versions, layout.path_columns)
        self.labels.fill_features(request, layout.label_columns)
        if len(layout.attribute_columns):
            self.attributes.fill_features(request, layout.attribute_columns)
        if len(layout.aggregate_columns):
            self.aggregates.fill_features(request, versions, layout.aggregate_columns)
        return features

    def retain_versions(
        self, version_mask: Array, node_index_map: Array, last_expired_slice: int
    ) -> None:
        self.structure.retain_versions(version_mask)
        if self.link_structure:
            self.link_structure.retain_versions(version_mask)
        self.paths.retain_versions(version_mask)
        self.labels.retain_versions(version_mask, node_index_map, last_expired_slice)
        self.attributes.retain_versions(version_mask)
        self.aggregates.retain_versions(version_mask)

    def erase_entity(self, entity_id: str, node: int, versions: Array) -> None:
        self.labels.erase_node(node, versions)
        self.attributes.erase_entity(entity_id, versions)
        self.aggregates.erase_entity(entity_id, versions)
        self._layouts.clear()

    def _count_fields_and_categories(self) -> int:
        fields = (
            *self.attributes.registry.fields.values(),
            *self.aggregates.registry.fields.values(),
        )
        return sum(1 + len(field.categories or ()) for field in fields)

    def _build_layout(self, keys: tuple[str, ...]) -> _ColumnLayout:
        requested_columns = {
            member: column for column, key in enumerate(keys) for member in expand_group_key(key)
        }

        def map_built_in(features: Sequence[Feature | None]) -> Array:
            columns = [
                requested_columns.get(feature.key, -1) if feature else -1 for feature in features
            ]
            return np.array(columns, np.int32)

        def map_outputs(outputs: Iterable[FeatureOutput], output_count: int) -> Array:
            columns = np.full(output_count, -1, np.int32)
            for output in outputs:
                columns[output.output_index] = requested_columns.get(output.key, -1)
            return columns

        attributes, aggregates = self.attributes, self.aggregates
        return _ColumnLayout(
            registry_size=self._count_fields_and_categories(),
            default_values=np.array([get_feature(key).default_value for key in keys], np.float32),
            structure_columns=map_built_in(STRUCTURE_FEATURES),
            link_columns=map_built_in(
                [LINK_FEATURE_BY_STRUCTURE_KEY.get(feature.key) for feature in STRUCTURE_FEATURES]
            ),
            path_columns=map_built_in(PATH_FEATURES),
            label_columns=map_built_in(LABEL_FEATURES),
            attribute_columns=map_outputs(attributes.iterate_outputs(), attributes.output_count),
            aggregate_columns=map_outputs(aggregates.iterate_outputs(), aggregates.output_count),
        )
