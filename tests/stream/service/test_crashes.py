"""Each event is stored once and each alert is delivered once, wherever a crash occurs."""

import random
import signal
import time
from functools import partial

from egowatch.stream.kafka.connection import force_close_producer
from tests import forked
from tests.live import KAFKA_MARKS, wait_until
from tests.live_streams import (
    DETECTOR_OPTIONS,
    EVENTS_PER_DAY,
    WARM_UP_DAYS,
    assert_same_scores,
    generate_payments,
    get_alert_ids,
    read_status,
    read_stored_alerts,
    read_stored_rows,
    write_payment_days,
)

pytestmark = KAFKA_MARKS

KILL_COUNT = 30
# Each value is the function after which the service is killed.
CRASH_POINTS = {
    "buffer files staged": "egowatch.stream.ingest.event_buffer.EventBuffer.stage_events",
    "buffer files published": "egowatch.stream.ingest.event_buffer.StagedBatch.add_to_commit",
    "offsets committed": "egowatch.stream.service.ingest.Ingester.store_batch",
    "snapshot in an open commit": "egowatch.stream.slicing.snapshot_writer.insert_span",
    "snapshot committed": "egowatch.stream.slicing.snapshot_writer.SnapshotWriter.close_slices",
    "batch in an open commit": "egowatch.stream.slicing.snapshot_writer.insert_batch",
    "batch committed": "egowatch.stream.slicing.snapshot_writer.SnapshotWriter.write_batch",
    "node scores in an open commit": "egowatch.stream.scoring.nodes.advance_cursors",
    "node scores committed": "egowatch.stream.scoring.nodes.NodeScoringWorker.run_step",
    "event scores in an open commit": "egowatch.stream.scoring.events.mark_shards_scored",
    "event scores committed": "egowatch.stream.scoring.events.EventScoringWorker.run_step",
    "alerts committed": "egowatch.stream.alerting.worker.AlertWorker.run_step",
    "alerts sent in an open transaction": "kafka.KafkaProducer.flush",
    "transaction committed but not recorded": "kafka.KafkaProducer.commit_transaction",
    "progress recovered but not recorded": "egowatch.stream.kafka.outbox.read_offset_ranges",
}


def assert_exactly_once(store_path, topics, last_day, reject_count=0):
    expected = sorted(event["event_id"] for event in generate_payments(range(last_day + 1)))
    assert sorted(row["event_id"] for row in read_stored_rows(store_path)) == expected
    counts = read_status(store_path).counts
    # Deduplication by event_id must not conceal a message that was processed twice.
    assert counts["duplicates"] == counts["late"] == 0
    assert counts["messages"] == (last_day + 1 - WARM_UP_DAYS) * EVENTS_PER_DAY + reject_count
    alerts = read_stored_alerts(store_path, live_only=True)
    assert len(alerts) > last_day - WARM_UP_DAYS
    wait_until(lambda: len(topics.read_messages("alerts")) >= len(alerts))
    assert get_alert_ids(topics.read_messages("alerts")) == get_alert_ids(alerts)
    origins = [reject["origin"] for reject in topics.read_messages("rejects")]
    assert len(origins) == len(set(origins)) == reject_count


