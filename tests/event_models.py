"""Trains `tabular` models on tables in memory, as the pipeline does on a store."""

import numpy as np
import pyarrow as pa

from egowatch.config.detector import DetectorSettings
from egowatch.models.detectors.tabular.training import train_event_model
from egowatch.models.protocol import EventBatch, EventExamples, LabelledEvents
from egowatch.snapshots.events import Events
from egowatch.snapshots.features.behaviour.encoding import StreamUpdates
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.features.behaviour.selection import select_layout
from egowatch.snapshots.features.behaviour.state import BehaviourState

SETTINGS = DetectorSettings(device="cpu")


def train_on_fields(edges, previous=None):
    """Return a model without behaviour features, or None."""
    examples = EventExamples({"edges": EventBatch("edges", edges)}, {})
    result = train_event_model(BehaviourLayout(), examples, SETTINGS, previous)
    return result and result.model


def compute_batch(edges, **other_updates):
    """Return the layout of `edges`, which are in time order, and their batch."""
    layout = select_layout(Events(edges=edges))
    features = BehaviourState(layout).apply_updates(StreamUpdates(edges, **other_updates))
    return layout, EventBatch("edges", edges, features["edges"])


def train_on_batch(layout, batch, labels=None, previous=None, **options):
    """Return the training result. A label of -1 is unknown."""
    labelled = {}
    if labels is not None:
        indices = np.flatnonzero(labels >= 0)
        labelled["edges"] = LabelledEvents(
            batch.take(indices),
            labels[indices].astype(np.int8),
            np.asarray(batch.rows["ts"].cast(pa.int64()))[indices],
            is_new=np.ones(len(indices), np.bool_),
            weights=np.ones(len(indices), np.float32),
        )
    examples = EventExamples({"edges": batch}, labelled)
    return train_event_model(layout, examples, SETTINGS, previous, **options)
