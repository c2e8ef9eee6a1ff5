"""The temporal graph: an append-only history that can be queried as of the end of any slice.

`snapshots.timeline` gives a node one version for each slice in which its state changed. `adjacency`
stores each version's neighbours, from which `extraction` builds ego-graphs, and
`snapshots.features` computes the features of their members. `storage` holds and updates all of
these, and `checkpoint` serialises them.
"""

from egowatch.snapshots.graph.temporal import ActiveNodes, TemporalGraph
from egowatch.snapshots.timeline.versions import NEVER

__all__ = ["NEVER", "ActiveNodes", "TemporalGraph"]
