from pathlib import Path

import pyarrow.compute as pc

from egowatch.snapshots.events import Events
from egowatch.stream.maintenance import compaction
from egowatch.stream.maintenance.erasure import erase_entity
from tests.stream.event_builders import build_edge_table, generate_background_events

ENTITY = "erased-account"


def test_erasure_applies_to_scores_and_alerts_of_added_detectors(create_harness, example_models):
    payers = [f"payer-{index}" for index in range(60)]
    amounts = [1e5, *[20.0] * len(payers)]
    edges = build_edge_table(
        [ENTITY, *payers], ["shop", *[ENTITY] * len(payers)], 0, num_amount=amounts
    )
    harness = create_harness(extra_models=example_models, alert_budget="20/1d").add_events(
        Events(edges=edges), generate_background_events([0.5])
    )
    detectors = {alert.detector for alert in harness.raise_alerts(1) if alert.entity == ENTITY}
    assert detectors == {"amount", "fan_in"}
    node_scores, event_scores = harness.read_scores("fan_in"), harness.read_scores("amount")
    original_files = harness.list_score_files("fan_in") + harness.list_score_files("amount")
    original_paths = [Path(harness.store.storage.location, file.path) for file in original_files]
    assert all(path.exists() for path in original_paths)

    counts = erase_entity(harness.store, ENTITY)

    assert (counts["edges"], counts["scores"], counts["alerts"]) == (
        len(edges),
        2 * (1 + len(edges)),
        2,
    )
    assert not any(path.exists() for path in original_paths)
    assert harness.read_scores("fan_in").equals(node_scores.filter(pc.field("id") != ENTITY))
    is_unrelated = (pc.field("src") != ENTITY) & (pc.field("dst") != ENTITY)
    expected_scores = event_scores.filter(is_unrelated | pc.field("id").is_valid())
    assert harness.read_scores("amount").equals(expected_scores)
    assert ENTITY not in {alert.entity for alert in harness.read_alerts()}


def test_scores_that_await_alerts_are_recomputed_after_erasure(
    create_harness, event_model, monkeypatch
):
    payments = build_edge_table(
        ["payer", ENTITY],
        ["jeweller", "only-neighbour"],
        1.2,
        num_amount=[9e6, 9e6],
        entity_phone=[ENTITY, None],
    )
    harness = create_harness(extra_models=[event_model], entity=["device=phone"])
    harness.add_events(generate_background_events([0, 1]), Events(edges=payments))
    harness.raise_alerts(1)
    harness.score_slices(2)
    monkeypatch.setattr(compaction, "_MAX_FILES_PER_MERGE", 2)
    compaction.compact_store(harness.store, harness.settings.pipeline)
    assert len(harness.list_score_files("tabular")) == 1
    old_scores = harness.read_scores("tabular").to_pandas().query("src != @ENTITY")
    old_node_ids = harness.read_scores("graph")["id"].to_pylist()

    erase_entity(harness.store, ENTITY)
    harness.restart_stages()

    (alert,) = (alert for alert in harness.raise_alerts(2) if alert.entity == "payer")
    assert not alert.evidence.event.entities
    assert [alert.evidence.event.event_id] == list(old_scores.query("src == 'payer'").event_id)
    event_ids = harness.read_scores("tabular")["event_id"].to_pylist()
    assert sorted(event_ids) == sorted(old_scores.event_id)
    assert sorted(harness.read_scores("graph")["id"].to_pylist()) == sorted(
        node for node in old_node_ids if node not in (ENTITY, "only-neighbour")
    )
