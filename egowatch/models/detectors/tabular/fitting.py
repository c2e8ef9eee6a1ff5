"""Trains the trees of one table without a hold-out, and then again with it.

The trees minimise log loss with weights that undo the sampling, so their margins are log-odds. The
hold-out chooses the number of trees, which stops them from becoming overconfident. Their margins
are not rescaled on it: that would correct another, weaker forest, by a different amount each time.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from egowatch.models.categories import CategoryEncoding
from egowatch.models.detectors.tabular.baselines import compute_baselines
from egowatch.models.detectors.tabular.columns import EventColumns, TableFields, is_text_key
from egowatch.models.detectors.tabular.coverage import measure_coverage
from egowatch.models.detectors.tabular.supervised import TreeInputs, TreeModel
from egowatch.models.examples import compute_recency_weights, select_holdout
from egowatch.models.protocol import Holdout, LabelledEvents
from egowatch.models.relevance import compute_relevance
from egowatch.models.trees.forest import Forest
from egowatch.models.trees.training import TrainingTask, find_informative_columns, run_xgboost
from egowatch.snapshots.events import NUMBER_PREFIX
from egowatch.snapshots.features.behaviour.declarations import FeatureGroup
from egowatch.snapshots.kernels.arrays import Array

MIN_KIND_LABELS = 10
_MAX_NUMERIC_FIELDS, _MAX_TEXT_FIELDS = 192, 32
_ROUND_COUNTS = (100, 200, 400)  # at most one for each anomaly
_COLUMN_FRACTION = 0.4
_PILOT_ROUND_COUNT, _PILOT_DEPTH, _PILOT_SIZE = 60, 4, 2000
_SAMPLE_SIZE = 10_000  # of each class
_MAX_UNMATCHED_FRACTION = 0.05
_MIN_RECENT_PRESENCE = 0.01


@dataclass(frozen=True)
class TreeTask:
    labelled: LabelledEvents
    columns: EventColumns
    """Of the labelled events."""
    anomaly_scores: NDArray[np.float32]
    recent: EventColumns
    seed: int
    excluded_groups: frozenset[FeatureGroup] = frozenset()


def fit_tree_model(task: TreeTask) -> tuple[TreeModel, Holdout]:
    labelled, rng = task.labelled, np.random.default_rng(task.seed)
    rows = _select_matched_rows(labelled)
    positions = select_holdout(
        labelled.labels[rows], labelled.times[rows], labelled.is_new[rows], rng
    )
    holdout, training = rows[positions], np.delete(rows, positions)
    inputs = _select_inputs(task, training)
    normal_rows = rows[labelled.labels[rows] == 0]
    field_keys = tuple(n for n in labelled.batch.rows.column_names if n.startswith(NUMBER_PREFIX))
    coverage = measure_coverage(
        field_keys, task.columns.take(normal_rows), task.anomaly_scores[normal_rows], task.recent
    )
    baselines = compute_baselines(task.columns.layout, labelled.batch.take(normal_rows))
    anomaly_count = int(labelled.labels[training].sum())
    round_counts = [n for n in _ROUND_COUNTS if n <= max(anomaly_count, _ROUND_COUNTS[0])]
    model = TreeModel(
        inputs, *_fit_forest(task, inputs, training, round_counts[-1]), coverage, baselines
    )
    if not len(holdout):
        return model, Holdout(holdout, np.empty(0, np.float32))
    holdout_rows = task.columns.take(holdout), task.anomaly_scores[holdout]
    table, signs = model.build_table(*holdout_rows), 1 - 2 * labelled.labels[holdout]

    def compute_log_loss(round_count: int) -> float:
        margins = model.forest.truncate(round_count).compute_margins(table)
        return float(np.sum(labelled.weights[holdout] * np.logaddexp(0, signs * margins)))

    round_count = min(round_counts, key=compute_log_loss)
    scores = replace(model, forest=model.forest.truncate(round_count)).score_rows(*holdout_rows)
    encodings, forest = _fit_forest(task, inputs, rows, round_count)
    return replace(model, encodings=encodings, forest=forest), Holdout(holdout, scores)


def _select_matched_rows(labelled: LabelledEvents) -> NDArray[np.int64]:
    """Omit the anomalies after the last normal events, unless too few would remain.

    Chargebacks can be known sooner than normal labels. Trees would then learn, from any feature
    that grows with time, that all new events are fraud.
    """
    last_time = np.quantile(labelled.times[labelled.labels == 0], 0.99, method="higher")
    is_anomalous = labelled.labels == 1
    is_unmatched = is_anomalous & (labelled.times > last_time)
    unmatched_count, anomaly_count = is_unmatched.sum(), is_anomalous.sum()
    if _MAX_UNMATCHED_FRACTION * anomaly_count < unmatched_count <= anomaly_count - MIN_KIND_LABELS:
        return np.flatnonzero(labelled.times <= last_time)
    return np.arange(len(is_anomalous))


def _select_inputs(task: TreeTask, rows: Array) -> TreeInputs:
    batch, labels = task.labelled.batch, task.labelled.labels
    kind_counts = batch.rows["kind"].value_counts().to_pylist()
    kinds = tuple(count["values"] for count in kind_counts if count["counts"] >= MIN_KIND_LABELS)
    sample = rows[TrainingTask(labels[rows], task.labelled.weights[rows], task.seed).sample_rows()]
    columns, labels = task.columns.take(sample), labels[sample]
    names = [] if "fields" in task.excluded_groups else sorted(batch.rows.column_names)
    numbers = tuple(name for name in names if name.startswith(NUMBER_PREFIX))
    if len(numbers) > _MAX_NUMERIC_FIELDS:
        relevance = compute_relevance(columns.get_numbers(numbers), labels)
        numbers = _select_top_keys(numbers, relevance, _MAX_NUMERIC_FIELDS)
    texts = tuple(
        name for name in filter(is_text_key, names) if batch.rows[name].null_count < len(batch)
    )
    if len(texts) > _MAX_TEXT_FIELDS:
        risks = [
            _encode_out_of_fold(task, name, rows)[np.searchsorted(rows, sample), 1]
            for name in texts
        ]
        texts = _select_top_keys(
            texts, compute_relevance(np.stack(risks, 1), labels), _MAX_TEXT_FIELDS
        )
    if numbers := numbers + _select_behaviour_keys(task):
        informative_columns = find_informative_columns(columns.get_numbers(numbers, np.float32))
        numbers = tuple(numbers[column] for column in informative_columns)
    return TreeInputs(kinds, numbers, texts)


def _select_top_keys(keys: tuple[str, ...], relevance: Array, count: int) -> tuple[str, ...]:
    return tuple(keys[index] for index in np.sort(np.argsort(-relevance, kind="stable")[:count]))


def _select_behaviour_keys(task: TreeTask) -> tuple[str, ...]:
    """Omit the graph scores that the events to come will not have.

    The labels that train the first trees also train a graph model that gives probabilities instead.
    """
    features = task.recent.behaviour_features
    presence = np.isfinite(task.recent.behaviour).mean(axis=0)
    present = [
        f for f, share in zip(features, presence, strict=True) if share >= _MIN_RECENT_PRESENCE
    ]
    has_probabilities = any(feature.statistic == "graph_probability" for feature in present)
    return tuple(
        feature.key
        for feature in features
        if feature.group not in task.excluded_groups
        and (feature.group != "graph" or (has_probabilities and feature in present))
    )


def _encode_out_of_fold(task: TreeTask, name: str, rows: Array) -> NDArray[np.float32]:
    labelled = task.labelled
    cells = TableFields(labelled.batch.rows).get_column(name).take(rows)
    return CategoryEncoding.encode_out_of_fold(cells, labelled.labels[rows], labelled.weights[rows])


def _fit_forest(
    task: TreeTask, inputs: TreeInputs, rows: Array, round_count: int
) -> tuple[tuple[CategoryEncoding, ...], Forest]:
    labels, weights = task.labelled.labels[rows], task.labelled.weights[rows]
    table = task.columns.take(rows).get_numbers(inputs.column_keys, np.float32)
    if "adaen" not in task.excluded_groups:
        table[:, -1] = task.anomaly_scores[rows]
    fields, encodings = TableFields(task.labelled.batch.rows), []
    for index, name in enumerate(inputs.text_keys):
        start = len(inputs.number_keys) + 2 * index
        table[:, start : start + 2] = _encode_out_of_fold(task, name, rows)
        encodings.append(CategoryEncoding.fit(fields.get_column(name).take(rows), labels, weights))
    # An anomaly has a weight of about 1, which the regularisation assumes.
    weights = (
        weights / weights[labels == 1].mean() * compute_recency_weights(task.labelled.times[rows])
    )
    table, training = _sample_hard_rows(table, TrainingTask(labels, weights, task.seed))
    forest = run_xgboost(table, training, training.tree_depth, _COLUMN_FRACTION, round_count)
    return tuple(encodings), forest


def _sample_hard_rows(table: Array, task: TrainingTask) -> tuple[Array, TrainingTask]:
    """Keep about `_SAMPLE_SIZE` rows of each class, preferring those that a pilot gets wrong.

    Each row's weight is divided by its probability, so the loss stays unbiased.
    """
    if np.bincount(task.labels).max() <= _SAMPLE_SIZE:
        return table, task
    rows = task.sample_rows()
    pilot_task = TrainingTask(task.labels[rows], np.ones(len(rows), np.float32), task.seed)
    pilot = run_xgboost(table[rows], pilot_task, _PILOT_DEPTH, _COLUMN_FRACTION, _PILOT_ROUND_COUNT)
    errors = (1 + np.tanh((1 - 2 * task.labels) * pilot.compute_margins(table) / 2)) / 2
    probabilities = np.sqrt(errors + 1e-4)
    for _ in range(20):  # redistribute the probability mass that clipping at 1 removes
        totals = np.bincount(task.labels, probabilities)
        probabilities = np.minimum(probabilities * (_SAMPLE_SIZE / totals)[task.labels], 1)
    rows = np.flatnonzero(np.random.default_rng(task.seed).random(len(table)) < probabilities)
    weights = (task.weights / probabilities)[rows].astype(np.float32)
    return table[rows], TrainingTask(task.labels[rows], weights, task.seed)
