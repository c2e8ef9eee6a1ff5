"""Checks which libraries the supervised model imports. It must run in a new interpreter."""

import sys
from pathlib import Path

from egowatch.config.detector import DetectorSettings
from egowatch.models.detectors.graph.fitting import fit_supervised_model
from egowatch.models.detectors.graph.supervised import SupervisedNodeModel
from tests.models.baed.graphs import generate_examples


def main(blend_model_path):
    examples = generate_examples(100)
    result = fit_supervised_model(examples, DetectorSettings(detector="trees"))
    scores = SupervisedNodeModel.from_bytes(result.model.to_bytes()).score_batch(examples.graphs)
    assert (scores.score == scores.trees).all()
    assert "torch" not in sys.modules
    SupervisedNodeModel.from_bytes(blend_model_path.read_bytes()).explain_batch(examples.graphs)
    assert not {"torch_geometric", "torch._dynamo"} & sys.modules.keys()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
