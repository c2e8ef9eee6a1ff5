"""Recomputes a stored alert's score and reasons from its stored inputs and its model."""

import msgspec

from egowatch.snapshots.store import Store
from egowatch.stream.alerting.alert import Alert
from egowatch.stream.alerting.model_inputs import read_alert_batch
from egowatch.stream.alerting.reasons import select_top_reasons
from egowatch.stream.training.registry import ModelRegistry


def recompute_alert(store: Store, alert: Alert) -> Alert:
    model = ModelRegistry(store, "cpu").load_model(alert.model_version)
    batch = read_alert_batch(store, alert, model.required_features)
    (reasons,) = select_top_reasons(model.explain_batch(batch))
    score = float(model.score_batch(batch).score[0])
    probability = None if alert.probability is None else score
    return msgspec.structs.replace(alert, score=score, probability=probability, reasons=reasons)
