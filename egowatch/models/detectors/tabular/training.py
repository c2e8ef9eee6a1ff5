"""Trains an event model from sampled events."""

import time
from typing import Any

from egowatch.config.detector import DetectorSettings
from egowatch.config.detector_names import UNSUPERVISED_METHOD
from egowatch.models.detectors.tabular.columns import EventColumns
from egowatch.models.detectors.tabular.fitting import TreeTask, fit_tree_model
from egowatch.models.detectors.tabular.model import EventModel
from egowatch.models.detectors.tabular.unsupervised import fit_kind_models
from egowatch.models.protocol import EventExamples, TrainingResult
from egowatch.snapshots.features.behaviour.declarations import FeatureGroup
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout

SUPERVISED_METHOD = "trees"


def train_event_model(
    layout: BehaviourLayout,
    examples: EventExamples,
    settings: DetectorSettings,
    previous: EventModel | None = None,
    excluded_groups: frozenset[FeatureGroup] = frozenset(),
) -> TrainingResult | None:
    """Return None if there are too few events, or if `previous` has trees and there are no labels.

    The trees do not read the features in `excluded_groups`, so that experiments can measure them.
    """
    if previous and previous.is_calibrated and not examples.labelled:
        return None
    previous_kinds = previous.kind_models if previous else {}
    kind_models = fit_kind_models(layout, examples.recent, settings, previous_kinds)
    model = EventModel(layout, kind_models)
    if not examples.labelled:
        summary: dict[str, Any] = {"examples": sum(map(len, examples.recent.values()))}
        return TrainingResult(model, UNSUPERVISED_METHOD, summary) if kind_models else None

    start_time = time.perf_counter()
    tree_models, holdouts = dict(previous.tree_models if previous else {}), {}
    for name, labelled in examples.labelled.items():
        columns = EventColumns.from_batch(layout, labelled.batch)
        recent = EventColumns.from_batch(layout, examples.recent.get(name, labelled.batch))
        anomaly_scores = model.compute_anomaly_scores(columns)
        task = TreeTask(labelled, columns, anomaly_scores, recent, settings.seed, excluded_groups)
        tree_models[name], holdouts[name] = fit_tree_model(task)
    summary = {
        "examples": sum(len(labelled.labels) for labelled in examples.labelled.values()),
        "anomalies": sum(int(labelled.labels.sum()) for labelled in examples.labelled.values()),
        "holdout": sum(len(holdout.indices) for holdout in holdouts.values()),
        "seconds": {"trees": round(time.perf_counter() - start_time, 3)},
    }
    model = EventModel(layout, kind_models, tree_models)
    return TrainingResult(model, SUPERVISED_METHOD, summary, holdouts.get("edges"))
