import shutil

import pyarrow.compute as pc
import pytest

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.stream.ingest.sources import open_source


def test_real_time_step_matches_its_converted_stream(read_events, data_directory):
    events = read_events(data_directory / "elliptic" / "step30")
    assert (len(events.nodes), len(events.rejects)) == (2_483, 0)
    assert sum(name.startswith("num_") for name in events.nodes.column_names) == 165
    assert events.nodes["num_features.0"][0].as_py() == -0.16576979
    assert pc.sum(events.labels["label"]).as_py() == 83
    stream_events = read_events(data_directory / "streams" / "elliptic_shape")
    for table, keys in (("edges", ["src", "dst"]), ("labels", ["id"])):
        order = [(key, "ascending") for key in keys]
        step_rows = stream_events[table].filter(
            pc.equal(stream_events[table]["ts"], events.nodes["ts"][0])
        )
        assert events[table].sort_by(order) == step_rows.sort_by(order)


def test_kaggle_and_pyg_layouts_give_the_same_events(read_events, elliptic_directory, tmp_path):
    expected = read_events(elliptic_directory)
    assert (len(expected.nodes), len(expected.edges), len(expected.rejects)) == (200, 230, 0)
    assert open_source(elliptic_directory, ReadSettings()).default_options == {"slice": "14d"}
    assert read_events(elliptic_directory.parent) == expected
    assert (
        read_events(shutil.make_archive(tmp_path / "archive", "zip", elliptic_directory.parent))
        == expected
    )


def test_invalid_class_rows_are_rejected_and_a_missing_file_is_an_error(
    read_events, elliptic_directory, tmp_path
):
    shutil.copytree(elliptic_directory, tmp_path, dirs_exist_ok=True)
    with (tmp_path / "elliptic_txs_classes.csv").open("a") as file:
        file.write("1,1\n2,3\n")
    assert read_events(tmp_path).rejects["record"].to_pylist() == ["2,3", "1,1"]
    (tmp_path / "elliptic_txs_edgelist.csv").unlink()
    with pytest.raises(EgowatchError, match="lacks elliptic_txs_edgelist"):
        read_events(tmp_path)
