import pytest

from egowatch.snapshots.events import Events
from egowatch.snapshots.store.repositories.cursors import (
    ALERT_STAGE,
    ALL_SHARDS,
    find_pending_span,
    get_completed_slice,
)
from tests.stream.event_builders import build_edge_table, generate_background_events

ADDED_DETECTORS = ("amount", "fan_in")


def process_days(harness, days):
    """Process each of `days` as one span, with an outlier for each added detector."""
    for day in days:
        payers = [f"payer-{day}-{index}" for index in range(30)]
        amounts = [1e6] + [20.0] * 29
        edges = build_edge_table(payers, [f"mule-{day}"] * 30, day, num_amount=amounts)
        harness.add_events(Events(edges=edges))
        harness.add_events(generate_background_events([day], seed=day)).raise_alerts(day + 1)
        assert get_completed_slice(harness.store, ALERT_STAGE) == day


def list_scored_slices(harness, detector):
    return [file.first_slice for file in harness.list_score_files(detector)]


def get_alerted_slices(harness, detector):
    alerts = harness.read_alerts()
    return {alert.slice_start.day - 1 for alert in alerts if alert.detector == detector}


def test_added_detector_starts_at_next_span(create_harness, install_detectors, example_models):
    install_detectors()
    harness = create_harness(alert_budget="20/1d")
    process_days(harness, range(2))

    install_detectors(*ADDED_DETECTORS)
    harness.restart_stages()
    for model in example_models:
        harness.serve_model(model)
    assert not harness.pipeline.run_scoring_step()
    process_days(harness, range(2, 4))

    assert list_scored_slices(harness, "graph") == [0, 1, 2, 3]
    for detector in ADDED_DETECTORS:
        assert list_scored_slices(harness, detector) == [2, 3]
        assert get_alerted_slices(harness, detector) == {2, 3}


def test_alert_stage_waits_for_added_detector_on_span_in_progress(
    create_harness, install_detectors
):
    harness = create_harness().add_events(generate_background_events([0]))
    harness.score_slices(1)

    install_detectors("fan_in")
    harness.restart_stages()
    assert not harness.pipeline.alert_worker.run_step()
    assert {alert.detector for alert in harness.raise_alerts(1)} == {"graph"}
    # The span's models were assigned before the detector was installed.
    scores = harness.read_scores("fan_in")["score"]
    assert scores.null_count == len(scores) == 200


def test_reinstalled_detector_neither_stalls_nor_scores_old_spans(
    create_harness, install_detectors, example_models
):
    harness = create_harness(extra_models=example_models, alert_budget="20/1d")
    process_days(harness, range(2))
    # At their removal, the detectors have scored only some shards of slice 2.
    harness.add_events(generate_background_events([2], seed=2))
    harness.score_slices(3, shard_groups=[range(5)])

    install_detectors()
    harness.restart_stages()
    process_days(harness, range(3, 5))

    install_detectors(*ADDED_DETECTORS)
    harness.restart_stages()
    for detector in ADDED_DETECTORS:
        assert find_pending_span(harness.store, detector, ALL_SHARDS) is None
    process_days(harness, range(5, 7))

    for detector in ADDED_DETECTORS:
        assert list_scored_slices(harness, detector) == [0, 1, 2, 5, 6]
        assert get_alerted_slices(harness, detector) == {0, 1, 5, 6}


@pytest.mark.parametrize("is_installed_at_first_close", [True, False])
def test_closing_provisional_slice_again_replaces_scores_of_added_detectors(
    create_harness, install_detectors, example_models, is_installed_at_first_close
):
    early_events = generate_background_events([0])
    later_events = generate_background_events([0.5], seed=1)
    closed_once = create_harness(extra_models=example_models)
    closed_once.add_events(early_events, later_events).raise_alerts(1)

    install_detectors(*(ADDED_DETECTORS if is_installed_at_first_close else ()))
    closed_twice = create_harness(extra_models=example_models)
    closed_twice.add_events(early_events).raise_alerts()
    install_detectors(*ADDED_DETECTORS)
    closed_twice.restart_stages()
    for detector in ADDED_DETECTORS:
        assert len(closed_twice.list_score_files(detector)) == is_installed_at_first_close
    closed_twice.add_events(later_events).raise_alerts(1)

    # Events are scored only once, so a detector that is installed later misses the earlier ones.
    for detector in ADDED_DETECTORS if is_installed_at_first_close else ["fan_in"]:
        assert len(closed_once.read_scores(detector)) > 300
        assert closed_twice.read_scores(detector).equals(closed_once.read_scores(detector))
