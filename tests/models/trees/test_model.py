import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

from egowatch.errors import EgowatchError
from egowatch.evaluation.metrics import compute_metrics
from egowatch.models.serialisation import deserialise_model
from egowatch.models.trees import Trees
from egowatch.snapshots.graph import TemporalGraph


def build_labelled_graphs(graph_count, feature_count=3, seed=0):
    """Each centre has three senders, and is anomalous if its first sender's x0 is high."""
    rng = np.random.default_rng(seed)
    labels = (np.arange(graph_count) % 4 == 0).astype(np.int8)
    features = rng.random((4 * graph_count, feature_count))
    features[rng.random(features.shape) < 0.1] = np.nan
    features[graph_count : 2 * graph_count, 0] = np.where(labels, 500, 0.5)
    senders = np.arange(graph_count, 4 * graph_count)
    graph = TemporalGraph.from_static(features, np.stack([senders, senders % graph_count]))
    graphs = graph.extract(np.arange(graph_count), np.zeros(graph_count), graph.get_feature_keys(0))
    return graphs, labels


@pytest.fixture(scope="module")
def training_data():
    return build_labelled_graphs(1400)


@pytest.fixture(scope="module")
def fitted_trees(training_data):
    return Trees.fit(*training_data, None, 0)


@pytest.mark.parametrize(
    ("graph_count", "feature_count", "min_auroc"), [(20, 3, 0.85), (200, 300, 0.99)]
)
def test_neighbour_signal_is_learned_with_few_examples_or_many_features(
    graph_count, feature_count, min_auroc
):
    trees = Trees.fit(*build_labelled_graphs(graph_count, feature_count))
    graphs, labels = build_labelled_graphs(400, feature_count, seed=1)
    assert compute_metrics(labels, trees.compute_margins(graphs))["auroc"] > min_auroc
    assert len(trees.columns.aggregated_features) <= 32


def test_attribution_sums_to_margin_and_identifies_the_causal_member(training_data, fitted_trees):
    graphs, labels = training_data
    attribution, margins = fitted_trees.explain_batch(graphs), fitted_trees.compute_margins(graphs)
    assert np.ptp(margins - attribution.weight.sum(axis=1)) < 1e-4
    member_totals = np.add.reduceat(attribution.member_weight, graphs.member_ptr[:-1])
    np.testing.assert_allclose(member_totals, attribution.weight.sum(axis=1), atol=1e-4)
    top_nodes = graphs.node_index[graphs.row_index].reshape(-1, 4)[
        np.arange(len(graphs)), attribution.member_weight.reshape(-1, 4).argmax(axis=1)
    ]
    assert (top_nodes == len(graphs) + np.arange(len(graphs)))[labels == 1].all()
    feature_keys = [feature.key for feature in attribution.features]
    assert feature_keys[attribution.weight[0].argmax()].endswith("x0 of senders")
    maximum_column = feature_keys.index("highest x0 of senders")
    assert attribution.value[0, maximum_column] == pytest.approx(500, rel=1e-4)
    assert 0.5 < attribution.baseline[maximum_column] < 1


def test_margin_is_independent_of_batch_and_serialisation(training_data, fitted_trees):
    graphs, _ = training_data
    margins, loaded_trees = (
        fitted_trees.compute_margins(graphs),
        Trees.from_bytes(fitted_trees.to_bytes()),
    )
    for indices in ([], [1399], np.arange(700, 0, -7)):
        assert (
            loaded_trees.compute_margins(graphs.take(indices)).tolist() == margins[indices].tolist()
        )


def test_mismatched_feature_keys_are_rejected(training_data, fitted_trees):
    graphs, _ = training_data
    with pytest.raises(ValueError, match="feature_keys"):
        fitted_trees.compute_margins(replace(graphs, feature_keys=graphs.feature_keys[::-1]))


def test_truncated_file_and_out_of_range_index_are_rejected(fitted_trees):
    forest = fitted_trees.forest
    invalid_forest = replace(forest, split_features=forest.split_features + 1)
    invalid_trees = replace(fitted_trees, forest=invalid_forest)
    for corrupt_data in (fitted_trees.to_bytes()[:-9], invalid_trees.to_bytes()):
        with pytest.raises(EgowatchError):
            Trees.from_bytes(corrupt_data)


def test_stored_keys_are_stable(training_data, fitted_trees):
    """Changing a literal here requires a new format version."""
    data = fitted_trees.to_bytes()
    arrays, metadata = deserialise_model(data)
    columns, forest = fitted_trees.columns, fitted_trees.forest
    expected_arrays = {
        "own": columns.centre_features,
        "pooled": columns.aggregated_features,
        "scale": columns.log_scales,
        "role": columns.role_indices,
        "statistic": columns.statistic_indices,
        "source": columns.source_indices,
        "column": forest.feature_columns,
        "stand_in": forest.missing_fill_values,
        "probe": forest.split_features,
        "threshold": forest.thresholds,
        "value": forest.node_values,
        "usual": fitted_trees.baseline,
    }
    np.testing.assert_equal(arrays, expected_arrays)
    assert metadata == {"names": list(training_data[0].feature_keys)}
    assert Trees.from_bytes(data).to_bytes() == data


def test_fit_depends_on_seed_and_not_on_thread_count(training_data):
    graphs, labels = training_data
    noisy_labels = labels ^ (np.arange(len(labels)) % 7 == 0)

    def fit_and_score(seed, thread_count):
        with threadpool_limits(thread_count):
            return Trees.fit(graphs, noisy_labels, None, seed).compute_margins(graphs).tolist()

    assert fit_and_score(0, 1) == fit_and_score(0, 2) != fit_and_score(1, 1)


def test_constant_features_give_the_weighted_base_rate():
    graph = TemporalGraph.from_static(np.ones((400, 1)), np.empty((2, 0), int))
    graphs = graph.extract(np.arange(400), np.zeros(400), graph.get_feature_keys(0))
    labels = (np.arange(400) % 2).astype(np.int8)
    trees = Trees.fit(graphs, labels, np.where(labels, 1, 4).astype(np.float32))
    np.testing.assert_allclose(trees.compute_margins(graphs), np.log(1 / 4), atol=0.05)
    assert not trees.explain_batch(graphs).weight.any()


def test_importing_the_package_does_not_import_xgboost():
    code = "import sys, egowatch.models.trees; sys.exit('xgboost' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_row_subsampling_preserves_calibration(training_data, monkeypatch):
    graphs, labels = training_data
    noisy_labels = labels * (np.arange(len(labels)) % 8 == 0)
    monkeypatch.setattr("egowatch.models.trees.training._MAX_TABLE_CELLS", 15_000)
    test_graphs, test_labels = build_labelled_graphs(1400, seed=1)
    margins = Trees.fit(graphs, noisy_labels).compute_margins(test_graphs)
    assert compute_metrics(test_labels, margins)["auroc"] > 0.99
    # `noisy_labels` keeps half of the positive labels, so their log-odds should be near 0.
    assert abs(margins[test_labels == 1].mean()) < 0.3
