"""The node features that --entity adds: a node's kind, and its links to events' other entities."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.entities import KIND_SEPARATOR
from egowatch.snapshots.features.built_in import HALF_LIFE_SLICES
from egowatch.snapshots.features.feature import Feature
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.arrays import Array

KIND_KEY_PREFIX = "entity kind="
"""Followed by a kind, it is the key of a node category. No user's field name contains a space."""

LINKS_OUT_THIS_SLICE = Feature(
    key="links out this slice",
    display_name="links out this slice",
    description="The number of linked entities that the node's events named in this slice.",
    unit="links",
    default_value=0.0,
)
LINKS_IN_THIS_SLICE = Feature(
    key="links in this slice",
    display_name="links in this slice",
    description="The number of events that named the node as a linked entity in this slice.",
    unit="links",
    default_value=0.0,
)
LINKED_ENTITIES = Feature(
    key="linked entities",
    display_name="linked entities",
    description="The number of distinct entities, such as devices, that the node's events named.",
    unit="nodes",
    default_value=0.0,
)
LINKING_ENTITIES = Feature(
    key="linking entities",
    display_name="entities that share it",
    description="The number of distinct nodes whose events named the node as a linked entity.",
    unit="nodes",
    default_value=0.0,
)

LINK_FEATURE_BY_STRUCTURE_KEY = {
    "edges out this slice": LINKS_OUT_THIS_SLICE,
    "edges in this slice": LINKS_IN_THIS_SLICE,
    "recent edges in": Feature(
        key="recent links in",
        display_name="recent links in",
        description="The number of events that named the node as a linked entity, each with a "
        f"weight that halves every {HALF_LIFE_SLICES} slices.",
        unit="links",
        default_value=0.0,
    ),
    "counterparties out": LINKED_ENTITIES,
    "counterparties in": LINKING_ENTITIES,
    "new counterparties this slice": Feature(
        key="new links this slice",
        display_name="new links this slice",
        description="The number of nodes that were first linked with the node in this slice.",
        unit="nodes",
        default_value=0.0,
    ),
    "days since first seen": Feature(
        key="days since first link",
        display_name="days since first link",
        description="The time from the node's first link to the end of this slice.",
        unit="days",
        default_value=math.nan,
    ),
}
"""Each link feature is a structure feature that is computed over links instead of edges."""

LINK_FEATURES = tuple(LINK_FEATURE_BY_STRUCTURE_KEY.values())


def fill_kind_features(features: Array, keys: tuple[str, ...], ids: IdIndex, nodes: Array) -> None:
    """Write the columns of `features` that are kinds. A node's kind is the prefix of its id."""
    columns = [column for column, key in enumerate(keys) if key.startswith(KIND_KEY_PREFIX)]
    node_ids = ids.get_ids(nodes) if columns else pa.nulls(0)
    for column in columns:
        prefix = keys[column].removeprefix(KIND_KEY_PREFIX) + KIND_SEPARATOR
        features[:, column] = np.asarray(pc.starts_with(node_ids, prefix))
