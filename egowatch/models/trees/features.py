"""Declares the features that are derived from an ego-graph: counts, and aggregates by role.

Model files store indices into `ROLES`, `STATISTICS` and `COUNT_FEATURES`, and the kernels in
`aggregates.py` compute them in this order, so the order is part of the model format.
"""

from dataclasses import dataclass

from egowatch.snapshots.features.feature import Feature


@dataclass(frozen=True)
class Role:
    """A set of ego-graph members, defined by their edges. It never contains the centre."""

    key: str
    display_name: str
    description: str
    """A noun phrase without an article, for use inside the description of a feature."""
    is_single_node: bool = False
    """Whether the set has at most one member, so that its aggregates name no statistic."""


@dataclass(frozen=True)
class Statistic:
    """A function that aggregates the non-missing values of one node feature over a role."""

    key: str
    display_name: str
    description: str
    """A noun phrase, for use at the start of the description of a feature."""


ROLES = (
    Role(
        key="senders",
        display_name="senders",
        description="nodes with an edge to the centre",
    ),
    Role(
        key="receivers",
        display_name="receivers",
        description="nodes with an edge from the centre",
    ),
    Role(
        key="senders' senders",
        display_name="senders' senders",
        description="other nodes with an edge to a sender of the centre",
    ),
    Role(
        key="receivers' receivers",
        display_name="receivers' receivers",
        description="other nodes with an edge from a receiver of the centre",
    ),
    Role(
        key="senders' other receivers",
        display_name="senders' other receivers",
        description="other nodes with an edge from a sender of the centre",
    ),
    Role(
        key="receivers' other senders",
        display_name="receivers' other senders",
        description="other nodes with an edge to a receiver of the centre",
    ),
    Role(
        key="the latest sender",
        display_name="the latest sender",
        description="sender whose last edge with the centre, in either direction, is newest",
        is_single_node=True,
    ),
    Role(
        key="the latest receiver",
        display_name="the latest receiver",
        description="receiver whose last edge with the centre, in either direction, is newest",
        is_single_node=True,
    ),
)

STATISTICS = (
    Statistic(key="mean", display_name="mean", description="The mean, on a logarithmic scale,"),
    Statistic(key="lowest", display_name="lowest", description="The minimum"),
    Statistic(key="highest", display_name="highest", description="The maximum"),
)
MEAN, MINIMUM, MAXIMUM = range(len(STATISTICS))
COUNT = -1
"""The statistic index of a column that is one of `COUNT_FEATURES`."""


def _declare_count(key: str, display_name: str, description: str, unit: str = "nodes") -> Feature:
    return Feature(key, display_name, description, unit=unit, default_value=0.0)


def _declare_role_count(role: Role) -> Feature:
    return _declare_count(
        key=f"{role.key} in the ego-graph",
        display_name=f"{role.display_name} in the ego-graph",
        description=(
            f"1 for the {role.description}, or 0 if the ego-graph has none."
            if role.is_single_node
            else f"The number of the ego-graph's {role.description}."
        ),
    )


MOTIF_COUNT_FEATURES = (
    _declare_count(
        key="nodes within two hops",
        display_name="nodes within two hops",
        description="The number of nodes in the ego-graph, excluding the centre.",
    ),
    _declare_count(
        key="neighbours in a triangle",
        display_name="neighbours in a triangle",
        description="The number of the centre's neighbours in the ego-graph that have an edge to "
        "or from another of them.",
    ),
    _declare_count(
        key="receivers on a cycle of three",
        display_name="receivers on a cycle of three",
        description="The number of the centre's receivers in the ego-graph that have an edge to "
        "one of its senders.",
    ),
    _declare_count(
        key="nodes on a cycle of four",
        display_name="nodes on a cycle of four",
        description="The number of other nodes in the ego-graph with an edge from a receiver of "
        "the centre and an edge to a sender of the centre.",
    ),
    _declare_count(
        key="nodes that gather from several receivers",
        display_name="nodes that gather from several receivers",
        description="The number of other nodes in the ego-graph with edges from at least two "
        "receivers of the centre.",
    ),
    _declare_count(
        key="nodes that scatter to several senders",
        display_name="nodes that scatter to several senders",
        description="The number of other nodes in the ego-graph with edges to at least two "
        "senders of the centre.",
    ),
    _declare_count(
        key="nodes that share several senders",
        display_name="nodes that share several senders",
        description="The number of other nodes in the ego-graph with edges from at least two "
        "senders of the centre.",
    ),
    _declare_count(
        key="nodes that share several receivers",
        display_name="nodes that share several receivers",
        description="The number of other nodes in the ego-graph with edges to at least two "
        "receivers of the centre.",
    ),
)

COUNT_FEATURES = (
    *map(_declare_role_count, ROLES),
    *MOTIF_COUNT_FEATURES,
    _declare_count(
        key="edges in the ego-graph",
        display_name="edges in the ego-graph",
        description="The number of directed edges in the ego-graph, counting parallel edges once "
        "and excluding self-loops.",
        unit="edges",
    ),
)


def declare_aggregate(node_feature: Feature, role: Role, statistic: Statistic) -> Feature:
    """Return the feature that is `statistic` of `node_feature` over the members in `role`.

    It has the unit of `node_feature`, and is missing if no member in `role` has a value.
    """
    key = f"{node_feature.key} of {role.key}"
    display_name = f"{node_feature.display_name} of {role.display_name}"
    quoted_name = f'"{node_feature.display_name}"'
    if role.is_single_node:
        description = f"The value of {quoted_name} for the {role.description}."
    else:
        key = f"{statistic.key} {key}"
        display_name = f"{statistic.display_name} {display_name}"
        description = (
            f"{statistic.description} of {quoted_name} over the ego-graph's {role.description}."
        )
    return Feature(key, display_name, description, unit=node_feature.unit)
