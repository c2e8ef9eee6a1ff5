"""Decision boundaries on four synthetic two-dimensional distributions (ADAEN Figure 10)."""

from pathlib import Path

import numpy as np

from egowatch.experiments.aggregation import group_records
from egowatch.experiments.grid import Cell, Dataset, Record, Task
from egowatch.experiments.plots import COLOURS, create_panels
from egowatch.experiments.reports import Report
from egowatch.experiments.tabular.datasets import FloatArray
from egowatch.experiments.tabular.design import ExperimentDesign
from egowatch.experiments.tabular.methods import METHOD_NAMES, fit_method

_DISTRIBUTIONS = ("one cluster", "two clusters", "two densities", "ring")
_POINT_COUNT = 1000
_MESH_AXIS = np.linspace(-6, 6, 90)


def build_cells(design: ExperimentDesign, study: str) -> list[Cell]:
    """Return cells for the first seed only, because a panel shows a single model."""
    return [
        Cell(
            _TASK,
            Dataset(Path(distribution), digest=distribution),
            design.seeds[0],
            design.build_settings(method),
            {"study": study, "distribution": distribution, "method": METHOD_NAMES[method]},
        )
        for distribution in _DISTRIBUTIONS
        for method in design.methods
    ]


def add_results(report: Report, study: str, records: list[Record]) -> None:
    distributions = list(group_records(records, "distribution"))
    methods = list(group_records(records, "method"))
    title = "The line encloses what passes as normal; darker is more anomalous (ADAEN Figure 10)"
    shape = len(distributions), len(methods)
    with create_panels(report.add_plot("Boundaries"), title, shape, (2, 2)) as axes_grid:
        for record in records:
            distribution = record["distribution"]
            axes = axes_grid[distributions.index(distribution), methods.index(record["method"])]
            margins = np.array(record["margins"])
            # Shade by rank, because the methods' scores have different scales.
            ranks = np.searchsorted(np.sort(margins, axis=None), margins)
            axes.contourf(_MESH_AXIS, _MESH_AXIS, ranks, levels=12, cmap="Blues", alpha=0.6)
            points = _sample_points(distribution, record["seed"])
            axes.scatter(*points.T, s=2, c="0.2", linewidths=0)
            axes.contour(_MESH_AXIS, _MESH_AXIS, margins, [0], colors=COLOURS[1], linewidths=1.3)
        limits = _MESH_AXIS[[0, -1]]
        for axes in axes_grid.flat:
            axes.set(xticks=[], yticks=[], xlim=limits, ylim=limits, aspect=1)
        for axes, method in zip(axes_grid[0], methods, strict=True):
            axes.set_title(method)
        for axes, distribution in zip(axes_grid[:, 0], distributions, strict=True):
            axes.set_ylabel(distribution)


def _score_mesh(cell: Cell) -> Record:
    """Fit the method to a sample of the distribution, and return its margin at each mesh point."""
    mesh = np.stack(np.meshgrid(_MESH_AXIS, _MESH_AXIS), axis=-1).reshape(-1, 2)
    compute_margins = fit_method(cell, _sample_points(cell.dataset.base_name, cell.seed))
    # ECOD adds the rows that it scores to its empirical distribution, so use small batches.
    batch_count = len(mesh) // 15 if cell.settings.get("peer") == "ecod" else 1
    margins = np.empty(len(mesh))
    for indices in np.array_split(np.random.default_rng(0).permutation(len(mesh)), batch_count):
        margins[indices] = compute_margins(mesh[indices])
    return {"margins": margins.reshape(len(_MESH_AXIS), -1).round(4).tolist()}


_TASK = Task("egowatch.experiments.tabular.boundaries.score_plane", _score_mesh)


def _sample_points(distribution: str, seed: int) -> FloatArray:
    rng = np.random.default_rng(seed)
    noise, sign = rng.normal(size=(_POINT_COUNT, 2)), rng.choice([-1.0, 1.0], (_POINT_COUNT, 1))
    direction = noise / np.linalg.norm(noise, axis=1, keepdims=True)
    points_by_distribution: dict[str, FloatArray] = {
        "one cluster": 1.2 * noise,
        "two clusters": 2.5 * sign + 0.7 * noise,
        "two densities": 2.3 * sign + np.where(sign > 0, 1.2, 0.35) * noise,
        "ring": direction * rng.normal(3.8, 0.3, (_POINT_COUNT, 1)),
    }
    return points_by_distribution[distribution]
