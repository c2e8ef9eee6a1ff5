"""Ablations: the paper's Tables 5-9 on the paper variant, and the default variant's additions."""

from dataclasses import dataclass
from typing import Any

from egowatch.experiments.aggregation import estimate_metric, group_records
from egowatch.experiments.grid import Cell, Record
from egowatch.experiments.plots import build_paper_comparison, plot_table
from egowatch.experiments.reports import Report, Table, TableRow, get_paper_column
from egowatch.experiments.tabular.design import ExperimentDesign
from egowatch.models.adaen.recipe import VARIANTS

Overrides = dict[str, Any]  # attribute names of ADAEN's config, and their new values


@dataclass(frozen=True)
class Ablation:
    title: str
    paper_datasets: tuple[str, ...]  # empty if the ablation is not in the paper
    # By row name: the overrides, and the paper's AUROC on each of `paper_datasets`.
    rows: dict[str, tuple[Overrides, tuple[float, ...]]]
    method: str = "paper"


def _drop_score_components(*names: str) -> Overrides:
    """Return overrides that remove the components in `names` from the default variant's score."""
    components = VARIANTS["default"].parts
    return {"parts": tuple(component for component in components if component[0] not in names)}


_DENSITY_COMPONENTS = ("neighbours", "mahalanobis", "marginals")
_OPEN_LOOP: Overrides = {"closed_loop": False}
_NO_DIFFUSION = _OPEN_LOOP | {"diffusion": False}
# AHFE, MSAD and MSAG are the paper's names for its generator, its discriminator and its loss.
_NO_AHFE: Overrides = {"encoder_layers": 0, "attribute_bias": False, "residual": False}
_NO_MSAD = _NO_DIFFUSION | {"step_encoding": False}
_NO_PENALTY: Overrides = {"gradient_penalty": 0.0}
_NO_MSAG = _NO_PENALTY | {"critic_loss": "logistic"}
_FROZEN_GENERATOR: Overrides = {"generator_loss": False}
_FULL_INTENSITY = _OPEN_LOOP | {"intensity": 1.0}

