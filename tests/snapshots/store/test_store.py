import resource
import signal

import duckdb
import numpy as np
import pytest

from egowatch.errors import CorruptFileError, EgowatchError, FencedError, UnavailableError
from egowatch.snapshots.slices import set_slice_numbers
from egowatch.snapshots.store import Store
from tests.streams import build_edge_events, create_store


@pytest.fixture
def empty_store(tmp_path):
    with create_store(tmp_path)[0] as store:
        yield store


def stage_edges(store, *slices):
    """Stage a file with one edge in each of `slices`."""
    edges = build_edge_events(*((f"a{index}", "b", day) for index, day in enumerate(slices))).edges
    return store.files.stage_table("edges", set_slice_numbers(edges, np.array(slices)))


def commit_edges(store, *slices):
    file = stage_edges(store, *slices)
    with store.commit() as commit:
        commit.add_files([file])
    return file


def test_slice_range_is_read_and_duckdb_reads_the_same_files(empty_store, tmp_path):
    commit_edges(empty_store, -3, 1, 2)
    commit_edges(empty_store, 5, 9)
    files = empty_store.files
    assert files.read_slices("edges", 2, 5)["slice"].to_pylist() == [2, 5]
    assert len(files.read_slices("edges", 3, 4)) == len(files.read_slices("nodes")) == 0
    pattern = str(tmp_path / "snapshots/edges/*.parquet")
    assert duckdb.execute("select sum(slice) from read_parquet(?)", [pattern]).fetchone() == (14,)


def test_failed_commit_is_rolled_back_and_its_files_are_deleted_as_orphans(empty_store, tmp_path):
    commit_edges(empty_store, 1)
    file = stage_edges(empty_store, 2)
    stage_edges(empty_store, 3)
    with pytest.raises(RuntimeError), empty_store.commit() as commit:
        commit.add_files([file])
        commit.set_metadata("progress", 2)
        raise RuntimeError
    assert empty_store.get_metadata("progress") is None
    empty_store.acquire_exclusive_lease()
    assert len(list(tmp_path.rglob("*.parquet"))) == 1
    assert len(empty_store.files.read_slices("edges")) == 1


def test_scan_yields_each_row_once_when_its_unread_files_are_merged(empty_store):
    files = [commit_edges(empty_store, day) for day in (1, 2, 3)]
    scan = empty_store.files.scan_slices("edges")
    first_table = next(scan)
    merged_file = empty_store.files.stage_table("edges", empty_store.files.read_slices("edges"))
    with empty_store.commit() as commit:
        commit.remove_files(files)
        commit.add_files([merged_file])
    slices = [number for table in (first_table, *scan) for number in table["slice"].to_pylist()]
    assert slices == [1, 2, 3]


def test_second_exclusive_writer_is_rejected(empty_store, tmp_path):
    empty_store.acquire_exclusive_lease()
    with Store(tmp_path) as store, pytest.raises(EgowatchError, match="another egowatch process"):
        store.acquire_exclusive_lease()


def test_commit_with_a_stale_lease_is_fenced(empty_store):
    stale_lease, current_lease = (empty_store.acquire_lease("partition 0") for _ in range(2))
    with pytest.raises(FencedError, match="partition 0"), empty_store.commit(stale_lease) as commit:
        commit.set_metadata("writer", "stale")
    with empty_store.commit(current_lease) as commit:
        assert commit.get_metadata("writer") is None


@pytest.mark.parametrize(
    "corrupt_bytes",
    [lambda content: content[:-20], lambda content: content[:30] + b"xxxx" + content[34:]],
    ids=["truncated", "overwritten"],
)
def test_corrupt_file_is_named_and_other_files_stay_readable(empty_store, tmp_path, corrupt_bytes):
    commit_edges(empty_store, 1)
    path = tmp_path / commit_edges(empty_store, *[2] * 50).path
    path.write_bytes(corrupt_bytes(path.read_bytes()))
    with Store(tmp_path) as reopened_store:
        with pytest.raises(CorruptFileError, match=f"{path.name}.* is damaged"):
            reopened_store.files.read_slices("edges")
        assert len(reopened_store.files.read_slices("edges", last=1)) == 1


def test_full_disk_raises_unavailable_error_and_loses_no_data(empty_store, tmp_path):
    commit_edges(empty_store, 1)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, previous_limits[1]))
    try:
        with pytest.raises(UnavailableError, match="the store failed on snapshots/edges"):
            commit_edges(empty_store, *range(2, 2000))
        with pytest.raises(UnavailableError, match="the catalogue"), empty_store.commit() as commit:
            commit.set_metadata("large", "x" * 100_000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)
        signal.signal(signal.SIGXFSZ, previous_handler)
    commit_edges(empty_store, 2)
    assert empty_store.files.read_slices("edges")["slice"].to_pylist() == [1, 2]
    assert not list((tmp_path / ".staging").iterdir())
