"""Event-time behaviour on a real broker. The streams are too small to train a model on."""

import json
import time
from functools import partial

import pytest

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.spans import get_last_span
from tests import forked
from tests.live import KAFKA_MARKS, wait_until
from tests.live_streams import FIRST_DAY, build_edge, get_timestamp, read_status, read_stored_rows

pytestmark = KAFKA_MARKS

LONG_IDLE_TIMEOUT = ["--idle-timeout", "1h"]
SHORT_IDLE_TIMEOUT = ["--idle-timeout", "500ms"]


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "store"


def read_stored_days(store_path, kind="edges"):
    """Return the slice of each stored row, in days since `FIRST_DAY`."""
    return [row["slice"] - FIRST_DAY for row in read_stored_rows(store_path, kind)]


def wait_for_message_count(store_path, expected_count, service):
    wait_until(lambda: read_status(store_path).counts["messages"] == expected_count, service)


def test_slice_waits_for_every_partition_and_late_events_join_the_open_slice(
    start_service, topics, store_path
):
    topics.create_topics(edges=2)
    topics.send_messages("edges", [build_edge(0, event_id="x"), build_edge(5)], partition=0)
    topics.send_messages("edges", [build_edge(0, event_id="x"), build_edge(1, 30)], partition=1)
    service = start_service(store_path, *LONG_IDLE_TIMEOUT, "--allowed-lateness", "1m")
    service.wait_for_log("started")
    wait_until(lambda: read_status(store_path).watermark, service)
    assert read_status(store_path).watermark.timestamp() == get_timestamp(1, -30)

    topics.send_messages("edges", [build_edge(0, 7), build_edge(1, 60)], partition=1)
    wait_until(lambda: read_stored_days(store_path) == [0, 0], service)
    topics.send_messages("edges", [build_edge(0, 9), build_edge(2, 60)], partition=1)
    wait_until(lambda: read_stored_days(store_path) == [0, 0, 1, 1, 1], service)
    counts = read_status(store_path).counts
    assert (counts["late"], counts["duplicates"]) == (1, 1)


def test_far_future_event_is_rejected_and_makes_no_event_late(start_service, topics, store_path):
    topics.create_topics(edges=1)
    topics.send_messages(
        "edges", [build_edge(0), build_edge(1, 10), build_edge(0) | {"ts": "2200-01-01T00:00:00Z"}]
    )
    service = start_service(store_path, *LONG_IDLE_TIMEOUT)
    assert "--max-future" in service.wait_for_log("records rejected")["reason"]
    wait_until(lambda: read_stored_days(store_path) == [0], service)
    topics.send_messages("edges", [build_edge(1, 20), build_edge(2, 10)])
    wait_until(lambda: read_stored_days(store_path) == [0, 1, 1], service)
    assert read_status(store_path).counts["late"] == 0


def test_idle_live_stream_closes_its_last_slice_permanently(start_service, topics, store_path):
    topics.create_topics(edges=2, nodes=1)
    service = start_service(store_path, "--slice", "1s", *SHORT_IDLE_TIMEOUT)
    service.wait_for_log("reading")
    topics.send_messages("edges", [build_edge(0) | {"ts": time.time()}])
    wait_until(lambda: len(read_stored_rows(store_path, "node_scores")) == 2, service)
    with Store(store_path) as store:
        wait_until(lambda: not get_last_span(store).provisional, service)


def test_idle_slice_stays_open_until_its_end_time(start_service, topics, store_path):
    topics.create_topics(edges=1)
    topics.send_messages("edges", [build_edge(0) | {"ts": time.time()}])
    service = start_service(store_path, "--slice", "100000d", *SHORT_IDLE_TIMEOUT)
    service.wait_for_log("started")
    wait_until(
        lambda: any(partition.idle for partition in read_status(store_path).partitions), service
    )
    service.stop_process()
    assert read_status(store_path).waiting == 1 and not read_stored_rows(store_path)


def test_paused_historical_stream_is_scored_and_resumes_without_late_events(
    start_service, topics, store_path
):
    topics.create_topics(edges=1)
    topics.send_messages("edges", [build_edge(0), build_edge(1, 10)])
    service = start_service(store_path, *SHORT_IDLE_TIMEOUT)
    service.wait_for_log("started")
    wait_until(lambda: read_stored_days(store_path, "node_scores") == [0, 0, 1, 1], service)
    topics.send_messages("edges", [build_edge(1, 20, dst="c"), build_edge(2)])
    wait_until(
        lambda: read_stored_days(store_path, "node_scores") == [0, 0, 1, 1, 1, 2, 2], service
    )
    assert read_status(store_path).counts["late"] == 0


def test_labels_are_read_to_their_end_offset_before_a_slice_closes(
    start_service, topics, store_path
):
    topics.create_topics(edges=1, labels=1)
    topics.send_messages(
        "labels", [{"id": f"n{index}", "ts": get_timestamp(0), "label": 0} for index in range(12)]
    )
    topics.send_messages("edges", [build_edge(0), build_edge(1, 10)])
    resume_file = store_path.with_name("resume")
    service = start_service(
        store_path,
        *LONG_IDLE_TIMEOUT,
        patches=[partial(forked.pause_topic, topics["labels"], resume_file)],
    )
    service.wait_for_log("started")
    wait_until(lambda: read_status(store_path).watermark, service)
    assert not read_stored_days(store_path)
    resume_file.touch()
    wait_until(lambda: read_stored_days(store_path), service)
    assert read_stored_days(store_path, "labels") == [0] * 12


