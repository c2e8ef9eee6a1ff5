import numpy as np
import pytest

from egowatch.snapshots.slices import set_slice_numbers
from egowatch.stream.slicing.deduplication import Deduplicator
from tests.streams import build_edge_events


def test_different_event_under_a_used_event_id_is_kept():
    edges = build_edge_events(
        *[("a", "b", 0, "t1")] * 3, ("a", "c", 0, "t1"), ("a", "b", 0.5, "t1")
    ).edges.append_column("num_amount", [[5.0, 5.0, 6.0, 5.0, 5.0]])
    edges = set_slice_numbers(edges, np.zeros(5, np.int64))
    assert Deduplicator(1).drop_duplicates(edges) == edges.take([0, 2, 3, 4])


@pytest.mark.parametrize("seed", range(3))
def test_result_equals_a_scan_with_a_dictionary_for_any_batch_size(seed):
    rng, window = np.random.default_rng(seed), 2
    rows = [("a", f"n{number % 3}", 0, f"t{number // 3}") for number in rng.integers(0, 300, 2000)]
    slices = np.sort(rng.integers(0, 40, len(rows)))
    stored_slices, expected = {}, []
    for index, row in enumerate(rows):
        if stored_slices.get(row, -99) < slices[index] - window:
            stored_slices[row] = slices[index]
            expected.append(index)
    edges = set_slice_numbers(build_edge_events(*rows).edges, slices)
    edges = edges.append_column("index", [np.arange(len(rows))])
    deduplicator, batch_size = Deduplicator(window), 10 * 7**seed
    batches = (edges.slice(start, batch_size) for start in range(0, len(rows), batch_size))
    kept = [deduplicator.drop_duplicates(batch)["index"] for batch in batches]
    assert np.concatenate(kept).tolist() == expected
