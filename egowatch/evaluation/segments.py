"""Per-segment evaluation of the `graph` detector's stored scores against the store's labels."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from egowatch.config.detector_names import GRAPH_DETECTOR, UNSUPERVISED_METHOD
from egowatch.config.settings import Settings
from egowatch.evaluation.matching import SCORE_COLUMNS, ScoreMatcher
from egowatch.evaluation.metrics import average_metrics, compute_metrics
from egowatch.evaluation.top_scores import TopScores
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.models import list_models
from egowatch.snapshots.store.repositories.statistics import SegmentTotals
from egowatch.snapshots.times import get_slice_start

METRIC_NAMES = ("auroc", "auprc", "f1", "macro_f1", "precision", "recall")
RECALL_LEVELS = np.arange(1, 21) / 20


@dataclass
class _SegmentAccumulator:
    """A segment's row counts, and as many of its highest scores as the budget could flag."""

    first_slice: int
    last_slice: int
    event_count: int
    max_alert_count: int  # what `alert_budget` allows over the segment's duration
    alert_share: float
    row_count: int = 0
    scored_count: int = 0
    model_versions: set[int] = field(default_factory=set)
    top_scores: defaultdict[str, TopScores] = field(default_factory=lambda: defaultdict(TopScores))

    @property
    def alert_budget(self) -> int:
        return min(self.max_alert_count, int(self.alert_share * self.scored_count))

    def add_scores(self, scores: pa.Table, max_retained_count: int) -> None:
        self.row_count += len(scores)
        self.scored_count += len(scores) - scores["score"].null_count
        self.model_versions.update(scores["model_version"].unique().drop_null().to_pylist())
        retained_count = min(self.max_alert_count, max_retained_count)
        for name in SCORE_COLUMNS:
            self.top_scores[name].retain_highest(retained_count, scores[name].drop_null())


def evaluate_node_scores(
    store: Store, settings: Settings, segment_totals: list[SegmentTotals], matcher: ScoreMatcher
) -> list[dict[str, Any]]:
    """Add every stored score to `matcher`, and return each segment's counts and metrics."""
    segments = _create_accumulators(segment_totals, settings)
    score_files = store.files.list_files("node_scores", detector=GRAPH_DETECTOR)
    total_row_count = sum(score_file.row_count for score_file in score_files)
    max_retained_count = int(settings.alerting.alert_share * total_row_count)
    column_names = ["id", "segment", "model_version", *SCORE_COLUMNS, "slice"]
    has_trees = False
    for score_file in score_files:
        scores = store.files.read_file(score_file, column_names)
        has_trees |= scores["trees_score"].null_count < len(scores)
        # Where the model has no trees yet, `--detector trees` gives the same unsupervised score.
        # So both columns are evaluated on the same rows.
        trees_scores = pc.coalesce(scores["trees_score"], scores["score"])
        scores = scores.drop_columns("trees_score").append_column("trees_score", trees_scores)
        matcher.add_scores(scores)
        for segment_number, segment_scores in _split_by_segment(scores).items():
            segments[segment_number].add_scores(segment_scores, max_retained_count)
    matches = matcher.get_matches()
    matches_by_segment = dict.fromkeys(segments, matches.slice(0, 0))
    matches_by_segment |= _split_by_segment(matches.sort_by("segment"))
    calibrated_versions = {
        record.version for record in list_models(store) if record.method != UNSUPERVISED_METHOD
    }
    return [
        {"segment": number}
        | _describe_segment(segment, settings.pipeline.slice)
        | _evaluate_segment(segment, matches_by_segment[number], calibrated_versions, has_trees)
        for number, segment in segments.items()
    ]


def average_test_segments(results: list[dict[str, Any]]) -> dict[str, Any]:
    """Average each metric over `results`, the segments after the warm-up."""
    model_means = average_metrics(results, ("base_rate", *METRIC_NAMES))
    trees_means = average_metrics([result["trees"] for result in results], METRIC_NAMES)
    if 2 * sum(row["budget_labelled"] for row in results) < sum(row["budget"] for row in results):
        # The labelled minority of the flagged rows may be unlike the others.
        model_means["precision"] = trees_means["precision"] = None
    segment_count = sum(result["auroc"] is not None for result in results)
    return {"segments": segment_count, **model_means, "trees": trees_means}


