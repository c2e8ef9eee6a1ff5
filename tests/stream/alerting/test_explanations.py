"""Trained models on synthetic fraud: reasons name its cause, and `explain` recomputes them."""

import json
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import sqlalchemy as sa
from jsonschema import Draft202012Validator
from typer.testing import CliRunner

import egowatch
from egowatch.cli.app import app
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.catalogue import tables
from egowatch.snapshots.store.repositories.drift import read_health_events
from egowatch.stream.alerting.alert import build_json_schema, decode_alert
from egowatch.stream.alerting.recompute import recompute_alert
from egowatch.stream.alerting.sentences import describe_reasons
from egowatch.stream.synthetic import write_payments
from tests.streams import read_exported_alerts

SCHEMA_PATH = Path(__file__).parents[3] / "docs" / "schemas" / "alert.json"

pytestmark = pytest.mark.xdist_group("explanations")


@pytest.fixture(scope="module")
def synthetic_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("explanations")
    ground_truth = write_payments(directory / "stream", days=45)
    options = {"detector": "trees", "segments": 2, "device": "cpu"}
    egowatch.replay(directory / "stream", directory / "run", **options)
    lines = (directory / "run" / "alerts.jsonl").read_bytes().splitlines()
    alerts = list(map(decode_alert, lines))
    return SimpleNamespace(directory=directory / "run", alerts=alerts, ground_truth=ground_truth)


def test_first_reason_of_takeover_is_amount_or_distance(synthetic_run):
    fraud_type_by_event = synthetic_run.ground_truth.events
    takeover_alerts = [
        alert
        for alert in synthetic_run.alerts
        if (event := alert.evidence.event) and fraud_type_by_event.get(event.event_id) == "takeover"
    ]
    assert len(takeover_alerts) > 0.8 * Counter(fraud_type_by_event.values())["takeover"]
    for alert in takeover_alerts:
        reason = alert.reasons[0]
        assert reason.feature in ("amount", "km_from_home")
        assert reason.value == alert.evidence.event.fields[reason.feature] > 3 * reason.usual
    reasons = [reason for alert in takeover_alerts for reason in alert.reasons]
    assert {reason.usual for reason in reasons if reason.feature == "channel"} == {"card"}


def test_ring_alerts_name_slice_features_and_other_ring_members(synthetic_run):
    fraud_types = synthetic_run.ground_truth.accounts
    ring_members = {entity for entity in fraud_types if fraud_types[entity] != "takeover"}
    ring_alerts = [
        alert
        for alert in synthetic_run.alerts
        if alert.entity in ring_members and (alert.probability or 0) > 0.8
    ]
    assert len(ring_alerts) > 30
    top_features = [alert.reasons[0].feature for alert in ring_alerts]
    assert sum("this slice" in feature for feature in top_features) > 0.7 * len(ring_alerts)
    top_neighbours = [alert.evidence.neighbours[0].id for alert in ring_alerts]
    assert sum(entity in ring_members for entity in top_neighbours) > 0.6 * len(ring_alerts)
    case_ids = {(alert.entity, alert.slice_start): alert.case_id for alert in ring_alerts}
    is_same_case = [
        case_ids[neighbour.id, alert.slice_start] == alert.case_id
        for alert in ring_alerts
        for neighbour in alert.evidence.neighbours
        if neighbour.hop == 1 and (neighbour.id, alert.slice_start) in case_ids
    ]
    assert sum(is_same_case) > 0.9 * len(is_same_case) > 10
    case_sizes = Counter(alert.case_id for alert in synthetic_run.alerts)
    assert max(case_sizes.values()) < len(synthetic_run.alerts) / 15


def test_alerts_of_every_model_can_be_recomputed(synthetic_run):
    samples = {alert.model_version: alert for alert in synthetic_run.alerts}.values()
    assert len({(alert.detector, alert.probability is None) for alert in samples}) == 3
    with Store(synthetic_run.directory) as store:
        assert read_health_events(store) == []
        for alert in samples:
            recomputed = recompute_alert(store, alert)
            assert recomputed.score == pytest.approx(alert.score, rel=1e-4)
            assert recomputed.reasons[0].feature == alert.reasons[0].feature


def test_explain_prints_reasons_and_fails_on_score_mismatch(synthetic_run):
    alert = synthetic_run.alerts[-1]

    def run_explain(*arguments):
        store_option = ["--store", str(synthetic_run.directory)]
        return CliRunner().invoke(app, ["explain", *arguments, *store_option])

    result = run_explain(alert.alert_id)
    assert result.exit_code == 0
    assert describe_reasons(alert)[0].sentence in result.stdout
    assert decode_alert(run_explain(alert.alert_id, "--json").stdout).case_id == alert.case_id
    assert "no alert 'unknown'" in str(run_explain("unknown").exception)
    altered = sa.func.replace(tables.alerts.c.payload, f'"score":{alert.score}', '"score":-5')
    with Store(synthetic_run.directory) as store, store.commit() as commit:
        commit.execute(tables.alerts.update().values(payload=altered))
    assert "does not reproduce" in str(run_explain(alert.alert_id).exception)


def test_published_schema_is_current_and_validates_alerts(synthetic_run):
    schema = build_json_schema()
    advice = f"write the result of build_json_schema() to {SCHEMA_PATH}"
    assert json.loads(SCHEMA_PATH.read_text()) == schema, advice
    validator = Draft202012Validator(schema)
    for alert in read_exported_alerts(synthetic_run.directory)[::40]:
        validator.validate(alert)
