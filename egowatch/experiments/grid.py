"""Runs an experiment's cells, and caches each result in a file named by a hash of its arguments."""

import hashlib
import json
import multiprocessing
import os
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

from egowatch.console.progress import show_progress_bars
from egowatch.errors import EgowatchError

Record = dict[str, Any]


@dataclass(frozen=True)
class Dataset:
    """A data set. Cache keys use its content `digest`, so it may be moved or renamed."""

    path: Path
    digest: str

    @classmethod
    def from_files(cls, path: Path, file_paths: Iterable[Path]) -> Self:
        digest = hashlib.sha256()
        for file_path in file_paths:
            with file_path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return cls(path.resolve(), digest.hexdigest())

    @property
    def base_name(self) -> str:
        return self.path.name if self.path.is_dir() else self.path.stem


@dataclass(frozen=True)
class Task:
    """The function that computes a cell's result.

    `stored_key` is an opaque part of `Cell.cache_key`: changing it invalidates cached results.
    """

    stored_key: str
    function: Callable[["Cell"], Record]


@dataclass(frozen=True)
class Cell:
    """One run of `task` on one data set, with one seed and one set of settings."""

    task: Task
    dataset: Dataset
    seed: int
    settings: Record
    tags: Record  # group results in reports; cells that differ only in `tags` are run once
    scratch_directory: Path = Path()  # set by the grid, and deleted when the cell ends

    @cached_property
    def cache_key(self) -> str:
        components = [
            version("egowatch"),
            self.task.stored_key,
            self.dataset.digest,
            self.seed,
            self.settings,
        ]
        return hashlib.sha256(json.dumps(components, sort_keys=True).encode()).hexdigest()[:24]


@dataclass(frozen=True)
class Grid:
    output_directory: Path
    seeds: Sequence[int]
    job_count: int = 1
    run_missing: bool = True  # if False, only cached results are reported

    def collect_results(self, cells: Sequence[Cell]) -> list[Record]:
        """Run the uncached cells, and return a record per finished cell in the order of `cells`.

        A record merges the cell's result, tags and seed.
        """
        (self.output_directory / "cells").mkdir(parents=True, exist_ok=True)
        pending_by_key = {
            cell.cache_key: cell
            for cell in cells
            if self.run_missing and self._read_result(cell) is None
        }
        # Order by seed, so that an interrupted run has complete tables for its first seeds.
        pending = sorted(pending_by_key.values(), key=lambda cell: self.seeds.index(cell.seed))
        with show_progress_bars(True) as update_progress:
            update_progress("cells", 0, len(pending))
            for finished_count, _ in enumerate(self._run_cells(pending), 1):
                update_progress("cells", finished_count, len(pending))
        records = [
            result | cell.tags | {"seed": cell.seed}
            for cell in cells
            if (result := self._read_result(cell)) is not None
        ]
        if not records:
            raise EgowatchError(
                f"--out {self.output_directory} has no finished cell of this experiment"
            )
        return records

    def _get_result_path(self, cell: Cell) -> Path:
        return self.output_directory / "cells" / f"{cell.cache_key}.json"

    def _read_result(self, cell: Cell) -> Record | None:
        try:
            return dict(json.loads(self._get_result_path(cell).read_bytes())["result"])
        except (FileNotFoundError, ValueError):  # a power failure can leave a renamed file empty
            return None

    def _run_cells(self, cells: list[Cell]) -> Iterator[None]:
        """Yield once for each cell that finishes."""
        if self.job_count == 1 or len(cells) < 2:
            yield from map(_run_cell, cells, map(self._get_result_path, cells))
            return
        thread_count = max(1, (os.cpu_count() or 1) // self.job_count)
        context = multiprocessing.get_context("spawn")
        pool = ProcessPoolExecutor(self.job_count, context, _initialise_worker, (thread_count,))
        try:
            futures = [pool.submit(_run_cell, cell, self._get_result_path(cell)) for cell in cells]
            yield from (future.result() for future in as_completed(futures))
        except BrokenProcessPool:
            raise EgowatchError(
                "a worker process was killed, possibly because it ran out of memory; "
                f"to resume, run again with fewer --jobs than {self.job_count}"
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)


def _initialise_worker(thread_count: int) -> None:
    # Numerical libraries read this variable on import, and none has been imported yet.
    os.environ.setdefault("OMP_NUM_THREADS", str(thread_count))
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_cell(cell: Cell, result_path: Path) -> None:
    """Run the cell's task, and write its result to `result_path` atomically."""
    scratch_directory = result_path.with_suffix(f".{os.getpid()}")
    scratch_directory.mkdir(exist_ok=True)
    try:
        start_time = time.perf_counter()
        result = cell.task.function(replace(cell, scratch_directory=scratch_directory))
        result["seconds"] = time.perf_counter() - start_time
        metadata = {"data": cell.dataset.base_name, "seed": cell.seed, "settings": cell.settings}
        temporary_path = scratch_directory / result_path.name
        temporary_path.write_text(json.dumps(metadata | {"result": result}), encoding="utf-8")
        temporary_path.replace(result_path)
    finally:
        shutil.rmtree(scratch_directory)
