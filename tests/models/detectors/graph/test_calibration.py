from dataclasses import replace

import numpy as np

from egowatch.config.detector import DetectorSettings
from egowatch.models.detectors.graph.fitting import fit_supervised_model
from tests.models.baed.graphs import generate_examples


def test_previous_model_supplies_the_evidence_that_a_small_holdout_lacks():
    settings = DetectorSettings(detector="trees")
    previous_model = fit_supervised_model(generate_examples(400), settings).model
    # A third of the new labels are flipped, so the previous model's margins are too confident.
    examples = generate_examples(400, seed=1)
    is_flipped = np.random.default_rng(0).random(len(examples)) < 1 / 3
    examples = replace(examples, labels=(examples.labels ^ is_flipped).astype(np.int8))
    slopes = [
        fit_supervised_model(examples, settings, model, None, np.arange(0)).model.blend.slope
        for model in (None, previous_model)
    ]
    assert slopes[0] == 1
    assert slopes[1] < 0.6
