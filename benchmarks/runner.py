"""Discovers and runs benchmarks. Each is a module of this package that defines `run_benchmark`."""

import pkgutil
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

from benchmarks.measurement import Measurement

_PACKAGE_DIRECTORY = Path(__file__).parent


def list_benchmarks() -> list[str]:
    """Search the source text, since importing a benchmark would also import its peer libraries."""
    return [
        module.name
        for module in pkgutil.iter_modules([str(_PACKAGE_DIRECTORY)])
        if not module.ispkg
        and "\ndef run_benchmark(" in (_PACKAGE_DIRECTORY / f"{module.name}.py").read_text()
    ]


def run_in_subprocess(benchmark_name: str) -> list[Measurement]:
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(_import_and_run, benchmark_name).result()


def _import_and_run(benchmark_name: str) -> list[Measurement]:
    module = import_module(f"benchmarks.{benchmark_name}")
    measurements: list[Measurement] = module.run_benchmark()
    return measurements
