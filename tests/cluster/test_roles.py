"""Workers started with --role match a single process, and other commands work on their store."""

import json
import shutil
import subprocess
import sys
import urllib.parse
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from egowatch.snapshots.store.catalogue.tables import schema
from egowatch.snapshots.store.data_files import DIRECTORIES
from egowatch.snapshots.store.repositories.cursors import SHARD_COUNT
from tests.cluster.clusters import CLUSTER_MARKS, DAY_COUNT, Cluster, get_assignment, send_days
from tests.live import wait_until
from tests.live_streams import generate_payments
from tools.servers import ACCESS_KEY, PASSWORD, SECRET_KEY

pytestmark = CLUSTER_MARKS

# The text before the slash is the same whether or not a secret is percent-encoded.
SECRETS = [ACCESS_KEY, *(secret.partition("/")[0] for secret in (PASSWORD, SECRET_KEY))]


def test_two_workers_per_role_match_a_single_process(cluster, reference_store):
    console = cluster.start_command("run", "--role", "console", "--http-port", 0)
    for role in ("ingest", "graph", "tabular", "train", "alert") * 2:
        cluster.start_worker(role, "--wait-for-training")
    cluster.wait_for_rebalance()
    send_days(cluster.topics, range(DAY_COUNT))
    cluster.assert_matches_store(reference_store)

    with cluster.open_store() as store:
        # Each file is one worker's commit, so its size shows that the workers divided the nodes.
        total_row_count = len(store.files.read_slices("node_scores", detector="graph"))
        max_row_count = max(file.row_count for file in store.files.list_files("node_scores"))
        assert max_row_count < 0.7 * total_row_count
    alerts = cluster.topics.read_messages("alerts")
    graph_alert = next(alert for alert in alerts if alert["detector"] == "graph")
    case_alerts = [alert for alert in alerts if alert["case_id"] == graph_alert["case_id"]]
    assert_console_serves_pages(console, graph_alert, case_alerts)
    commands = assert_commands_succeed(cluster, graph_alert)
    for process in (console, *cluster.all_workers, *commands):
        output = process.stdout_text + process.stderr_text
        assert not [secret for secret in SECRETS if secret in output]
    assert_absent_from_store(cluster, [*SECRETS, f'"{graph_alert["entity"]}"'])


def assert_console_serves_pages(console, alert, case_alerts):
    url = wait_until(lambda: console.stdout_text, console).split()[-1]
    entity_query = urllib.parse.urlencode({"id": alert["entity"]})
    alert_path = f"alerts/{alert['alert_id']}"
    # A case is listed under one of its alerts.
    for page in ("", f"?search={alert['entity'][:-1]}"):
        text = read_page(url + page)
        assert any(member["alert_id"] in text for member in case_alerts), page
    for page in ("?sort=newest&group=alert", "alerts.csv"):
        assert alert["entity"] in read_page(url + page), page
    for page in (alert_path, f"{alert_path}/next", f"{alert_path}/graph.json", "health"):
        assert read_page(url + page)
    for page in ("entity", "entity/events", "entity/scores"):
        assert read_page(f"{url}{page}?{entity_query}")
    console.stop_process()


def read_page(url):
    with urllib.request.urlopen(url) as response:
        return response.read().decode()


def assert_commands_succeed(cluster, alert):
    """Return the commands' processes. The last erases the alert's entity and fences the workers."""
    status = cluster.start_command("status", "--json")
    models = cluster.start_command("models", "pin", 1, "--json")
    explain = cluster.start_command("explain", alert["alert_id"])
    assert json.loads(status.assert_success())["counts"]["rejects"] == DAY_COUNT
    assert json.loads(models.assert_success().splitlines()[0])["state"] == "pinned"
    assert "recomputed score" in explain.assert_success()

    forget = cluster.start_command("forget", alert["entity"])
    assert "Erased" in forget.assert_success()
    for worker in cluster.all_workers:
        assert "taken over the store" in worker.assert_failure()
    return status, models, explain, forget


def assert_absent_from_store(cluster, substrings):
    """Assert that no catalogue row and no file contains any of `substrings`."""
    with cluster.open_store() as store:
        rows = [row for table in schema.tables.values() for row in store.fetch_rows(table.select())]
        text = " ".join(str(value) for row in rows for value in row)
        paths = [path for name in DIRECTORIES for path in store.storage.list_directory(name)]
        text += "".join(
            str(store.storage.read_buffer(path).to_pybytes()) for path in ("store.json", *paths)
        )
    assert not [substring for substring in substrings if substring in text]


def test_roles_that_load_no_model_do_not_import_torch(cluster):
    ready_messages = {"ingest": '"reading"', "train": '"assigned"', "console": "The console is at"}
    command = [sys.executable, "-u", "-X", "importtime", "-m", "egowatch", "run"]
    command += [*cluster.store_options, *cluster.topics.options, "--http-port", "0"]

    def list_imported_modules(role):
        pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen([*command, "--role", role], **pipe_options) as worker:
            try:
                modules = set()
                while ready_messages[role] not in (line := next(worker.stdout)):
                    modules.add(line.rpartition("|")[2].strip())
                return modules
            finally:
                worker.kill()

    roles = list(ready_messages)
    with ThreadPoolExecutor(len(roles)) as pool:
        for role, modules in zip(roles, pool.map(list_imported_modules, roles), strict=True):
            assert "pyarrow" in modules and "torch" not in modules, role


def test_workers_and_a_single_process_exclude_each_other_on_a_sqlite_store(
    reference_store, egowatch, topics, tmp_path
):
    topics.create_topics(edges=1)
    cluster = Cluster(egowatch, topics, shutil.copytree(reference_store, tmp_path / "store"), None)
    for role in ("ingest", "graph", "tabular", "alert"):
        cluster.start_worker(role)
    topics.send_messages("edges", generate_payments(range(DAY_COUNT, DAY_COUNT + 2)))
    cluster.wait_for_day(DAY_COUNT)
    assert topics.read_messages("alerts")

    single_process = cluster.start_command("run", *topics.options)
    for worker in cluster.all_workers:
        assert "taken over the store" in worker.assert_failure()
    assert "another egowatch process" in cluster.start_worker("ingest").assert_failure()
    single_process.wait_for_log("started")
    single_process.stop_process()


def test_ingest_workers_rebalance_and_consume_a_topic_created_later(cluster):
    cluster.start_worker("ingest").wait_for_log("reading")
    later_workers = [cluster.start_worker("ingest") for _ in range(4)]
    cluster.wait_for_rebalance()
    assert [] in map(get_assignment, later_workers)
    cluster.topics.create_topics(labels=2)
    cluster.topics.send_messages("labels", [{"id": name, "ts": 0, "label": 1} for name in "ab"])
    with cluster.open_store() as store:
        cluster.wait_until(lambda: store.get_counters().get("messages") == 2)
    for worker in cluster.all_workers:
        worker.stop_process()


def test_invalid_worker_configuration_is_reported(cluster):
    cluster.topics.create_topics(shards=SHARD_COUNT - 1)
    graph_worker = cluster.start_worker("graph")
    ingest_worker = cluster.start_worker("ingest", "--until-caught-up")
    train_worker = cluster.start_worker("train", "--session-timeout", "0.5s")
    expected_message = f"has {SHARD_COUNT - 1} partitions and needs {SHARD_COUNT}"
    assert expected_message in graph_worker.assert_failure()
    assert "leave out --role" in ingest_worker.assert_failure()
    assert "group.min.session.timeout.ms" in train_worker.assert_failure()
    assert "made with slice 1d" in cluster.start_worker("alert", "--slice", "1h").assert_failure()
