"""Alerts on events, inside the open slice."""

import hashlib

import numpy as np
import pyarrow as pa
import pytest

from egowatch.snapshots.events import TIME_TYPE, Events
from egowatch.snapshots.store.repositories.alerts import read_alerts
from egowatch.stream.alerting.alert import ERASED
from egowatch.stream.maintenance.alert_erasure import erase_from_alerts
from tests.stream.event_builders import build_edge_table, generate_background_events
from tests.streams import DAY


def build_payment(src, dst, day, amount, **columns):
    return Events(edges=build_edge_table([src], [dst], day, num_amount=[float(amount)], **columns))


def find_alerts(alerts, entity):
    return [alert for alert in alerts if alert.entity == entity]


@pytest.mark.parametrize("options", [{}, {"retention": "2d"}])
def test_alerts_are_identical_live_and_in_replay(create_harness, event_model, options):
    events = generate_background_events(range(6), account_count=300)
    offsets = np.random.default_rng(0).integers(DAY, size=len(events.edges))
    times = pa.array(np.asarray(events.edges["ts"].cast(pa.int64())) + offsets, TIME_TYPE)
    events = Events(events.edges.drop_columns("ts").append_column("ts", times), events.nodes)
    replay, live = (
        create_harness(extra_models=[event_model], alert_budget="12/1d", **options)
        for _ in range(2)
    )
    expected = replay.add_events(events).raise_alerts(6)
    assert sum(bool(alert.evidence.event) for alert in expected) >= 8

    live.add_events(events)
    for step in range(1, 15):
        live.raise_event_alerts(step * DAY * 2 // 5)
        if step % 4 == 0:
            live.restart_stages()
    assert live.raise_alerts(6) == expected


def test_evidence_is_previous_slice_plus_own_links(create_harness, event_model):
    harness = create_harness(extra_models=[event_model], entity=["device=phone"]).add_events(
        generate_background_events([0, 1]),
        build_payment("payer", "grocer", 0.5, 20),
        build_payment("payer", "same-day", 1.1, 20),
        build_payment("payer", "jeweller", 1.2, 9e6, entity_phone=["device:7"]),
        build_payment("newcomer", "newcomer", 1.3, 9e6, event_id=["e9"]),
    )
    alerts = harness.raise_event_alerts(int(1.5 * DAY))
    (evidence,) = (alert.evidence for alert in find_alerts(alerts, "payer"))
    assert evidence.ego_graph.nodes == ["payer", "grocer", "jeweller", "device:7"]
    assert evidence.ego_graph.edges == [(0, 1), (0, 2), (0, 3)]
    assert [neighbour.id for neighbour in evidence.neighbours] == ["jeweller", "device:7", "grocer"]
    assert evidence.event.entities == {"phone": "device:7"}
    assert evidence.edges[0].fields == {"amount": 9e6}
    scores = harness.read_scores("tabular").to_pandas().set_index("dst")
    assert evidence.event.event_id == evidence.edges[0].event_id == scores.event_id["jeweller"]

    (evidence,) = (alert.evidence for alert in find_alerts(alerts, "newcomer"))
    assert (evidence.ego_graph.nodes, evidence.ego_graph.edges) == (["newcomer"], [])
    assert evidence.event.event_id == "e9"

    erase_from_alerts(harness.store, "device:7", "7")
    assert not any("device:7" in alert.payload for alert in read_alerts(harness.store))
    (alert,) = find_alerts(harness.read_alerts(), "payer")
    assert alert.evidence.event.entities == {"phone": ERASED}


@pytest.mark.parametrize("watermark_days", [(1.9,), (1.15, 1.25, 1.35, 1.9)])
def test_much_worse_event_in_same_slice_gets_numbered_id(
    create_harness, event_model, watermark_days
):
    amounts = {1.1: 1e3, 1.2: 1e3, 1.3: 1e5, 1.4: 1e8}
    harness = create_harness(extra_models=[event_model], name="bank", entity=["card=src"])
    harness.add_events(
        generate_background_events([0]),
        *(build_payment("card:1", "shop", day, amount) for day, amount in amounts.items()),
    )
    for day in watermark_days:
        harness.restart_stages()
        alerts = find_alerts(harness.raise_event_alerts(int(day * DAY)), "card:1")
    assert [alert.evidence.event.fields["amount"] for alert in alerts] == [1e3, 1e5, 1e8]
    keys = ["\0".join(["bank", "tabular", "1", "card:1", *number]) for number in ([], "2", "3")]
    expected_ids = [hashlib.sha256(key.encode()).hexdigest()[:20] for key in keys]
    assert [alert.alert_id for alert in alerts] == expected_ids
    assert {(alert.case_id, alert.entity_kind) for alert in alerts} == {(expected_ids[0], "card")}
