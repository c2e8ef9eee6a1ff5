import numpy as np
import pyarrow as pa
import pytest

from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from egowatch.stream.training.sampling import merge_shared_graphs, sample_labels
from tests.streams import buffer_events, build_edge_events, build_label_events, create_store


def store_and_sample(directory, batches, before_slice, new_since=0, **options):
    store, settings = create_store(directory, **options)
    for events in batches:
        buffer_events(store, events)
    while SnapshotWriter(store, settings).close_slices(200):
        pass
    return sample_labels(store, settings, before_slice, new_since).to_pandas()


def build_label_history(*rows):
    """Each of `rows` is (id, ts, label, known_at), with times in days."""
    columns = ("id", "ts", "label", "known_at")
    return build_label_events(*(dict(zip(columns, row, strict=True)) for row in rows))


@pytest.mark.parametrize(
    ("before_slice", "expected_labels"), [(90, []), (91, [1]), (101, [0]), (111, [])]
)
def test_label_applies_from_known_at_until_reversed_or_withdrawn(
    tmp_path, before_slice, expected_labels
):
    labels = build_label_history(("a", 0, 1, 90), ("a", 0, 0, 100), ("a", 0, None, 110))
    sample = store_and_sample(tmp_path, [labels], before_slice)
    assert sample.label.tolist() == expected_labels
    assert (sample.slice == 0).all()


def test_bounded_sample_keeps_rare_anomalies_and_its_weights_sum_to_the_population(tmp_path):
    labels = build_label_events(
        *({"id": str(index), "ts": index % 100, "label": int(index < 30)} for index in range(5000))
    )
    sample = store_and_sample(tmp_path, [labels], 100, new_since=80, train_examples=500)
    assert (len(sample), sample.label.sum()) == (500, 30)
    assert np.allclose(sample.groupby("label").weight.sum(), [4970, 30], rtol=1e-4)
    assert (sample.slice >= 80).mean() > 0.35


def test_unlabelled_nodes_are_normal_only_after_assume_normal_after(tmp_path):
    batches = [
        build_edge_events(("normal", "fraud", 1), ("fraud", "normal", 2), ("recent", "normal", 95)),
        build_label_events({"id": "fraud", "ts": 1, "label": 1}),
    ]
    assert store_and_sample(tmp_path / "default", batches, 100).id.tolist() == ["fraud"]
    sample = store_and_sample(tmp_path / "assumed", batches, 100, assume_normal_after="90d")
    assert sample[["id", "slice", "label"]].values.tolist() == [
        ["fraud", 1, 1],
        ["normal", 1, 0],
        ["normal", 2, 0],
    ]


def test_chargeback_waits_for_normal_examples_and_leaves_the_card_normal_on_other_days(tmp_path):
    batches = [
        build_edge_events(*(("card", "shop", day, f"pay-{day}") for day in (1, 2, 95))),
        build_label_events(
            *({"event_id": f"pay-{day}", "known_at": day + 2, "label": 1} for day in (1, 95))
        ),
    ]
    sample = store_and_sample(tmp_path, batches, 100, assume_normal_after="90d")
    rows = sample[sample.id == "card"][["slice", "label", "known_slice"]]
    assert rows.values.tolist() == [[1, 1, 91], [2, 0, 92]]


def test_known_slice_changes_only_when_the_label_value_changes(tmp_path):
    labels = build_label_history(
        ("resent", 1, 1, 2),
        ("resent", 1, 1, 60),
        ("same_slice", 1, 0, 2),
        ("same_slice", 1.5, 0, 60),
        ("reversed", 1, 0, 2),
        ("reversed", 1, 1, 60),
    )
    known_slices = store_and_sample(tmp_path, [labels], 100).set_index("id").known_slice
    assert known_slices.to_dict() == {"resent": 2, "same_slice": 2, "reversed": 60}


def test_labels_on_an_idle_node_merge_into_one_example(tmp_path):
    labels = build_label_events(
        *({"id": node_id, "ts": day, "label": 1} for node_id in "ab" for day in (3, 70))
    )
    sample = pa.table(store_and_sample(tmp_path, [labels], 100))
    merged = merge_shared_graphs(sample, np.array([2, 3, 2, 70])).to_pandas()
    assert merged[["id", "slice", "known_slice", "weight", "row"]].values.tolist() == [
        ["a", 2, 3, 2, 0],
        ["b", 3, 3, 1, 1],
        ["b", 70, 70, 1, 3],
    ]
