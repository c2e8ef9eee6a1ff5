"""BAED's Table 2: a stream in five segments, each scored before the detector trains on it."""

import itertools
import statistics
from collections.abc import Sequence
from pathlib import Path

from egowatch.config.detector import DetectorSettings
from egowatch.config.settings import Options, dump_options, load_settings
from egowatch.errors import EgowatchError
from egowatch.experiments import paper_results
from egowatch.experiments.aggregation import estimate_metric, filter_records, group_records
from egowatch.experiments.grid import Cell, Grid, Record, Task
from egowatch.experiments.plots import create_panels, get_means_and_deviations
from egowatch.experiments.reports import Report, Table, TableRow
from egowatch.experiments.static_graphs import find_stream_dataset
from egowatch.stream.ingest.sources import open_source

_METRIC_NAMES = {"auroc": "AUROC", "auprc": "AUPRC"}
_METHOD_COLUMN, _MEAN_COLUMN = "method", "mean"  # every other column is a segment
_BASE_RATE_METHOD = "base rate"
_PAPER_METHODS = {"GCN": "paper: GCN", "GCN + BAED": "paper: GCN + BAED"}
_REFERENCE_LINE_STYLES = {
    _BASE_RATE_METHOD: ":",
    _PAPER_METHODS["GCN"]: "-.",
    _PAPER_METHODS["GCN + BAED"]: "--",
}


def run_experiment(
    grid: Grid,
    source: str,
    options: Options,
    *,
    detectors: Sequence[str],
    backbones: Sequence[str],
    augments: Sequence[str],
) -> Report:
    read_settings = load_settings(options).reading
    dataset, paper_dataset = find_stream_dataset(source, read_settings)
    source_defaults, cells = open_source(dataset.path, read_settings).default_options, []
    for detector, backbone, augment in itertools.product(detectors, backbones, augments):
        overrides = {"detector": detector, "backbone": backbone, "augment": augment}
        settings = load_settings(source_defaults, options, overrides, seed=0)
        replay_options = dump_options(settings.reading, settings.pipeline, settings.detector)
        tags = {"method": _format_method(overrides)}
        cells += [Cell(_TASK, dataset, seed, replay_options, tags) for seed in grid.seeds]
    segment_records = _flatten_segments(grid.collect_results(cells))
    report = Report(grid.output_directory / f"dynamic-{dataset.base_name}.md")
    note = paper_results.format_caveat(paper_dataset)
    for metric, name in _METRIC_NAMES.items():
        rows = _build_rows(segment_records, metric) + _build_paper_rows(paper_dataset, metric)
        report.tables.append(Table(f"{name} ({dataset.base_name}; BAED Table 2)", rows, note))
    title = f"{dataset.base_name}: each segment before it is learned from"
    _plot_segments(report.add_plot("By segment"), title, report.tables)
    return report


def _format_method(overrides: dict[str, str]) -> str:
    """Return the detector's name, followed by the backbone and augment if they are not defaults."""
    return ", ".join(
        value
        for setting, value in overrides.items()
        if setting == "detector" or value != getattr(DetectorSettings(), setting)
    )


def _evaluate_replay(cell: Cell) -> Record:
    """Replay the stream, and return the metrics of each segment after the warm-up segment."""
    from egowatch.api import replay

    options: Options = cell.settings | {"seed": cell.seed}
    summary = replay(cell.dataset.path, cell.scratch_directory / "run", progress=False, **options)
    segments = [
        {"T": f"T={segment['segment']}"}
        | {key: segment[key] for key in (*_METRIC_NAMES, "base_rate", "trees")}
        for segment in summary["segments"]
        if segment["segment"] > 0
    ]
    if all(segment["auroc"] is None for segment in segments):
        raise EgowatchError(
            f"{cell.dataset.path} has no segment after the first with labels of both classes"
        )
    return {"segments": segments}


_TASK = Task("egowatch.experiments.dynamic.replay_once", _evaluate_replay)


def _flatten_segments(records: list[Record]) -> list[Record]:
    """Return one record per cell and segment.

    Every replay also evaluates its trees alone. Unless `trees` is one of the methods, the first
    method's tree metrics are added under that name.
    """
    segment_records = [record | segment for record in records for segment in record["segments"]]
    if filter_records(segment_records, method="trees"):
        return segment_records
    return segment_records + [
        record | record["trees"] | {"method": "trees"}
        for record in filter_records(segment_records, method=segment_records[0]["method"])
    ]


def _build_rows(segment_records: list[Record], metric: str) -> list[TableRow]:
    records_by_method = group_records(segment_records, "method")
    rows = [_build_row(method, records, metric) for method, records in records_by_method.items()]
    if metric == "auprc":
        rows.append(_build_row(_BASE_RATE_METHOD, records_by_method["trees"], "base_rate"))
    return rows


def _build_row(method: str, records: list[Record], metric: str) -> TableRow:
    estimates = {
        segment: estimate_metric(segment_records, metric)
        for segment, segment_records in group_records(records, "T").items()
    }
    return {_METHOD_COLUMN: method, **estimates, _MEAN_COLUMN: estimate_metric(records, metric)}


def _build_paper_rows(paper_dataset: str, metric: str) -> list[TableRow]:
    return [
        {
            _METHOD_COLUMN: _PAPER_METHODS[method],
            **{f"T={segment}": value for segment, value in enumerate(metrics[metric], 1)},
            _MEAN_COLUMN: statistics.fmean(metrics[metric]),
        }
        for method, metrics in paper_results.DYNAMIC_RESULTS.get(paper_dataset, {}).items()
    ]


def _plot_segments(path: Path, title: str, tables: Sequence[Table]) -> None:
    """Plot a panel per metric, with a line per method. `tables` has one table per metric."""
    with create_panels(path, title, (1, len(_METRIC_NAMES)), (4.2, 3)) as (axes_row,):
        for axes, table, metric_name in zip(axes_row, tables, _METRIC_NAMES.values(), strict=True):
            segments = [
                name for name in table.column_names if name not in (_METHOD_COLUMN, _MEAN_COLUMN)
            ]
            for row in table.rows:
                method = str(row[_METHOD_COLUMN])
                means, deviations = get_means_and_deviations([row.get(name) for name in segments])
                if line_style := _REFERENCE_LINE_STYLES.get(method):
                    axes.plot(segments, means, line_style, color="0.4", linewidth=1, label=method)
                else:
                    axes.errorbar(segments, means, deviations, fmt="o-", capsize=3, label=method)
            axes.set(ylabel=metric_name)
            axes.grid(axis="y")
