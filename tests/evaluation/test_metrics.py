import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics

from egowatch.evaluation.metrics import compute_metrics


@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 4)), min_size=2, max_size=30))
def test_metrics_match_scikit_learn_with_tied_scores(rows):
    labels, scores = np.array(rows).T
    flagged = scores >= 2
    assume(0 < labels.sum() < len(labels) and flagged.any())
    assert compute_metrics(labels, scores, flagged) == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(labels, scores),
            "auprc": metrics.average_precision_score(labels, scores),
            "f1": metrics.f1_score(labels, flagged),
            "macro_f1": metrics.f1_score(labels, flagged, average="macro"),
            "precision": metrics.precision_score(labels, flagged),
            "recall": metrics.recall_score(labels, flagged),
            "base_rate": labels.mean(),
        }
    )


def test_undefined_metrics_are_none():
    assert set(compute_metrics([], []).values()) == {None}
    single_class_metrics = compute_metrics([0, 0], [0.1, 0.2])
    assert single_class_metrics.pop("base_rate") == 0
    assert set(single_class_metrics.values()) == {None}


def test_nan_scores_are_ignored_and_the_default_threshold_is_one_half():
    assert compute_metrics([1, 1, 0], [np.nan, 0.5, 0.4]) == compute_metrics(
        [1, 0], [2, 1], [True, False]
    )
