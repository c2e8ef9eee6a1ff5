"""Compares ADAEN with PyOD's detectors under both protocols, and with the paper's Table 4."""

from egowatch.experiments.aggregation import estimate_metric, group_records
from egowatch.experiments.grid import Cell, Record
from egowatch.experiments.plots import plot_table
from egowatch.experiments.reports import Report, Table, TableRow
from egowatch.experiments.tabular.design import ExperimentDesign
from egowatch.experiments.tabular.methods import METHOD_NAMES

# Table 4, by dimensionality: the data sets in each group, and the paper's mean AUROC over them.
_PAPER_GROUPS = {
    "low": (("Pima", "Shuttle", "Stamps"), 0.928),
    "medium": (("Waveform", "WDBC", "Ionosphere"), 0.936),
    "high": (("Arrhythmia", "HAR", "p53Mutant"), 0.862),
}


def build_cells(design: ExperimentDesign, study: str) -> list[Cell]:
    return [
        cell
        for protocol in design.protocols
        for dataset in design.datasets
        for method in design.methods
        for cell in design.build_cells(
            dataset,
            protocol,
            design.build_settings(method),
            {"study": study, "method": METHOD_NAMES[method]},
        )
    ]


def add_results(report: Report, study: str, records: list[Record]) -> None:
    series = {method: method for method in group_records(records, "method")}
    group_rows: list[TableRow] = []
    for protocol, protocol_records in group_records(records, "protocol").items():
        rows = [
            {"table": name, **_estimate_by_method(dataset_records, "auroc")}
            for name, dataset_records in group_records(protocol_records, "dataset").items()
        ]
        rows.append({"table": "mean", **_estimate_by_method(protocol_records, "auroc")})
        plot_table(report.add_plot(protocol), Table(protocol, [*rows]), {"AUROC": series})
        rows.append({"table": "mean AUPRC", **_estimate_by_method(protocol_records, "auprc")})
        rows.append({"table": "mean F1", **_estimate_by_method(protocol_records, "f1")})
        note = "F1 uses a threshold that is set without labels to flag 10% of the rows."
        report.tables.append(Table(f"AUROC, {protocol}", rows, note))
        group_rows += _build_group_rows(protocol, protocol_records)
    if group_rows:
        note = "The paper's value is over three tables per group, with early stopping on AUROC."
        report.tables.append(Table("AUROC by width (ADAEN Table 4)", group_rows, note))


def _build_group_rows(protocol: str, records: list[Record]) -> list[TableRow]:
    """Return a row for each group of `_PAPER_GROUPS` that has a data set in `records`."""
    records_by_dataset = group_records(records, "dataset")
    rows: list[TableRow] = []
    for group, (paper_datasets, paper_auroc) in _PAPER_GROUPS.items():
        if names := [name for name in paper_datasets if name in records_by_dataset]:
            member_records = [record for name in names for record in records_by_dataset[name]]
            estimates = _estimate_by_method(member_records, "auroc")
            labels = {"protocol": protocol, "group": group, "tables": ", ".join(names)}
            rows.append({**labels, **estimates, "paper": paper_auroc})
    return rows


def _estimate_by_method(records: list[Record], metric: str) -> TableRow:
    """Summarise `metric` per method. A method that lacks a data set is not comparable: None."""
    dataset_count = len(group_records(records, "dataset"))
    return {
        method: (
            estimate_metric(method_records, metric)
            if len(group_records(method_records, "dataset")) == dataset_count
            else None
        )
        for method, method_records in group_records(records, "method").items()
    }
