"""Links: the connections from an event's `src` or `id` to each entity that --entity adds to it.

A link is a row of the edge log, so it makes its ends neighbours and expires like an edge. It has no
values, and is hidden from the structure and path features, so it adds to no amount or edge count.
"""

import numpy as np
import pyarrow as pa

from egowatch.snapshots.events import ACTIVITY_TABLES, ENTITY_PREFIX, ID_COLUMNS, TIME_TYPE
from egowatch.snapshots.features.structure import StructureFeatures
from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.timeline.edges import EdgeLog
from egowatch.snapshots.timeline.pairs import PairHistory
from egowatch.snapshots.timeline.versions import EDGE_IN, LABEL, Changes

LINK_SCHEMA = pa.schema(
    {
        "src": pa.string(),
        "dst": pa.string(),
        "ts": TIME_TYPE,
        "slice": pa.int64(),
        "field": pa.string(),
    }
)


def list_links(edges: pa.Table, nodes: pa.Table) -> pa.Table:
    """Return a row for each linked entity, `dst`, of each event, by table and then by field."""
    tables = [LINK_SCHEMA.empty_table()]
    for name, events in zip(ACTIVITY_TABLES, (edges, nodes), strict=True):
        for column in sorted(events.column_names):
            if column.startswith(ENTITY_PREFIX):
                columns = events.select([ID_COLUMNS[name][0], column, "ts", "slice"]).columns
                fields = pa.repeat(column.removeprefix(ENTITY_PREFIX), len(events))
                tables.append(pa.table([*columns, fields], schema=LINK_SCHEMA).drop_null())
    return pa.concat_tables(tables)


class Links:
    """The state that only a graph with linked entities has."""

    def __init__(self, structure: StructureFeatures) -> None:
        self.structure = structure  # over the links alone
        self.is_link = GrowableArray(np.bool_)  # by row of the edge log
        self.edge_pairs, self.link_pairs = PairHistory(), PairHistory()

    def record_effects(
        self, edge_log: EdgeLog, slices: Array, change_types: Array, rows: Array, edge_count: int
    ) -> None:
        """Replace each row's effect in `edge_log` with its effect among the rows of its own type.

        An edge is then the first between two nodes even if they were already linked.
        """
        for pairs, are_links in ((self.edge_pairs, False), (self.link_pairs, True)):
            selected_types = self._select_changes(change_types, rows, are_links)
            pairs.apply_changes(edge_log, slices, selected_types, rows, edge_count)

    def split_changes(self, changes: Changes) -> tuple[Changes, Changes]:
        """Return `changes` without the links, and with only the links."""
        return (
            changes._replace(types=self._select_changes(changes.types, changes.rows, False)),
            changes._replace(types=self._select_changes(changes.types, changes.rows, True)),
        )

    def retain_versions(self, earliest_slice: int, node_index_map: Array) -> None:
        self.edge_pairs.retain_versions(earliest_slice, node_index_map)
        self.link_pairs.retain_versions(earliest_slice, node_index_map)

    def get_stored_arrays(self) -> dict[str, GrowableArray]:
        return {
            "links.is_link": self.is_link,
            "links.edge_pairs.versions": self.edge_pairs.pair_versions,
            "links.edge_pairs.slots": self.edge_pairs.slots,
            "links.link_pairs.versions": self.link_pairs.pair_versions,
            "links.link_pairs.slots": self.link_pairs.slots,
            "links.structure.states": self.structure.states,
        }

    def _select_changes(self, change_types: Array, rows: Array, are_links: bool) -> Array:
        """Give the other changes the type `LABEL`, which pairs, structure and paths all skip."""
        is_link = change_types <= EDGE_IN
        is_link[is_link] = self.is_link.used[rows[is_link]]
        return np.where(is_link == are_links, change_types, np.int8(LABEL))
