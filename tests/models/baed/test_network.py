import numpy as np
import torch

from egowatch.models.baed.batches import GraphBatch
from egowatch.models.baed.network import NetworkBody
from tests.models.baed.graphs import generate_random_graphs


def test_readout_is_centre_embedding_and_its_deviation_from_graph_mean():
    graphs = generate_random_graphs(12)
    x = torch.arange(2.0 * len(graphs.row_index)).view(-1, 2).sin().requires_grad_()
    batch = GraphBatch.from_graphs(graphs, np.arange(len(graphs)), torch.device("cpu"))
    actual = NetworkBody.compute_readout([x], batch)
    graph_rows = x.tensor_split(graphs.member_ptr[1:-1].tolist())
    expected = torch.stack([torch.cat([rows[0], rows[0] - rows.mean(0)]) for rows in graph_rows])
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(output.square().sum(), x) for output in (actual, expected))
    )
