"""BAED's Table 3 and Figures 3-6: the class-balancing methods, and the generator's output."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from egowatch.config.settings import Options
from egowatch.experiments import generated_graphs, inductive, paper_results
from egowatch.experiments.aggregation import Estimate, filter_records, group_records
from egowatch.experiments.grid import Grid, Record
from egowatch.experiments.plots import create_panels, plot_table
from egowatch.experiments.reports import Report, Table, TableRow
from egowatch.experiments.static_graphs import find_graph_dataset

_BASELINE_AUGMENTS = ("weights", "duplicate")
_LOSS_NAMES = {"loss": "training loss", "holdout_loss": "validation loss"}


def run_experiment(
    grid: Grid,
    source: str,
    options: Options,
    *,
    backbones: Sequence[str],
    augments: Sequence[str],
    anomaly_limits: Sequence[int | None],
    guidances: Sequence[str],
) -> Report:
    """Report one table per value of `anomaly_limits`, in which None means no limit."""
    dataset, paper_dataset = find_graph_dataset(source)
    options = {"detector": "baed"} | options
    cells = [
        cell
        for limit in anomaly_limits
        for backbone in backbones
        for augment in augments
        for cell in inductive.build_cells(
            grid,
            dataset,
            options | {"backbone": backbone, "augment": augment},
            limit,
            {"anomaly_limit": limit},
        )
    ]
    cells += generated_graphs.build_cells(grid, dataset, options, guidances)
    records = grid.collect_results(cells)
    report = Report(grid.output_directory / f"augmentation-{dataset.base_name}.md")
    detector_records = [record for record in records if "anomaly_limit" in record]
    for anomaly_limit, limit_records in group_records(detector_records, "anomaly_limit").items():
        title = f"{anomaly_limit or 'All'} labelled anomalies"
        comparable_dataset = "" if anomaly_limit else paper_dataset
        rows = _build_rows(limit_records, comparable_dataset)
        note = f"Gains are paired by seed. {paper_results.format_caveat(comparable_dataset)}"
        table = Table(f"{title} ({dataset.base_name}; BAED Table 3)", rows, note)
        report.tables.append(table)
        plot_table(report.add_plot(title), table, inductive.METRIC_PANELS)
        _plot_losses(report.add_plot(f"Losses with {title.lower()}"), title, limit_records)
    if generator_records := [record for record in records if "guidance" in record]:
        generated_graphs.add_results(report, generator_records)
    return report


def _build_rows(records: list[Record], paper_dataset: str) -> list[TableRow]:
    return [
        {
            "backbone": backbone,
            "augment": augment,
            **inductive.build_metric_columns(augment_records, paper_dataset),
            **{
                f"AUPRC gain over {baseline}": _estimate_auprc_gain(
                    augment_records, filter_records(backbone_records, augment=baseline)
                )
                for baseline in _BASELINE_AUGMENTS
                if baseline != augment
            },
        }
        for backbone, backbone_records in group_records(records, "backbone").items()
        for augment, augment_records in group_records(backbone_records, "augment").items()
    ]


def _estimate_auprc_gain(records: list[Record], baseline_records: list[Record]) -> Estimate | None:
    """Summarise the AUPRC differences between each record and the baseline with the same seed."""
    return Estimate.from_values(
        record["auprc"] - baseline["auprc"]
        for record in records
        for baseline in filter_records(baseline_records, seed=record["seed"])
    )


def _plot_losses(path: Path, table_title: str, records: list[Record]) -> None:
    records_by_backbone = group_records(records, "backbone")
    title = f"Mean loss over seeds, {table_title.lower()} (BAED Figure 4)"
    shape = len(records_by_backbone), len(_LOSS_NAMES)
    with create_panels(path, title, shape, (4.2, 2.8)) as axes_grid:
        for axes_row, backbone in zip(axes_grid, records_by_backbone, strict=True):
            records_by_augment = group_records(records_by_backbone[backbone], "augment")
            for axes, (loss_key, loss_name) in zip(axes_row, _LOSS_NAMES.items(), strict=True):
                for augment, augment_records in records_by_augment.items():
                    losses = np.mean([record[loss_key] for record in augment_records], axis=0)
                    axes.plot(np.arange(len(losses)) + 1, losses, marker=".", label=augment)
                axes.set(title=backbone, xlabel="round of training", ylabel=loss_name)
                axes.grid()