def test_exactly_once_after_kills_at_random_times(egowatch, start_service, topics, tmp_path):
    days = range(WARM_UP_DAYS, WARM_UP_DAYS + KILL_COUNT + 2)
    source = write_payment_days(tmp_path, range(days.stop))
    # With --explore, every slice has alerts that a kill could lose.
    trained_store, replay_options = tmp_path / "live", [*DETECTOR_OPTIONS, "--explore", "0.2"]
    warm_up = write_payment_days(tmp_path, range(WARM_UP_DAYS))
    egowatch("replay", warm_up, "--out", trained_store, *replay_options).assert_success()
    topics.create_topics(edges=3)
    rng, max_delay = random.Random(0), None
    options = ["--wait-for-training", "--publish-event-scores"]
    for day in days[1:]:
        topics.send_messages(
            "edges", [*generate_payments([day] if max_delay else days[:2]), b"invalid"]
        )
        service = start_service(trained_store, *options)
        service.wait_for_log("started")
        if max_delay:
            time.sleep(rng.uniform(0, max_delay))
        else:
            # The first iteration measures the time from start-up to the first published alert.
            started_at = time.monotonic()
            wait_until(lambda: topics.read_records("alerts"), service)
            max_delay = 1.1 * (time.monotonic() - started_at)
        service.kill_process()
    start_service(trained_store, *options, "--until-caught-up").assert_success()

    assert_exactly_once(trained_store, topics, days[-1], reject_count=KILL_COUNT + 1)
    scored_ids = sorted(message["event_id"] for message in topics.read_messages("event-scores"))
    assert scored_ids == sorted(event["event_id"] for event in generate_payments(days))
    egowatch("replay", source, "--out", tmp_path / "replay", *replay_options).assert_success()
    assert_same_scores(trained_store, tmp_path / "replay")
    assert get_alert_ids(read_stored_alerts(trained_store)) == get_alert_ids(
        read_stored_alerts(tmp_path / "replay")
    )


def test_exactly_once_after_a_kill_at_each_commit_step(start_service, topics, trained_store):
    topics.create_topics(edges=2)
    topics.send_messages("edges", generate_payments([WARM_UP_DAYS]))
    for day, (crash_point, target) in enumerate(CRASH_POINTS.items(), WARM_UP_DAYS + 1):
        topics.send_messages("edges", generate_payments([day]))
        patch = partial(forked.kill_after_call, target)
        service = start_service(trained_store, patches=[patch])
        assert service.wait_for_exit() == -signal.SIGKILL, crash_point
        if crash_point == "transaction committed but not recorded":
            assert read_status(trained_store).unpublished["alerts"]
            assert wait_until(lambda: topics.read_messages("alerts"))
    start_service(trained_store, "--until-caught-up").assert_success()

    assert_exactly_once(trained_store, topics, day)
    assert len(topics.read_messages("alerts", "read_uncommitted")) > len(
        topics.read_messages("alerts")
    )


def test_exactly_once_after_a_broker_restart(broker, start_service, topics, trained_store):
    topics.create_topics(edges=2)
    topics.send_messages("edges", generate_payments(range(WARM_UP_DAYS, WARM_UP_DAYS + 3)))
    # Kill the broker after a transaction's messages are sent, and before it commits.
    delayed_commit = partial(forked.delay_calls, "kafka.KafkaProducer.commit_transaction", 1)
    short_commit_timeout = partial(
        forked.set_attribute, "egowatch.stream.kafka.outbox._COMMIT_TIMEOUT_SECONDS", 4
    )
    service = start_service(trained_store, patches=[delayed_commit, short_commit_timeout])
    service.wait_for_log("started")
    wait_until(lambda: topics.read_records("alerts", "read_uncommitted"), service)
    disconnected_producer = topics.create_producer()
    disconnected_producer.partitions_for(topics["edges"])
    broker.kill_server()
    try:
        disconnected_producer.send(topics["edges"], b"discarded on close, and never delivered")
        force_close_producer(disconnected_producer)
        wait_until(
            lambda: any("Kafka" in fault for fault in read_status(trained_store).health), service
        )
    finally:
        broker.start_server()
    last_day = WARM_UP_DAYS + 6
    topics.send_messages("edges", generate_payments(range(WARM_UP_DAYS + 3, last_day + 1)))
    wait_until(
        lambda: read_status(trained_store).counts["edges"] >= last_day * EVENTS_PER_DAY, service
    )
    wait_until(lambda: not read_status(trained_store).unscored_spans, service)
    wait_until(lambda: not read_status(trained_store).unpublished["alerts"], service)
    service.stop_process()
    start_service(trained_store, "--until-caught-up").assert_success()
    assert_exactly_once(trained_store, topics, last_day)
