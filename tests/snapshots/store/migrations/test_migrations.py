"""Migration on open, on SQLite and PostgreSQL. tests/formats checks the migrated content."""

import json
import multiprocessing
import shutil
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import sqlalchemy as sa
from alembic import op
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from filelock import FileLock

from egowatch.errors import EgowatchError, FencedError
from egowatch.snapshots.store import Store, migrations
from egowatch.snapshots.store.catalogue.tables import FORMAT_VERSION, schema
from egowatch.snapshots.store.identity import read_identity
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.spans import get_last_span, insert_span, list_spans
from egowatch.stream.alerting.selector import SelectorState
from egowatch.stream.alerting.worker import read_selector_state
from tests import forked
from tests.formats.recordings import POSTGRESQL

# In the group that has already started the fork server.
pytestmark = pytest.mark.xdist_group("kafka")

ON_BOTH_DATABASES = pytest.mark.parametrize("recorded_store", ["sqlite", POSTGRESQL], indirect=True)
ON_SQLITE = pytest.mark.parametrize("recorded_store", ["sqlite"], indirect=True)
ON_POSTGRESQL = pytest.mark.parametrize("recorded_store", [POSTGRESQL], indirect=True)

VERSION_1_WRITER_LOCK_ID = 0x656770


def describe_schema(connection):
    """Include what `compare_metadata` omits: column order, defaults, keys and AUTOINCREMENT."""
    inspector = sa.inspect(connection)
    description = {
        table_name: {
            "columns": [
                column | {"type": str(column["type"])}
                for column in inspector.get_columns(table_name)
            ],
            "primary_key": inspector.get_pk_constraint(table_name),
            "unique_constraints": inspector.get_unique_constraints(table_name),
            "indexes": inspector.get_indexes(table_name),
        }
        for table_name in inspector.get_table_names()
    }
    if connection.dialect.name == "sqlite":
        query = "SELECT name FROM sqlite_master WHERE sql LIKE '%AUTOINCREMENT%'"
        description["autoincrement_tables"] = set(connection.scalars(sa.text(query)))
    return description


def dump_store(recorded_store):
    """Return the catalogue's schema and rows, and the data files' contents."""
    with recorded_store.connect_catalogue() as connection:
        reflected = sa.MetaData()
        reflected.reflect(connection)
        rows = {
            name: connection.execute(table.select().order_by(*table.primary_key)).all()
            for name, table in reflected.tables.items()
        }
        description = describe_schema(connection)
    files = {path: path.read_bytes() for path in recorded_store.path.glob("*/**/*.*")}
    return description, rows, files


def read_store_epoch(recorded_store):
    with recorded_store.connect_catalogue() as connection:
        return connection.scalar(sa.text("SELECT epoch FROM leases WHERE name = 'the store'"))


def write_metadata(recorded_store, key, value):
    recorded_store.execute_sql("DELETE FROM facts WHERE name = :key", key=key)
    statement = "INSERT INTO facts VALUES (:key, :value)"
    recorded_store.execute_sql(statement, key=key, value=json.dumps(value))


def assert_migrates(recorded_store):
    with recorded_store.open_store() as store:
        assert read_identity(store).format_version == FORMAT_VERSION
        assert len(list_spans(store)) == len(recorded_store.read_recording()["tables"]["spans"])


def assert_migration_is_rejected(recorded_store):
    original_dump = dump_store(recorded_store)
    with pytest.raises(EgowatchError) as raised:
        recorded_store.open_store()
    assert str(raised.value) == (
        f"another egowatch process is using the store at {recorded_store.path}: stop it, so that "
        f"the store can be migrated from format version 1 to {FORMAT_VERSION}"
    )
    assert dump_store(recorded_store) == original_dump


def wait_before_migration(barrier):
    """Patch `Store` to wait at `barrier` once it has read the old format version."""
    migrate_catalogue = Store._migrate_catalogue

    def wait_then_migrate(store):
        barrier.wait()
        migrate_catalogue(store)

    Store._migrate_catalogue = wait_then_migrate


