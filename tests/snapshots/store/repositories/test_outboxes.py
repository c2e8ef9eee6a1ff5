from dataclasses import replace

import pytest

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories import outboxes
from egowatch.snapshots.store.repositories.outboxes import OutboxState
from egowatch.snapshots.store.repositories.rejects import insert_rejects, read_rejects


@pytest.fixture
def empty_store(tmp_path):
    with Store(tmp_path, create=True) as store:
        yield store


def test_count_unpublished_counts_entries_after_the_published_seq(empty_store):
    assert outboxes.count_unpublished(empty_store) == {}
    with empty_store.commit() as commit:
        insert_rejects(commit, ["{}"] * 3)
        outboxes.create_missing_outboxes(commit, {"scores": 0, "rejects": 1, "alerts": 0})

    counts = outboxes.count_unpublished(empty_store)
    assert list(counts.items()) == [("alerts", 0), ("rejects", 2), ("scores", 0)]
    assert [entry.seq for entry in read_rejects(empty_store, 1, limit=9)] == [2, 3]


def test_existing_outbox_keeps_its_state_and_disabled_outbox_is_deleted(empty_store):
    initial_state = OutboxState("alerts", 0, None, {}, [])
    with empty_store.commit() as commit:
        outboxes.create_missing_outboxes(commit, {"alerts": 0, "scores": 0})
    assert outboxes.get_outbox_state(empty_store, "alerts") == initial_state

    state = replace(
        initial_state, published_seq=7, topic="t", offsets={"0": 9}, delivered_ids=["a"]
    )
    with empty_store.commit() as commit:
        outboxes.save_outbox_state(commit, state)
        outboxes.create_missing_outboxes(commit, {"alerts": 0})
        outboxes.delete_outboxes_except(commit, ["alerts"])
    assert outboxes.get_outbox_state(empty_store, "alerts") == state
    assert list(outboxes.count_unpublished(empty_store)) == ["alerts"]
