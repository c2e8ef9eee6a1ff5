"""Groups connected alerts into cases.

An alert joins the recent alerts on its own entity and on its latest counterparties. Alerts that are
raised together, on the nodes of a slice or on events of one time, also join through a counterparty
that both had then. No alerts join through a hub, and a published alert never changes its case.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.features import built_in, entities
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.ragged import compute_offsets
from egowatch.stream.alerting.recent import RecentAlerts

MAX_COUNTERPARTIES = 40
"""A node with more counterparties and linked entities is a hub."""

_COUNTERPARTY_KEYS = (
    built_in.COUNTERPARTIES_OUT.key,
    built_in.COUNTERPARTIES_IN.key,
    built_in.COUNTERPARTIES_BOTH_WAYS.key,
)
_LINK_KEYS = (entities.LINKED_ENTITIES.key, entities.LINKING_ENTITIES.key)
_SLICE_DEGREE_KEYS = (
    built_in.EDGES_OUT_THIS_SLICE.key,
    built_in.EDGES_IN_THIS_SLICE.key,
    entities.LINKS_OUT_THIS_SLICE.key,
    entities.LINKS_IN_THIS_SLICE.key,
)
FEATURE_KEYS = _COUNTERPARTY_KEYS + _LINK_KEYS + _SLICE_DEGREE_KEYS
_MAX_EARLIER_COUNTERPARTIES = 2


class CaseLinks(NamedTuple):
    """The nodes through which alerts can join. An alert's first link is to its own entity."""

    alert: NDArray[np.int64]
    node_id: NDArray[np.object_]
    is_in_slice: NDArray[np.bool_]

    @classmethod
    def concat(cls, parts: Iterable["CaseLinks"]) -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


def find_hubs(graphs: EgoGraphs) -> NDArray[np.bool_]:
    """Return whether each member is a hub."""
    outgoing, incoming, mutual = _get_columns(graphs, _COUNTERPARTY_KEYS)
    neighbour_counts = outgoing + incoming - mutual + np.add(*_get_columns(graphs, _LINK_KEYS))
    return np.asarray(neighbour_counts > MAX_COUNTERPARTIES)[graphs.row_index]


def build_case_links(
    graphs: EgoGraphs, ids: IdIndex, alert_indices: NDArray[np.int64], *, is_earlier: bool = False
) -> CaseLinks:
    """With `is_earlier`, `graphs` are as of the slice before that of their alerts.

    Relies on an ego-graph listing the centre's counterparties first, most recent first.
    """
    is_hub, centres = find_hubs(graphs), graphs.member_ptr[:-1]
    graph_index = np.repeat(np.arange(len(graphs)), np.diff(graphs.member_ptr))
    position = np.arange(len(graph_index)) - centres[graph_index]
    degrees = np.sum(_get_columns(graphs, _SLICE_DEGREE_KEYS), axis=0) * (not is_earlier)
    centre_degree = degrees[graphs.row_index[centres]][graph_index]
    is_recent = (graphs.hop == 1) & (position <= centre_degree + _MAX_EARLIER_COUNTERPARTIES)
    members = np.flatnonzero(is_recent & ~is_hub & ~is_hub[centres][graph_index] | (position == 0))
    return CaseLinks(
        alert_indices[graph_index[members]],
        np.asarray(ids.get_ids(graphs.node_index[graphs.row_index[members]])),
        (position <= centre_degree)[members],
    )


def _get_columns(graphs: EgoGraphs, keys: tuple[str, ...]) -> list[Array]:
    return [graphs.features[:, graphs.feature_keys.index(key)] for key in keys]


def assign_cases(
    alert_ids: list[str], alerts: Array, links: CaseLinks, recent: RecentAlerts, window_slices: int
) -> pa.Array:
    """Return each alert's case id, which is the id of the case's first alert.

    `alerts` has the fields `tick` and `slice`, which ascend.
    """
    order = np.argsort(links.alert, kind="stable")
    nodes = pa.array(links.node_id[order], pa.string()).dictionary_encode()
    last_slices, stored_ids = recent.get_last_cases(nodes.dictionary)
    # A case index refers to each node's last case, followed by a new case for each alert.
    case_ids = np.concatenate([stored_ids, np.array(alert_ids, stored_ids.dtype)])
    states = _NodeStates(last_slices, np.arange(len(stored_ids)), np.full(len(stored_ids), -1))
    link_ptr = compute_offsets(np.bincount(links.alert, minlength=len(alerts)))
    parents, cases = np.arange(len(alerts)), np.full(len(alerts), -1)
    link_nodes, is_in_slice = np.asarray(nodes.indices), links.is_in_slice[order]
    _group_alerts(alerts, link_ptr, link_nodes, is_in_slice, window_slices, states, parents, cases)
    return pa.array(case_ids[cases]).cast(pa.string())


class _NodeStates(NamedTuple):
    last_alert_slice: Array
    case_index: Array
    first_linked_alert: Array  # of the current tick; a smaller index is from an earlier tick


@kernel
def _group_alerts(
    alerts: Array,
    link_ptr: Array,
    link_nodes: Array,
    is_in_slice: Array,
    window_slices: int,
    states: _NodeStates,
    parents: Array,
    cases: Array,
) -> None:
    """Union-find over the alerts of each tick in turn. Writes each alert's case index."""
    start = 0
    while start < len(alerts):
        stop = start
        while stop < len(alerts) and alerts[stop].tick == alerts[start].tick:
            stop += 1
        for alert in range(start, stop):
            _link_alert(alert, link_nodes[link_ptr[alert]], start, states, parents)
        for alert in range(start, stop):
            for link in range(link_ptr[alert] + 1, link_ptr[alert + 1]):
                node = link_nodes[link]
                other = states.first_linked_alert[node]
                if is_in_slice[link] or (other >= start and link_nodes[link_ptr[other]] == node):
                    _link_alert(alert, node, start, states, parents)
        # A group takes the first recent case of any of its nodes, or else starts a new case.
        for alert in range(start, stop):
            root = _find_root(parents, alert)
            for link in range(link_ptr[alert], link_ptr[alert + 1]):
                node = link_nodes[link]
                if (
                    cases[root] < 0
                    and states.last_alert_slice[node] >= alerts[start].slice - window_slices
                ):
                    cases[root] = states.case_index[node]
        for alert in range(start, stop):
            root, entity = _find_root(parents, alert), link_nodes[link_ptr[alert]]
            if cases[root] < 0:
                cases[root] = len(states.case_index) + root
            cases[alert] = states.case_index[entity] = cases[root]
            states.last_alert_slice[entity] = alerts[start].slice
        start = stop


@inline_kernel
def _link_alert(alert: int, node: int, start: int, states: _NodeStates, parents: Array) -> None:
    """Union `alert` with the first alert from index `start` on that is linked to `node`."""
    if states.first_linked_alert[node] >= start:
        root = _find_root(parents, alert)
        other_root = _find_root(parents, states.first_linked_alert[node])
        parents[max(root, other_root)] = min(root, other_root)
    else:
        states.first_linked_alert[node] = alert


@inline_kernel
def _find_root(parents: Array, alert: int) -> int:
    while parents[alert] != alert:
        parents[alert] = parents[parents[alert]]
        alert = parents[alert]
    return alert
