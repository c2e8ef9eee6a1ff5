"""What each group of features adds to the transaction AUPRC of the `tabular` detector.

The trees are trained at the start of a segment, on the labels known then, once without each group.
Each then scores every labelled edge of that segment, with the features that the edge had.
"""

from pathlib import Path
from typing import get_args

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.config.detector_names import GRAPH_DETECTOR
from egowatch.config.settings import Options, Settings, dump_options, load_settings
from egowatch.errors import EgowatchError
from egowatch.evaluation.labelled_events import find_labels, select_time_range
from egowatch.evaluation.metrics import compute_metrics
from egowatch.experiments.aggregation import estimate_metric, group_records
from egowatch.experiments.grid import Cell, Dataset, Grid, Record, Task
from egowatch.experiments.reports import Report, Table, TableRow
from egowatch.models.protocol import Detector, EventBatch
from egowatch.snapshots.behaviour_loader import BehaviourLoader
from egowatch.snapshots.event_ids import get_event_ids
from egowatch.snapshots.features.behaviour.declarations import FeatureGroup
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.features.behaviour.selection import select_layout
from egowatch.snapshots.graph_loader import GraphLoader
from egowatch.snapshots.labels import get_event_labels
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.identity import MARKER_FILE
from egowatch.snapshots.store.repositories.cursors import get_completed_slice
from egowatch.snapshots.store.repositories.training_jobs import list_training_jobs
from egowatch.stream.ingest.event_buffer import read_all_labels
from egowatch.stream.training.training_set import JobContext, StoreTrainingSet

_GROUPS: frozenset[FeatureGroup] = frozenset(get_args(FeatureGroup))
_ALL_FEATURES = "all features"
_EXCLUDED_GROUPS: dict[str, frozenset[FeatureGroup]] = {
    _ALL_FEATURES: frozenset(),
    "without the graph scores": frozenset(["graph"]),
    "without ADAEN's score": frozenset(["adaen"]),
    "without label rates": frozenset(["labels"]),
    "without behaviour": frozenset(["behaviour"]),
    "without the fields": frozenset(["fields"]),
    "only the fields": _GROUPS - {"fields"},
}
_NOTE = (
    "Each figure is a mean over the segments. ADAEN reads the fields and some behaviour features,"
    " so the trees retain part of a removed group through its score."
)


def run_experiment(grid: Grid, source: str, options: Options, segment_count: int) -> Report:
    """`source` is a run, or a stream, which is replayed once. The seeds vary only the trees."""
    run = Path(source).expanduser()
    name = run.resolve().stem
    if not (run / MARKER_FILE).exists():
        run = _replay_stream(grid, source, options)
    elif unused := sorted(options.keys() - {"seed", "device"}):
        raise EgowatchError(f"{source} is a run, whose settings are fixed: leave out {unused[0]}")
    with Store(run) as store:
        starts = [job.slice for job in list_training_jobs(store) if job.starts_segment]
        stop_slice = get_completed_slice(store, GRAPH_DETECTOR) + 1
        dataset = Dataset(run.resolve(), f"{store.id}-{stop_slice}")
    segments = list(zip(starts, [*starts[1:], stop_slice], strict=False))[-segment_count:]
    if not segments:
        raise EgowatchError(f"{source} has only one segment: pass a shorter --segment")
    cells = [
        Cell(_TASK, dataset, seed, {"slices": segment, "device": options.get("device")}, {})
        for seed in grid.seeds
        for segment in segments
    ]
    records = [
        {"seed": record["seed"], **variant}
        for record in grid.collect_results(cells)
        for variant in record["variants"]
    ]
    if not records:
        raise EgowatchError(
            f"no segment among the last {segment_count} of {source} has labelled edges of both"
            " classes, before it and in it: label edges with --map label=FIELD or by event_id"
        )
    rows: list[TableRow] = [
        {
            "features": variant,
            "AUPRC": estimate_metric(variant_records, "auprc"),
            "change": None
            if variant == _ALL_FEATURES
            else estimate_metric(variant_records, "change"),
        }
        for variant, variant_records in group_records(records, "features").items()
    ]
    rows.append({"features": "base rate", "AUPRC": estimate_metric(records, "base_rate")})
    table = Table(f"Transaction AUPRC ({name})", rows, _NOTE)
    return Report(grid.output_directory / f"features-{name}.md", [table])