def _create_accumulators(
    segment_totals: list[SegmentTotals], settings: Settings
) -> dict[int, _SegmentAccumulator]:
    budget = settings.alerting.alert_budget
    accumulators = {}
    for totals in segment_totals:
        duration = (totals.last_slice + 1 - totals.first_slice) * settings.pipeline.slice
        accumulators[totals.segment] = _SegmentAccumulator(
            totals.first_slice,
            totals.last_slice,
            totals.event_count,
            max_alert_count=budget.alert_count * duration // budget.period,
            alert_share=settings.alerting.alert_share,
        )
    return accumulators


def _split_by_segment(table: pa.Table) -> dict[int, pa.Table]:
    """Split `table`, which must be sorted by `segment`."""
    segment_numbers, offsets, row_counts = np.unique(
        np.asarray(table["segment"]), return_index=True, return_counts=True
    )
    return {
        int(segment_number): table.slice(offset, row_count)
        for segment_number, offset, row_count in zip(
            segment_numbers, offsets, row_counts, strict=True
        )
    }


def _describe_segment(segment: _SegmentAccumulator, slice_width: int) -> dict[str, Any]:
    return {
        "start": get_slice_start(segment.first_slice, slice_width),
        "end": get_slice_start(segment.last_slice + 1, slice_width),
        "events": segment.event_count,
        "rows": segment.row_count,
        "scored": segment.scored_count,
        "models": sorted(segment.model_versions),
        "budget": segment.alert_budget,
    }


def _evaluate_segment(
    segment: _SegmentAccumulator, examples: pa.Table, calibrated_versions: set[int], has_trees: bool
) -> dict[str, Any]:
    labels = np.asarray(examples["label"])
    for top_scores in segment.top_scores.values():
        top_scores.retain_highest(segment.alert_budget)
    model_metrics, trees_metrics = (
        _evaluate_scores(labels, np.asarray(examples[name]), segment.top_scores[name])
        for name in SCORE_COLUMNS
    )
    if not segment.model_versions <= calibrated_versions:
        # F1 uses a probability threshold of 0.5, and unsupervised scores are not probabilities.
        for metrics in (model_metrics, trees_metrics):
            metrics |= {"f1": None, "macro_f1": None}
    flag_weights = segment.top_scores["score"].compute_flag_weights(np.asarray(examples["score"]))
    return {
        "examples": len(labels),
        "anomalies": int(labels.sum()),
        "base_rate": float(labels.mean()) if len(labels) else None,
        "budget_labelled": round(flag_weights.sum()),
        **model_metrics,
        "trees": trees_metrics if has_trees else dict.fromkeys(trees_metrics),
    }


def _evaluate_scores(
    labels: NDArray[np.int8], scores: NDArray[np.float32], top_scores: TopScores
) -> dict[str, Any]:
    """Compute the metrics of one score column, with precision and recall at the alert budget."""
    is_scored = ~np.isnan(scores)
    labels, scores = labels[is_scored], scores[is_scored]
    flag_weights = top_scores.compute_flag_weights(scores)
    true_positives = float(flag_weights @ labels)
    metrics = compute_metrics(labels, scores) | {
        "precision": true_positives / float(flag_weights.sum()) if flag_weights.any() else None,
        "recall": true_positives / int(labels.sum()) if labels.any() else None,
    }
    curve = _compute_precision_curve(labels, scores)
    return {name: metrics[name] for name in METRIC_NAMES} | {"curve": curve}


def _compute_precision_curve(
    labels: NDArray[np.int8], scores: NDArray[np.float32]
) -> list[float] | None:
    """Return the precision at the highest threshold that reaches each of `RECALL_LEVELS`."""
    if labels.all() or not labels.any():
        return None
    _, group_indices, group_sizes = np.unique(-scores, return_inverse=True, return_counts=True)
    true_positives = np.bincount(group_indices, labels).cumsum()
    threshold_indices = np.searchsorted(true_positives, RECALL_LEVELS * true_positives[-1])
    return list((true_positives / group_sizes.cumsum())[threshold_indices].round(4).tolist())
