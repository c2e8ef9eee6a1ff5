"""The declarations of the node features that every graph has.

Under retention, edge counts cover only the retention window. An effective label is one that was
known before this slice and has not been replaced or withdrawn.

Each tuple is in the order in which its kernel writes the values.
"""

import math

from egowatch.snapshots.features.feature import Feature

HALF_LIFE_SLICES = 8
"""The half-life of an event's weight in a decayed count."""

_DECAY = f"each with a weight that halves every {HALF_LIFE_SLICES} slices"

EDGES_OUT_THIS_SLICE = Feature(
    key="edges out this slice",
    display_name="edges out this slice",
    description="The number of edges that the node sent in this slice.",
    unit="edges",
    default_value=0.0,
)
EDGES_IN_THIS_SLICE = Feature(
    key="edges in this slice",
    display_name="edges in this slice",
    description="The number of edges that the node received in this slice.",
    unit="edges",
    default_value=0.0,
)
COUNTERPARTIES_OUT = Feature(
    key="counterparties out",
    display_name="counterparties out",
    description="The number of distinct other nodes to which the node sent an edge.",
    unit="nodes",
    default_value=0.0,
)
COUNTERPARTIES_IN = Feature(
    key="counterparties in",
    display_name="counterparties in",
    description="The number of distinct other nodes from which the node received an edge.",
    unit="nodes",
    default_value=0.0,
)
COUNTERPARTIES_BOTH_WAYS = Feature(
    key="counterparties both ways",
    display_name="counterparties both ways",
    description="The number of other nodes with which the node has edges in both directions.",
    unit="nodes",
    default_value=0.0,
)
LAST_LABEL_ANOMALOUS = Feature(
    key="last label anomalous",
    display_name="last label anomalous",
    description="1 if the node's effective label that became known last is anomalous, else 0.",
    default_value=0.0,
)
LAST_LABEL_NORMAL = Feature(
    key="last label normal",
    display_name="last label normal",
    description="1 if the node's effective label that became known last is normal, else 0.",
    default_value=0.0,
)

STRUCTURE_FEATURES = (
    Feature(
        key="edges out",
        display_name="edges out",
        description=(
            "The number of edges that the node sent, including parallel edges and self-loops."
        ),
        unit="edges",
        default_value=0.0,
    ),
    Feature(
        key="edges in",
        display_name="edges in",
        description=(
            "The number of edges that the node received, including parallel edges and self-loops."
        ),
        unit="edges",
        default_value=0.0,
    ),
    EDGES_OUT_THIS_SLICE,
    EDGES_IN_THIS_SLICE,
    Feature(
        key="recent edges out",
        display_name="recent edges out",
        description=f"The number of edges that the node sent, {_DECAY}.",
        unit="edges",
        default_value=0.0,
    ),
    Feature(
        key="recent edges in",
        display_name="recent edges in",
        description=f"The number of edges that the node received, {_DECAY}.",
        unit="edges",
        default_value=0.0,
    ),
    Feature(
        key="net edges in this slice",
        display_name="net edges in this slice",
        description="The edges that the node received in this slice, minus those that it sent.",
        unit="edges",
        default_value=0.0,
    ),
    Feature(
        key="net recent edges in",
        display_name="net recent edges in",
        description=f"The edges that the node received minus those that it sent, {_DECAY}.",
        unit="edges",
        default_value=0.0,
    ),
    COUNTERPARTIES_OUT,
    COUNTERPARTIES_IN,
    COUNTERPARTIES_BOTH_WAYS,
    Feature(
        key="share of counterparties both ways",
        display_name="share of counterparties both ways",
        description="The fraction of the node's counterparties with edges in both directions.",
        default_value=math.nan,
    ),
    Feature(
        key="new counterparties this slice",
        display_name="new counterparties this slice",
        description=(
            "The number of counterparties in this slice that had no edge with the node in "
            "either direction."
        ),
        unit="nodes",
        default_value=0.0,
    ),
    Feature(
        key="self-loops",
        display_name="self-loops",
        description="The number of edges from the node to itself.",
        unit="edges",
        default_value=0.0,
    ),
    Feature(
        key="slices with edges",
        display_name="slices with edges",
        description="The number of slices in which the node sent or received an edge.",
        unit="slices",
        default_value=0.0,
    ),
    Feature(
        key="days since first seen",
        display_name="days since first seen",
        description="The time from the node's first edge or node event to the end of this slice.",
        unit="days",
        default_value=math.nan,
    ),
    Feature(
        key="days since last edge out",
        display_name="days since last edge out",
        description="The time from the last edge that the node sent to the end of this slice.",
        unit="days",
        default_value=math.nan,
    ),
    Feature(
        key="days since last edge in",
        display_name="days since last edge in",
        description="The time from the last edge that the node received to the end of this slice.",
        unit="days",
        default_value=math.nan,
    ),
    Feature(
        key="days since activity before this slice",
        display_name="days since activity before this slice",
        description=(
            "The time from the node's last edge or node event in an earlier slice to the "
            "end of this slice."
        ),
        unit="days",
        default_value=math.nan,
    ),
)

