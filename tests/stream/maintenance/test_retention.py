import numpy as np

from egowatch.snapshots import graph_loader
from egowatch.snapshots.behaviour_loader import BehaviourLoader
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout, TableLayout
from egowatch.snapshots.graph_loader import EXPIRED_THROUGH
from egowatch.snapshots.store.repositories.cursors import ALERT_STAGE, advance_cursors
from egowatch.snapshots.store.repositories.spans import list_spans
from egowatch.stream.maintenance.compaction import compact_store
from tests.stream.event_builders import generate_background_events
from tests.stream.slicing.harness import SlicingHarness
from tests.streams import DAY, use_small_spans

DAY_COUNT = 8


def test_disk_retention_deletes_scores_of_every_detector(
    create_harness, event_model, example_models, monkeypatch
):
    monkeypatch.setattr(graph_loader, "_MIN_CHECKPOINT_EVENTS", 1)
    harness = create_harness(
        extra_models=[event_model, *example_models], retention="2d", disk_retention="4d"
    )
    for day in range(DAY_COUNT):
        harness.add_events(generate_background_events([day], seed=day)).raise_alerts(day + 1)
        harness.pipeline.graph_loader.save_checkpoint_if_needed()

    compact_store(harness.store, harness.settings.pipeline)

    expired_through = harness.store.get_metadata(graph_loader.EXPIRED_THROUGH)
    assert 0 <= expired_through < DAY_COUNT - 4
    for detector in ("graph", "tabular", "amount", "fan_in"):
        slices = harness.read_scores(detector)["slice"].unique().to_pylist()
        assert slices == list(range(expired_through + 1, DAY_COUNT))


def test_behaviour_features_are_unchanged_by_restart_after_expiry(create_harness, monkeypatch):
    monkeypatch.setattr(graph_loader, "_MIN_CHECKPOINT_EVENTS", 1)
    harness = create_harness(retention="2d", disk_retention="4d")
    store, settings = harness.store, harness.settings.pipeline
    layout = BehaviourLayout(TableLayout(("src", "dst"), ("payer", "payee"), ("num_amount",)))
    running, restarted = (BehaviourLoader(store, settings, layout) for _ in range(2))
    for day in range(DAY_COUNT):
        events = generate_background_events([day], account_count=200, seed=day)
        harness.add_events(events).raise_alerts(day + 1)
        harness.pipeline.graph_loader.save_checkpoint_if_needed()
        running.seek_time(day * DAY)
        running.save_checkpoint_if_needed()
    compact_store(store, settings)
    assert store.get_metadata(EXPIRED_THROUGH) is not None

    restarted.seek_time(running.position)

    expected, actual = (
        loader.apply_updates(loader.read_updates(DAY_COUNT * DAY))["edges"]
        for loader in (running, restarted)
    )
    np.testing.assert_array_equal(actual, expected)


def test_history_needed_by_a_pending_training_job_does_not_expire(tmp_path, monkeypatch):
    use_small_spans(monkeypatch)
    harness = SlicingHarness(tmp_path, retention="1d", disk_retention="2d", segment="10d")
    harness.add_edges(*(("a", "b", day) for day in range(18)))
    harness.writer.flush_slices()
    store = harness.store
    with store.commit() as commit:
        commit.add_files(
            store.files.stage_binary("checkpoints", day, lambda _: None) for day in range(17)
        )
        for span in list_spans(commit, last=16):
            advance_cursors(commit, ALERT_STAGE, span)
    compact_store(store, harness.settings.pipeline)
    # The job at slice 10 needs slices 8 and 9.
    assert store.get_metadata(EXPIRED_THROUGH) == 7
