import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egowatch.snapshots.labels import (
    NODE_VERDICT_ID,
    find_event_labels,
    get_effective_labels,
    get_event_labels,
)
from egowatch.snapshots.slices import set_slice_numbers
from tests.streams import DAY, build_edge_events, build_label_events

LABEL_HISTORIES = st.lists(
    st.tuples(
        st.sampled_from("ab"),
        st.sampled_from([0, 0.5, 1]),
        st.sampled_from([None, None, "x", "y"]),
        st.sampled_from([0, 1, None]),
    )
)


def build_history(history, shuffle=lambda rows: None):
    """Each of `history` is (id, day, event_id, label), and is known a day after the previous."""
    rows = [
        {"id": node, "ts": ts, "event_id": event_id, "label": label, "known_at": 2 + order}
        for order, (node, ts, event_id, label) in enumerate(history)
    ]
    shuffle(rows)
    known_slices = np.array([row["known_at"] for row in rows], int)
    return set_slice_numbers(build_label_events(*rows).labels, known_slices)


@given(LABEL_HISTORIES, st.randoms())
def test_current_labels_equal_those_of_applying_the_history_in_order(history, random):
    current = {}
    for node, ts, event_id, label in history:
        by_event = current.setdefault((node, ts), {})
        by_event.pop(None, None)
        by_event.update(dict.fromkeys([event_id] if event_id else [None, *by_event], label))
    expected_nodes, expected_events = {}, {}
    for (node, ts), by_event in current.items():
        for event_id, label in by_event.items():
            if label is not None:
                expected_nodes.setdefault((node, int(ts)), []).append(label)
            if label is not None and event_id:
                expected_events.setdefault((event_id, ts), []).append(label)

    labels = build_history(history, random.shuffle)
    nodes = get_effective_labels(labels, DAY).to_pylist()
    events = get_event_labels(labels).to_pylist()
    assert sorted(((row["id"], row["slice"]), row["label"]) for row in nodes) == sorted(
        (key, max(values)) for key, values in expected_nodes.items()
    )
    assert sorted(
        ((row["event_id"], row["ts"].timestamp() / 86_400), row["label"]) for row in events
    ) == sorted((key, max(values)) for key, values in expected_events.items())


@pytest.mark.parametrize("other_event_id", ["y", NODE_VERDICT_ID])
@pytest.mark.parametrize("other_label", [0, None])
def test_later_label_on_another_subject_keeps_a_fraud_label(other_event_id, other_label):
    labels = build_history([("card", 0, "x", 1), ("card", 0, other_event_id, other_label)])
    assert get_effective_labels(labels, DAY)["label"].to_pylist() == [1]
    assert get_event_labels(labels).select(["event_id", "label"]).to_pylist()[0] == {
        "event_id": "x",
        "label": 1,
    }


def test_event_label_is_known_from_the_first_slice_with_its_current_value():
    history = [("a", 0, "x", 0), ("a", 0, "x", 1), ("a", 0, "x", 1), ("a", 0, NODE_VERDICT_ID, 0)]
    assert get_event_labels(build_history(history))["known_slice"].to_pylist() == [3]


def test_event_under_a_reused_event_id_does_not_get_the_label():
    event_labels = get_event_labels(build_history([("a", 0, "w", 0), ("a", 1, "x", 1)]))
    edges = build_edge_events(("a", "b", 0, "x"), ("a", "b", 1, "x"), ("a", "b", 1, "y")).edges
    assert find_event_labels(event_labels, edges).tolist() == [-1, 1, -1]
