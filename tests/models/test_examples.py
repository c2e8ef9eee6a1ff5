from dataclasses import replace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from egowatch.models.examples import TrainingExamples
from tests.models.baed.graphs import generate_examples


def test_holdout_is_latest_slices_of_new_examples():
    examples = generate_examples(400)
    examples = replace(examples, is_new=np.arange(400) >= 190)
    assert examples.select_holdout(np.random.default_rng(0)).tolist() == list(range(360, 400))


def test_holdout_within_one_slice_is_random():
    labels = (np.arange(200) >= 100).astype(np.int8)
    examples = TrainingExamples(None, labels, np.zeros(200, int), np.ones(200, bool))
    holdout_indices = examples.select_holdout(np.random.default_rng(0))
    assert len(holdout_indices) == 40
    assert 10 < labels[holdout_indices].sum() < 30


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(0, 1), st.booleans()), min_size=1))
def test_holdout_has_only_new_examples_and_at_most_half_of_each_class(rows):
    slices, labels, is_new = np.array(sorted(rows)).T
    examples = TrainingExamples(None, labels, slices, is_new == 1)
    holdout_indices = examples.select_holdout(np.random.default_rng(0))
    assert is_new[holdout_indices].all()
    holdout_counts = np.bincount(labels[holdout_indices], minlength=2)
    assert (2 * holdout_counts <= np.bincount(labels, minlength=2)).all()


def test_recency_weights_increase_with_slice():
    weights_by_slice = generate_examples(400).recency_weights.reshape(20, 20)
    assert (weights_by_slice == weights_by_slice[:, :1]).all()
    assert (np.diff(weights_by_slice[:, 0]) > 0).all()
