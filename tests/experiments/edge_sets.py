"""Converts edge arrays to sets, for comparisons that ignore their order."""


def to_edge_set(edge_index):
    return set(map(tuple, edge_index.T.tolist()))