def _replay_stream(grid: Grid, source: str, options: Options) -> Path:
    """Return the stream's run, which is kept under a key of the stream's content and `options`."""
    from egowatch.api import replay
    from egowatch.experiments.static_graphs import find_stream_dataset
    from egowatch.stream.output_directory import REPLAY

    settings = load_settings(options)
    dataset, _ = find_stream_dataset(source, settings.reading)
    stored_options = dump_options(settings.reading, settings.pipeline, settings.detector)
    run = grid.output_directory / "runs" / Cell(_TASK, dataset, 0, stored_options, {}).cache_key
    if (run / MARKER_FILE).exists():
        with Store(run) as store:
            if (store.get_metadata(REPLAY) or {}).get("finished"):
                return run
    if not grid.run_missing:
        raise EgowatchError(f"--out {grid.output_directory} has no finished replay of {source}")
    replay(dataset.path, run, **options)
    return run


def _evaluate_segment(cell: Cell) -> Record:
    from egowatch.models.detectors.tabular.training import train_event_model

    first_slice, stop_slice = cell.settings["slices"]
    with Store(cell.dataset.path) as store:
        settings = store.get_settings({"seed": cell.seed, "device": cell.settings["device"]})
        graph_loader = GraphLoader(store, settings.pipeline)
        job = JobContext(store, settings, graph_loader, first_slice, True, None)
        training_set = StoreTrainingSet(job, "tabular", None)
        layout = select_layout(training_set.load_recent_events(), None)
        examples = training_set.load_event_examples(layout)
        if "edges" not in examples.labelled:
            return {"variants": []}
        models = {
            variant: result.model
            for variant, groups in _EXCLUDED_GROUPS.items()
            if (result := train_event_model(layout, examples, settings.detector, None, groups))
        }
        labels, scores = _score_segment(store, settings, layout, models, first_slice, stop_slice)
    metrics = {variant: compute_metrics(labels, scores[variant]) for variant in models}
    if (reference := metrics[_ALL_FEATURES]["auprc"]) is None:
        return {"variants": []}
    return {
        "variants": [
            {"features": variant, "change": (values["auprc"] or 0) - reference} | values
            for variant, values in metrics.items()
        ]
    }


_TASK = Task("egowatch.experiments.feature_groups.evaluate_segment", _evaluate_segment)


def _score_segment(
    store: Store,
    settings: Settings,
    layout: BehaviourLayout,
    models: dict[str, Detector[EventBatch]],
    first_slice: int,
    stop_slice: int,
) -> tuple[list[int], dict[str, list[float]]]:
    """Return the labels of the segment's labelled edges, and each model's scores of them."""
    event_labels = get_event_labels(read_all_labels(store)).sort_by("ts")
    loader, width = BehaviourLoader(store, settings.pipeline, layout), int(settings.pipeline.slice)
    loader.seek_time(first_slice * width)
    labels: list[int] = []
    scores: dict[str, list[float]] = {variant: [] for variant in models}
    for timed in loader.iterate_updates(stop_slice * width):
        edges = timed.updates.edges
        edge_labels = _find_edge_labels(event_labels, edges)
        if settings.pipeline.assume_normal_after is not None:
            edge_labels = edge_labels.clip(0)
        rows = np.flatnonzero(edge_labels >= 0)
        features = loader.apply_updates(timed, {"edges": rows})["edges"]
        batch = EventBatch("edges", edges.take(rows), features)
        labels += edge_labels[rows].tolist()
        for variant, model in models.items():
            scores[variant] += model.score_batch(batch).score.tolist()
    return labels, scores


def _find_edge_labels(event_labels: pa.Table, edges: pa.Table) -> NDArray[np.int64]:
    """Return -1 for an edge without a label."""
    candidates = select_time_range(event_labels, edges["ts"])
    indices = find_labels(candidates, edges, get_event_ids(edges))
    return np.append(np.asarray(candidates["label"], np.int64), -1)[indices]