ABLATIONS = {
    "components": Ablation(
        "Components (ADAEN Table 5)",
        ("Arrhythmia",),
        {
            "a plain GAN": (_NO_AHFE | _NO_MSAD | _NO_MSAG, (0.798,)),
            "AHFE generator": (_NO_MSAD | _NO_MSAG, (0.826,)),
            "MSAD discriminator": (_NO_AHFE | _NO_MSAG, (0.838,)),
            "MSAG loss": (_NO_AHFE | _NO_MSAD, (0.812,)),
            "AHFE and MSAD": (_NO_MSAG, (0.871,)),
            "AHFE and MSAG": (_NO_MSAD, (0.840,)),
            "MSAD and MSAG": (_NO_AHFE, (0.857,)),
            "all three": ({}, (0.892,)),
        },
    ),
    "modules": Ablation(
        "Modules (ADAEN Table 6)",
        ("Pima", "SpamBase", "PenDigits", "Arrhythmia"),
        {
            "no attribute encoding": ({"attribute_bias": False}, (0.815, 0.891, 0.963, 0.862)),
            "no attention": ({"attention": False}, (0.821, 0.896, 0.968, 0.868)),
            "no residuals": ({"residual": False}, (0.832, 0.907, 0.975, 0.878)),
            "no diffusion": (_NO_DIFFUSION, (0.782, 0.856, 0.942, 0.835)),
            "no step encoding": ({"step_encoding": False}, (0.803, 0.878, 0.956, 0.851)),
            "complete": ({}, (0.851, 0.925, 0.987, 0.892)),
        },
    ),
    "losses": Ablation(
        "Losses (ADAEN Table 7)",
        ("Pima", "SpamBase"),
        {
            "none": ({"most_steps": 0}, (0.612, 0.698)),
            "critic": (_OPEN_LOOP | _NO_PENALTY | _FROZEN_GENERATOR, (0.745, 0.823)),
            "critic and generator": (_OPEN_LOOP | _NO_PENALTY, (0.792, 0.865)),
            "critic and penalty": (_OPEN_LOOP | _FROZEN_GENERATOR, (0.803, 0.878)),
            "critic, generator and penalty": (_OPEN_LOOP, (0.828, 0.902)),
            "those and the loop": ({}, (0.851, 0.925)),
        },
    ),
    "schedules": Ablation(
        "Schedules (ADAEN Table 8)",
        ("PenDigits",),
        {
            "no diffusion": (_NO_DIFFUSION, (0.942,)),
            "linear": (_FULL_INTENSITY | {"schedule": "linear"}, (0.968,)),
            "quadratic": (_FULL_INTENSITY | {"schedule": "quadratic"}, (0.973,)),
            "sigmoid": (_FULL_INTENSITY | {"schedule": "sigmoid"}, (0.978,)),
            "cosine": (_FULL_INTENSITY | {"schedule": "cosine"}, (0.987,)),
        },
    ),
    "intensity": Ablation(
        "Intensity (ADAEN Table 9)",
        ("Arrhythmia",),
        {
            "no diffusion": (_NO_DIFFUSION, (0.835,)),
            "fixed at 1": (_FULL_INTENSITY, (0.848,)),
            "fixed at 0.5": (_OPEN_LOOP, (0.872,)),
            "closed loop": ({}, (0.892,)),
        },
    ),
    "additions": Ablation(
        "Additions (the default variant, mean over the tables)",
        (),
        {
            "complete": ({}, ()),
            "no robust scaling": ({"robust_scaling": False}, ()),
            "no neighbours": (_drop_score_components("neighbours"), ()),
            "no Mahalanobis distance": (_drop_score_components("mahalanobis"), ()),
            "no marginals": (_drop_score_components("marginals"), ()),
            "no critic": (_drop_score_components("critic"), ()),
            "no networks": (_drop_score_components("critic", "denoiser") | {"most_steps": 0}, ()),
            "networks alone": (_drop_score_components(*_DENSITY_COMPONENTS), ()),
            "critic alone": (_drop_score_components(*_DENSITY_COMPONENTS, "denoiser"), ()),
        },
        method="adaen",
    ),
}


def build_cells(design: ExperimentDesign, study: str) -> list[Cell]:
    """Return the cells of `ABLATIONS[study]`.

    The paper's ablations use only the one-class protocol. They run on those of `design.datasets`
    that the paper used, or on all of them if it used none.
    """
    ablation = ABLATIONS[study]
    datasets = [
        dataset for dataset in design.datasets if dataset.base_name in ablation.paper_datasets
    ]
    return [
        cell
        for row_name, (overrides, _) in ablation.rows.items()
        for protocol in (("one-class",) if ablation.paper_datasets else design.protocols)
        for dataset in datasets or design.datasets
        for cell in design.build_cells(
            dataset,
            protocol,
            design.build_settings(ablation.method, **overrides),
            {"study": study, "row": row_name},
        )
    ]


def add_results(report: Report, study: str, records: list[Record]) -> None:
    ablation = ABLATIONS[study]
    column_tag = "dataset" if ablation.paper_datasets else "protocol"
    rows = []
    for row_name, row_records in group_records(records, "row").items():
        paper_aurocs = dict(zip(ablation.paper_datasets, ablation.rows[row_name][1], strict=True))
        row: TableRow = {study: row_name}
        for column_name, column_records in group_records(row_records, column_tag).items():
            row[column_name] = estimate_metric(column_records, "auroc")
            row[get_paper_column(column_name)] = paper_aurocs.get(column_name)
        rows.append(row)
    note = "AUROC, one-class." if ablation.paper_datasets else "AUROC."
    table = Table(ablation.title, rows, note)
    report.tables.append(table)
    panels = build_paper_comparison(group_records(records, column_tag))
    plot_table(report.add_plot(ablation.title), table, panels, "AUROC, {}")
