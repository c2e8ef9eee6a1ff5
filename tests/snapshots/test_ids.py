import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from egowatch.snapshots.ids import IdIndex


@given(st.lists(st.lists(st.none() | st.text(max_size=3), max_size=60), max_size=5))
def test_indices_follow_the_order_of_first_appearance(batches):
    ids, index_by_id = IdIndex(), {}
    for batch in batches:
        sliced_batch = pa.array(["skipped", *batch], pa.string())[1:]
        expected = [index_by_id.get(node_id, -1) for node_id in batch]
        assert ids.find_indices(sliced_batch).tolist() == expected
        expected = [
            -1 if node_id is None else index_by_id.setdefault(node_id, len(index_by_id))
            for node_id in batch
        ]
        chunked_batch = pa.chunked_array([sliced_batch[:2], sliced_batch[2:]])
        assert ids.intern_ids(chunked_batch).tolist() == expected
    assert ids.get_ids(np.arange(len(ids))).to_pylist() == list(index_by_id)


def test_hashes_depend_only_on_the_id():
    ids = IdIndex()
    indices = ids.intern_ids(pa.array(["007", "7", "007"]))
    assert ids.get_hashes(indices).tolist() == [
        1376893675390184495,
        8857979822077535623,
        1376893675390184495,
    ]


def test_returned_ids_stay_valid_after_growth_and_reindexing():
    ids = IdIndex()
    initial_ids = ids.get_ids(ids.intern_ids(pa.array(["a", "b"])))
    ids.intern_ids(pa.array(map(str, range(10_000))))
    ids.retain_ids(np.arange(len(ids)) % 2 == 1)
    assert initial_ids.to_pylist() == ["a", "b"]
    assert ids.find_indices(pa.array(["a", "b", "1", "9999"])).tolist() == [-1, 0, 1, 5000]
