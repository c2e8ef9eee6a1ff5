import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from egowatch.config.detector import DetectorSettings
from egowatch.errors import EgowatchError
from egowatch.models.detectors.graph.fitting import fit_supervised_model
from egowatch.models.detectors.graph.supervised import SupervisedNodeModel
from egowatch.models.serialisation import deserialise_model, serialise_model
from tests.models.baed.graphs import build_ego_graphs, generate_examples

TEST_SET = generate_examples(400, seed=1)


@pytest.fixture(scope="module")
def supervised_model():
    return fit_supervised_model(generate_examples(400), DetectorSettings(device="cpu")).model


def test_score_is_independent_of_batch_and_serialisation(supervised_model):
    loaded_model = SupervisedNodeModel.from_bytes(supervised_model.to_bytes(), "cpu")
    assert loaded_model.to_bytes() == supervised_model.to_bytes()
    single_scores = [
        loaded_model.score_batch(TEST_SET.graphs.take([index])).score[0] for index in range(30)
    ]
    batch_scores = supervised_model.score_batch(TEST_SET.graphs).score[:30]
    np.testing.assert_allclose(batch_scores, single_scores, atol=1e-5)


def test_stored_keys_match_file_format(supervised_model):
    arrays, metadata = deserialise_model(supervised_model.to_bytes())
    assert {key.partition(".")[0] for key in arrays} == {"usual", "trees", "network", "generator"}
    assert metadata == {
        "names": ["a", "b", "c"],
        "backbone": "sage",
        "blends": [supervised_model.blend.to_dict(), supervised_model.trees_only_blend.to_dict()],
        "kind_blends": {},
        "prior_offset": 0.0,
        "scored_groups": None,
        "group_usual": None,
    }


def test_empty_batch_and_isolated_node_are_scored_and_explained(supervised_model):
    for graphs in (TEST_SET.graphs.take([]), build_ego_graphs([[]])):
        assert np.isfinite(supervised_model.score_batch(graphs).score).sum() == len(graphs)
        assert np.isfinite(supervised_model.explain_batch(graphs).weight).all(1).sum() == len(
            graphs
        )


def test_file_of_another_model_type_is_rejected():
    with pytest.raises(EgowatchError, match="not a graph detector"):
        SupervisedNodeModel.from_bytes(serialise_model({}, {}), "cpu")


def test_attribution_identifies_anomalous_feature_and_member(supervised_model):
    anomaly_indices = np.flatnonzero(TEST_SET.labels)
    graphs, is_centre_anomaly = TEST_SET.graphs.take(anomaly_indices), anomaly_indices % 2 == 0
    attribution = supervised_model.explain_batch(graphs)
    feature_keys = [feature.key for feature in attribution.features]
    top_features = np.array(feature_keys)[attribution.weight.argmax(1)]
    assert np.mean(top_features[is_centre_anomaly] == "a") > 0.9
    assert np.mean(["b" in name.split() for name in top_features[~is_centre_anomaly]]) > 0.9
    member_weights = np.split(attribution.member_weight, graphs.member_ptr[1:-1])
    top_members = np.array([weights.argmax() for weights in member_weights])
    assert np.mean(top_members == np.where(is_centre_anomaly, 0, 1)) > 0.9
    column = feature_keys.index("a")
    np.testing.assert_array_equal(attribution.value[:, column], graphs.centre_inputs[:, 0])
    assert abs(attribution.baseline[column]) < 0.2


def test_network_attributions_sum_to_margin_difference(supervised_model):
    network, baseline = supervised_model.baed.network, supervised_model.baseline
    graphs = TEST_SET.graphs
    centre_attributions, neighbour_attributions, member_attributions = network.compute_attributions(
        graphs, baseline
    )
    baseline_graphs = replace(graphs, features=np.tile(baseline, (len(graphs.features), 1)))
    margin_difference = network.compute_margins(graphs) - network.compute_margins(baseline_graphs)
    feature_sums = (centre_attributions + neighbour_attributions).sum(1)
    assert np.abs(feature_sums - margin_difference).mean() < 0.15 * np.abs(margin_difference).mean()
    member_sums = np.add.reduceat(member_attributions, graphs.member_ptr[:-1])
    np.testing.assert_allclose(member_sums, feature_sums, atol=1e-4)


def test_trees_do_not_import_torch_and_network_does_not_import_torch_geometric(
    pytestconfig, supervised_model, tmp_path
):
    model_path = tmp_path / "blend"
    model_path.write_bytes(supervised_model.to_bytes())
    command = [sys.executable, "-m", "tests.models.detectors.graph.check_lazy_imports", model_path]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
