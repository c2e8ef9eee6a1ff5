"""Runs the named benchmarks, or all of them, and prints the measurements as a Markdown table."""

import sys

from benchmarks.measurement import Measurement
from benchmarks.runner import list_benchmarks, run_in_subprocess

TABLE_HEADER = "| workload | unit | egowatch | peer | ratio | target |\n|---|---|---|---|---|---|"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_table_row(measurement: Measurement) -> str:
    value, peer_value = measurement.value, measurement.peer_value
    cells = (
        measurement.workload,
        measurement.unit,
        format_number(value),
        f"{format_number(peer_value)} ({measurement.peer_name})" if peer_value else "",
        f"{format_number(value / peer_value)}x" if peer_value else "",
        measurement.target,
    )
    return f"| {' | '.join(cells)} |"


def main(requested_names: list[str]) -> None:
    available_names = list_benchmarks()
    if unknown_names := set(requested_names) - set(available_names):
        sys.exit(
            f"unknown benchmark {', '.join(unknown_names)}: "
            f"choose from {', '.join(available_names)}"
        )
    print(TABLE_HEADER, flush=True)
    for name in requested_names or available_names:
        for measurement in run_in_subprocess(name):
            print(format_table_row(measurement), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
