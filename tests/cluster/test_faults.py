"""After faults during a stream, the store and the topics match those of a single process."""

import os
import signal
from functools import partial

import pytest

from tests.cluster.clusters import CLUSTER_MARKS, DAY_COUNT, get_assignment, send_days
from tests.cluster.faults import (
    Fault,
    drop_next_acknowledgement,
    kill_process,
    patch_postgres_commit,
    suspend_process,
)
from tests.live import wait_until

pytestmark = CLUSTER_MARKS

ROLES = ("ingest", "graph", "tabular", "alert")
# Each value is the function after which a fault is injected.
EVENTS_STAGED = "egowatch.stream.ingest.event_buffer.EventBuffer.stage_events"
EVENTS_IN_OPEN_COMMIT = "egowatch.stream.ingest.event_buffer.StagedBatch.add_to_commit"
SPAN_IN_OPEN_COMMIT = "egowatch.stream.slicing.snapshot_writer.insert_span"
SCORES_STAGED = "egowatch.snapshots.store.files.StoreFiles.stage_table"
NODE_SCORES_IN_OPEN_COMMIT = "egowatch.stream.scoring.nodes.advance_cursors"
EVENT_SCORES_IN_OPEN_COMMIT = "egowatch.stream.scoring.events.mark_shards_scored"
FILES_PUBLISHED = "egowatch.snapshots.store.commit.Commit.add_files"
ALERTS_IN_OPEN_COMMIT = "egowatch.stream.alerting.worker.insert_alerts"
ALERTS_READ = "egowatch.stream.kafka.feeds.AlertFeed.read_entries"
SENT_BUT_NOT_RECORDED = "egowatch.stream.kafka.outbox.Outbox._send_entries"


def is_alert_outbox(outbox, *_):
    return outbox._feed.name == "alerts"


def has_node_scores(_commit, files):
    return any(file and file.kind == "node_scores" for file in files)


@pytest.fixture
def create_fault(tmp_path):
    return partial(Fault, tmp_path)


def inject_faults(cluster, faults, days):
    """Enable `faults`, send the events of `days`, and wait until every fault has triggered."""
    for fault in faults:
        fault.enable_trigger()
    send_days(cluster.topics, days)
    wait_until(lambda: all(fault.has_triggered() for fault in faults))


def count_outage_warnings(cluster, cause_prefix):
    warnings = [log for worker in cluster.all_workers for log in worker.find_logs("waiting")]
    return sum(log["cause"].startswith(cause_prefix) for log in warnings)


def test_exactly_once_when_workers_are_killed_added_and_suspended(
    cluster, reference_store, create_fault
):
    kills = {
        "ingest": create_fault("ingest", kill_process, EVENTS_IN_OPEN_COMMIT),
        "graph": create_fault("graph", kill_process, FILES_PUBLISHED, has_node_scores),
        "tabular": create_fault("tabular", kill_process, SCORES_STAGED),
        "alert": create_fault("alert", kill_process, SENT_BUT_NOT_RECORDED, is_alert_outbox),
    }
    suspensions = {
        "ingest": create_fault("ingest", suspend_process, EVENTS_STAGED),
        "graph": create_fault("graph", suspend_process, SCORES_STAGED),
        # This worker is suspended while it has the catalogue's write lock.
        "tabular": create_fault("tabular", suspend_process, EVENT_SCORES_IN_OPEN_COMMIT),
        "alert": create_fault("alert", suspend_process, ALERTS_READ),
    }

    def add_workers():
        for role in ROLES:
            cluster.start_worker(role, patches=[kills[role].patch, suspensions[role].patch])

    cluster.copy_models(reference_store)
    add_workers()
    add_workers()
    cluster.wait_for_rebalance()
    send_days(cluster.topics, range(6))
    cluster.wait_for_day(4)
    # The replacement workers must restore the graph from a checkpoint.
    with cluster.open_store() as store:
        cluster.wait_until(lambda: store.files.list_files("checkpoints"))

    inject_faults(cluster, kills.values(), range(6, 12))
    wait_until(lambda: sum(not worker.is_alive() for worker in cluster.all_workers) == len(ROLES))
    cluster.remove_exited_workers()
    add_workers()
    send_days(cluster.topics, range(12, 13))
    cluster.wait_for_rebalance()
    cluster.wait_for_day(11)
    alert_workers = cluster.workers_by_role["alert"]
    cluster.wait_until(lambda: list(map(get_assignment, alert_workers)) == [[0], []])

    inject_faults(cluster, suspensions.values(), range(13, 16))
    cluster.wait_for_day(14)
    for worker in cluster.all_workers:
        os.kill(worker.handle.pid, signal.SIGCONT)
    cluster.wait_for_rebalance()

    # Simulate a worker that was suspended after its assignment, acquired its leases late, and died.
    with cluster.open_store() as store:
        for lease_name in (f"{cluster.topics['edges']}[1]", "graph shard 3", "alert shard 0"):
            store.acquire_lease(lease_name)
    send_days(cluster.topics, range(16, DAY_COUNT))
    cluster.assert_matches_store(reference_store)
    # The orphan file of the killed graph worker must be deleted.
    with cluster.open_store() as store:
        cluster.wait_until(
            lambda: (
                len(store.storage.list_directory("scores.parquet"))
                == len(store.files.list_files("node_scores"))
            )
        )


def test_exactly_once_after_lost_acknowledgements_and_server_restarts(
    cluster, reference_store, create_fault, postgres_server, object_store, broker
):
    fault_points_by_role = {
        "ingest": [(EVENTS_IN_OPEN_COMMIT,)],
        "graph": [(NODE_SCORES_IN_OPEN_COMMIT,)],
        "tabular": [(EVENT_SCORES_IN_OPEN_COMMIT,)],
        "alert": [
            (SPAN_IN_OPEN_COMMIT,),
            (ALERTS_IN_OPEN_COMMIT,),
            (SENT_BUT_NOT_RECORDED, is_alert_outbox),
        ],
    }
    cluster.copy_models(reference_store)
    all_faults = []
    for role, fault_points in fault_points_by_role.items():
        faults = [create_fault(role, drop_next_acknowledgement, *point) for point in fault_points]
        patches = [patch_postgres_commit, *(fault.patch for fault in faults)]
        cluster.start_worker(role, patches=patches)
        all_faults += faults
    send_days(cluster.topics, range(6))
    cluster.wait_for_day(4)

    inject_faults(cluster, all_faults, range(6, 12))
    cluster.wait_for_day(10)
    assert all(worker.find_logs("recovered") for worker in cluster.all_workers)

    def restart_during_stream(server, cause_prefix, day):
        """Crash `server` once ingestion of `day` has begun, and send the next day meanwhile."""
        with cluster.open_store() as store:
            message_count = store.get_counters()["messages"]
            send_days(cluster.topics, [day])
            cluster.wait_until(lambda: store.get_counters()["messages"] > message_count)
        warning_count = count_outage_warnings(cluster, cause_prefix)
        server.crash_server()
        try:
            send_days(cluster.topics, [day + 1])
            cluster.wait_until(lambda: count_outage_warnings(cluster, cause_prefix) > warning_count)
        finally:
            server.start_server(wait=False)
        postgres_server.wait_until_ready()

    restart_during_stream(postgres_server, "the catalogue", day=12)
    restart_during_stream(object_store, "the store", day=14)
    # Restart the broker while the object store, which is slower to start, is still starting.
    broker.kill_server()
    broker.start_server()
    send_days(cluster.topics, range(16, DAY_COUNT))
    object_store.wait_until_ready()
    cluster.assert_matches_store(reference_store)
