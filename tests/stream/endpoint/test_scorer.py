import json
import time

import pytest

from egowatch import EgowatchError, Scorer
from egowatch.config.settings import load_settings
from egowatch.errors import UnavailableError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.catalogue.database import Database
from egowatch.stream.endpoint import recent_features, serving
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder
from egowatch.stream.maintenance.erasure import erase_entity
from egowatch.stream.pipeline import Pipeline
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from egowatch.stream.training.registry import ModelRegistry
from tests.live import wait_until
from tests.stream.endpoint.conftest import READING_OPTIONS
from tests.streams import buffer_events, create_store, read_event_scores


@pytest.fixture
def store(run_copy):
    with Store(run_copy) as opened_store:
        yield opened_store


@pytest.fixture
def scorer(run_copy, monkeypatch):
    monkeypatch.setattr(serving, "_REFRESH_SECONDS", 0.02)
    with Scorer(run_copy) as opened_scorer:
        yield opened_scorer


def ingest_records(store, records, table="edges"):
    decoder = MessageDecoder(load_settings(READING_OPTIONS).reading)
    messages = [json.dumps(record).encode() for record in records]
    events = decoder.decode_messages(table, messages, str)
    assert not len(events.rejects)
    buffer_events(store, events)


def score_until(store, seconds):
    """Run the pipeline up to the watermark `seconds`, and return the stored scores by id."""
    settings, watermark = store.get_settings(), int(seconds * 1e6)
    writer = SnapshotWriter(store, settings)
    while writer.close_slices(watermark // settings.pipeline.slice):
        pass
    writer.write_batch(watermark)
    pipeline = Pipeline(store, settings, live=True, wait_for_training=False)
    while pipeline.run_scoring_step():
        pass
    scores = store.files.read_slices("event_scores", detector="tabular")
    return dict(zip(scores["event_id"].to_pylist(), scores["score"].to_pylist(), strict=True))


@pytest.fixture
def feature_log(monkeypatch):
    """The behaviour features of the scored events: trees would hide a small difference."""
    from egowatch.models.detectors.tabular.model import EventModel

    log = {"single": {}, "batch": {}}
    score_event, score_batch = EventModel.score_event, EventModel.score_batch

    def log_event(model, table_name, event, behaviour):
        log["single"][event.get("event_id")] = behaviour[0].tobytes()
        return score_event(model, table_name, event, behaviour)

    def log_batch(model, batch):
        rows = (row.tobytes() for row in batch.behaviour)
        log["batch"].update(zip(batch.rows["event_id"].to_pylist(), rows, strict=True))
        return score_batch(model, batch)

    monkeypatch.setattr(EventModel, "score_event", log_event)
    monkeypatch.setattr(EventModel, "score_batch", log_batch)
    return log


def test_an_event_gets_the_score_that_is_later_stored(store, scorer, later_events, feature_log):
    replies = {}
    for index, event in enumerate(later_events):
        replies[event["event_id"]] = scorer.score_event(event)
        ingest_records(store, [event])
        if index % 10 == 9:  # the watermark lags by 4 to 13 events
            score_until(store, later_events[index - 3]["when"])
        scorer.refresh_state()
    stored = score_until(store, later_events[-1]["when"] + 1)
    for event_id, reply in replies.items():
        assert feature_log["single"][event_id] == feature_log["batch"][event_id]
        assert reply["score"] == reply["probability"] == pytest.approx(stored[event_id], rel=1e-5)


def test_the_next_day_uses_labels_and_graph_scores_that_follow_the_last_event(
    store, scorer, payments, later_events, feature_log
):
    last = payments.iloc[-len(later_events) - 1].to_dict()
    event = later_events[0] | {"card": last["card"], "when": last["when"] + 86_400}
    scorer.score_event(event)
    ingest_records(store, [event])
    score_until(store, event["when"] + 1)
    assert feature_log["single"][event["event_id"]] == feature_log["batch"][event["event_id"]]


def test_an_event_that_has_been_read_is_not_counted_twice(store, scorer, later_events, feature_log):
    event, features = later_events[0], feature_log["single"]
    expected, expected_features = scorer.score_event(event), features[event["event_id"]]
    ingest_records(store, [event, event, *later_events[1:]])
    for watermark in (event["when"] - 1, later_events[-1]["when"] + 1):
        score_until(store, watermark)
        scorer.refresh_state()
        assert scorer.score_event(event) == expected
        assert features[event["event_id"]] == expected_features


def test_events_are_used_as_they_arrive_without_a_rebuild(
    store, run_copy, later_events, feature_log, monkeypatch
):
    monkeypatch.setattr(serving, "_REFRESH_SECONDS", 3600)
    with store.commit() as commit:
        commit.set_metadata("heartbeat", {"at": time.time()})
    first, second = later_events[0], later_events[1] | {"card": later_events[0]["card"]}

    def get_features():
        scorer.score_event(second)
        return feature_log["single"][second["event_id"]]

    with Scorer(run_copy) as scorer:
        initial = get_features()
        ingest_records(store, [first, first])
        wait_until(lambda: get_features() != initial)
        current = get_features()
    ingest_records(store, [second])
    score_until(store, second["when"] + 1)
    assert current == feature_log["batch"][second["event_id"]]


def test_an_old_event_gets_its_stored_score(prefix_run, payments, monkeypatch):
    monkeypatch.setattr(recent_features, "_MAX_ROWS", 300)
    stored = read_event_scores(prefix_run).set_index("event_id")
    with Scorer(prefix_run) as scorer:
        for index, has_reasons in ((500, False), (1200, True)):
            reply = scorer.score_event(payments.iloc[index].to_dict())
            expected = stored.loc[payments["event_id"][index]]
            assert reply["score"] == pytest.approx(expected["score"], rel=1e-5)
            assert reply["model_version"] == expected["model_version"]
            assert bool(reply["reasons"]) == has_reasons == (reply["note"] is None)


def test_a_huge_payment_exceeds_the_threshold_and_nothing_is_stored(run_copy, scorer, later_events):
    paths = sorted(run_copy.rglob("*/*"))
    usual = scorer.score_event(later_events[0])
    reply = scorer.score_event(later_events[0] | {"amount": 9_000_000})
    assert reply["score"] > reply["threshold"] > usual["score"]
    reason = reply["reasons"][0]
    assert (reason["feature"], reason["value"], reason["usual_for"]) == ("amount", 9e6, "this card")
    assert scorer.score_event(later_events[0]) == usual
    assert sorted(run_copy.rglob("*/*")) == paths


def test_the_scorer_follows_a_model_change(store, scorer, later_events):
    version = scorer.score_event(later_events[0])["model_version"]
    earlier = ModelRegistry(store).roll_back("tabular").version
    replies = []

    def has_changed():
        replies.append(scorer.score_event(later_events[0]))
        return replies[-1]["model_version"] == earlier

    wait_until(has_changed)
    assert all(reply["score"] is not None for reply in replies)
    assert earlier < version
    assert replies[-1]["probability"] is None


def test_an_erasure_reaches_a_running_scorer(store, scorer, later_events):
    event = later_events[0] | {"amount": 9_000_000}

    def list_owners():
        return [reason["usual_for"] for reason in scorer.score_event(event)["reasons"]]

    assert "this card" in list_owners()
    store.acquire_exclusive_lease()
    erase_entity(store, f"card:{event['card']}")
    wait_until(lambda: "this card" not in list_owners())


def test_the_scorer_answers_during_a_catalogue_outage(scorer, later_events, monkeypatch):
    expected = scorer.score_event(later_events[0])

    def fail_to_connect(_):
        raise UnavailableError("the catalogue is unreachable")

    with monkeypatch.context() as patch:
        patch.setattr(Database, "open_connection", fail_to_connect)
        wait_until(lambda: scorer.failure)
        assert scorer.score_event(later_events[0]) == expected
        assert scorer.score_event(later_events[0] | {"when": 1_735_700_000})["score"] is not None
    wait_until(lambda: scorer.failure is None)


def test_a_null_score_has_a_note(tmp_path, scorer, later_events):
    create_store(tmp_path / "empty")[0].close()
    with Scorer(tmp_path / "empty") as empty_scorer:
        reply = empty_scorer.score_event({"src": "a", "dst": "b", "ts": 0})
    assert (reply["score"], reply["model_version"]) == (None, None)
    assert "no event model" in reply["note"]
    reply = scorer.score_event(later_events[0] | {"kind": "refund"})
    assert reply["score"] is None
    assert "this kind" in reply["note"]


def test_reading_options_override_those_of_the_run(prefix_run, scorer, later_events):
    event = dict(later_events[0])
    event["pan"] = event.pop("card")
    with pytest.raises(EgowatchError, match="src is missing"):
        scorer.score_event(event)
    options = {
        "map": READING_OPTIONS["map"] | {"src": "pan"},
        "entity": ["card=src", "shop=dst", "device=device"],
    }
    with Scorer(prefix_run, **options) as renamed:
        assert renamed.score_event(event) == scorer.score_event(later_events[0])
    with pytest.raises(EgowatchError, match="'slice' is not a reading option"):
        Scorer(prefix_run, slice="1h")
