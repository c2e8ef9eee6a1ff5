"""Evaluates a store's alerts, event scores and node scores against its labels."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from egowatch.config.settings import Settings
from egowatch.evaluation.alert_outcomes import AlertOutcomes
from egowatch.evaluation.event_scores import (
    EVENT_METRIC_NAMES,
    evaluate_event_scores,
    match_event_scores,
)
from egowatch.evaluation.labelled_events import read_labelled_events
from egowatch.evaluation.matching import ScoreMatcher
from egowatch.evaluation.metrics import average_metrics
from egowatch.evaluation.segments import average_test_segments, evaluate_node_scores
from egowatch.snapshots.labels import get_effective_labels, get_event_labels
from egowatch.snapshots.slices import select_slices
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.statistics import list_segment_totals
from egowatch.stream.ingest.event_buffer import read_all_labels


def evaluate_store(store: Store, settings: Settings) -> dict[str, Any]:
    """Return the report's `alerts`, `labels`, `segments` and `mean`, with times as datetimes."""
    labels, segment_totals = read_all_labels(store), list_segment_totals(store)
    examples = get_effective_labels(labels, settings.pipeline.slice)
    labelled = read_labelled_events(store, get_event_labels(labels))
    matcher = ScoreMatcher(examples)
    segments = evaluate_node_scores(store, settings, segment_totals, matcher)
    outcomes = AlertOutcomes(store, labelled, matcher.get_active_examples())
    event_matches = match_event_scores(store, labelled.labels)
    for segment, totals in zip(segments, segment_totals, strict=True):
        bounds = totals.first_slice, totals.last_slice
        segment["alerts"] = outcomes.summarise_slices(*bounds)
        segment["transactions"] = evaluate_event_scores(select_slices(event_matches, *bounds))
    test_segments = [segment for segment in segments if segment["segment"] > 0]
    transactions = [row["transactions"] for row in test_segments]
    transactions = [row for row in transactions if row["auprc"] is not None]
    matches = matcher.get_matches()
    return {
        "alerts": outcomes.summarise_slices()
        | {"groups": outcomes.summarise_groups(settings.reading.entity_kinds.names)},
        "labels": {
            "examples": len(examples),
            "anomalies": int(np.asarray(examples["label"]).sum()),
            "known_at_once": bool(pc.any(pc.equal(labels["known_at"], labels["ts"])).as_py()),
            "graded": len(matches),
            "graded_while_idle": int(np.asarray(matches["idle"]).sum()),
            "ungraded": len(examples) - len(matches),
            "events": len(labelled.events),
            **matcher.describe_unknown_ids(),
        },
        "segments": segments,
        "mean": average_test_segments(test_segments)
        | {
            "transactions": {"segments": len(transactions)}
            | average_metrics(transactions, EVENT_METRIC_NAMES)
        },
    }
