from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from egowatch.config.detector import DetectorSettings
from egowatch.models.detectors.graph.flows import FLOW_FEATURES
from egowatch.models.detectors.graph.unsupervised import UnsupervisedNodeModel
from egowatch.snapshots.events import LABEL_SCHEMA, NODE_SCHEMA, TIME_TYPE, Events
from egowatch.snapshots.features import labels
from egowatch.snapshots.graph import TemporalGraph

DAY = 86_400 * 10**6
RING_IDS = ["11", "52", "93", "134", "175"]


def generate_snapshot(day, extra_edges=()):
    """Return 300 payments by 400 customers, of which 80% go to 30 shops."""
    rng = np.random.default_rng(day)
    payees = np.where(
        rng.random(300) < 0.8, 1000 + rng.zipf(1.7, 300) % 30, rng.integers(400, size=300)
    )
    payers = rng.integers(400, size=300)
    src, dst = np.array([*zip(payers, payees, strict=True), *extra_edges], str).T
    times = pa.array(day * DAY + np.arange(len(src)), TIME_TYPE)
    edges = {"src": src, "dst": dst, "ts": times, "kind": pa.nulls(len(src), pa.string())}
    tables = pa.table(edges), NODE_SCHEMA.empty_table(), LABEL_SCHEMA.empty_table()
    return Events(*(table.append_column("slice", [np.full(len(table), day)]) for table in tables))


@pytest.fixture(scope="module")
def ring_scenario():
    """A model fitted on day 0, and the ego-graphs and centre ids of day 1, which has a ring."""
    graph = TemporalGraph(DAY)
    ring_edges = [*zip(RING_IDS, np.roll(RING_IDS, 1), strict=True)] * 2
    training_nodes = graph.append_events(generate_snapshot(0))
    test_nodes = graph.append_events(generate_snapshot(1, ring_edges))
    training_graphs, test_graphs = (
        graph.extract(active.nodes, active.slices, graph.get_feature_keys(0))
        for active in (training_nodes, test_nodes)
    )
    model = UnsupervisedNodeModel.fit(training_graphs, DetectorSettings(device="cpu"))
    return model, test_graphs, np.array(graph.ids.get_ids(test_nodes.nodes).to_pylist())


def test_ring_scores_above_hubs_and_is_attributed_to_flow_features(ring_scenario):
    model, graphs, ids = ring_scenario
    top_indices = np.argsort(-model.score_batch(graphs).score)[: len(RING_IDS)]
    assert set(ids[top_indices]) == set(RING_IDS)
    attribution = model.explain_batch(graphs.take(top_indices))
    features = attribution.features
    assert {features[column] for column in attribution.weight.argmax(axis=1)} <= set(FLOW_FEATURES)
    assert (attribution.value[:, features.index(FLOW_FEATURES[1])] >= 8).all()
    column = [feature.key for feature in features].index("edges in")
    expected = graphs.centre_inputs[top_indices, column]
    np.testing.assert_array_equal(attribution.value[:, column], expected)


def test_scores_are_independent_of_serialisation_and_batch(ring_scenario):
    model, graphs, _ = ring_scenario
    loaded_model = UnsupervisedNodeModel.from_bytes(model.to_bytes())
    assert loaded_model.required_features == graphs.feature_keys
    assert not loaded_model.is_calibrated
    indices = np.arange(0, len(graphs), 7)
    scores = loaded_model.score_batch(graphs.take(indices)).score
    np.testing.assert_allclose(scores, model.score_batch(graphs).score[indices], atol=1e-4)
    assert len(loaded_model.score_batch(graphs.take(indices[:0])).score) == 0


def test_label_features_do_not_affect_scores(ring_scenario):
    model, graphs, _ = ring_scenario
    is_label_feature = np.isin(graphs.feature_keys, labels.FEATURE_KEYS)
    labelled_graphs = replace(graphs, features=np.where(is_label_feature, 1, graphs.features))
    scores = model.score_batch(labelled_graphs).score
    np.testing.assert_array_equal(scores, model.score_batch(graphs).score)


def test_sudden_fan_in_outscores_a_shop_that_always_has_new_payers(ring_scenario):
    graph = TemporalGraph(DAY)
    for day in range(4):
        edges = [(f"{day}-{payer}", "shop") for payer in range(120)]
        edges += [(f"victim-{payer}", "mule") for payer in range(120 * (day == 3))]
        active = graph.append_events(generate_snapshot(day, edges))
    model = ring_scenario[0]
    graphs = graph.extract(active.nodes, active.slices, model.required_features)
    top_index = model.score_batch(graphs).score.argmax()
    assert graph.ids.get_ids(active.nodes)[top_index].as_py() == "mule"
    attribution = model.explain_batch(graphs.take([top_index]))
    column = attribution.weight.argmax()
    assert attribution.features[column].key == "new counterparties this slice"
    assert attribution.value[0, column] == 120
