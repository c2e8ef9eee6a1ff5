from datetime import timedelta

import pytest

from egowatch.snapshots.labels import get_effective_labels, get_event_labels
from egowatch.snapshots.times import EPOCH
from egowatch.stream.alerting.alert import Event
from egowatch.stream.alerting.verdicts import record_verdict
from tests.console.store_builders import add_alerts
from tests.streams import DAY, buffer_events, build_label_events, create_store


def build_event_alert(event_id, hour):
    ts = EPOCH + timedelta(hours=hour)
    event = Event("edges", "card", "shop", ts, None, event_id, {}, {"device": "phone"})
    return {"detector": "tabular", "entity": "card", "event": event}


@pytest.mark.parametrize(("label_side", "labelled_id"), [("src", "card"), ("dst", "shop")])
def test_verdict_on_an_event_alert_labels_only_that_event(tmp_path, label_side, labelled_id):
    store, _ = create_store(tmp_path, label_side=label_side)
    add_alerts(store, build_event_alert("t1", 6), build_event_alert("t2", 6))
    record_verdict(store, "alert-0", "confirmed", "an analyst")
    record_verdict(store, "alert-1", "dismissed", "an analyst")
    labels = store.files.read_slices("inbox_labels")
    ts = EPOCH + timedelta(hours=6)
    assert [tuple(row.values())[:4] for row in get_event_labels(labels).to_pylist()] == [
        ("t1", labelled_id, ts, 1),
        ("t2", labelled_id, ts, 0),
    ]
    entities = {"entity_src": "card", "entity_dst": "shop", "entity_device": "phone"}
    assert labels.select(list(entities)).to_pylist() == [entities] * 2


def test_verdict_on_a_node_alert_keeps_the_label_of_an_event_at_the_slice_start(tmp_path):
    store, _ = create_store(tmp_path)
    buffer_events(store, build_label_events({"id": "card", "ts": 0, "event_id": "t1", "label": 1}))
    add_alerts(store, {"entity": "card"})
    for verdict in ("dismissed", "withdrawn"):
        record_verdict(store, "alert-0", verdict, "an analyst")
    labels = store.files.read_slices("inbox_labels")
    assert get_event_labels(labels)["label"].to_pylist() == [1]
    assert get_effective_labels(labels, DAY)["label"].to_pylist() == [1]
