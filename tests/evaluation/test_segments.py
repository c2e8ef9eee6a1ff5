import numpy as np
import pytest
from sklearn import metrics

from egowatch.config.settings import load_settings
from egowatch.evaluation.run import evaluate_store
from tests.console.store_builders import add_labels, add_segment, generate_noisy_scores


def run_evaluation(store):
    return evaluate_store(store, store.get_settings())


def test_metrics_match_scikit_learn_and_the_mean_excludes_the_warm_up(store):
    segments = [
        generate_noisy_scores(range(4 * index, 4 * index + 4), seed=index) for index in range(3)
    ]
    for index, (score_rows, label_rows) in enumerate(segments):
        add_segment(store, index, score_rows)
        add_labels(store, label_rows)
    evaluation = run_evaluation(store)
    for result, (score_rows, label_rows) in zip(evaluation["segments"], segments, strict=True):
        labels = np.array([label for *_, label in label_rows])
        assert result["base_rate"] == labels.mean()
        for actual, column_index in ((result, 2), (result["trees"], 3)):
            scores = np.array([row[column_index] for row in score_rows])
            is_within_budget = scores >= np.sort(scores)[-20]
            expected = {
                "auroc": metrics.roc_auc_score(labels, scores),
                "auprc": metrics.average_precision_score(labels, scores),
                "f1": metrics.f1_score(labels, scores >= 0.5),
                "macro_f1": metrics.f1_score(labels, scores >= 0.5, average="macro"),
                "precision": metrics.precision_score(labels, is_within_budget),
                "recall": metrics.recall_score(labels, is_within_budget),
            }
            assert {name: actual[name] for name in expected} == pytest.approx(expected)
    expected_mean = np.mean([result["auprc"] for result in evaluation["segments"][1:]])
    assert evaluation["mean"]["auprc"] == pytest.approx(expected_mean)


def test_unlabelled_rows_consume_the_budget_and_tied_rows_share_it(store):
    store.save_settings(load_settings(alert_budget="3/1d", alert_share=1))
    tied_rows = [(f"tied-{index}", 0, 0.5) for index in range(8)]
    add_segment(store, 0, [("unlabelled", 0, 0.9), *tied_rows, ("low", 0, 0.1)])
    add_labels(store, [("tied-0", 0, 1), ("tied-1", 0, 0), ("low", 0, 1)])
    (result,) = run_evaluation(store)["segments"]
    assert (result["budget"], result["precision"], result["recall"]) == (3, 0.5, 2 / 8 / 2)


def test_mean_has_no_precision_if_most_flagged_rows_have_no_label(store):
    store.save_settings(load_settings(alert_budget="5/1d", alert_share=1))
    unlabelled_rows = [(f"merchant-{index}", 1, 0.9) for index in range(4)]
    add_segment(store, 1, [*unlabelled_rows, ("a", 1, 0.8), ("b", 1, 0.1)])
    add_labels(store, [("a", 1, 1), ("b", 1, 0)])
    evaluation = run_evaluation(store)
    assert evaluation["segments"][0].items() >= {"budget_labelled": 1, "precision": 1}.items()
    assert (evaluation["mean"]["precision"], evaluation["mean"]["recall"]) == (None, 1)


def test_identical_scores_have_equal_means_if_the_first_model_has_no_trees(store):
    for index, method in enumerate(("adaen", "adaen", "trees")):
        scores, labels = generate_noisy_scores([index], seed=index)
        rows = [(*row[:3], row[2] if method == "trees" else None) for row in scores]
        add_segment(store, index, rows, method)
        add_labels(store, labels)
    mean = run_evaluation(store)["mean"]
    assert mean["segments"] == 2 and mean["trees"].items() <= mean.items()


def test_trees_have_no_metrics_if_no_model_has_trees(store):
    add_segment(store, 1, [("a", 0, 0.9), ("b", 0, 0.1)], "baed")
    add_labels(store, [("a", 0, 1), ("b", 0, 0)])
    mean = run_evaluation(store)["mean"]
    assert mean["auroc"] == 1 and set(mean["trees"].values()) == {None}


def test_label_on_an_idle_node_is_matched_to_its_last_earlier_score(store):
    add_segment(store, 0, [("a", 0, 0.1), ("a", 1, 0.9), ("b", 1, 0.5), ("a", 5, 0), ("c", 5, 1)])
    add_labels(store, [("a", 3, 1), ("b", 1, 0), ("c", 3, 0), ("unscored", 3, 1)])
    evaluation = run_evaluation(store)
    assert evaluation["segments"][0]["auroc"] == 1
    expected = {"examples": 4, "anomalies": 2, "graded": 2, "graded_while_idle": 1, "ungraded": 2}
    assert evaluation["labels"].items() >= expected.items()
