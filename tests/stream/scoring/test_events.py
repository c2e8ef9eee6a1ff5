"""Event scores and alerts do not depend on how the stream is cut into batches."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

from egowatch.snapshots import behaviour_loader
from egowatch.snapshots.store.repositories.alerts import read_alerts
from egowatch.stream.alerting.alert import decode_alert
from egowatch.stream.alerting.recompute import recompute_alert
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.ingest.sources import open_source
from egowatch.stream.maintenance.compaction import compact_buffer, compact_store
from egowatch.stream.maintenance.erasure import erase_entity
from egowatch.stream.pipeline import Pipeline
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from tests.streams import (
    DAY,
    DAY_SECONDS,
    create_store,
    generate_card_payments,
    read_event_scores,
    read_exported_alerts,
    replay_frames,
)

pytestmark = pytest.mark.xdist_group("event scores")

PAYMENTS = generate_card_payments()
OPTIONS = {
    "map": ["label=label"],
    "entity": ["card=src", "terminal=dst"],
    "segment": "8d",
    "label_delay": "1d",
    "detector": "trees",
    "device": "cpu",
}


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    return replay_frames(tmp_path_factory.mktemp("reference"), PAYMENTS, **OPTIONS)


def assert_scores_equal(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5, rtol=0)


def test_each_event_has_one_row_and_labels_give_probabilities(reference_run):
    scores = read_event_scores(reference_run).merge(PAYMENTS, on="event_id", suffixes=("", "_in"))
    assert sorted(scores.event_id) == sorted(PAYMENTS.event_id)
    assert (scores.src == "card:" + scores.src_in.astype(str)).all()
    assert (scores.score.isna() == (scores.slice == 0)).all()
    assert (scores.is_probability == (scores.slice >= 8)).all()
    supervised = scores[scores.is_probability]
    assert supervised.score.between(0, 1).all()
    assert average_precision_score(supervised.label, supervised.score) > 0.8


def test_chargebacks_alone_train_the_event_model(tmp_path):
    chargebacks = PAYMENTS[PAYMENTS.label].assign(known_at=lambda rows: rows.ts + DAY_SECONDS)
    options = OPTIONS | {"map": [], "assume_normal_after": "3d"}
    labels = chargebacks[["event_id", "known_at", "label"]]
    run = replay_frames(tmp_path, PAYMENTS.drop(columns="label"), labels, **options)
    scores = read_event_scores(run).merge(PAYMENTS, on="event_id").query("slice >= 16")
    assert scores.is_probability.all()
    assert average_precision_score(scores.label, scores.score) > 0.8
    assert scores.score.mean() == pytest.approx(scores.label.mean(), rel=0.5)


def test_shuffling_and_cutting_in_mid_slice_changes_no_earlier_score(reference_run, tmp_path):
    end_time = int(17.4 * DAY_SECONDS)
    payments = PAYMENTS[PAYMENTS.ts < end_time].sample(frac=1, random_state=0)
    # These labels are known only after the cut.
    payments["label"] ^= payments.ts >= end_time - DAY_SECONDS
    scores = read_event_scores(replay_frames(tmp_path, payments, **OPTIONS))
    assert len(scores) == len(payments)
    assert_scores_equal(scores, read_event_scores(reference_run)[: len(scores)])


@pytest.fixture(scope="module")
def stepped_store(reference_run, tmp_path_factory):
    """Advances the watermark in random steps, with restarts, checkpoints and two shard groups."""
    directory = tmp_path_factory.mktemp("stepped")
    store, settings = create_store(directory, **OPTIONS)
    for events in open_source(reference_run.parent / "stream", settings.reading).read_batches():
        EventBuffer(store, settings.pipeline).add_events(events)
    watermarks = np.sort(np.random.default_rng(0).uniform(0, 20, 60) * DAY).astype(int).tolist()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(behaviour_loader, "_MIN_CHECKPOINT_EVENTS", 500)
        monkeypatch.setattr(behaviour_loader, "_CHECKPOINT_BYTES_PER_EVENT", 10**6)
        for step, watermark in enumerate([*watermarks, 20 * DAY]):
            if step % 14 == 0:
                writer = SnapshotWriter(store, settings)
                pipeline = Pipeline(store, settings, live=True, wait_for_training=True)
            while writer.close_slices(watermark // DAY):
                pass
            writer.write_batch(watermark)
            while pipeline.run_scoring_step(range(5)):
                pass
            # Scoring is sometimes several batches ahead of the alert stage at a restart.
            while pipeline.run_scoring_step() | pipeline.training_worker.run_step():
                pass
            pipeline.batch_loader.save_checkpoints_if_needed()
            if step % 3 == 0:
                pipeline.process_closed_spans()
                compact_buffer(store)
                compact_store(store, settings.pipeline)
    with store:
        yield store


def test_stepped_watermark_gives_the_scores_and_alerts_of_a_replay(reference_run, stepped_store):
    assert len(stepped_store.files.list_files("behaviour")) > 1
    scores = read_event_scores(stepped_store.storage.directory)
    assert_scores_equal(scores, read_event_scores(reference_run))
    alerts = [decode_alert(alert.payload) for alert in read_alerts(stepped_store)]
    assert [(alert.alert_id, alert.case_id) for alert in alerts] == [
        (alert["alert_id"], alert["case_id"]) for alert in read_exported_alerts(reference_run)
    ]
    event_alerts = [alert for alert in alerts if alert.detector == "tabular"]
    assert len(event_alerts) > 10
    for alert in event_alerts[::5]:
        assert recompute_alert(stepped_store, alert).score == pytest.approx(alert.score, rel=1e-3)


def test_erasure_removes_event_scores_and_behaviour_checkpoints(reference_run, stepped_store):
    before = read_event_scores(reference_run)
    erase_entity(stepped_store, "terminal:3")
    after = read_event_scores(stepped_store.storage.directory)
    assert len(after) < len(before)
    assert_scores_equal(after, before[before.dst != "terminal:3"].reset_index(drop=True))
    assert not list((stepped_store.storage.directory / "behaviour").iterdir())
