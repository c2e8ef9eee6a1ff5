import pytest

import egowatch
from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from tests.streams import generate_transfers, read_scores, replay_frames, write_stream

EDGES = generate_transfers(day_count=1)[0].head(5)


def test_finished_run_is_replaced_only_with_overwrite_and_user_files_remain(tmp_path):
    edges = generate_transfers(day_count=1)[0].head(50)
    run = replay_frames(tmp_path, edges)
    (run / "notes.txt").write_text("user data")
    with pytest.raises(EgowatchError, match="contains a finished run: add --overwrite"):
        replay_frames(tmp_path, edges.head(5))
    replay_frames(tmp_path, edges.head(1), overwrite=True)
    assert len(read_scores(run)) == 2
    assert (run / "notes.txt").read_text() == "user data"


@pytest.mark.parametrize("file_name", ["store.json", "catalogue.sqlite"])
def test_corrupt_run_is_reported_and_can_be_overwritten(tmp_path, file_name):
    run = replay_frames(tmp_path, EDGES)
    scores = read_scores(run)
    (run / file_name).write_bytes(b"\xff" * 100)
    with pytest.raises(EgowatchError, match="catalogue"):
        replay_frames(tmp_path, EDGES)
    assert read_scores(replay_frames(tmp_path, EDGES, overwrite=True)).equals(scores)


def test_run_with_an_exclusive_writer_is_not_overwritten(tmp_path):
    with Store(replay_frames(tmp_path, EDGES)) as store:
        store.acquire_exclusive_lease()
        with pytest.raises(EgowatchError, match="another egowatch process"):
            replay_frames(tmp_path, EDGES, overwrite=True)
        assert len(store.files.read_slices("edges")) == len(EDGES)


def test_out_may_be_the_source_directory_but_never_replaces_a_source_file(tmp_path):
    source = write_stream(tmp_path / "stream", EDGES)
    for overwrite in (False, True):
        assert egowatch.replay(source, source, overwrite=overwrite)["counts"]["edges"] == len(EDGES)
    with pytest.raises(EgowatchError, match="it is a file"):
        egowatch.replay(source, source / "edges.parquet", overwrite=True)
    with pytest.raises(EgowatchError, match="Not a directory"):
        egowatch.replay(source, source / "edges.parquet/run")
    snapshot_path = next((source / "snapshots/edges").iterdir())
    with pytest.raises(EgowatchError, match="would replace"):
        egowatch.replay(snapshot_path, source, overwrite=True)
