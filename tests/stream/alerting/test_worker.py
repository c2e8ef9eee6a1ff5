import hashlib
import json
from operator import attrgetter
from types import SimpleNamespace

import numpy as np
import pytest
import sqlalchemy as sa

from egowatch.errors import FencedError, UnavailableError
from egowatch.models.protocol import Scores
from egowatch.snapshots.event_ids import get_event_ids
from egowatch.snapshots.events import Events
from egowatch.snapshots.store.catalogue import tables
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.repositories.alerts import read_alerts
from egowatch.snapshots.store.repositories.drift import read_measured_windows
from egowatch.stream.alerting import recent, worker
from egowatch.stream.alerting.alert import Link, Reason
from egowatch.stream.alerting.text import render_alert
from egowatch.stream.maintenance.compaction import compact_store
from tests.stream.event_builders import (
    build_edge_table,
    build_node_table,
    generate_background_events,
)
from tests.stream.pipeline_harness import StubNodeModel


def read_alert_fields(harness):
    """Omits the reasons, whose weights may be rounded differently in batches of another size."""
    names = ("alert_id", "case_id", "score", "threshold", "explore", "model_version", "evidence")
    return list(map(attrgetter(*names), harness.read_alerts()))


def read_stage_output(harness):
    store = harness.store
    counters = store.get_counters()
    return {
        "alerts": read_alert_fields(harness),
        "counters": {name: counters[name] for name in counters if name.startswith("alerts")},
        "input_ids": sorted(store.files.read_slices("alert_inputs")["alert_id"].to_pylist()),
        "drift_windows": read_measured_windows(store),
    }


def test_output_is_independent_of_spans_shards_restarts_and_failed_commits(
    create_harness, event_model, monkeypatch
):
    def create_loaded_harness():
        options = {"alert_budget": "9/1d", "explore": 0.2, "cool_down": "3d"}
        harness = create_harness(extra_models=[event_model], **options)
        harness.serve_model(StubNodeModel(bias=3), first_slice=6)
        return harness.add_events(generate_background_events(range(12), account_count=300))

    def raise_unavailable(*_, **__):
        raise UnavailableError("the catalogue is unavailable")

    reference = create_loaded_harness()
    reference.raise_alerts(6)
    alerts = reference.raise_alerts(12)
    assert {alert.detector for alert in alerts} == {"graph", "tabular"}
    assert 20 < len({alert.case_id for alert in alerts}) < len(alerts)

    harness = create_loaded_harness()
    monkeypatch.setattr(recent, "_MIN_CAPACITY", 1)
    for day in range(1, 13):
        harness.score_slices(day, shard_groups=[range(7, 12), range(7)][:: (-1) ** day])
        with monkeypatch.context() as patch, pytest.raises(UnavailableError):
            patch.setattr(Commit, "increment_counters", raise_unavailable)
            harness.pipeline.alert_worker.run_step()
        if day % 4 == 0:
            harness.restart_stages()
        harness.raise_alerts(day)
        compact_store(harness.store, harness.settings.pipeline)
    assert read_stage_output(harness) == read_stage_output(reference)
    state = harness.store.get_metadata(worker._STATE_KEY)
    assert state and len(json.dumps(state)) < 20_000


def test_worker_waits_for_every_shard_and_commits_nothing_when_fenced(create_harness):
    harness = create_harness().add_events(generate_background_events([0]))
    alert_worker = harness.pipeline.alert_worker
    harness.score_slices(1, shard_groups=[range(11)])
    assert not alert_worker.run_step()
    harness.score_slices(1)
    stale_lease, current_lease = (harness.store.acquire_lease("alerts") for _ in range(2))
    with pytest.raises(FencedError):
        alert_worker.run_step(stale_lease)
    assert harness.read_alerts() == []
    assert alert_worker.run_step(current_lease)
    assert len(read_alerts(harness.store, live_only=True)) == 5


@pytest.mark.parametrize("options", [{}, {"cool_down": "0", "explore": 0.4}])
def test_closing_unchanged_provisional_slice_again_changes_no_alert(create_harness, options):
    early_events = generate_background_events(range(3))
    later_events = generate_background_events(range(3, 6), seed=1)
    closed_once, closed_twice = create_harness(**options), create_harness(**options)
    closed_once.add_events(early_events, later_events).raise_alerts(6)
    closed_twice.add_events(early_events).raise_alerts()
    closed_twice.add_events(later_events).raise_alerts(6)
    assert read_alert_fields(closed_twice) == read_alert_fields(closed_once)


def test_extended_provisional_slice_repeats_no_alert_and_stays_within_budget(create_harness):
    harness = create_harness(cool_down="0")
    harness.add_events(generate_background_events([0], accounts_per_day=80))
    provisional_alerts = harness.raise_alerts()
    late_ids = [f"late-{index}" for index in range(200)]
    harness.add_events(Events(nodes=build_node_table(late_ids, 0.5, np.linspace(5, 9, 200))))
    alerts = harness.raise_alerts(1)
    assert 0 < len(provisional_alerts) < len(alerts) <= 6
    assert alerts[: len(provisional_alerts)] == provisional_alerts
    assert alerts[len(provisional_alerts)].entity == "late-199"
    alert_ids = {alert.alert_id for alert in alerts}
    assert harness.store.get_counters()["alerts"] == len(alert_ids) == len(alerts)


