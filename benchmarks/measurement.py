"""The result record of a benchmark, and the CPU timer."""

import os
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Measurement:
    """One row of the results table. `value` is egowatch's, in the same `unit` as `peer_value`."""

    workload: str
    unit: str
    value: float
    peer_value: float | None = None
    peer_name: str = ""
    target: str = ""


def measure_cpu_seconds(function: Callable[[], object]) -> float:
    """Return the CPU time of a call: of every thread, and of child processes that exit in it."""
    start_seconds = sum(os.times()[:4])
    function()
    return sum(os.times()[:4]) - start_seconds
