"""An example event detector: the logarithm of a payment's amount over the median amount."""

from dataclasses import dataclass

import numpy as np

from egowatch.errors import EgowatchError
from egowatch.models.protocol import Attribution, Scores, TrainingResult
from egowatch.models.serialisation import deserialise_model, serialise_model
from egowatch.snapshots.features.feature import Feature

AMOUNT = Feature(key="num_amount", display_name="payment size", description="The event's amount.")


@dataclass(frozen=True)
class AmountModel:
    name = "amount"
    subject = "event"
    required_features = (AMOUNT.key,)
    is_calibrated = False

    median: np.ndarray

    def score_batch(self, batch):
        if AMOUNT.key not in batch.rows.column_names:
            return Scores(np.full(len(batch), np.nan, np.float32))
        return Scores(self.explain_batch(batch).weight[:, 0])

    def explain_batch(self, batch):
        value = np.asarray(batch.rows[AMOUNT.key], np.float32)[:, None]
        return Attribution((AMOUNT,), value, self.median, np.log(value / self.median))

    def to_bytes(self):
        return serialise_model({"median": self.median}, {})


class AmountTrainer:
    subject = "event"

    def train_model(self, training_set, previous):
        edges = training_set.load_recent_events().edges
        if AMOUNT.key not in edges.column_names:
            raise EgowatchError("the edges have no field named amount")
        median = np.float32([np.nanmedian(edges[AMOUNT.key])])
        return TrainingResult(AmountModel(median), "median", {"examples": len(edges)})

    def load_model(self, data, method, device):
        return AmountModel(deserialise_model(data)[0]["median"])


TRAINER = AmountTrainer()
