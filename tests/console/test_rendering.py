"""Templates are not type-checked, so these tests render each of them with populated variables."""

import pytest

from egowatch.console import entity_history, rendering
from egowatch.console.report import write_report
from egowatch.snapshots.store.repositories.drift import DriftMetrics, QuantileSummary
from egowatch.snapshots.times import EPOCH
from egowatch.stream.alerting.alert import Event
from egowatch.stream.alerting.verdicts import record_verdict
from tests.console.store_builders import (
    add_alerts,
    add_data_file,
    add_drift_window,
    add_labels,
    add_segment,
)


@pytest.fixture
def populated_store(store):
    for segment, method in enumerate(["adaen", "trees"]):
        add_segment(store, segment, [("a", segment, 0.9, 0.1), ("b", segment, 0.2, 0.3)], method)
        add_labels(store, [("a", segment, 1), ("b", segment, 0)])
    edges = [{"src": "a", "dst": "b", "slice": index % 2, "kind": "wire"} for index in range(40)]
    add_data_file(store, "edges", edges)
    add_data_file(store, "nodes", [{"id": "a", "slice": 0, "event_id": "node-event"}])
    event = Event("edges", "a", "merchant", EPOCH, "card", "payment-1", {"amount": 1234.5678})
    case = {"entity": "a", "case_id": "ring"}
    add_alerts(store, case, case | {"event": event}, case | {"explore": True, "slice": 1})
    record_verdict(store, "alert-1", "dismissed", "an analyst", "a payroll run")
    drifted = QuantileSummary([0.5], distance=0.75, limit=0.25)
    add_drift_window(store, 0, DriftMetrics({"graph": drifted}, {"amount": drifted}, 8, 1, True))
    return store


def test_every_template_is_rendered(populated_store, console_client, start_console, tmp_path):
    environment = rendering._get_environment()
    environment.cache.clear()
    expected_texts = {
        "/?search=a": ["Showing this entity only", "2 open, 1 dismissed"],
        "/entity/lookup?id=b": ["Open the history of"],
        "/alerts/alert-0": ["Neighbours that mattered", "Also in this case"],
        "/alerts/alert-1": ["a payroll run", "Reopen"],
        "/alerts/alert-2": ["drawn at random"],
        "/entity?id=a": ["dismissed", "random"],
        "/entity/events?id=a&focus=0": ["wire", "Earlier", "Latest", "highlighted"],
        "/entity/events?id=a&table=nodes": ["node-event"],
        "/entity/events?id=a&table=labels": ["Known from", "anomalous"],
        "/entity/scores?id=a&focus=0": ["Scores on another scale", "Alerted: 0.9"],
        "/health": ["Break: 0.75", "Drop: 0.125", "Events per slice"],
        "/missing": ["That did not work"],
    }
    for path, texts in expected_texts.items():
        html = console_client.get(path).text
        assert [text for text in texts if text not in html] == [], path
    (tmp_path / "token").write_text("sixteen-characters-and-more")
    protected_client = start_console(populated_store, tmp_path / "token")
    assert "the token is incorrect" in protected_client.post("/sign-in").text
    write_report(populated_store, tmp_path, "stream", 0)
    html = (tmp_path / "report.html").read_text()
    assert all(text in html for text in ("Trees alone", "Precision against recall", "Break: 0.75"))
    template_names = {path.name for path in rendering.TEMPLATE_DIRECTORY.iterdir()}
    assert template_names <= {template.name for template in environment.cache.values()}


def test_event_alert_is_identified_by_its_evidence(populated_store, console_client):
    html = console_client.get("/alerts/alert-1").text
    assert "The event" in html and "1,234.5678" in html
    assert "Neighbours that mattered" not in html
    assert "merchant" in console_client.get("/alerts/alert-1/graph.json").text


def test_scores_panel_links_to_adjacent_pages(store, console_client, monkeypatch):
    monkeypatch.setattr(entity_history, "MAX_SCAN_FILES", 1)
    for segment in range(3):
        add_segment(store, segment, [("a", segment, 0.5)])
    html = console_client.get("/entity/scores", id="a", through=1).text
    assert 'through=0">Earlier' in html and "Latest" in html
