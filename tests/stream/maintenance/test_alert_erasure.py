import numpy as np

from egowatch.snapshots.events import Events
from egowatch.snapshots.store.catalogue import tables
from egowatch.snapshots.store.repositories.alerts import read_alerts
from egowatch.stream.alerting.alert import ERASED
from egowatch.stream.alerting.casework import add_comment
from egowatch.stream.alerting.model_inputs import read_alert_batch
from egowatch.stream.alerting.verdicts import record_verdict
from egowatch.stream.maintenance.alert_erasure import erase_from_alerts
from tests.stream.event_builders import (
    build_edge_table,
    build_node_table,
    generate_background_events,
)
from tests.stream.pipeline_harness import StubNodeModel

ENTITY = 'g"ö%ne'  # needs escaping in JSON and in a LIKE pattern


def test_erasure_deletes_alerts_on_entity_and_redacts_other_alerts(create_harness, event_model):
    payment = build_edge_table(["payer"], [ENTITY], 0, num_amount=[1e3], text_channel=[ENTITY])
    harness = create_harness(extra_models=[event_model]).add_events(
        generate_background_events([0]),
        Events(nodes=build_node_table([ENTITY, "payer"], 0, [12.25, 11]), edges=payment),
    )
    store, original_alerts = harness.store, harness.raise_alerts(1)
    node_alerts = [alert for alert in original_alerts if alert.detector == "graph"]
    entity_alert_id, payer_alert_id = (alert.alert_id for alert in node_alerts[:2])
    note = f"paid {ENTITY}, twice"
    record_verdict(store, [entity_alert_id, payer_alert_id], "confirmed", "an analyst", note)
    add_comment(store, node_alerts[1].case_id, "an analyst", note)

    counts = erase_from_alerts(store, ENTITY, ENTITY)

    assert counts == {"alerts": 1, "verdicts": 1, "mentions in alerts": 2}
    assert not any("ö" in alert.payload for alert in read_alerts(store))
    notes = [row.note for row in store.fetch_rows(tables.verdicts.select())]
    assert notes == [f"paid {ERASED}, twice"]
    actions = store.fetch_rows(tables.case_actions.select())
    assert [(row.note, row.folded_note) for row in actions] == [(notes[0], notes[0])] * 2
    case_sizes = [row.alert_count for row in store.fetch_rows(tables.cases.select())]
    assert sum(case_sizes) == len(original_alerts) - 1 and all(case_sizes)
    alerts = harness.read_alerts()
    (payer_alert,) = (alert for alert in alerts if alert.alert_id == payer_alert_id)
    assert payer_alert.evidence.ego_graph.nodes == ["payer", ERASED]
    background_alerts = [alert for alert in original_alerts if alert.entity.startswith("acct")]
    assert [alert for alert in alerts if alert.entity != "payer"] == background_alerts
    inputs = store.files.read_slices("alert_inputs")
    assert sorted(inputs["alert_id"].to_pylist()) == sorted(alert.alert_id for alert in alerts)
    assert ENTITY not in inputs["text_channel"].to_pylist()
    payer_graph = read_alert_batch(store, payer_alert, StubNodeModel.required_features)
    np.testing.assert_equal(payer_graph.features[:, 0], [11, np.nan])
    assert not any(erase_from_alerts(store, ENTITY, ENTITY).values())

    harness.add_events(
        generate_background_events([1], seed=1), Events(nodes=build_node_table([ENTITY], 1, 9.25))
    )
    alerted_entities = {alert.entity for alert in harness.raise_alerts(2)}
    assert ENTITY in alerted_entities, "erasure must also clear the entity's cool-down"


def test_id_equal_to_feature_or_field_text_changes_no_other_alert(create_harness, event_model):
    harness = create_harness(extra_models=[event_model])
    original_alerts = harness.add_events(generate_background_events([0])).raise_alerts(1)
    for entity in ("risk", "edges", "graph", "amount", "acct", "1970-01-01T00:00:00Z"):
        erase_from_alerts(harness.store, entity, entity)
    assert harness.read_alerts() == original_alerts
