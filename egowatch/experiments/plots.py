"""Plotting functions shared by the experiments. None uses pyplot's global state."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

from egowatch.experiments.aggregation import Estimate
from egowatch.experiments.reports import Table, TableValue, get_paper_column

# The Okabe-Ito palette, which colour-blind readers can distinguish.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_MARKERS = "osD^vPX*"
_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLOURS),
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "text.parse_math": False,
}


@contextmanager
def create_panels(
    path: Path,
    title: str,
    shape: tuple[int, int],
    panel_inches: tuple[float, float],
    **subplot_options: Any,
) -> Iterator[Any]:
    """Yield an array of axes with `shape`, then add one legend and save the figure to `path`."""
    with matplotlib.rc_context(_STYLE):
        figure_inches = max(panel_inches[0] * shape[1], 6.5), panel_inches[1] * shape[0] + 0.9
        figure = Figure(figure_inches, layout="constrained")
        figure.suptitle(title, wrap=True)
        yield figure.subplots(*shape, squeeze=False, **subplot_options)
        handles = {
            label: handle
            for axes in figure.axes
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        if handles:
            column_count = min(len(handles), 4)
            figure.legend(
                handles.values(), list(handles), loc="outside lower center", ncols=column_count
            )
        figure.savefig(path, dpi=130)


def plot_table(
    path: Path,
    table: Table,
    series_by_panel: Mapping[str, Mapping[str, str]],
    x_label_template: str = "{}",
) -> None:
    """Plot each row of `table` as points, with error bars of one standard deviation.

    `series_by_panel` maps a panel's title to its series, as {column name: legend label}.
    """
    text_columns = [name for name in table.column_names if isinstance(table.rows[0].get(name), str)]
    row_labels = [
        ", ".join(str(row[name]) for name in text_columns if row.get(name)) for row in table.rows
    ]
    panels = {
        title: {name: label for name, label in series.items() if name in table.column_names}
        for title, series in series_by_panel.items()
    }
    row_count, series_count = len(row_labels), max(map(len, panels.values()))
    panel_inches = 3.4 + 2.2 / len(panels), 0.5 + row_count * (0.2 + 0.05 * series_count)
    with create_panels(path, table.title, (1, len(panels)), panel_inches, sharey=True) as axes_grid:
        for axes, (title, series) in zip(axes_grid[0], panels.items(), strict=True):
            for index, (name, label) in enumerate(series.items()):
                values = [row.get(name) for row in table.rows]
                y_positions = np.arange(row_count) + 0.7 * ((index + 0.5) / series_count - 0.5)
                _plot_series(axes, values, y_positions, index, label if series_count > 1 else "")
            for row_index in range(0, row_count, 2):
                axes.axhspan(row_index - 0.5, row_index + 0.5, color="0.95", zorder=0)
            axes.set(xlabel=x_label_template.format(title), ylim=(row_count - 0.5, -0.5))
            axes.set_yticks(range(row_count), row_labels)
            axes.grid(axis="x")


def build_paper_comparison(column_names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Return `plot_table` panels that each show a measured column and the paper's column for it."""
    return {name: {name: "ours", get_paper_column(name): "paper"} for name in column_names}


def get_means_and_deviations(values: Sequence[TableValue]) -> Any:
    """Return a row of means, NaN where a value is None, and a row of standard deviations."""
    pairs = [
        (value.mean, value.standard_deviation or 0) if isinstance(value, Estimate) else (value, 0)
        for value in values
    ]
    return np.array(pairs, float).T


def _plot_series(
    axes: Axes, values: Sequence[TableValue], y_positions: Any, series_index: int, label: str
) -> None:
    means, deviations = get_means_and_deviations(values)
    is_published = not any(isinstance(value, Estimate) for value in values)
    axes.errorbar(
        means,
        y_positions,
        xerr=None if is_published else deviations,
        fmt=_MARKERS[series_index % len(_MARKERS)],
        color="0.3" if is_published else COLOURS[series_index % len(COLOURS)],
        markerfacecolor="white" if is_published else None,
        markersize=4.5,
        linewidth=1,
        label=label,
    )
