import pytest
from aiokafka import TopicPartition

from egowatch.config.settings import load_settings
from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.stream.ingest.decoding.records import build_reject_table
from egowatch.stream.ingest.decoding.rejects import FixableCause, FixableReason
from egowatch.stream.service import mapping_validator

EDGES_TOPIC = "test.edges"


@pytest.fixture
def empty_store(tmp_path):
    with Store(tmp_path / "store", create=True) as store:
        yield store


@pytest.fixture
def check_reasons(empty_store, monkeypatch):
    """Checks a batch of the edges topic that has one reject for each reason."""
    monkeypatch.setattr(mapping_validator, "_find_unread_topics", lambda store, admin: set())
    settings = load_settings(topic_prefix="test")
    validator = mapping_validator.MappingValidator(empty_store, settings, admin=None)

    def check_batch(reasons, event_count=0):
        rejects = build_reject_table([("origin", reason, b"") for reason in reasons])
        event_counts = {TopicPartition(EDGES_TOPIC, 0): event_count}
        with empty_store.commit() as commit:
            validator.check_batch(commit, event_counts, [(EDGES_TOPIC, rejects)])

    return check_batch


def build_reason(field, text="any text"):
    return FixableReason(FixableCause.MISSING_FIELD, field, text)


def test_hundredth_reject_with_same_cause_and_field_raises_regardless_of_text(check_reasons):
    check_reasons([build_reason("src", f"text {index}") for index in range(99)])
    check_reasons([build_reason("dst")] * 99)
    with pytest.raises(EgowatchError, match="100 records were rejected because text 0"):
        check_reasons([build_reason("src")])


def test_rejects_without_fixable_cause_never_raise(check_reasons):
    check_reasons(["this text mentions --map"] * 200)


def test_valid_event_verifies_topic_in_stored_state(check_reasons, empty_store):
    assert empty_store.get_metadata("reading_trial").keys() == {"settings", "doubted"}
    assert empty_store.get_metadata("reading_trial")["doubted"] == [EDGES_TOPIC]
    check_reasons([build_reason("src")] * 200, event_count=1)
    assert empty_store.get_metadata("reading_trial")["doubted"] == []
