import numpy as np
import pytest

from egowatch.experiments.static_graphs import StaticGraph


@pytest.fixture(scope="module")
def static_graph():
    """Each node's first feature is its index. The last 100 nodes are unlabelled."""
    rng = np.random.default_rng(0)
    x = np.stack([np.arange(1100), rng.normal(size=1100)], axis=1).astype(np.float32)
    y = np.repeat(np.array([1, 0, -1], np.int8), [100, 900, 100])
    return StaticGraph(x, np.unique(rng.integers(1100, size=(2, 4000)), axis=1), y)
