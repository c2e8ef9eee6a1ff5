import pytest

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.cursors import ALERT_STAGE, get_completed_slice
from egowatch.stream.monitoring.status import get_store_status
from tests.cluster.clusters import DAY_COUNT, PARTITION_COUNT, SERVICE_OPTIONS, Cluster, send_days
from tests.live import ProcessLauncher, Topics, wait_until
from tests.live_streams import FIRST_DAY
from tools.servers import ObjectStore, Postgres, find_missing_servers


@pytest.fixture(scope="package", autouse=True)
def storage_servers():
    if missing := find_missing_servers():
        pytest.skip(f"{missing[0]} is not installed: run tools/install_test_servers.sh")
    with ObjectStore() as object_store, Postgres() as postgres:
        yield object_store, postgres


@pytest.fixture
def object_store(storage_servers):
    return storage_servers[0]


@pytest.fixture
def postgres_server(storage_servers):
    return storage_servers[1]


@pytest.fixture(scope="package")
def reference_store(tmp_path_factory, broker):
    """The path of a SQLite store in which a single process has processed the whole stream."""
    directory, topics = tmp_path_factory.mktemp("reference"), Topics(broker.bootstrap)
    store_path, last_slice = directory / "store", FIRST_DAY + DAY_COUNT - 1
    topics.create_topics(edges=PARTITION_COUNT)
    send_days(topics, range(DAY_COUNT))
    with ProcessLauncher(directory) as egowatch:
        options = ["--store", store_path, *topics.options, *SERVICE_OPTIONS, "--wait-for-training"]
        service = egowatch("run", *options)
        service.wait_for_log("started")
        with Store(store_path) as store:
            wait_until(lambda: get_completed_slice(store, ALERT_STAGE) >= last_slice, service)
            wait_until(lambda: get_store_status(store).counts["rejects"] == DAY_COUNT, service)
        service.stop_process()
    return store_path


@pytest.fixture
def cluster(reference_store, egowatch, topics, object_store, postgres_server):
    topics.create_topics(edges=PARTITION_COUNT)
    location, catalogue = object_store.build_store_url(), postgres_server.create_catalogue()
    return Cluster(egowatch, topics, location, catalogue)
