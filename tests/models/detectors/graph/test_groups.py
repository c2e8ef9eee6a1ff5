"""Each kind or role is scored only if it has labels, and against its own baseline."""

import numpy as np
import pytest

from egowatch.config.detector import DetectorSettings
from egowatch.models.detectors.graph.fitting import fit_supervised_model
from egowatch.models.detectors.graph.groups import find_learned_groups, get_groups
from egowatch.models.detectors.graph.supervised import SupervisedNodeModel
from egowatch.models.detectors.graph.unsupervised import UnsupervisedNodeModel
from egowatch.models.examples import TrainingExamples
from egowatch.snapshots.graph import TemporalGraph
from tests.snapshots.graph.builders import DAY, build_edge, build_events

TREES = DetectorSettings(detector="trees", device="cpu")


def extract_payments(kinds, card_count=600, extra_edges=()):
    """Return the ego-graphs and ids of a slice in which each card pays one of 60 shops."""
    amounts = np.random.default_rng(0).lognormal(3, 0.5, card_count)
    edges = [
        build_edge(f"card:{card}", f"shop:{card % 60}", num_amount=amount)
        for card, amount in enumerate(amounts)
    ]
    graph = TemporalGraph(DAY, entity_kinds=kinds)
    nodes, slices = graph.append_events(build_events(edges=[*edges, *extra_edges]))
    ids = np.array(graph.ids.get_ids(nodes).to_pylist())
    return graph.extract(nodes, slices, graph.get_feature_keys(0), max_nodes=4), ids


def build_examples(graphs, labels):
    count = len(labels)
    return TrainingExamples(graphs, labels.astype(np.int8), np.zeros(count), np.ones(count, bool))


def get_centre_values(graphs, key):
    return graphs.centre_inputs[:, graphs.feature_keys.index(key)]


@pytest.mark.parametrize(
    ("kinds", "expected"), [(("card", "shop"), "card"), ((), "only sends")], ids=["kind", "role"]
)
def test_group_without_normal_labels_is_not_scored(kinds, expected):
    graphs, ids = extract_payments(kinds)
    is_card = np.char.startswith(ids, "card")
    is_labelled = is_card | np.isin(ids, ["shop:0", "shop:1"])
    labels = ~is_card | (get_centre_values(graphs, "total amount out") > 45)
    examples = build_examples(graphs.take(is_labelled), labels[is_labelled])
    groups = find_learned_groups(examples, graphs)
    assert set(groups) & set(get_groups(graphs)) == {expected}
    model = fit_supervised_model(examples, TREES, scored_groups=groups).model
    scores = SupervisedNodeModel.from_bytes(model.to_bytes()).score_batch(graphs)
    np.testing.assert_array_equal(np.isfinite(scores.score), is_card)
    assert np.isnan(model.score_batch(graphs.take(~is_card)).trees).all()


@pytest.mark.parametrize(("refund_count", "is_learned"), [(1, True), (60, False)])
def test_unlabelled_mixed_role_is_learned_only_while_rare(refund_count, is_learned):
    refunds = [build_edge(f"shop:{index}", f"card:{index}") for index in range(refund_count)]
    graphs, _ = extract_payments((), extra_edges=refunds)
    payers = graphs.take(get_groups(graphs) == "only sends")
    groups = find_learned_groups(build_examples(payers, np.zeros(len(payers))), graphs)
    assert ("sends and receives" in groups) == is_learned


def test_each_kind_has_its_own_calibration_and_baselines():
    graphs, ids = extract_payments(("card", "shop"))
    labels = np.random.default_rng(0).random(len(ids)) < 0.2
    is_card = np.char.startswith(ids, "card")
    # The shops' fraud rate is higher in the hold-out than in the examples that train the trees.
    holdout = np.flatnonzero(
        (np.arange(len(ids)) % 3 == 0) | ~is_card & (np.arange(len(ids)) % 3 == 1)
    )
    labels[holdout[~is_card[holdout]][4:]] = True
    result = fit_supervised_model(
        build_examples(graphs, labels),
        TREES,
        holdout_indices=holdout,
        scored_groups=("card", "shop"),
    )
    is_card_holdout = is_card[holdout]
    assert result.holdout_scores[is_card_holdout].mean() == pytest.approx(0.2, abs=0.06)
    assert result.holdout_scores[~is_card_holdout].mean() > 0.7
    model = SupervisedNodeModel.from_bytes(result.model.to_bytes())
    np.testing.assert_array_equal(
        model.score_batch(graphs).score, result.model.score_batch(graphs).score
    )
    attribution = model.explain_batch(graphs)
    baselines = attribution.baseline[
        :, [item.key for item in attribution.features].index("total amount out")
    ]
    np.testing.assert_array_equal(np.isnan(baselines), ~is_card)


def test_unsupervised_model_compares_each_node_with_its_own_kind():
    large_payment = build_edge("card:large", "shop:0", num_amount=900.0)
    model = UnsupervisedNodeModel.fit(extract_payments(("card", "shop"))[0], TREES)
    model = UnsupervisedNodeModel.from_bytes(model.to_bytes())
    graphs, ids = extract_payments(("card", "shop"), extra_edges=[large_payment])
    scores, is_card = model.score_batch(graphs).score, np.char.startswith(ids, "card")
    assert set(ids[np.argsort(-scores)[:2]]) == {"card:large", "shop:0"}
    assert abs(np.median(scores[~is_card]) - np.median(scores[is_card])) < 1
    attribution = model.explain_batch(graphs)
    np.testing.assert_array_equal(np.isnan(attribution.baseline), np.isnan(attribution.value))
