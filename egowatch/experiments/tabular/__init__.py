"""ADAEN's Tables 4-9 and Figure 10."""

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

from egowatch.errors import EgowatchError
from egowatch.experiments.aggregation import filter_records
from egowatch.experiments.grid import Grid
from egowatch.experiments.reports import Report
from egowatch.experiments.tabular import ablations, boundaries, comparison
from egowatch.experiments.tabular.datasets import find_datasets
from egowatch.experiments.tabular.design import ExperimentDesign
from egowatch.experiments.tabular.methods import PYOD_CLASS_NAMES


def run_experiment(
    grid: Grid,
    paths: Sequence[Path],
    *,
    studies: Sequence[str],
    methods: Sequence[str],
    protocols: Sequence[str],
    max_steps: int | None = None,
    device: str = "cpu",
) -> Report:
    """Run each of `studies`: "comparison", "boundaries" or a key of `ablations.ABLATIONS`."""
    module_by_study = {"comparison": comparison, "boundaries": boundaries}
    pyod_methods = [method for method in methods if method in PYOD_CLASS_NAMES]
    needs_pyod = pyod_methods and module_by_study.keys() & set(studies)
    if needs_pyod and grid.run_missing and not find_spec("pyod"):
        raise EgowatchError(
            f"--methods {','.join(pyod_methods)} requires PyOD: "
            "install egowatch[experiments], or pass --methods adaen,paper"
        )
    datasets = find_datasets(paths)
    if not datasets and set(studies) != {"boundaries"}:
        raise EgowatchError(
            "TABLES names no data set: pass npz or MATLAB files with X and y, or their directory"
        )
    design = ExperimentDesign(datasets, grid.seeds, methods, protocols, max_steps, device)
    modules = {study: module_by_study.get(study, ablations) for study in studies}
    cells = [cell for study in studies for cell in modules[study].build_cells(design, study)]
    records = grid.collect_results(cells)
    report = Report(grid.output_directory / "tabular.md")
    for study in studies:
        if study_records := filter_records(records, study=study):
            modules[study].add_results(report, study, study_records)
    return report
