import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from egowatch.errors import EgowatchError
from egowatch.snapshots.events import Events
from egowatch.snapshots.labels import get_effective_labels
from egowatch.snapshots.store.catalogue import tables
from egowatch.stream.alerting.verdicts import record_verdict
from egowatch.stream.ingest.event_buffer import REPLAYED_UNTIL
from tests.stream.event_builders import (
    build_edge_table,
    build_node_table,
    generate_background_events,
)
from tests.streams import DAY, build_label_events


def compute_effective_labels(harness, before_slice):
    """Process the slices before `before_slice`. Return (id, slice, label, known_slice) tuples."""
    harness.raise_alerts(before_slice)
    labels = get_effective_labels(harness.store.files.read_slices("labels"), DAY)
    return [tuple(row.values()) for row in labels.to_pylist()]


def read_verdict_log(store):
    return store.fetch_rows(tables.verdicts.select().order_by(tables.verdicts.c.seq))


@pytest.mark.parametrize(
    ("verdicts", "expected_label"),
    [
        (["confirmed"], 1),
        (["confirmed", "dismissed"], 0),
        (["dismissed", "withdrawn", "confirmed"], 1),
        (["confirmed", "withdrawn"], None),
    ],
)
def test_last_verdict_becomes_label_known_from_open_slice(create_harness, verdicts, expected_label):
    harness = create_harness(label_delay="90d").add_events(generate_background_events(range(3)))
    alert = harness.raise_alerts(3)[0]
    with harness.store.commit() as commit:
        commit.set_metadata(REPLAYED_UNTIL, 3 * DAY)
    for verdict in verdicts:
        record_verdict(harness.store, alert.alert_id, verdict, "an analyst", "a note")
    expected_labels = [] if expected_label is None else [(alert.entity, 0, expected_label, 3)]
    assert compute_effective_labels(harness, 4) == expected_labels
    log = read_verdict_log(harness.store)
    assert [row.verdict for row in log] == verdicts
    assert {row.analyst for row in log} == {"an analyst"}
    assert log[-1].decided_at == pytest.approx(time.time(), abs=600)
    (row,) = harness.store.fetch_rows(tables.alerts.select().filter_by(alert_id=alert.alert_id))
    assert row.verdict == (None if expected_label is None else verdicts[-1])


def test_verdict_replaces_earlier_label_and_appears_in_later_evidence(create_harness):
    harness = create_harness().add_events(
        generate_background_events(range(2)),
        Events(nodes=build_node_table(["mule"], 0, 9)),
        build_label_events({"id": "mule", "ts": 0, "label": 0}),
    )
    record_verdict(harness.store, harness.raise_alerts(2)[0].alert_id, "confirmed", "an analyst")
    payment = build_edge_table(["mule"], ["payee"], 3)
    harness.add_events(
        generate_background_events([3]),
        Events(nodes=build_node_table(["payee"], 3, 9), edges=payment),
    )
    assert compute_effective_labels(harness, 4) == [("mule", 0, 1, 2)]
    (payee_alert,) = (alert for alert in harness.read_alerts() if alert.entity == "payee")
    neighbours = payee_alert.evidence.neighbours
    assert [(neighbour.id, neighbour.label) for neighbour in neighbours] == [("mule", 1)]


def test_confirmation_overrides_dismissal_of_other_alert_on_same_node(create_harness):
    harness = create_harness(alert_budget="20/1d").add_events(
        generate_background_events([0]), Events(nodes=build_node_table(["x"], 0, 7))
    )
    harness.raise_alerts()
    alerts = harness.add_events(Events(nodes=build_node_table(["x"], 0.5, 12))).raise_alerts(1)
    confirmed_id, dismissed_id = (alert.alert_id for alert in alerts if alert.entity == "x")
    record_verdict(harness.store, confirmed_id, "confirmed", "an analyst")
    record_verdict(harness.store, dismissed_id, "dismissed", "an analyst")
    assert compute_effective_labels(harness, 2) == [("x", 0, 1, 1)]
    record_verdict(harness.store, confirmed_id, "withdrawn", "an analyst")
    assert compute_effective_labels(harness, 3) == [("x", 0, 0, 2)]


def test_concurrent_verdicts_result_in_label_of_last_commit(create_harness):
    harness = create_harness().add_events(generate_background_events([0]))
    alert_ids = [alert.alert_id for alert in harness.raise_alerts(1)]

    def record_on_all_alerts(verdict):
        record_verdict(harness.store, alert_ids, verdict, "an analyst")

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(record_on_all_alerts, ["confirmed", "dismissed"] * 4))
    log = read_verdict_log(harness.store)
    assert len(log) == 8 * len(alert_ids)
    labels = [label for _, _, label, _ in compute_effective_labels(harness, 2)]
    assert labels == [log[-1].verdict == "confirmed"] * len(alert_ids)


@pytest.mark.parametrize(
    ("extra_alert_ids", "overrides", "message"),
    [
        (["unknown"], {}, "no alert 'unknown'"),
        ([], {"verdict": "maybe"}, "not 'maybe'"),
        ([], {"analyst": " "}, "analyst's name"),
        ([], {"note": "x" * 10_001}, "10,000 characters"),
        ([], {"note": "\0"}, "NUL"),
    ],
)
def test_invalid_verdict_is_rejected_atomically(
    create_harness, extra_alert_ids, overrides, message
):
    harness = create_harness().add_events(generate_background_events([0]))
    alert_ids = [harness.raise_alerts(1)[0].alert_id, *extra_alert_ids]
    arguments = {"verdict": "confirmed", "analyst": "an analyst"} | overrides
    with pytest.raises(EgowatchError, match=message):
        record_verdict(harness.store, alert_ids, **arguments)
    assert read_verdict_log(harness.store) == []
    assert harness.store.files.list_files("inbox_labels") == []
