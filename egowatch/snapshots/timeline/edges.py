"""The log of edges, which is read again when they expire."""

from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.kernels.arrays import Array, GrowableArray

# The effect of an edge's arrival or expiry on the link from its `src` to its `dst`:
# - PARALLEL: none, because a parallel edge exists or the edge is a self-loop.
# - ONE_WAY: it creates or removes the link, and there is no reverse link.
# - MUTUAL: it creates or removes the link, and there is a reverse link.
PARALLEL, ONE_WAY, MUTUAL = range(3)

EDGE = np.dtype(
    [
        ("slice", "i8"),
        ("ts", "i8"),
        ("src", "i4"),
        ("dst", "i4"),
        ("arrival_effect", "i1"),
        ("expiry_effect", "i1"),
    ],
    align=True,
)


class EdgeLog:
    """A queue of edges. Without retention it contains edges only while an append applies them."""

    def __init__(self) -> None:
        self.edges = GrowableArray(EDGE)
        self.expired_count = 0

    def append_edges(
        self, src: Array, dst: Array, slices: Array, times: Array
    ) -> NDArray[np.int64]:
        """Append the edges and return their row indices."""
        first_row = self.edges.size
        self.edges.grow_by(len(src))
        edges = self.edges.used[first_row:]
        edges["src"], edges["dst"], edges["slice"], edges["ts"] = src, dst, slices, times
        return np.arange(first_row, self.edges.size)

    def expire_edges(self, last_slice: int) -> NDArray[np.int64]:
        """Expire the edges of slices up to `last_slice`. Return the newly expired row indices."""
        first_row = self.expired_count
        self.expired_count = count_rows_through(self.edges.used, last_slice)
        return np.arange(first_row, self.expired_count)

    def drop_edges(self, count: int, node_index_map: Array | None = None) -> None:
        """Drop the oldest `count` edges, and renumber the other edges' nodes if a map is passed."""
        self.edges.drop_first(count)
        if node_index_map is not None:
            edges = self.edges.used
            edges["src"], edges["dst"] = node_index_map[edges["src"]], node_index_map[edges["dst"]]
        self.expired_count = 0


def count_rows_through(records: Array, last_slice: int) -> int:
    """Count the `records`, which are sorted by slice, in slices up to `last_slice` inclusive."""
    # np.searchsorted would first copy the strided column.
    return bisect_right(records["slice"], last_slice)
