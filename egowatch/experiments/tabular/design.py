"""Builds the cells that evaluate a method on a tabular data set under a protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from egowatch.evaluation.metrics import compute_metrics
from egowatch.experiments.grid import Cell, Dataset, Record, Task
from egowatch.experiments.tabular.datasets import load_dataset
from egowatch.experiments.tabular.methods import PYOD_CLASS_NAMES, fit_method
from egowatch.experiments.tabular.protocols import split_rows
from egowatch.models.adaen.recipe import VARIANTS


@dataclass(frozen=True)
class ExperimentDesign:
    """The values that the user selected for each dimension of the grid."""

    datasets: Sequence[Dataset]
    seeds: Sequence[int]
    methods: Sequence[str]
    protocols: Sequence[str]
    max_steps: int | None  # overrides the paper variant's limit on training steps
    device: str

    def build_settings(self, method: str, **overrides: Any) -> Record:
        """Return the cell settings for `method`, with `overrides` applied to ADAEN's config.

        They contain the complete config, so that cells with equal configs share a cached result
        and a changed default invalidates it.
        """
        if method in PYOD_CLASS_NAMES:
            return {"peer": method}
        step_limit = {"most_steps": self.max_steps} if self.max_steps and method == "paper" else {}
        variant = VARIANTS["paper" if method == "paper" else "default"]
        config = msgspec.structs.replace(variant, **step_limit | overrides)
        return {"recipe": msgspec.to_builtins(config), "device": self.device}

    def build_cells(
        self, dataset: Dataset, protocol: str, settings: Record, tags: Record
    ) -> list[Cell]:
        """Return a cell per seed, tagged with `tags`, the data set's name and `protocol`."""
        cell_tags = tags | {"dataset": dataset.base_name, "protocol": protocol}
        cell_settings = settings | {"protocol": protocol}
        return [Cell(_TASK, dataset, seed, cell_settings, cell_tags) for seed in self.seeds]


def _evaluate_method(cell: Cell) -> Record:
    X, y = load_dataset(cell.dataset)
    train_indices, test_indices = split_rows(y, cell.settings["protocol"], cell.seed)
    margins = fit_method(cell, X[train_indices])(X[test_indices])
    return compute_metrics(y[test_indices], margins, margins > 0)


_TASK = Task("egowatch.experiments.tabular.protocols.fit_and_grade", _evaluate_method)
