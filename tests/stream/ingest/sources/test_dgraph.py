import numpy as np
import pytest

from benchmarks.synthetic_datasets import write_dgraph
from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.stream.ingest.sources import files, open_source

DGRAPH_ARRAYS = {
    "x": np.array([[0.5, -1], [1, 2], [3, 4], [5, 6], [7, 8]]),
    "y": np.array([1, 0, 2, 3, 0]),
    "edge_index": np.array([[0, 1], [2, 0], [3, 1], [3, 9]]),
    "edge_type": np.array([1, 11, 2, 2]),
    "edge_timestamp": np.array([9, 4, 12, 1]),
}


@pytest.mark.parametrize("order", "CF")
def test_node_time_is_that_of_its_first_edge(read_events, tmp_path, monkeypatch, order):
    monkeypatch.setattr(files, "BATCH_ROWS", 3)
    arrays = {name: np.asarray(values, order=order) for name, values in DGRAPH_ARRAYS.items()}
    np.savez_compressed(tmp_path / "dgraphfin.npz", **arrays)
    events = read_events(tmp_path)
    assert events.edges.select(["src", "dst", "kind"]).to_pydict() == {
        "src": ["0", "2", "3"],
        "dst": ["1", "0", "1"],
        "kind": ["1", "11", "2"],
    }
    assert [ts.day - 1 for ts in events.nodes["ts"].to_pylist()] == [4, 9, 4, 12]
    assert events.nodes["num_features.1"].to_pylist() == [None, 2, 4, 6]
    assert events.labels.select(["id", "label"]).to_pydict() == {"id": ["0", "1"], "label": [1, 0]}
    assert events.labels["ts"] == events.nodes["ts"][:2]
    assert [origin[-6:] for origin in events.rejects["origin"].to_pylist()] == ["edge 3", "node 4"]


def test_zip_and_npz_files_give_the_same_events(read_events, tmp_path):
    events = read_events(write_dgraph(tmp_path / "DGraphFin.zip", node_count=301))
    assert (len(events.nodes), len(events.edges), len(events.rejects)) == (301, 350, 0)
    assert read_events(write_dgraph(tmp_path / "dgraphfin.npz", node_count=301)) == events
    assert open_source(tmp_path, ReadSettings()).paths == [tmp_path / "dgraphfin.npz"]


@pytest.mark.parametrize(
    "overrides",
    [{"y": np.array([{}] * 5)}, {"edge_index": DGRAPH_ARRAYS["edge_index"].T}, {"x": None}],
)
def test_npz_file_in_another_format_is_an_error(read_events, tmp_path, overrides):
    arrays = {
        name: values for name, values in (DGRAPH_ARRAYS | overrides).items() if values is not None
    }
    np.savez(tmp_path / "other.npz", **arrays)
    with pytest.raises(EgowatchError, match="DGraph's"):
        read_events(tmp_path / "other.npz")