@ON_BOTH_DATABASES
def test_migrated_schema_equals_new_schema(recorded_store, request, tmp_path):
    new_url = None
    if recorded_store.catalogue_url:
        new_url = request.getfixturevalue("postgres_server").create_catalogue()
    with (
        Store(tmp_path / "new", new_url, create=True) as store,
        store.open_connection() as connection,
    ):
        expected_description = describe_schema(connection)
    with recorded_store.open_store() as store, store.open_connection() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema) == []
        assert describe_schema(connection) == expected_description


@ON_BOTH_DATABASES
@pytest.mark.parametrize("first_deleted_id", [1, 7], ids=["all-spans", "last-span"])
def test_deleted_span_ids_are_not_reused(recorded_store, first_deleted_id):
    """The scores outbox would skip a span with an id that it has already published."""
    last_id = recorded_store.read_recording()["tables"]["spans"][-1]["id"]
    assert first_deleted_id <= last_id
    # Version 1 rewound the cursors in the commit that deleted a provisional span.
    recorded_store.execute_sql(
        "UPDATE cursors SET through = (SELECT first_slice - 1 FROM spans WHERE id = :id)",
        id=first_deleted_id,
    )
    recorded_store.execute_sql("DELETE FROM spans WHERE id >= :id", id=first_deleted_id)
    recorded_store.execute_sql("DELETE FROM cursors")  # deleting a span rewinds them
    counts = dict.fromkeys(("edges", "nodes", "labels", "late", "duplicates"), 0)
    with recorded_store.open_store() as store:
        with store.commit() as commit:
            insert_span(commit, 30_000, 30_000, 0, False, counts)
        assert get_last_span(store).id == last_id + 1


@ON_BOTH_DATABASES
def test_detector_without_model_is_omitted_from_model_versions(recorded_store):
    recorded_store.execute_sql("UPDATE spans SET graph_model = NULL WHERE id IN (5, 6)")
    recorded_store.execute_sql("UPDATE spans SET tabular_model = NULL WHERE id IN (5, 7)")
    with recorded_store.open_store() as store:
        model_versions = [span.model_versions for span in list_spans(store)[-3:]]
    assert model_versions == [{}, {"tabular": 6}, {"graph": 3}]


@ON_BOTH_DATABASES
def test_alert_state_after_only_a_provisional_span_is_converted(recorded_store):
    state = {"span": 1, "policy": None, "period": None, "provisionally_held_back": 3}
    write_metadata(recorded_store, "alert_policy", state)
    with recorded_store.open_store() as store:
        assert read_selector_state(store) == SelectorState()


@ON_BOTH_DATABASES
def test_store_without_events_migrates(recorded_store):
    for table_name in recorded_store.read_recording()["tables"].keys() - {"facts"}:
        recorded_store.execute_sql(f"DELETE FROM {table_name}")
    recorded_store.execute_sql("DELETE FROM facts WHERE name NOT IN ('identity', 'marked')")
    with recorded_store.open_store() as store:
        assert read_identity(store).format_version == FORMAT_VERSION
        assert store.get_metadata("alert_policy") is None


@ON_BOTH_DATABASES
def test_sigkill_during_migration_leaves_version_1_intact(recorded_store, egowatch):
    *original_catalogue, original_files = dump_store(recorded_store)
    for target in (
        "alembic.op.rename_table",
        "alembic.operations.batch.BatchOperationsImpl.flush",
        "egowatch.snapshots.store.identity.write_identity",
    ):
        patch = partial(forked.kill_after_call, target)
        process = egowatch("status", *recorded_store.options, patches=[patch])
        assert process.wait_for_exit() == -signal.SIGKILL, target
        *catalogue, files = dump_store(recorded_store)
        assert catalogue == original_catalogue, target
        assert files.items() >= original_files.items(), target
    assert_migrates(recorded_store)
    with recorded_store.open_store() as store:
        listed_paths = {file.path for file in store.files.list_files("event_scores")}
        assert set(store.storage.list_directory("event_scores.parquet")) == listed_paths


