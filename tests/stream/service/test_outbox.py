import json
import shutil
from contextlib import ExitStack

import pytest

from egowatch.config.kafka import KafkaSettings
from egowatch.config.service import ServiceSettings
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.catalogue.tables import rejects
from egowatch.stream.alerting.alert import decode_alert
from egowatch.stream.kafka.admin import Admin
from egowatch.stream.kafka.connection import Connection
from egowatch.stream.kafka.feeds import open_feeds
from egowatch.stream.kafka.outbox import Outbox
from tests.live import KAFKA_MARKS, wait_until
from tests.live_streams import (
    WARM_UP_DAYS,
    generate_payments,
    get_alert_ids,
    read_status,
    read_stored_alerts,
)

pytestmark = KAFKA_MARKS


@pytest.fixture
def input_events(topics):
    topics.create_topics(edges=1)
    topics.send_messages("edges", generate_payments(range(WARM_UP_DAYS, WARM_UP_DAYS + 3)))


def wait_for_alerts(topics, min_count):
    return wait_until(lambda: len(alerts := topics.read_messages("alerts")) >= min_count and alerts)


def test_alert_above_the_topic_size_limit_is_truncated(
    start_service, topics, trained_store, input_events
):
    topics.create_topics({"max.message.bytes": "1100"}, alerts=2)
    start_service(trained_store, "--until-caught-up").assert_success()
    expected = read_stored_alerts(trained_store, live_only=True)
    alerts = wait_for_alerts(topics, len(expected))
    assert get_alert_ids(alerts) == get_alert_ids(expected)
    truncated_alerts = [alert for alert in alerts if alert.get("truncated")]
    assert truncated_alerts and all(
        decode_alert(json.dumps(alert)).reasons for alert in truncated_alerts
    )


def test_alerts_too_large_after_truncation_stay_unpublished(
    start_service, topics, trained_store, input_events
):
    topics.create_topics({"max.message.bytes": "400"}, alerts=1)
    assert (
        "raise max.message.bytes"
        in start_service(trained_store, "--until-caught-up").assert_failure()
    )
    assert read_status(trained_store).unpublished["alerts"]
    start_service(
        trained_store, "--until-caught-up", "--alerts-topic", topics["unlimited"]
    ).assert_success()
    assert wait_until(lambda: topics.read_messages("unlimited"))
    assert not read_status(trained_store).unpublished["alerts"]


def test_store_restored_from_a_backup_publishes_no_duplicate_alert(
    start_service, topics, trained_store, tmp_path
):
    topics.create_topics(edges=1)
    start_service(trained_store, "--until-caught-up").assert_success()
    backup = shutil.copytree(trained_store, tmp_path / "backup")
    topics.send_messages("edges", generate_payments(range(WARM_UP_DAYS, WARM_UP_DAYS + 3)))
    start_service(trained_store, "--until-caught-up").assert_success()
    topics.send_messages("edges", generate_payments([WARM_UP_DAYS + 3]))
    start_service(backup, "--until-caught-up").assert_success()

    expected = read_stored_alerts(backup, live_only=True)
    assert len(expected) > len(read_stored_alerts(trained_store, live_only=True)) > 0
    assert get_alert_ids(wait_for_alerts(topics, len(expected))) == get_alert_ids(expected)


def test_store_copies_on_different_topics_do_not_fence_each_other(topics, trained_store, tmp_path):
    store_copy = shutil.copytree(trained_store, tmp_path / "copy")
    with ExitStack() as stack:
        outboxes = []
        for store_path in (trained_store, store_copy):
            settings = KafkaSettings(
                bootstrap=topics.bootstrap, topic_prefix=topics[store_path.name]
            )
            store = stack.enter_context(Store(store_path))
            admin = stack.enter_context(Admin(Connection(settings)))
            outboxes.append((store, Outbox(store, admin, open_feeds(store, ServiceSettings())[1])))
            stack.callback(outboxes[-1][1].close)
            assert not outboxes[-1][1].run_step()
        for store, outbox in outboxes:
            with store.commit() as commit:
                commit.execute(rejects.insert().values(payload="{}"))
            assert outbox.run_step()
