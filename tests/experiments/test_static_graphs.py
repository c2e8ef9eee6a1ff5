import numpy as np
import pytest
import scipy.io
import scipy.sparse

from benchmarks.synthetic_datasets import write_dgraph
from egowatch.errors import EgowatchError
from egowatch.experiments.static_graphs import find_graph_dataset, load_graph
from tests.experiments.edge_sets import to_edge_set


def load_from_path(path):
    return load_graph(find_graph_dataset(str(path))[0])


def test_npz_and_matlab_files_load_as_the_same_graph(static_graph, tmp_path):
    x, edge_index, y = static_graph.x, static_graph.edge_index, static_graph.y
    adjacency = scipy.sparse.csc_array((np.ones(edge_index.shape[1]), edge_index), (1100, 1100))
    np.savez(tmp_path / "a.npz", **vars(static_graph))
    np.savez(tmp_path / "b.npz", X=x, edge_index=edge_index.T, y=y.astype(np.uint8))
    sparse_x = scipy.sparse.csr_array(x)
    scipy.io.savemat(
        tmp_path / "t_finance.mat", {"Network": adjacency, "Attributes": sparse_x, "Label": y}
    )
    scipy.io.savemat(tmp_path / "c.mat", {"A": adjacency.toarray(), "X": x, "gnd": y[:, None]})
    for path in tmp_path.iterdir():
        graph = load_from_path(path)
        assert np.array_equal(graph.x, x) and np.array_equal(graph.y, y)
        assert to_edge_set(graph.edge_index) == to_edge_set(edge_index)
    assert find_graph_dataset(str(tmp_path / "t_finance.mat"))[1] == "T-Finance"


@pytest.mark.parametrize(
    "overrides, expected_message",
    [
        ({"y": np.zeros(1100)}, "0 nodes labelled 1"),
        ({"y": np.zeros(3)}, "3 labels"),
        ({"edge_index": np.array([[0], [1100]])}, "not pairs of nodes"),
        ({"x": np.array([{}])}, "cannot read"),
        ({"y": None}, "no array named y or label"),
    ],
)
def test_invalid_array_is_rejected(static_graph, tmp_path, overrides, expected_message):
    arrays = vars(static_graph) | overrides
    arrays = {name: array for name, array in arrays.items() if array is not None}
    np.savez(tmp_path / "graph.npz", **arrays)
    with pytest.raises(EgowatchError, match=expected_message):
        load_from_path(tmp_path / "graph.npz")


@pytest.mark.parametrize("content", [b"", b"not a MATLAB file" * 20])
def test_corrupt_file_is_rejected(tmp_path, content):
    (tmp_path / "graph.mat").write_bytes(content)
    with pytest.raises(EgowatchError, match="cannot read"):
        load_from_path(tmp_path / "graph.mat")


def test_missing_attribute_in_a_node_event_keeps_the_previous_value(tmp_path):
    node_numbers = range(10, 24)
    lines_by_table = {
        "edges": ["src,dst,ts", *(f"n{number},n10,1" for number in node_numbers)],
        "nodes": ["id,ts,age,limit", *(f"n{number},1,30,5" for number in node_numbers), "n10,2,,9"],
        "labels": ["id,ts,label", *(f"n{number},1,{number % 2}" for number in node_numbers)],
    }
    for name, lines in lines_by_table.items():
        (tmp_path / f"{name}.csv").write_text("\n".join(lines))
    assert load_from_path(tmp_path).x[:2].tolist() == [[30, 9], [30, 5]]


def test_dgraph_background_nodes_are_unlabelled(tmp_path):
    write_dgraph(tmp_path / "dgraphfin.npz", node_count=5000)
    graph, arrays = load_from_path(tmp_path / "dgraphfin.npz"), np.load(tmp_path / "dgraphfin.npz")
    endpoint_labels = arrays["y"][np.unique(arrays["edge_index"])]
    expected_counts = [(endpoint_labels > 1).sum(), *np.bincount(endpoint_labels)[:2]]
    assert np.bincount(graph.y + 1).tolist() == expected_counts
    assert graph.x.shape[1] == 17 and np.isnan(graph.x).any()


def test_elliptic_has_its_published_counts(data_directory):
    graph = load_from_path(data_directory / "elliptic" / "step30")
    assert graph.x.shape == (2483, 165) and (graph.y == 1).sum() == 83
    assert find_graph_dataset(str(data_directory / "elliptic" / "step30"))[1] == "Elliptic"
