"""Pixel layout of a chart's lines, bars and ticks. templates/chart_macros.html renders the SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from egowatch.console.formatting import format_number

SeriesData = tuple[str, str, Sequence[float | None]]
"""A series' name, its CSS classes, and its value at each label, which is None where missing."""

_LEFT_MARGIN, _RIGHT_MARGIN, _TOP_MARGIN, _BOTTOM_MARGIN = 44, 10, 10, 24
_MAX_MARKER_COUNT = 100
_CHARACTER_WIDTH = 6.5
_SI_PREFIXES = ((1e9, "G"), (1e6, "M"), (1e3, "k"))


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    index: int
    tooltip: str


@dataclass(frozen=True)
class Series:
    name: str
    style: str
    points: list[Point]

    @property
    def contiguous_runs(self) -> list[list[Point]]:
        """The points, split wherever a value is missing."""
        groups = groupby(enumerate(self.points), lambda pair: pair[1].index - pair[0])
        return [[point for _, point in group] for _, group in groups]


@dataclass(frozen=True)
class Chart:
    width: int
    height: int
    left: float
    right: float
    baseline_y: float
    bar_width: float
    show_markers: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]


def build_chart(
    labels: Sequence[str],
    series_data: Sequence[SeriesData],
    *,
    x_values: Sequence[float] | None = None,
    y_max: float | None = None,
    size: tuple[int, int] = (360, 180),
    show_markers: bool = True,
) -> Chart:
    """Lay out `series_data` over `labels`, which are evenly spaced unless `x_values` is passed.

    The y axis covers 0, `y_max` and every value. A series without values is omitted.
    """
    width, height = size
    all_values = [value for _, _, values in series_data for value in values if value is not None]
    ticks = _compute_y_ticks(min([0, *all_values]), max([y_max or 0, *all_values]))
    x_pixels = _compute_x_pixels(
        range(len(labels)) if x_values is None else x_values, _LEFT_MARGIN, width - _RIGHT_MARGIN
    )

    def compute_y_pixel(value: float) -> float:
        fraction = (value - ticks[0]) / (ticks[-1] - ticks[0])
        plot_height = height - _BOTTOM_MARGIN - _TOP_MARGIN
        return round(height - _BOTTOM_MARGIN - fraction * plot_height, 1)

    def build_points(name: str, values: Sequence[float | None]) -> list[Point]:
        return [
            Point(
                x_pixels[index],
                compute_y_pixel(value),
                index,
                f"{labels[index]}\n{name}: {format_number(value)}",
            )
            for index, value in enumerate(values)
            if value is not None
        ]

    all_series = [
        Series(name, style, build_points(name, values)) for name, style, values in series_data
    ]
    plot_width = width - _LEFT_MARGIN - _RIGHT_MARGIN
    return Chart(
        width,
        height,
        left=_LEFT_MARGIN,
        right=width - _RIGHT_MARGIN,
        baseline_y=compute_y_pixel(0),
        bar_width=round(min(36, 0.75 * plot_width / max(1, len(labels))), 1),
        show_markers=show_markers and len(labels) <= _MAX_MARKER_COUNT,
        x_ticks=_select_x_ticks(x_pixels, labels, width),
        y_ticks=[(compute_y_pixel(tick), _format_tick(tick)) for tick in ticks],
        series=[series for series in all_series if series.points],
    )


def _compute_x_pixels(x_values: Sequence[float], left: float, right: float) -> list[float]:
    """Scale ascending `x_values` to left..right, with a margin of half a step at both ends."""
    if len(x_values) < 2 or x_values[0] == x_values[-1]:
        return [(left + right) / 2] * len(x_values)
    margin = (right - left) / len(x_values) / 2
    scale = (right - left - 2 * margin) / (x_values[-1] - x_values[0])
    return [round(left + margin + (value - x_values[0]) * scale, 1) for value in x_values]


def _compute_y_ticks(minimum: float, maximum: float) -> list[float]:
    """Return ticks that cover minimum..maximum, at 1, 2, 2.5 or 5 times a power of ten apart."""
    min_step = ((maximum - minimum) or 1) / 4
    magnitude = 10 ** math.floor(math.log10(min_step))
    steps = (multiplier * magnitude for multiplier in (1, 2, 2.5, 5, 10))
    step = next(candidate for candidate in steps if candidate >= min_step)
    first_index = math.floor(minimum / step)
    last_index = max(first_index + 1, math.ceil(maximum / step - 1e-9))
    return [index * step for index in range(first_index, last_index + 1)]


def _format_tick(value: float) -> str:
    scale, prefix = next(
        ((scale, prefix) for scale, prefix in _SI_PREFIXES if abs(value) >= scale), (1, "")
    )
    return f"{value / scale:.3g}{prefix}"


def _select_x_ticks(
    x_pixels: Sequence[float], labels: Sequence[str], width: int
) -> list[tuple[float, str]]:
    """Select, from left to right, the labels that fit in `width` without overlapping."""
    ticks, min_label_start = [], 0.0
    for x, label in zip(x_pixels, labels, strict=True):
        half_width = len(label) * _CHARACTER_WIDTH / 2
        if x - half_width >= min_label_start and x + half_width <= width:
            ticks.append((x, label))
            min_label_start = x + half_width + 20
    return ticks
