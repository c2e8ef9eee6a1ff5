import os

import pytest

from egowatch.errors import EgowatchError
from egowatch.experiments.grid import Cell, Dataset, Grid, Task


def compute_product(cell):
    """Multiply the data set's number by "factor" and the seed. A factor of 0 kills the process."""
    factor = cell.settings["factor"]
    if factor < 0:
        raise EgowatchError("factor is negative")
    if factor == 0:
        os._exit(9)
    with cell.dataset.path.with_suffix(".log").open("a") as log:
        log.write("ran\n")
    return {"value": int(cell.dataset.path.read_text()) * factor * cell.seed, "pid": os.getpid()}


PRODUCT_TASK = Task("product", compute_product)


@pytest.fixture
def run_grid(tmp_path):
    (tmp_path / "number").write_text("10")

    def collect_results(factors, seeds=(1, 2), **options):
        dataset = Dataset.from_files(tmp_path / "number", [tmp_path / "number"])
        cells = [
            Cell(PRODUCT_TASK, dataset, seed, {"factor": factor}, {"factor": factor})
            for factor in factors
            for seed in seeds
        ]
        return Grid(tmp_path / "out", seeds, **options).collect_results(cells)

    return collect_results


def count_runs(tmp_path):
    return len((tmp_path / "number.log").read_text().split())


def test_cell_reruns_only_if_its_data_changed_or_its_result_is_corrupt(run_grid, tmp_path):
    assert [record["value"] for record in run_grid([1, 1])] == [10, 20, 10, 20]
    assert [record["value"] for record in run_grid([3, 1])] == [30, 60, 10, 20]
    assert count_runs(tmp_path) == 4
    next((tmp_path / "out" / "cells").iterdir()).write_text("")
    assert len(run_grid([3, 1], run_missing=False)) == 3
    assert len(run_grid([3, 1])) == 4 and count_runs(tmp_path) == 5
    (tmp_path / "number").write_text("7")
    assert [record["value"] for record in run_grid([1])] == [7, 14]


def test_failure_keeps_finished_results_and_deletes_scratch_files(run_grid, tmp_path):
    with pytest.raises(EgowatchError, match="negative"):
        run_grid([2, -1])
    assert [file.suffix for file in (tmp_path / "out" / "cells").iterdir()] == [".json"]
    with pytest.raises(EgowatchError, match="no finished cell"):
        run_grid([5], run_missing=False)


def test_jobs_run_in_subprocesses_and_a_killed_worker_is_reported(run_grid):
    records = run_grid([1, 2], job_count=2)
    assert [record["value"] for record in records] == [10, 20, 20, 40]
    assert os.getpid() not in {record["pid"] for record in records}
    with pytest.raises(EgowatchError, match="fewer --jobs"):
        run_grid([0], job_count=2)
