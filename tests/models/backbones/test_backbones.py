"""Each backbone against a reference built from PyTorch Geometric, and the checks they all share."""

from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch
from scipy.special import beta, comb
from torch_geometric.nn import GCNConv, SAGEConv
from torch_geometric.utils import get_laplacian, to_dense_adj

from egowatch.config.detector import BackboneName
from egowatch.models.backbones import import_backbone
from egowatch.models.baed.batches import GraphBatch
from egowatch.models.baed.model import BaedModel
from egowatch.models.baed.network import EgoGraphNetwork
from egowatch.models.baed.scaling import FeatureScaler
from egowatch.models.serialisation import deserialise_model, serialise_model
from tests.models.baed.graphs import build_ego_graphs, generate_random_graphs

CPU = torch.device("cpu")
WIDTH = 5
GRAPHS = generate_random_graphs(12)


def compute_reference_sage(layer, x, edges):
    output = x @ layer.root_linear.weight
    weights = layer.neighbour_weight.chunk(2)
    for weight, directed_edges in zip(weights, (edges, edges.flip(0)), strict=True):
        conv = SAGEConv(WIDTH, WIDTH, root_weight=False, bias=False)
        conv.lin_l.weight.data = weight.T
        output = output + conv(x, directed_edges)
    return output


def compute_reference_gcn(layer, x, edges):
    output = 0
    weights = layer.mix.weight.chunk(2)
    for weight, directed_edges in zip(weights, (edges, edges.flip(0)), strict=True):
        conv = GCNConv(WIDTH, WIDTH, bias=False)
        conv.lin.weight.data = weight.T
        output = output + conv(x, directed_edges)
    return output


def compute_spectral_terms(x, edges):
    """Return (L/2)^k (I - L/2)^(2-k) x for k = 0, 1, 2, and the net inflow."""
    undirected_edges = torch.cat([edges, edges.flip(0)], 1)
    index, weight = get_laplacian(undirected_edges, normalization="sym", num_nodes=len(x))
    high_pass = to_dense_adj(index, edge_attr=weight, max_num_nodes=len(x))[0] / 2
    low_pass = torch.eye(len(x)) - high_pass
    adjacency = to_dense_adj(edges, max_num_nodes=len(x))[0]
    scale = (adjacency.sum(0) + adjacency.sum(1)).clamp(min=1).rsqrt().diag()
    terms = [high_pass.matrix_power(k) @ low_pass.matrix_power(2 - k) @ x for k in range(3)]
    return terms, scale @ (adjacency.T - adjacency) @ scale @ x


def compute_reference_bwgnn(layer, x, edges):
    terms, net_inflow = compute_spectral_terms(x, edges)
    wavelets = [terms[p] / (2 * beta(p + 1, 3 - p)) for p in range(3)]
    return layer.mix(torch.cat([*wavelets, net_inflow], 1))


def compute_reference_bernnet(layer, x, edges):
    terms, net_inflow = compute_spectral_terms(x, edges)
    filtered = sum(layer.theta[k].relu() * comb(2, k) * terms[k] for k in range(3))
    return layer.mix(torch.cat([filtered, net_inflow], 1))


REFERENCES = {
    "sage": compute_reference_sage,
    "gcn": compute_reference_gcn,
    "bwgnn": compute_reference_bwgnn,
    "bernnet": compute_reference_bernnet,
}


@pytest.mark.parametrize("backbone", REFERENCES)
def test_layer_output_and_gradient_match_reference(backbone):
    rng = np.random.default_rng(0)
    layer = import_backbone(backbone)(WIDTH, rng)
    x, cotangent = torch.tensor(
        rng.normal(size=(2, len(GRAPHS.row_index), WIDTH)), dtype=torch.float32
    )
    x.requires_grad_()
    actual = layer(x, layer.messages(GraphBatch.from_graphs(GRAPHS, np.arange(len(GRAPHS)), CPU)))
    expected = REFERENCES[backbone](layer, x, torch.tensor(GRAPHS.edge_index).long())
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad((output * cotangent).sum(), x) for output in (actual, expected))
    )


@pytest.mark.parametrize("backbone", get_args(BackboneName))
class TestEveryBackbone:
    @pytest.fixture
    def untrained_network(self, backbone):
        scaler = FeatureScaler.fit(GRAPHS.features)
        return EgoGraphNetwork(GRAPHS.feature_keys, scaler, backbone, np.random.default_rng(0))

    def test_margin_is_independent_of_batch(self, untrained_network):
        single_margins = [
            untrained_network.compute_margins(GRAPHS.take([index]))[0]
            for index in range(len(GRAPHS))
        ]
        np.testing.assert_allclose(
            untrained_network.compute_margins(GRAPHS), single_margins, atol=1e-5
        )

    def test_edge_direction_changes_margin_at_equal_degrees(self, untrained_network):
        cycle = build_ego_graphs([[(0, 1), (1, 2), (2, 0)]])
        reversed_cycle = replace(cycle, edge_index=cycle.edge_index[::-1].copy())
        assert (
            abs(
                untrained_network.compute_margins(cycle)
                - untrained_network.compute_margins(reversed_cycle)
            )
            > 1e-4
        )

    def test_margin_is_invariant_to_member_order(self, untrained_network):
        features = GRAPHS.features[:4]
        original = build_ego_graphs([[(0, 1), (2, 0), (1, 3)]], features)
        permuted = build_ego_graphs([[(0, 2), (1, 0), (2, 3)]], features[[0, 2, 1, 3]])
        np.testing.assert_allclose(
            untrained_network.compute_margins(original),
            untrained_network.compute_margins(permuted),
            atol=1e-6,
        )

    def test_margins_are_equal_after_serialisation(self, untrained_network, backbone):
        for parameter in untrained_network.parameters():
            parameter.data += 0.01  # so that a tensor left at its initial value is detected
        data = serialise_model(BaedModel(untrained_network, None).to_tensors(), {})
        arrays, _ = deserialise_model(data)
        loaded = BaedModel.from_arrays(arrays, GRAPHS.feature_keys, backbone, "cpu")
        np.testing.assert_array_equal(
            loaded.network.compute_margins(GRAPHS), untrained_network.compute_margins(GRAPHS)
        )