def test_partitions_and_topics_added_later_are_consumed(start_service, topics, store_path):
    topics.create_topics(edges=1)
    topics.send_messages("edges", [build_edge(0)])
    service = start_service(store_path, *LONG_IDLE_TIMEOUT)
    service.wait_for_log("started")
    wait_for_message_count(store_path, 1, service)
    with topics.create_admin_client() as admin:
        admin.create_partitions({topics["edges"]: 2})
    topics.create_topics(nodes=1)
    wait_until(lambda: len(service.find_logs("reading")[-1]["partitions"]) == 3, service)

    topics.send_messages("edges", [build_edge(3)], partition=0)
    topics.send_messages("edges", [build_edge(0, 5), build_edge(3)], partition=1)
    topics.send_messages(
        "nodes", [{"id": "a", "ts": get_timestamp(0)}, {"id": "a", "ts": get_timestamp(3)}]
    )
    wait_until(
        lambda: (
            read_stored_days(store_path) == [0, 0] and read_stored_days(store_path, "nodes") == [0]
        ),
        service,
    )
    assert read_status(store_path).counts["late"] == 0


def test_open_transaction_keeps_its_partition_active(start_service, topics, store_path):
    topics.create_topics(edges=2)
    with topics.create_producer(transactional_id=topics.prefix) as producer:
        producer.init_transactions()
        producer.begin_transaction()
        producer.send(
            topics["edges"], b'{"src": 1, "dst": 2, "ts": %d}' % get_timestamp(0), partition=0
        ).get()
        topics.send_messages("edges", [build_edge(0), build_edge(2)], partition=1)
        service = start_service(store_path, *SHORT_IDLE_TIMEOUT)
        service.wait_for_log("started")
        wait_until(
            lambda: (
                [partition.idle for partition in read_status(store_path).partitions]
                == [False, True]
            ),
            service,
        )
        producer.commit_transaction()
    wait_until(lambda: read_stored_days(store_path) == [0, 0, 2], service)
    assert read_status(store_path).counts["late"] == 0


def test_partition_ahead_of_the_watermark_is_paused(start_service, topics, store_path):
    topics.create_topics(edges=2)
    topics.send_messages("edges", [build_edge(0)], partition=0)
    topics.send_messages("edges", [build_edge(5, second) for second in range(20)], partition=1)
    small_backlog = partial(
        forked.set_attribute, "egowatch.stream.service.ingest.MAX_BACKLOG_EVENTS", 10
    )
    service = start_service(store_path, *LONG_IDLE_TIMEOUT, patches=[small_backlog])
    service.wait_for_log("pausing")
    topics.send_messages("edges", [build_edge(0, 1)], partition=0)
    wait_for_message_count(store_path, 22, service)
    topics.send_messages("edges", [build_edge(6)], partition=1)
    topics.send_messages("edges", [build_edge(0, 2)], partition=0)
    expected_offsets_and_lags = [(3, 0), (20, 1)]
    wait_until(
        lambda: (
            [(item.next_offset, item.lag) for item in read_status(store_path).partitions]
            == expected_offsets_and_lags
        ),
        service,
    )

    topics.send_messages("edges", [build_edge(7)], partition=0)
    wait_for_message_count(store_path, 25, service)


def test_small_slices_are_compacted_into_few_files(start_service, topics, store_path):
    topics.create_topics(edges=1)
    one_slice_per_span = partial(
        forked.set_attribute, "egowatch.stream.slicing.span_planning.MAX_SPAN_EVENTS", 1
    )
    topics.send_messages("edges", [build_edge(0, second) for second in range(40)])
    start_service(
        store_path, "--slice", "1s", "--until-caught-up", patches=[one_slice_per_span]
    ).assert_success()
    assert len(read_stored_rows(store_path)) == 40
    assert len(list((store_path / "snapshots" / "edges").iterdir())) == 2 + 8


def test_partition_with_only_stale_events_does_not_block_the_watermark(
    start_service, topics, store_path
):
    topics.create_topics(edges=1, nodes=1)
    topics.send_messages("edges", [build_edge(0), build_edge(1, 10)])
    service = start_service(store_path, *SHORT_IDLE_TIMEOUT)
    service.wait_for_log("started")
    wait_until(lambda: read_stored_days(store_path) == [0, 1], service)
    with topics.create_producer() as producer:

        def send_stale_node_and_check_slice_closed():
            producer.send(topics["nodes"], b'{"id": "a", "ts": 1000}').get()
            return 2 in read_stored_days(store_path)

        wait_until(
            lambda: send_stale_node_and_check_slice_closed() or read_status(store_path).waiting > 1,
            service,
        )
        producer.send(topics["edges"], json.dumps(build_edge(2, 10)).encode()).get()
        wait_until(send_stale_node_and_check_slice_closed, service)
    assert read_status(store_path).counts["late"] > 0


def test_last_payment_of_a_quiet_stream_alerts_inside_the_open_slice(
    start_service, topics, trained_store
):
    topics.create_topics(edges=2)
    service = start_service(trained_store, *SHORT_IDLE_TIMEOUT)
    # Its own time is the clock's, so no watermark passes it and its slice cannot close.
    payment = {"src": "user1", "dst": "user2", "ts": time.time() - 6, "amount": 9_000_000}
    topics.send_messages("edges", [payment | {"event_id": "huge"}])
    (alert,) = wait_until(lambda: topics.read_messages("alerts"), service)
    assert (alert["detector"], alert["entity"]) == ("tabular", "user1")
    assert alert["evidence"]["event"]["event_id"] == "huge"
    assert "huge" not in {row["event_id"] for row in read_stored_rows(trained_store)}