def test_node_needs_even_odds_while_supervised_event_model_serves(create_harness):
    supervised_model = SimpleNamespace(
        name="tabular",
        subject="event",
        is_calibrated=True,
        score_batch=lambda batch: Scores(np.full(len(batch), 0.001, np.float32)),
    )
    min_probabilities = []
    for extra_models in ([], [supervised_model]):
        harness = create_harness(extra_models=extra_models, alert_budget="50/1d")
        alerts = harness.add_events(generate_background_events(range(4))).raise_alerts()
        min_probabilities.append(min(alert.probability for alert in alerts))
    assert min_probabilities[0] < 0.5 < min_probabilities[1]


def test_alert_id_is_hash_of_name_detector_slice_and_entity(create_harness):
    alerts = create_harness(name="bank").add_events(generate_background_events([-3])).raise_alerts()
    assert alerts
    for alert in alerts:
        key = f"bank\0graph\0-3\0{alert.entity}".encode()
        assert alert.alert_id == hashlib.sha256(key).hexdigest()[:20]


def test_node_alert_has_reasons_and_evidence_as_of_its_slice(create_harness):
    entity = 'ré"\\\x1b[2J'  # needs escaping in JSON and on a terminal
    ids, tiers = [entity, "partner", "far"], ["gold", "plain", "plain"]
    harness = create_harness().add_events(
        generate_background_events([0, 1]),
        Events(
            nodes=build_node_table(ids, 0, [7.1, 1, 2], text_tier=tiers),
            edges=build_edge_table([entity, "far"], ["partner", "partner"], 0),
        ),
        Events(edges=build_edge_table([entity], ["later-partner"], 1)),
    )
    alert = harness.raise_alerts(2)[0]
    assert alert.entity == entity
    assert alert.probability == alert.score > alert.threshold
    assert alert.reasons == [
        Reason("risk", 7.1, 0, 7.1, "risk"),
        Reason("tier", "gold", "plain", 2, "tier"),
    ]
    evidence = alert.evidence
    neighbours = [(neighbour.id, neighbour.hop) for neighbour in evidence.neighbours]
    assert neighbours == [("far", 2), ("partner", 1)]
    assert [(link.src, link.dst) for link in evidence.edges] == [
        (entity, "partner"),
        ("far", "partner"),
    ]
    assert evidence.ego_graph.nodes == [entity, "partner", "far"]
    assert evidence.ego_graph.edges == [(0, 1), (2, 1)]
    assert "Had tier gold; usually plain" in render_alert(alert)
    assert "\x1b" not in render_alert(alert)


def test_event_alert_contains_its_event_in_strict_and_bounded_json(create_harness, event_model):
    fields = {"num_amount": [9e4], "text_channel": ["phone"], "context_memo": ["rent " * 9_999]}
    fields |= {f"num_z{index:03}": [1e300] for index in range(300)}
    harness = create_harness(extra_models=[event_model]).add_events(
        generate_background_events([0]),
        Events(edges=build_edge_table(["payer"], ["shop"], 0.5, num_amount=[5e3])),
        Events(edges=build_edge_table(["payer"], ["payee"], 0.25, event_id=["e1"], **fields)),
    )
    (alert,) = (alert for alert in harness.raise_alerts(1) if alert.entity == "payer")
    event = alert.evidence.event
    assert (alert.detector, alert.probability) == ("tabular", None)
    assert (event.src, event.dst, event.event_id, event.ts.hour) == ("payer", "payee", "e1", 6)
    assert event.fields["memo"].startswith("rent rent")
    assert (alert.reasons[0].feature, alert.reasons[0].value) == ("amount", 9e4)
    assert alert.reasons[0].usual == pytest.approx(20, abs=3)
    for stored_alert in read_alerts(harness.store):
        assert len(stored_alert.payload) < 4_000
        json.loads(stored_alert.payload, parse_constant=pytest.fail)


def test_node_alert_names_last_transaction_of_each_link_in_its_slice(create_harness):
    fields = {"event_id": ["e1", "e2"], "num_amount": [70.0, 1_234_567.89]}
    harness = create_harness().add_events(
        generate_background_events([0, 1]),
        Events(edges=build_edge_table(["mule"], ["earlier"], 0, num_amount=[5.0])),
        Events(edges=build_edge_table(["mule"] * 2, ["shop"] * 2, 1.5, **fields)),
        Events(edges=build_edge_table(["victim"], ["mule"], 1.25, num_amount=[9.0])),
        Events(edges=build_edge_table(["mule"], ["shop"], 2, num_amount=[1.0])),
        Events(nodes=build_node_table(["mule"], 1, 12)),
    )
    (alert,) = (alert for alert in harness.raise_alerts(3) if alert.entity == "mule")
    links = {(link.src, link.dst): link for link in alert.evidence.edges}
    shop_link = links["mule", "shop"]
    assert (shop_link.event_count, shop_link.event_id, shop_link.ts.hour) == (2, "e2", 12)
    assert shop_link.fields == {"amount": 1_234_567.89}
    assert links["mule", "earlier"] == Link("mule", "earlier")
    edges = harness.store.files.read_slices("edges", 1, 1)
    victim_row = edges["src"].to_pylist().index("victim")
    assert links["victim", "mule"].event_id == get_event_ids(edges)[victim_row].as_py()
    query = sa.select(tables.alerts.c.amount).filter_by(entity="mule")
    assert harness.store.fetch_scalar(query) == 70 + 1_234_567.89
