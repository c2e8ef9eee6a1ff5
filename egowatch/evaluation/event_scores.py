"""Evaluates the `tabular` detector's stored scores against the labels on events."""

from typing import Any

import numpy as np
import pyarrow as pa

from egowatch.config.detector_names import TABULAR_DETECTOR
from egowatch.evaluation.labelled_events import select_time_range
from egowatch.evaluation.metrics import compute_metrics
from egowatch.snapshots.events import concat_tables
from egowatch.snapshots.labels import find_event_labels
from egowatch.snapshots.store import Store

EVENT_METRIC_NAMES = ("base_rate", "auroc", "auprc")

_MATCH_SCHEMA = pa.schema([("slice", pa.int64()), ("score", pa.float32()), ("label", pa.int8())])


def match_event_scores(store: Store, event_labels: pa.Table) -> pa.Table:
    """Return the `slice`, `score` and `label` of each scored and labelled event, by slice."""
    tables = [_MATCH_SCHEMA.empty_table()]
    files = store.files.list_files("event_scores", detector=TABULAR_DETECTOR)
    for file in files if len(event_labels) else ():
        scores = store.files.read_file(file, ["event_id", "ts", "score", "slice"]).drop_null()
        labels = select_time_range(event_labels, scores["ts"])
        indices = find_event_labels(labels, scores)
        matches = scores.select(["slice", "score"]).filter(indices >= 0)
        tables.append(matches.append_column("label", labels["label"].take(indices[indices >= 0])))
    return concat_tables(tables).sort_by("slice")


def evaluate_event_scores(matches: pa.Table) -> dict[str, Any]:
    labels = np.asarray(matches["label"])
    metrics = compute_metrics(labels, np.asarray(matches["score"]))
    counts = {"examples": len(labels), "anomalies": int(labels.sum())}
    return counts | {name: metrics[name] for name in EVENT_METRIC_NAMES}
