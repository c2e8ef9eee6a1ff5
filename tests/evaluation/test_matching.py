import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from egowatch.evaluation.matching import ScoreMatcher

KEY_SCHEMA = pa.schema([("id", pa.string()), ("slice", pa.int64())])
KEY_LISTS = st.lists(st.tuples(st.sampled_from("abc"), st.integers(-3, 6)), unique=True)


def build_table(keys, **integer_columns):
    rows = [{"id": node, "slice": slice_number} for node, slice_number in keys]
    schema = pa.schema([*KEY_SCHEMA, *((name, pa.int64()) for name in integer_columns)])
    columns = pa.Table.from_pylist(rows, KEY_SCHEMA).to_pydict() | integer_columns
    return pa.table(columns).cast(schema)


@given(KEY_LISTS, KEY_LISTS, st.integers(1, 5))
def test_matches_are_independent_of_batch_size(example_keys, score_keys, batch_size):
    # The label identifies the example, and the score identifies the matched slice.
    matcher = ScoreMatcher(build_table(example_keys, label=range(len(example_keys))))
    for start in range(0, len(score_keys), batch_size):
        batch_keys = score_keys[start : start + batch_size]
        slices = [slice_number for _, slice_number in batch_keys]
        matcher.add_scores(
            build_table(batch_keys, segment=slices, score=slices, trees_score=slices)
        )
    candidate_slices = [
        [
            score_slice
            for score_node, score_slice in score_keys
            if score_node == node and score_slice <= example_slice
        ]
        for node, example_slice in example_keys
    ]
    actual = {row["label"]: row["score"] for row in matcher.get_matches().to_pylist()}
    assert actual == {index: max(slices) for index, slices in enumerate(candidate_slices) if slices}
