from datetime import UTC, date, datetime

import pandas as pd
import pytest

import egowatch
from tests.streams import replay_frames


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory):
    edges = pd.DataFrame(
        {"src": list("aab"), "dst": list("bbc"), "ts": [1, 2, 200_000], "amount": [5.0, None, 7.0]}
    )
    nodes = pd.DataFrame({"id": ["b", "z"], "ts": 0, "age": [40, 7], "tier": ["gold", None]})
    labels = pd.DataFrame({"id": ["b"], "ts": [2], "label": [1]})
    return egowatch.Snapshots(replay_frames(tmp_path_factory.mktemp("view"), edges, labels, nodes))


def test_keys_are_the_starts_of_non_empty_slices(snapshots):
    assert list(snapshots) == [datetime(1970, 1, day, tzinfo=UTC) for day in (1, 3)]
    assert "1970-01-02" not in snapshots
    assert snapshots[date(1970, 1, 3)].to_pyg().y.tolist() == [-1, -1]


def test_to_networkx_keeps_edge_and_node_attributes(snapshots):
    graph = snapshots["1970-01-01T12:00"].to_networkx()
    assert [edge.get("amount") for *_, edge in graph.edges(data=True)] == [5.0, None]
    assert graph.nodes["b"].items() >= {"age": 40, "tier": "gold", "label": 1}.items()
    assert set(graph) == set("abz")


def test_to_pyg_has_edges_features_and_labels(snapshots):
    data = snapshots["1970-01-01"].to_pyg()
    a, b = data.ids.index("a"), data.ids.index("b")
    assert data.validate()
    assert data.edge_index.tolist() == [[a, a], [b, b]]
    assert (data.x[b].item(), data.y[b].item(), data.y[a].item()) == (40, 1, -1)
    assert data.x[a].isnan().all()
