import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from typer.testing import CliRunner

from egowatch.cli.app import app
from egowatch.snapshots import graph_loader
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import DIRECTORY_BY_KIND
from egowatch.stream.slicing import span_planning
from tests.streams import (
    DAY_SECONDS,
    generate_transfers,
    read_event_scores,
    read_exported_alerts,
    read_scores,
    replay_frames,
)


def run_forget_command(run, entity, **invoke_options):
    return CliRunner().invoke(app, ["forget", entity, "--store", str(run)], **invoke_options)


def read_edge_scores(run):
    return read_event_scores(run).dropna(subset="src")[["src", "dst", "ts", "score"]]


def find_files_containing(run, entity):
    """Search the bytes of every file, and the decoded rows of tables, which may be compressed."""
    paths = [
        path for path in run.rglob("*") if path.is_file() and entity.encode() in path.read_bytes()
    ]
    with Store(run) as store:
        files = [file for kind in DIRECTORY_BY_KIND for file in store.files.list_files(kind)]
        return paths + [
            run / file.path
            for file in files
            if file.row_count and entity in repr(store.files.read_file(file).to_pylist())
        ]


@pytest.mark.parametrize("options", [{}, {"retention": "3d", "disk_retention": "5d"}])
def test_entity_is_erased_from_every_file_and_other_scores_remain(tmp_path, monkeypatch, options):
    monkeypatch.setattr(graph_loader, "_MIN_CHECKPOINT_EVENTS", 100)
    monkeypatch.setattr(span_planning, "MAX_SPAN_EVENTS", 300)
    entity = "the-one-to-forget"
    edges, labels = generate_transfers(day_count=16)
    edges.loc[::23, "src"] = entity
    edges.loc[::92, "amount"] = 1e6
    edges["memo"] = [entity if index % 40 == 1 else f"memo {index}" for index in range(len(edges))]
    edges.loc[len(edges)] = [entity, None, 5, 1.0, ""]  # rejected, since it has no `dst`
    labels.loc[len(labels)] = [entity, 15 * DAY_SECONDS, 1]
    nodes = pd.DataFrame({"id": [entity], "ts": [0], "age": [41]})
    run = replay_frames(tmp_path, edges, labels, nodes, segment="8d", **options)
    assert entity in {alert["entity"] for alert in read_exported_alerts(run)}
    node_scores, edge_scores = read_scores(run), read_edge_scores(run)

    output = run_forget_command(run, entity, catch_exceptions=False).output
    assert "Kafka topics" in output and "trained weights" in output
    assert find_files_containing(run, entity) == []
    expected_node_scores = node_scores[node_scores.id != entity].reset_index(drop=True)
    assert read_scores(run).equals(expected_node_scores)
    expected_edge_scores = edge_scores[edge_scores.src != entity].reset_index(drop=True)
    assert read_edge_scores(run).equals(expected_edge_scores)
    with Store(run) as store:
        loader = graph_loader.GraphLoader(store, store.get_settings().pipeline)
        assert not len(loader.extract_as_of(pa.array([entity]), np.array([15]), ()).request_indices)


def test_id_is_matched_exactly_and_empty_id_is_rejected(tmp_path):
    edges = pd.DataFrame({"src": ["7", "007", "70", "x"], "dst": ["a", "b", "c", None], "ts": 1})
    run = replay_frames(tmp_path, edges)
    assert "is empty" in str(run_forget_command(run, "").exception)
    run_forget_command(run, "007")
    assert read_scores(run).id.tolist() == ["7", "70", "a", "b", "c"]
    assert len((run / "rejects.jsonl").read_text().splitlines()) == 1