@ON_BOTH_DATABASES
def test_concurrent_processes_all_open_and_one_migrates(recorded_store, egowatch):
    original_epoch = read_store_epoch(recorded_store)
    barrier = multiprocessing.get_context("forkserver").Barrier(4)
    patch = partial(wait_before_migration, barrier)
    processes = [
        egowatch("status", "--json", *recorded_store.options, patches=[patch])
        for _ in range(barrier.parties)
    ]
    expected_counts = recorded_store.read_recording()["status"]["counts"] | {"filtered": 0}
    for process in processes:
        assert json.loads(process.assert_success())["counts"] == expected_counts
    assert read_store_epoch(recorded_store) == original_epoch + 1


@ON_SQLITE
def test_threads_migrate_different_stores_concurrently(recorded_store, tmp_path, monkeypatch):
    copy = replace(recorded_store, path=shutil.copytree(recorded_store.path, tmp_path / "copy"))
    barrier, run_migrations, drop_index = (
        threading.Barrier(2),
        migrations.run_migrations,
        op.drop_index,
    )

    def wait_then_migrate(*arguments):
        barrier.wait()
        run_migrations(*arguments)

    def sleep_then_drop_index(name):
        time.sleep(0.05)
        drop_index(name)

    monkeypatch.setattr(migrations, "run_migrations", wait_then_migrate)
    monkeypatch.setattr(op, "drop_index", sleep_then_drop_index)
    with ThreadPoolExecutor() as executor:
        list(executor.map(assert_migrates, [recorded_store, copy]))


@ON_BOTH_DATABASES
def test_writer_on_this_host_blocks_migration(recorded_store):
    with FileLock(recorded_store.path / "writer.lock"):
        assert_migration_is_rejected(recorded_store)
    assert_migrates(recorded_store)


@ON_POSTGRESQL
def test_writer_on_another_host_blocks_migration(recorded_store):
    with recorded_store.connect_catalogue() as connection:
        connection.execute(sa.select(sa.func.pg_advisory_lock_shared(VERSION_1_WRITER_LOCK_ID)))
        assert_migration_is_rejected(recorded_store)
        connection.execute(sa.select(sa.func.pg_advisory_unlock_all()))
    assert_migrates(recorded_store)


@ON_BOTH_DATABASES
def test_cluster_blocks_migration_until_its_heartbeat_expires(recorded_store):
    write_metadata(recorded_store, "shared_epoch", read_store_epoch(recorded_store))
    heartbeat = {"address": None, "outages": []}
    write_metadata(recorded_store, "heartbeat", heartbeat | {"at": time.time()})
    assert_migration_is_rejected(recorded_store)
    write_metadata(recorded_store, "heartbeat", heartbeat | {"at": time.time() - 21})
    assert_migrates(recorded_store)


@ON_BOTH_DATABASES
def test_migration_fences_disconnected_writer(recorded_store):
    old_lease = Lease("the store", read_store_epoch(recorded_store))
    with recorded_store.open_store() as store, pytest.raises(FencedError):
        store.check_leases(old_lease)


@ON_BOTH_DATABASES
def test_newer_format_version_is_rejected(recorded_store):
    store_id = json.loads((recorded_store.path / "store.json").read_text())["id"]
    newer_version = FORMAT_VERSION + 1
    write_metadata(recorded_store, "identity", {"id": store_id, "format_version": newer_version})
    original_dump = dump_store(recorded_store)
    message = f"has format version {newer_version}, .* up to {FORMAT_VERSION}: upgrade egowatch"
    with pytest.raises(EgowatchError, match=message):
        recorded_store.open_store()
    assert dump_store(recorded_store) == original_dump
