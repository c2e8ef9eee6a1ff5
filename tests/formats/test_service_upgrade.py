"""`egowatch run` resumes consuming and publishing where the killed version 1 service stopped."""

import json

import pytest

from egowatch.stream.monitoring.status import get_store_status
from tests.formats.recordings import POSTGRESQL
from tests.live import KAFKA_MARKS, Topics, wait_until

pytestmark = KAFKA_MARKS


def recreate_input_topics(topics, recorded_store, partition_rows):
    """Make this broker's input topics equivalent to those that the store has consumed.

    A broker assigns topic ids at random, so the new ids are written into the version 1 catalogue.
    Each consumed offset is filled with an invalid message, which becomes a reject if it is read.
    """
    for suffix in ("edges", "nodes", "labels"):
        rows = [row for row in partition_rows if row["topic"] == topics[suffix]]
        topics.create_topics(**{suffix: len(rows)})
        for row in rows:
            topics.send_messages(suffix, [b"consumed"] * row["next_offset"], row["partition"])
        with topics.create_admin_client() as admin:
            (description,) = admin.describe_topics([topics[suffix]])
        recorded_store.execute_sql(
            "UPDATE partitions SET topic_id = :topic_id WHERE topic = :topic",
            topic_id=str(description["topic_id"]),
            topic=topics[suffix],
        )


@pytest.mark.parametrize("recorded_store", ["sqlite", POSTGRESQL], indirect=True)
def test_service_resumes_at_stored_offsets_and_publishes_each_entry_once(
    recorded_store, broker, egowatch
):
    recording = recorded_store.read_recording()
    tables, recorded_counts = recording["tables"], recording["status"]["counts"]
    outboxes = {row["name"]: row for row in tables["outboxes"]}
    topics = Topics(broker.bootstrap)
    topics.prefix = outboxes["alerts"]["topic"].removesuffix(".alerts")
    recreate_input_topics(topics, recorded_store, tables["partitions"])
    # The output topics start empty, so only the catalogue can prevent a repeated message. It lists
    # two alerts that were delivered after its last published sequence number.
    assert len(outboxes["alerts"]["found"]) == 2
    expected_alerts = [
        json.loads(row["payload"])
        for row in tables["alerts"]
        if row["alert_id"] not in recording["published_alert_ids"]
    ]
    assert len(expected_alerts) == 22
    # In the open slice and within the allowed lateness, so that no alert is raised.
    open_slice = tables["spans"][-1]["last_slice"] + 1
    topics.send_messages("edges", [{"src": "a", "dst": "b", "ts": open_slice * 86_400 + 85_000}])

    kafka_options = ["--bootstrap", broker.bootstrap, "--topic-prefix", topics.prefix]
    service_options = ["--publish-scores", "--idle-timeout", "1h", "--allowed-lateness", "1d"]
    service = egowatch("run", *recorded_store.options, *kafka_options, *service_options)
    service.wait_for_log("started")
    with recorded_store.open_store() as store:
        wait_until(lambda: store.get_counters()["messages"] > recorded_counts["messages"], service)
        wait_until(lambda: not any(get_store_status(store).unpublished.values()), service)
        service.stop_process()
        status = get_store_status(store)

    assert status.counts == recorded_counts | {
        "messages": recorded_counts["messages"] + 1,
        "filtered": 0,
    }
    assert status.waiting == recording["status"]["waiting"] + 1
    wait_until(lambda: all(topics.read_records(name) for name in outboxes))
    assert topics.read_messages("alerts") == expected_alerts
    assert topics.read_messages("rejects") == [json.loads(tables["rejects"][-1]["payload"])]
    (score_file,) = (
        row
        for row in tables["parts"]
        if row["kind"] == "scores" and row["first_slice"] == tables["spans"][-1]["first_slice"]
    )
    scores = [(row["id"], row["slice_start"]) for row in topics.read_messages("scores")]
    assert len(scores) == len(set(scores)) == score_file["rows"]
