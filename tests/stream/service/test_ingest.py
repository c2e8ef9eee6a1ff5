"""Ingestion from a real broker: message formats, read settings, transactions and lost offsets."""

import json
from functools import partial

import pyarrow as pa
import pytest
from kafka import TopicPartition

from tests import forked
from tests.live import KAFKA_MARKS
from tests.live_streams import build_edge, get_timestamp, read_status, read_stored_rows

pytestmark = KAFKA_MARKS


@pytest.fixture
def store_path(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def catch_up(start_service, store_path):
    """Runs the service until it has caught up, and returns the `src` of every stored edge."""

    def run_and_list_sources(*options, **keywords):
        start_service(store_path, "--until-caught-up", *options, **keywords).assert_success()
        return sorted(row["src"] for row in read_stored_rows(store_path))

    return run_and_list_sources


def encode_edge(src):
    return json.dumps(build_edge(0, src=src)).encode()


def test_invalid_messages_are_published_to_rejects_topic_with_origin(catch_up, topics):
    topics.create_topics(edges=1)
    invalid_values = [
        None,
        b"\xff\xfe poison",
        b"[1]",
        b"",
        {"src": "x", "ts": get_timestamp(0)},
        b"\xff" * 4 + b"junk",
    ]
    topics.send_messages(
        "edges", [encode_edge("first"), *invalid_values, encode_edge("last")], key=b"\xff\xfe"
    )

    assert catch_up() == ["first", "last"]
    reasons = {reject["origin"]: reject["reason"] for reject in topics.read_messages("rejects")}
    origins = [f"{topics['edges']}[0] offset {offset}" for offset in range(1, 7)]
    assert sorted(reasons) == origins
    assert {tuple(reject) for reject in topics.read_messages("rejects")} == {
        ("origin", "reason", "record")
    }
    assert "tombstone" in reasons[origins[0]]
    assert "dst" in reasons[origins[4]]


def test_all_codecs_and_message_formats_are_ingested(catch_up, topics):
    topics.create_topics(edges=1)
    codecs = ["gzip", "lz4", "snappy", "zstd"]
    for codec in codecs:
        topics.send_messages(
            "edges", [build_edge(0, src=codec, note="x" * 500)], compression_type=codec
        )
    rows, sink = pa.Table.from_pylist([build_edge(0, src="arrow")] * 2), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    topics.send_messages(
        "edges", [sink.getvalue().to_pybytes(), b"\0\0\0\0\7" + encode_edge("framed")]
    )
    assert catch_up() == ["arrow", "arrow", "framed", *codecs]


def test_custom_topic_and_field_names_are_used(catch_up, topics):
    topics.create_topics(payments=1)
    topics.send_messages(
        "payments", [{"From": "ann", "To": "bob", "When": get_timestamp(0) * 1000}, b"poison"]
    )
    topic_options = ["--edges-topic", topics["payments"], "--rejects-topic", topics["dead"]]
    map_options = ["--map", "src=From", "--map", "dst=To", "--map", "ts=When"]
    assert catch_up(*topic_options, *map_options, "--time-unit", "ms") == ["ann"]
    assert len(topics.read_messages("dead")) == 1


def test_missing_map_option_stops_service_without_committing_offsets(
    catch_up, start_service, topics, store_path
):
    topics.create_topics(edges=1)
    topics.send_messages("edges", [{"From": "ann", "dst": "bob", "ts": get_timestamp(0)}] * 100)
    assert "pass --map src=NAME" in start_service(store_path).assert_failure()
    assert catch_up("--map", "src=From") == ["ann"] * 100

    topics.send_messages("edges", [{"dst": "bob", "ts": get_timestamp(0)}] * 100)
    assert "pass --map src=NAME" in start_service(store_path).assert_failure()
    catch_up("--tolerate-rejects")
    assert read_status(store_path).counts["rejects"] == 100


def test_field_types_are_kept_across_restarts(catch_up, topics, store_path):
    topics.create_topics(edges=1)
    edge = {"src": "ann", "dst": "bob", "ts": get_timestamp(0)}
    topics.send_messages("edges", [edge | {"fee": index} for index in range(100)])
    catch_up()
    topics.send_messages("edges", [edge | {"src": "eve", "fee": "waived"}])
    assert set(catch_up()) == {"ann"}
    status = read_status(store_path)
    assert status.counts["rejects"] == 1
    assert {field.field: field.detail for field in status.fields}["fee"] == "number"


def test_invalid_messages_do_not_stop_service_with_verified_settings(catch_up, topics, store_path):
    topics.create_topics(edges=1, labels=1)
    topics.send_messages("edges", [encode_edge("good")])
    catch_up()
    for role in ("edges", "labels"):
        topics.send_messages(role, [{"dst": "bob", "ts": get_timestamp(0)}] * 100)
    assert catch_up() == ["good"]
    assert read_status(store_path).counts["rejects"] == 200


def test_aborted_transactions_and_trailing_marker_are_skipped(catch_up, topics, store_path):
    topics.create_topics(edges=1)
    with topics.create_producer(transactional_id=topics.prefix) as producer:
        producer.init_transactions()
        for src in ("aborted", "committed", "aborted"):
            producer.begin_transaction()
            producer.send(topics["edges"], encode_edge(src)).get()
            (producer.abort_transaction if src == "aborted" else producer.commit_transaction)()
        producer.begin_transaction()
        producer.send(topics["edges"], encode_edge("uncommitted")).get()
        assert catch_up() == ["committed"]
    assert read_status(store_path).partitions[0].next_offset == 6


def test_exceeding_poll_interval_does_not_duplicate_events(catch_up, topics):
    topics.create_topics(edges=1)
    topics.send_messages("edges", [encode_edge("one"), encode_edge("two"), encode_edge("zed")])
    patches = [
        partial(forked.set_consumer_options, max_poll_interval_ms=100),
        partial(forked.set_attribute, "egowatch.stream.kafka.reader._MAX_BATCH_MESSAGES", 1),
        partial(
            forked.delay_calls, "egowatch.stream.ingest.event_buffer.EventBuffer.stage_events", 0.4
        ),
    ]
    assert catch_up(patches=patches) == ["one", "two", "zed"]


def test_deleted_unread_offsets_stop_start_up_unless_skipped(
    catch_up, start_service, topics, store_path
):
    topics.create_topics(edges=1)
    topics.send_messages("edges", [encode_edge("read")])
    catch_up()
    topics.send_messages(
        "edges", [encode_edge("lost"), encode_edge("lost"), encode_edge("retained")]
    )
    with topics.create_admin_client() as admin:
        admin.delete_records({TopicPartition(topics["edges"], 0): 3})

    error_message = start_service(store_path).assert_failure()
    assert "deleted offsets 1 to 2" in error_message and "--skip-lost-events" in error_message
    assert catch_up("--skip-lost-events") == ["read", "retained"]
    assert read_status(store_path).counts["gaps"] == 1


def test_deleted_unread_offsets_stop_running_service(start_service, topics, store_path):
    topics.create_topics(edges=1)
    topics.send_messages("edges", [encode_edge("lost"), encode_edge("retained")])
    signal_file = store_path.with_name("resume")
    service = start_service(
        store_path, patches=[partial(forked.pause_topic, topics["edges"], signal_file)]
    )
    service.wait_for_log("reading")
    with topics.create_admin_client() as admin:
        admin.delete_records({TopicPartition(topics["edges"], 0): 1})
    signal_file.touch()
    assert "Kafka has deleted offsets" in service.assert_failure()


def test_recreated_topic_is_detected(catch_up, start_service, topics, store_path):
    topics.create_topics(edges=1)
    topics.send_messages("edges", [encode_edge("old")])
    catch_up()
    with topics.create_admin_client() as admin:
        admin.delete_topics([topics["edges"]])
    topics.create_topics(edges=1)
    topics.send_messages("edges", [encode_edge("new"), encode_edge("newer")])

    assert "was recreated" in start_service(store_path).assert_failure()
    assert catch_up("--skip-lost-events") == ["new", "newer", "old"]