PATH_FEATURES = (
    Feature(
        key="chain upstream this slice",
        display_name="chain upstream this slice",
        description=(
            "The length of the longest path of this slice's edges that ends at the node, "
            "not followed through cycles."
        ),
        unit="edges",
        default_value=0.0,
    ),
    Feature(
        key="chain downstream this slice",
        display_name="chain downstream this slice",
        description=(
            "The length of the longest path of this slice's edges that starts at the node, "
            "not followed through cycles."
        ),
        unit="edges",
        default_value=0.0,
    ),
    Feature(
        key="funnel upstream this slice",
        display_name="funnel upstream this slice",
        description=(
            "A damped count of the nodes upstream in this slice, in which each node "
            "divides its contribution among its outgoing edges."
        ),
        unit="nodes",
        default_value=0.0,
    ),
    Feature(
        key="funnel downstream this slice",
        display_name="funnel downstream this slice",
        description=(
            "A damped count of the nodes downstream in this slice, in which each node "
            "divides its contribution among its incoming edges."
        ),
        unit="nodes",
        default_value=0.0,
    ),
    Feature(
        key="fan-out upstream this slice",
        display_name="fan-out upstream this slice",
        description=(
            "The mean, over the node's incoming edges in this slice, of the sender's log2 "
            "out-degree plus half of the sender's value of this feature."
        ),
        default_value=0.0,
    ),
    Feature(
        key="fan-in downstream this slice",
        display_name="fan-in downstream this slice",
        description=(
            "The mean, over the node's outgoing edges in this slice, of the receiver's "
            "log2 in-degree plus half of the receiver's value of this feature."
        ),
        default_value=0.0,
    ),
)

LABEL_FEATURES = (
    LAST_LABEL_ANOMALOUS,
    LAST_LABEL_NORMAL,
    Feature(
        key="anomalous labels",
        display_name="anomalous labels",
        description="The number of the node's effective labels that are anomalous.",
        unit="labels",
        default_value=0.0,
    ),
    Feature(
        key="normal labels",
        display_name="normal labels",
        description="The number of the node's effective labels that are normal.",
        unit="labels",
        default_value=0.0,
    ),
    Feature(
        key="recent anomalous labels",
        display_name="recent anomalous labels",
        description=(
            f"The number of the node's effective anomalous labels, {_DECAY} from when it "
            "became known."
        ),
        unit="labels",
        default_value=0.0,
    ),
    Feature(
        key="recent normal labels",
        display_name="recent normal labels",
        description=(
            f"The number of the node's effective normal labels, {_DECAY} from when it became known."
        ),
        unit="labels",
        default_value=0.0,
    ),
    Feature(
        key="share of labels anomalous",
        display_name="share of labels anomalous",
        description="The fraction of the node's effective labels that are anomalous.",
        default_value=math.nan,
    ),
    Feature(
        key="days since anomalous label",
        display_name="days since anomalous label",
        description=(
            "The time from the timestamp of the node's last anomalous label to the end of "
            "this slice."
        ),
        unit="days",
        default_value=math.nan,
    ),
    Feature(
        key="days since normal label",
        display_name="days since normal label",
        description=(
            "The time from the timestamp of the node's last normal label to the end of this slice."
        ),
        unit="days",
        default_value=math.nan,
    ),
)

BUILT_IN_FEATURES = (*STRUCTURE_FEATURES, *PATH_FEATURES, *LABEL_FEATURES)
