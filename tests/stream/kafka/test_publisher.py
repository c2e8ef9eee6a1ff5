import json
import random
import time

import pytest
from aiokafka import TopicPartition

from egowatch.config.settings import load_settings, read_config
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder
from egowatch.stream.kafka.decoding import BatchDecoder
from egowatch.stream.kafka.reader import FetchedRange, MessageBatch
from tests.live import KAFKA_MARKS
from tests.live_streams import (
    build_edge,
    generate_payments,
    get_timestamp,
    read_status,
    read_stored_rows,
)

pytestmark = KAFKA_MARKS


def write_jsonl(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


@pytest.fixture
def shuffled_source(tmp_path):
    edges = generate_payments([0, 1])
    random.Random(0).shuffle(edges)
    (tmp_path / "stream").mkdir()
    write_jsonl(
        tmp_path / "stream" / "edges.jsonl", [*edges, {"src": "no dst", "ts": get_timestamp(0)}]
    )
    write_jsonl(
        tmp_path / "stream" / "labels.jsonl", [{"id": "user1", "ts": get_timestamp(0), "label": 1}]
    )
    return tmp_path / "stream"


def test_partitions_are_in_time_order_and_keyed_by_entity(egowatch, topics, shuffled_source):
    publisher = egowatch("publish", shuffled_source, *topics.options, "--partitions", 3)
    assert f"{topics['edges']}: 120 events" in publisher.assert_success()
    assert "1 left out: dst is missing" in publisher.stderr_text

    records = topics.read_records("edges")
    assert all(record.key.decode() == json.loads(record.value)["src"] for record in records)
    for partition in range(3):
        times = [
            json.loads(record.value)["ts"] for record in records if record.partition == partition
        ]
        assert times and times == sorted(times)
    assert topics.read_records("labels")[0].timestamp <= min(record.timestamp for record in records)


def test_arrow_and_json_messages_produce_the_same_store(
    egowatch, topics, shuffled_source, tmp_path
):
    for message_format in ("json", "arrow"):
        options = ["--bootstrap", topics.bootstrap, "--topic-prefix", topics[message_format]]
        egowatch(
            "publish", shuffled_source, *options, "--format", message_format, "--partitions", 2
        ).assert_success()
        egowatch(
            "run", "--store", tmp_path / message_format, *options, "--until-caught-up"
        ).assert_success()
    assert read_status(tmp_path / "arrow").counts["messages"] == 2
    for table, expected_count in (("edges", 120), ("labels", 1)):
        assert len(read_stored_rows(tmp_path / "json", table)) == expected_count
        assert read_stored_rows(tmp_path / "json", table) == read_stored_rows(
            tmp_path / "arrow", table
        )


def test_service_derives_only_what_publish_has_not(egowatch, topics, tmp_path):
    records = [build_edge(0, fee=fee, state=state) for fee, state in ((500, "ok"), (1, "void"))]
    (config := tmp_path / "settings.toml").write_text(
        """derive = ["fee=fee / 100"]\nwhere = "state = 'ok'"\nignore = "state"\n"""
    )
    options = [*topics.options, "--config", config]
    publisher = egowatch("publish", write_jsonl(tmp_path / "edges.jsonl", records), *options)
    publisher.assert_success()
    assert "1 filtered by --where" in publisher.stderr_text
    topics.send_messages("edges", records)
    messages, topic = topics.read_records("edges"), topics["edges"]
    batch = MessageBatch({TopicPartition(topic, 0): FetchedRange(0, 3, messages)}, 0)
    message_decoder = MessageDecoder(load_settings(read_config(config)).reading)
    (events,) = BatchDecoder(message_decoder, {topic: "edges"}, 0, None).decode_chunks(batch)
    assert (events.edges["num_fee"].to_pylist(), events.filtered_count) == ([5, 5], 1)


def test_speed_limits_the_publishing_rate(egowatch, topics, tmp_path):
    source = write_jsonl(
        tmp_path / "edges.jsonl", [build_edge(0), build_edge(0, 30), build_edge(0, 60)]
    )
    started_at = time.time()
    egowatch("publish", source, *topics.options, "--speed", 60).assert_success()
    send_delays = [record.timestamp / 1000 - started_at for record in topics.read_records("edges")]
    assert len(send_delays) == 3 and send_delays[1] >= 0.5 and send_delays[2] >= 1


def test_message_above_the_topic_size_limit_is_an_error(egowatch, topics, tmp_path):
    topics.create_topics({"max.message.bytes": "300"}, edges=1)
    source = write_jsonl(tmp_path / "edges.jsonl", [build_edge(0, note="x" * 400)])
    assert "max.message.bytes" in egowatch("publish", source, *topics.options).assert_failure()


def test_nodes_and_edges_are_interleaved_so_that_no_topic_becomes_idle(egowatch, topics, tmp_path):
    (tmp_path / "stream").mkdir()
    nodes = [
        {"id": "a", "ts": get_timestamp(0, second), "note": "x" * 4000} for second in range(300)
    ]
    write_jsonl(tmp_path / "stream" / "nodes.jsonl", nodes)
    write_jsonl(
        tmp_path / "stream" / "edges.jsonl", [build_edge(0, second) for second in range(300)]
    )
    egowatch("publish", tmp_path / "stream", *topics.options).assert_success()
    assert topics.read_records("edges")[0].timestamp <= topics.read_records("nodes")[150].timestamp
