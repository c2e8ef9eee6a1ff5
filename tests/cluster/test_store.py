"""The store on PostgreSQL and S3, with concurrent writers."""

import math
import re
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pyarrow as pa
import pytest
import sqlalchemy as sa

from egowatch.errors import EgowatchError, FencedError, UnavailableError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.catalogue import postgres
from egowatch.snapshots.store.data_files import SCHEMAS
from tests.cluster.clusters import CLUSTER_MARKS
from tests.live import wait_until

pytestmark = CLUSTER_MARKS


@pytest.fixture
def remote_addresses(object_store, postgres_server):
    """The `location` and `catalogue` arguments of a new store on S3 and PostgreSQL."""
    return object_store.build_store_url(), postgres_server.create_catalogue()


@pytest.fixture(params=["PostgreSQL and S3", "SQLite"])
def store_addresses(request, tmp_path):
    return (tmp_path,) if request.param == "SQLite" else request.getfixturevalue("remote_addresses")


def commit_increment(store):
    with store.commit() as commit:
        commit.increment_counters(writes=1)


def try_shared_lease(store):
    with suppress(EgowatchError):
        store.acquire_shared_lease()
        return True


def stage_edge(store, slice_number):
    row = {"src": "a", "dst": "b", "ts": 0, "slice": slice_number}
    return store.files.stage_table("edges", pa.Table.from_pylist([row], SCHEMAS["edges"]))


def test_concurrent_workers_create_one_store_without_fencing_each_other(store_addresses):
    barrier = threading.Barrier(6)

    def run_worker(_):
        barrier.wait()
        with Store(*store_addresses, create=True) as store:
            store.acquire_shared_lease()
            barrier.wait(60)
            commit_increment(store)
            return store.id

    with ThreadPoolExecutor(barrier.parties) as pool:
        assert len(set(pool.map(run_worker, range(barrier.parties)))) == 1


def test_exclusive_writer_fences_workers_and_rejects_new_ones_until_closed(store_addresses):
    with Store(*store_addresses, create=True) as old_worker, Store(*store_addresses) as new_worker:
        old_worker.acquire_shared_lease()
        with Store(*store_addresses) as exclusive_writer:
            exclusive_writer.acquire_exclusive_lease()
            with pytest.raises(EgowatchError, match="another egowatch process"):
                new_worker.acquire_shared_lease()
            commit_increment(exclusive_writer)
        # PostgreSQL releases the locks of a closed connection asynchronously.
        wait_until(lambda: try_shared_lease(new_worker))
        commit_increment(new_worker)
        with pytest.raises(FencedError, match="taken over the store"):
            commit_increment(old_worker)


def test_worker_fences_an_exclusive_writer_whose_lock_was_lost_in_a_restart(
    remote_addresses, postgres_server
):
    with (
        Store(*remote_addresses, create=True) as exclusive_writer,
        Store(*remote_addresses) as worker,
    ):
        exclusive_writer.acquire_exclusive_lease()
        postgres_server.crash_server()
        postgres_server.start_server()
        commit_increment(exclusive_writer)
        worker.acquire_shared_lease()
        with pytest.raises(FencedError):
            commit_increment(exclusive_writer)


def test_mismatched_store_and_catalogue_are_rejected(
    remote_addresses, object_store, postgres_server
):
    location, catalogue = remote_addresses
    Store(location, catalogue, create=True).close()
    with pytest.raises(EgowatchError, match="belongs to another store"):
        Store(object_store.build_store_url(), catalogue, create=True)
    with pytest.raises(EgowatchError, match="not that of the store"):
        Store(location, postgres_server.create_catalogue(), create=True)
    with pytest.raises(EgowatchError, match="give its --catalogue"):
        Store(location)


def test_delete_orphan_files_keeps_committed_and_staged_files(remote_addresses):
    with Store(*remote_addresses, create=True) as store, Store(*remote_addresses) as other_store:
        committed_file = stage_edge(store, 1)
        with store.commit() as commit:
            commit.add_files([committed_file])
        with pytest.raises(RuntimeError), store.commit() as commit:
            commit.add_files([stage_edge(store, 2)])
            commit.add_files(
                [store.files.stage_binary("checkpoints", 2, lambda file: file.write(b"graph"))]
            )
            raise RuntimeError
        staged_file = stage_edge(store, 3)
        other_store.delete_orphan_files()
        assert store.storage.list_directory("snapshots/edges") == [committed_file.path]
        assert store.storage.list_directory("checkpoints") == []
        with store.commit() as commit:
            commit.add_files([staged_file])
        assert other_store.files.read_slices("edges")["slice"].to_pylist() == [1, 3]


def test_writer_stalled_within_a_statement_batch_loses_the_write_lock(
    remote_addresses, monkeypatch
):
    """idle_in_transaction_session_timeout does not apply within a batch, so it is disabled here."""
    with Store(*remote_addresses, create=True) as stalled_store, Store(*remote_addresses) as store:
        with pytest.raises(UnavailableError), stalled_store.commit() as commit:
            commit.execute(sa.text("SET LOCAL idle_in_transaction_session_timeout = 0"))
            commit.increment_counters(writes=100)
            monkeypatch.setattr(postgres, "STALL_SECONDS", 0.3)
            wait_until(lambda: try_shared_lease(store))
            monkeypatch.undo()
        assert store.get_counters() == {}


def test_metadata_preserves_non_finite_floats_nul_and_large_integers(remote_addresses):
    with Store(*remote_addresses, create=True) as store:
        with store.commit() as commit:
            commit.set_metadata("values", [math.inf, math.nan, "\0", 2**62])
        infinity, nan, *other_values = store.get_metadata("values")
    assert (infinity, math.isnan(nan), other_values) == (math.inf, True, ["\0", 2**62])


def test_missing_database_privilege_is_reported(remote_addresses, postgres_server):
    location, catalogue = remote_addresses
    postgres_server.execute_sql("CREATE USER guest PASSWORD 'guest'")
    guest_catalogue = f"postgresql://guest:guest@{catalogue.partition('@')[2]}"
    with pytest.raises(EgowatchError, match="permission denied for schema public"):
        Store(location, guest_catalogue, create=True)


@pytest.mark.parametrize(
    ("parameter", "old_text", "new_text", "expected_message"),
    [
        ("location", "otter", "otter", "there is no store at s3://stores/"),
        ("location", "otter", "otters", "ACCESS_DENIED"),
        ("location", "%2F", "/", "write @ as %40, / as %2F"),
        ("location", "%2B", " ", "percent-encode"),
        ("location", "scheme=", "schema=", "Unexpected query parameter"),
        ("catalogue", "tiger", "tigers", "password authentication failed"),
        ("catalogue", "%40", "@", "write @ as %40"),
        ("catalogue", "@127.0.0.1:", "@127.0.0.1:port", "--catalogue takes"),
        ("catalogue", "postgresql:", "mysql:", "--catalogue takes"),
    ],
)
def test_invalid_address_is_reported_without_its_secrets(
    object_store, postgres_server, parameter, old_text, new_text, expected_message
):
    addresses = {"location": object_store.build_store_url(), "catalogue": postgres_server.get_url()}
    addresses[parameter] = addresses[parameter].replace(old_text, new_text)
    with pytest.raises(EgowatchError, match=expected_message) as exception_info:
        Store(**addresses, create=parameter == "catalogue")
    traceback_text = "".join(traceback.format_exception(exception_info.value))
    assert not re.search("analyst-key|otter|pebble|tiger|lily|dawn", traceback_text)
