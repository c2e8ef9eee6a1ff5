"""BAED's Table 1: a static graph split 70/15/15, for each backbone with and without BAED."""

from collections.abc import Sequence

from egowatch.config.settings import Options, dump_options, load_settings
from egowatch.evaluation.metrics import compute_metrics
from egowatch.experiments import paper_results
from egowatch.experiments.aggregation import estimate_metric, group_records
from egowatch.experiments.graph_splits import split_graph
from egowatch.experiments.grid import Cell, Dataset, Grid, Record, Task
from egowatch.experiments.plots import build_paper_comparison, plot_table
from egowatch.experiments.reports import Report, Table, TableRow, get_paper_column
from egowatch.experiments.static_graphs import find_graph_dataset, load_graph

_METRIC_NAMES = {"auroc": "AUROC", "auprc": "AUPRC", "macro_f1": "macro-F1", "f1": "F1"}
METRIC_PANELS = build_paper_comparison(["AUROC", "AUPRC"])


def run_experiment(
    grid: Grid,
    source: str,
    options: Options,
    *,
    detectors: Sequence[str],
    backbones: Sequence[str],
    augments: Sequence[str],
    anomaly_limit: int | None = None,
) -> Report:
    """`backbones` and `augments` apply only to the `baed` detector; the others get one row each."""
    dataset, paper_dataset = find_graph_dataset(source)
    overrides_by_method: dict[str, Options] = {
        name: {"detector": name} for name in detectors if name != "baed"
    }
    if "baed" in detectors:
        overrides_by_method |= {
            f"{backbone}, {augment}": {"detector": "baed", "backbone": backbone, "augment": augment}
            for backbone in backbones
            for augment in augments
        }
    cells = [
        cell
        for method, overrides in overrides_by_method.items()
        for cell in build_cells(
            grid, dataset, options | overrides, anomaly_limit, {"method": method}
        )
    ]
    comparable_dataset = "" if anomaly_limit else paper_dataset
    rows = [
        {"method": method, **build_metric_columns(records, comparable_dataset)}
        for method, records in group_records(grid.collect_results(cells), "method").items()
    ]
    title_suffix = f" with {anomaly_limit} labelled anomalies" if anomaly_limit else ""
    note = f"F1 uses a probability threshold of 0.5. {paper_results.format_caveat(paper_dataset)}"
    table = Table(f"Test nodes{title_suffix} ({dataset.base_name}; BAED Table 1)", rows, note)
    report = Report(grid.output_directory / f"inductive-{dataset.base_name}.md", [table])
    plot_table(report.add_plot("Test nodes"), table, METRIC_PANELS)
    return report


def build_cells(
    grid: Grid, dataset: Dataset, options: Options, anomaly_limit: int | None, tags: Record
) -> list[Cell]:
    """Return a cell per seed, tagged with `tags` and with the detector's settings."""
    detector_options = dump_options(load_settings(options, seed=0).detector)
    settings = {"detector": detector_options, "anomalies": anomaly_limit}
    return [Cell(_TASK, dataset, seed, settings, tags | detector_options) for seed in grid.seeds]


def build_metric_columns(records: list[Record], paper_dataset: str) -> TableRow:
    """Summarise one method's `records`: each metric, followed by the paper's value for it."""
    first_record = records[0]
    comparable_dataset = paper_dataset if first_record["detector"] == "baed" else ""
    paper_metrics = paper_results.get_static_metrics(
        comparable_dataset, first_record["backbone"], first_record["augment"]
    )
    row: TableRow = {}
    for metric, name in _METRIC_NAMES.items():
        row[name] = estimate_metric(records, metric)
        row[get_paper_column(name)] = paper_metrics.get(metric)
    return row


def _evaluate_detector(cell: Cell) -> Record:
    """Train a detector, and return its metrics on the test nodes and its loss curves."""
    from egowatch.models.static import GraphDetector

    graph = load_graph(cell.dataset)
    split = split_graph(graph, cell.seed, cell.settings["anomalies"])
    detector = GraphDetector(**cell.settings["detector"] | {"seed": cell.seed})
    detector.fit(split.training_graph, split.train_mask, split.validation_mask)
    scores = detector.decision_function(graph)
    network_summary = detector.summary_["network"] or {}
    loss_curves = {key: network_summary.get(key, []) for key in ("loss", "holdout_loss")}
    return {**compute_metrics(graph.y[split.test_mask], scores[split.test_mask]), **loss_curves}


_TASK = Task("egowatch.experiments.inductive.fit_and_grade", _evaluate_detector)
