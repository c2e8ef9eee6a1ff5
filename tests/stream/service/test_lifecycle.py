import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from egowatch.snapshots.store import Store
from tests import forked
from tests.live import KAFKA_MARKS, wait_until
from tests.live_streams import (
    EVENTS_PER_DAY,
    WARM_UP_DAYS,
    assert_same_scores,
    build_edge,
    generate_payments,
    get_alert_ids,
    read_status,
    read_stored_alerts,
    read_stored_rows,
)
from tools.broker import build_java_command, find_free_port

pytestmark = KAFKA_MARKS

LIVE_DAYS = range(WARM_UP_DAYS, WARM_UP_DAYS + 4)


def fetch_url(address, path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(address + path) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def has_line_count(process, expected_count):
    return len(process.stdout_text.splitlines()) == expected_count


def test_bitcoin_otc_on_several_partitions_matches_its_replay(
    data_directory, egowatch, start_service, topics, tmp_path
):
    source = data_directory / "streams" / "bitcoin_otc"
    live_path, replay_path = tmp_path / "live", tmp_path / "replay"
    options = ["--detector", "trees", "--segment", "730d", "--label-delay", "7d"]
    replay_process = egowatch("replay", source, "--out", replay_path, *options)
    egowatch("publish", source, *topics.options, "--partitions", 3).assert_success()
    # With small batches and a small backlog limit, partitions advance unevenly and are paused.
    patches = [
        partial(forked.set_attribute, "egowatch.stream.kafka.reader._MAX_BATCH_MESSAGES", 3000),
        partial(forked.set_attribute, "egowatch.stream.service.ingest.MAX_BACKLOG_EVENTS", 2000),
    ]
    start_service(
        live_path, *options, "--until-caught-up", "--wait-for-training", patches=patches
    ).assert_success()
    replay_process.assert_success()

    assert read_status(live_path).counts["late"] == 0
    assert read_stored_rows(live_path) == read_stored_rows(replay_path)
    assert_same_scores(live_path, replay_path)
    assert read_status(live_path).models[0].method == "trees"
    expected = read_stored_alerts(replay_path)
    assert len(expected) > 100
    assert get_alert_ids(wait_until(lambda: topics.read_messages("alerts"))) == get_alert_ids(
        expected
    )


def test_service_on_a_replay_store_publishes_only_new_entries(
    egowatch, start_service, topics, trained_store
):
    replay_alerts = read_stored_alerts(trained_store)
    topics.create_topics(edges=2)
    topics.send_messages(
        "edges",
        [*generate_payments(range(WARM_UP_DAYS - 2, LIVE_DAYS.stop)), b"new invalid record"],
    )
    start_service(trained_store, "--until-caught-up", "--publish-scores").assert_success()

    assert read_status(trained_store).counts["skipped"] == 2 * EVENTS_PER_DAY
    assert len(read_stored_rows(trained_store)) == LIVE_DAYS.stop * EVENTS_PER_DAY
    records = wait_until(lambda: topics.read_records("alerts"))
    alerts = [json.loads(record.value) for record in records]
    assert replay_alerts and not set(get_alert_ids(alerts)) & set(get_alert_ids(replay_alerts))
    assert alerts == read_stored_alerts(trained_store)[len(replay_alerts) :]
    assert [record.key.decode() for record in records] == [alert["entity"] for alert in alerts]
    assert [reject["record"] for reject in topics.read_messages("rejects")] == [
        "new invalid record"
    ]
    # The replay's last slice was provisional, so it is scored again.
    first_slice = read_stored_rows(trained_store)[(WARM_UP_DAYS - 1) * EVENTS_PER_DAY]["slice"]
    scores = [
        row for row in read_stored_rows(trained_store, "node_scores") if row["slice"] >= first_slice
    ]
    assert [(message["id"], message["score"]) for message in topics.read_messages("scores")] == [
        (row["id"], row["score"]) for row in scores
    ]

    start_service(trained_store, "--until-caught-up", "--publish-scores").assert_success()
    assert len(topics.read_messages("scores")) == len(scores)
    stdout_text = egowatch("alerts", *topics.options).assert_success()
    assert list(map(json.loads, stdout_text.splitlines())) == alerts
    assert len(egowatch("alerts", "--store", trained_store).assert_success().splitlines()) == len(
        replay_alerts + alerts
    )
    assert alerts[0]["entity"] in egowatch("alerts", *topics.options, "--text").assert_success()


def test_java_console_tools_produce_events_and_consume_alerts(start_service, topics, trained_store):
    topics.create_topics(edges=1)
    server_options = ["--bootstrap-server", topics.bootstrap]
    producer_command = build_java_command(
        "org.apache.kafka.tools.ConsoleProducer", *server_options, "--topic", topics["edges"]
    )
    lines = "".join(f"{json.dumps(event)}\n" for event in generate_payments(LIVE_DAYS))
    subprocess.run(producer_command, input=lines, text=True, check=True, capture_output=True)
    start_service(trained_store, "--until-caught-up").assert_success()

    expected = read_stored_alerts(trained_store, live_only=True)
    assert f"mule{WARM_UP_DAYS}" in {alert["entity"] for alert in expected}
    consumer_command = build_java_command(
        "org.apache.kafka.tools.consumer.ConsoleConsumer",
        *(*server_options, "--topic", topics["alerts"], "--from-beginning"),
        *("--isolation-level", "read_committed", "--max-messages", str(len(expected))),
    )
    stdout_text = subprocess.run(
        consumer_command, text=True, check=True, capture_output=True
    ).stdout
    assert [
        json.loads(line) for line in stdout_text.splitlines() if line.startswith("{")
    ] == expected


def test_service_reports_its_status_and_drains_on_sigterm(
    egowatch, start_service, topics, trained_store
):
    topics.create_topics(edges=1)
    replay_alert_count = len(read_stored_alerts(trained_store))
    service = start_service(trained_store, "--idle-timeout", "1h")
    address = service.wait_for_log("started")["http"]
    followers = [
        egowatch("alerts", "--follow", *topics.options),
        egowatch("alerts", "--follow", "--store", trained_store),
    ]
    assert address.startswith("http://127.0.0.1:")
    topics.send_messages("edges", [*generate_payments(LIVE_DAYS), b"invalid"])
    wait_until(
        lambda: read_status(trained_store).counts["edges"] == (LIVE_DAYS.stop - 1) * EVENTS_PER_DAY,
        service,
    )
    wait_until(
        lambda: (
            not read_status(trained_store).unscored_spans and read_status(trained_store).running
        ),
        service,
    )

    assert fetch_url(address, "/healthz")[0] == fetch_url(address, "/readyz")[0] == 200
    assert fetch_url(address, "/")[0] == 404
    assert json.loads(fetch_url(address, "/status")[1])["address"] == address
    families = text_string_to_metric_families(fetch_url(address, "/metrics")[1])
    metrics = {
        (sample.name, *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert metrics["egowatch_events_total", "edges"] == (LIVE_DAYS.stop - 1) * EVENTS_PER_DAY
    assert metrics["egowatch_alerts_total",] == len(read_stored_alerts(trained_store))
    assert metrics["egowatch_late_events_total",] == 0
    assert metrics["egowatch_stage_seconds_total", "graph"] > 0
    assert metrics["egowatch_model_age_seconds", "graph"] > 0
    assert (
        metrics["egowatch_model_version", "graph"] == read_status(trained_store).models[0].version
    )
    assert f"running, at {address}" in egowatch("status", "--store", trained_store).assert_success()
    assert (
        "another egowatch process is using the store"
        in start_service(trained_store).assert_failure()
    )

    service.stop_process()
    assert all(json.loads(line)["level"] for line in service.stderr_text.splitlines())
    final_status = read_status(trained_store)
    assert not final_status.running and not final_status.unscored_spans
    assert final_status.unpublished == {"alerts": 0, "rejects": 0}
    live_alerts = read_stored_alerts(trained_store, live_only=True)
    expected_counts = (len(live_alerts), replay_alert_count + len(live_alerts))
    for follower, expected_count in zip(followers, expected_counts, strict=True):
        wait_until(partial(has_line_count, follower, expected_count), follower)
    with topics.create_admin_client() as admin:
        (offsets,) = admin.list_group_offsets({topics.prefix: None}).values()
    assert [committed.offset for committed in offsets.values()] == [
        len(LIVE_DAYS) * EVENTS_PER_DAY + 1
    ]


def test_service_exits_when_it_loses_the_store_lease(start_service, topics, tmp_path):
    topics.create_topics(edges=1)
    service = start_service(tmp_path / "store")
    service.wait_for_log("reading")
    with Store(tmp_path / "store") as other_instance:
        other_instance.acquire_lease("the store")
    topics.send_messages("edges", [build_edge(0)])
    assert "another instance has taken over the store" in service.assert_failure()
    assert read_status(tmp_path / "store").waiting == 0


def test_unexpected_error_exits_the_process_and_loses_no_event(start_service, topics, tmp_path):
    topics.create_topics(edges=1)
    topics.send_messages("edges", [build_edge(0)])
    break_staging = partial(
        forked.set_attribute, "egowatch.stream.ingest.event_buffer.EventBuffer.stage_events", None
    )
    service = start_service(tmp_path / "store", patches=[break_staging])
    assert service.wait_for_exit() == 1
    assert "'NoneType' object is not callable" in service.stderr_text
    start_service(tmp_path / "store", "--until-caught-up").assert_success()
    assert len(read_stored_rows(tmp_path / "store")) == 1


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--edges-topic", "absent"], "the topic absent does not exist"),
        (["--labels-topic", "absent"], "the topic absent does not exist"),
        (["--bootstrap", "CLOSED_ADDRESS"], "the connection was refused"),
        (["--bootstrap", "127.0.0.1:port"], "--bootstrap takes host:port"),
        (["--segments", "5"], "--segments needs the whole stream"),
        (["--alerts-topic", "same", "--edges-topic", "same"], "named for two purposes"),
    ],
)
def test_invalid_option_prints_one_line_and_creates_no_store(
    start_service, topics, tmp_path, options, expected_message
):
    topics.create_topics(edges=1)
    options = [
        option.replace("CLOSED_ADDRESS", f"127.0.0.1:{find_free_port()}") for option in options
    ]
    service = start_service(tmp_path / "store", *options)
    assert expected_message in service.assert_failure()
    assert len(service.stderr_text.splitlines()) == 1
    assert not (tmp_path / "store").exists()


def test_status_and_alerts_commands_skip_heavy_imports(replay_store):
    script = (
        "import sys; from egowatch.cli.app import app\n"
        "for command in 'status', 'alerts':\n"
        "    app([command, '--store', sys.argv[1]], standalone_mode=False)\n"
        "assert not {'torch', 'numba', 'faust'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, replay_store], check=True, capture_output=True)


def test_trainer_is_spawned_at_low_priority_and_exits_with_its_parent(
    start_service, topics, tmp_path
):
    topics.create_topics(edges=1)
    topics.send_messages("edges", generate_payments(range(5)))
    service = start_service(tmp_path / "store", patches=[forked.use_spawn_for_training])
    trainer_pid = service.wait_for_log("trainer started")["trainer_pid"]
    expected_niceness = min(os.getpriority(os.PRIO_PROCESS, 0) + 10, 19)
    wait_until(lambda: os.getpriority(os.PRIO_PROCESS, trainer_pid) == expected_niceness, service)
    service.kill_process()

    def has_trainer_exited():
        command = ["ps", "-o", "stat=", "-p", str(trainer_pid)]
        return subprocess.run(command, capture_output=True, text=True).stdout[:1] in ("", "Z")

    wait_until(has_trainer_exited)


def test_trainer_crash_leaves_the_previous_model_serving(
    egowatch, start_service, topics, trained_store
):
    serving_versions = [model.version for model in read_status(trained_store).models]
    topics.create_topics(edges=1)
    topics.send_messages("edges", generate_payments([WARM_UP_DAYS, 60, 61]))
    options = ["--until-caught-up", "--wait-for-training"]
    start_service(trained_store, *options, patches=[forked.crash_training_process]).assert_success()

    assert read_status(trained_store).counts["trainer_deaths"] == 2
    assert (
        read_stored_rows(trained_store, "node_scores")[-1]["model_version"] == serving_versions[0]
    )
    status_text = egowatch("status", "--store", trained_store).assert_success()
    assert "the last fit failed: the trainer was killed by signal 9" in status_text


def test_scoring_continues_during_training_and_then_uses_the_new_model(
    start_service, topics, trained_store
):
    previous_version = read_status(trained_store).models[0].version
    topics.create_topics(edges=1)
    topics.send_messages("edges", generate_payments([60, 61, 62]))
    block_trainer = partial(
        forked.set_attribute,
        "egowatch.stream.service.training._run_trainer_process",
        forked.block_until_parent_exits,
    )
    service = start_service(trained_store, patches=[block_trainer])
    wait_until(lambda: read_stored_rows(trained_store, "node_scores")[-1]["segment"] == 1, service)
    assert read_status(trained_store).fits[-1].state == "due"
    service.stop_process()

    service = start_service(trained_store)
    wait_until(lambda: read_status(trained_store).fits[-1].state == "done", service)
    topics.send_messages("edges", generate_payments([63, 64]))
    wait_until(
        lambda: (
            read_stored_rows(trained_store, "node_scores")[-1]["model_version"] > previous_version
        ),
        service,
    )


def test_training_backlog_leaves_only_slices_before_the_first_model_unscored(
    start_service, topics, tmp_path
):
    store_path = tmp_path / "store"
    topics.create_topics(edges=1)
    topics.send_messages("edges", generate_payments([0, 1, 2, 3, 60, 120]))
    block_trainer = partial(
        forked.set_attribute,
        "egowatch.stream.service.training._run_trainer_process",
        forked.block_until_parent_exits,
    )
    service = start_service(store_path, "--idle-timeout", "100ms", patches=[block_trainer])
    service.wait_for_log("started")
    wait_until(lambda: len(read_status(store_path).fits) == 3, service)
    service.stop_process()
    start_service(store_path, "--until-caught-up").assert_success()

    first_job, _, last_job = read_status(store_path).fits
    assert first_job.state == last_job.state == "done"
    unscored_slices = {
        row["slice"] for row in read_stored_rows(store_path, "node_scores") if row["score"] is None
    }
    assert len(unscored_slices) == 3
