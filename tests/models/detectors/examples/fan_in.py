"""An example node detector: how far a node's in-degree in a slice is above the median."""

from dataclasses import dataclass

import numpy as np

from egowatch.models.protocol import Attribution, Scores, TrainingResult
from egowatch.models.serialisation import deserialise_model, serialise_model
from egowatch.snapshots.features.feature import Feature

FAN_IN = Feature(
    key="edges in this slice",
    display_name="payments received in this slice",
    description="The number of edges that end at the node in this slice.",
    unit="edges",
)


@dataclass(frozen=True)
class FanInModel:
    name = "fan_in"
    subject = "node"
    required_features = (FAN_IN.key,)
    is_calibrated = False

    median: np.ndarray

    def score_batch(self, graphs):
        return Scores(self.explain_batch(graphs).weight[:, 0])

    def explain_batch(self, graphs):
        value = graphs.centre_inputs
        return Attribution((FAN_IN,), value, self.median, value - self.median)

    def to_bytes(self):
        return serialise_model({"median": self.median}, {})


class FanInTrainer:
    subject = "node"

    def train_model(self, training_set, previous):
        if (graphs := training_set.load_active_nodes()) is None:
            return None
        degrees = graphs.centre_inputs[:, [graphs.feature_keys.index(FAN_IN.key)]]
        model = FanInModel(np.median(degrees, axis=0))
        return TrainingResult(model, "median", {"examples": len(graphs)})

    def load_model(self, data, method, device):
        return FanInModel(deserialise_model(data)[0]["median"])


TRAINER = FanInTrainer()
