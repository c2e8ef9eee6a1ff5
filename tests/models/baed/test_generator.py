import networkx as nx
import numpy as np
import pytest
import torch

from egowatch.config.detector import DetectorSettings
from egowatch.models.baed import diffusion
from egowatch.models.baed.curriculum import GenerationRequests, sample_generation_requests
from egowatch.models.baed.denoiser import MASKED_LOGIT
from egowatch.models.baed.generator import EgoGraphGenerator, generate_similar_graphs
from egowatch.models.baed.templates import Templates
from tests.models.baed.graphs import build_ego_graphs, generate_random_graphs, to_networkx

CPU = torch.device("cpu")


def test_guidance_selects_between_structures_with_equal_degrees():
    star_edges = [(0, leaf) for leaf in range(1, 7)]
    reciprocal_edges = [(1, 2), (2, 1), (3, 4), (4, 3), (5, 6), (6, 5)]
    cycle_edges = [(leaf, leaf % 6 + 1) for leaf in range(1, 7)]
    graphs = build_ego_graphs([star_edges + reciprocal_edges, star_edges + cycle_edges] * 8)
    templates = Templates(graphs, np.arange(16), CPU)
    rng = np.random.default_rng(0)
    generator = EgoGraphGenerator(rng)
    loss_curve = generator.fit(templates, 150, rng)
    assert loss_curve[-1] < loss_curve[0]
    template_indices = np.arange(200) % 2

    def measure_accuracy(guide_indices):
        requests = GenerationRequests(template_indices, guide_indices)
        generated = generator.generate_graphs(
            templates, generator.embed_templates(templates), requests, rng
        )
        is_reciprocal = [
            nx.reciprocity(to_networkx(generated, index)) > 0.2 for index in range(200)
        ]
        return np.mean(np.array(is_reciprocal) == (template_indices == 0))

    assert measure_accuracy(template_indices[:, None]) > 0.9
    assert 0.35 < measure_accuracy(rng.permutation(template_indices)[:, None]) < 0.65
    assert 0.35 < measure_accuracy(np.zeros((200, 0), np.int64)) < 0.65


def test_generated_graphs_are_valid_ego_graphs_with_template_members_and_new_edges():
    real_graphs = generate_random_graphs(40, max_size=40)
    generated, template_indices = generate_similar_graphs(
        real_graphs, 100, DetectorSettings(device="cpu"), training_steps=20
    )
    templates = real_graphs.take(template_indices)
    np.testing.assert_array_equal(
        generated.features[generated.row_index], templates.features[templates.row_index]
    )
    copy_count = 0
    for index in range(100):
        graph = to_networkx(generated, index)
        hops = nx.single_source_shortest_path_length(graph.to_undirected(), 0)
        expected_hops = generated.hop[generated.member_ptr[index] : generated.member_ptr[index + 1]]
        assert [hops[member] for member in range(len(graph))] == expected_hops.tolist()
        assert not nx.number_of_selfloops(graph)
        assert graph.size() == generated.edge_ptr[index + 1] - generated.edge_ptr[index]
        copy_count += set(graph.edges) == set(to_networkx(templates, index).edges)
    assert copy_count < 50
    assert generated.edge_ptr[-1] == pytest.approx(templates.edge_ptr[-1], rel=0.15)


@pytest.mark.parametrize("uniform_value", [0.0, 1 - 2**-24])
def test_extreme_random_values_add_no_masked_edges(monkeypatch, uniform_value):
    graphs = build_ego_graphs([[(0, 1), (1, 0), (2, 0), (1, 2), (2, 3)]])
    templates = Templates(graphs, np.arange(1), CPU)
    rng = np.random.default_rng(0)
    generator = EgoGraphGenerator(rng)
    monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, generator: self.fill_(uniform_value))
    requests = sample_generation_requests("average", np.ones(1), 1, rng)
    generated = generator.generate_graphs(
        templates, generator.embed_templates(templates), requests, rng
    )
    assert generated.edge_index.max() == 3
    assert (generated.edge_index[0] != generated.edge_index[1]).all()
    empty_adjacency, torch_rng = torch.zeros(1, 4, 4), torch.Generator().manual_seed(0)
    sampled, _ = diffusion.sample_graphs(
        lambda *_: empty_adjacency + MASKED_LOGIT, empty_adjacency, 4, torch_rng
    )
    assert not sampled.any()
