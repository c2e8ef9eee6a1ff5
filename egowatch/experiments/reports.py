"""Writes an experiment's result tables as Markdown and CSV."""

import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from egowatch.experiments.aggregation import Estimate

TableValue = str | float | Estimate | None  # a float is a value published in a paper
TableRow = dict[str, TableValue]  # keyed by column name


@dataclass(frozen=True)
class Table:
    title: str
    rows: Sequence[TableRow]
    note: str = ""

    @property
    def column_names(self) -> list[str]:
        """The columns that have a value in at least one row, in order of first appearance."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    def to_markdown(self) -> str:
        lines = [self.column_names, ["---"] * len(self.column_names)]
        lines += [[_format_value(row.get(name)) for name in self.column_names] for row in self.rows]
        body = "\n".join(f"| {' | '.join(map(_escape_markdown, line))} |" for line in lines)
        values = [value for row in self.rows for value in row.values()]
        seed_counts = sorted({value.seed_count for value in values if isinstance(value, Estimate)})
        seed_note = f"Seeds: {' or '.join(map(str, seed_counts))}." if seed_counts else ""
        return f"## {self.title}\n\n{body}\n\n{seed_note} {self.note}".rstrip()

    def write_csv(self, path: Path) -> None:
        csv_rows = [
            {
                key: value
                for name in self.column_names
                for key, value in _to_csv_fields(name, row.get(name))
            }
            for row in self.rows
        ]
        header = dict.fromkeys(key for row in csv_rows for key in row)
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, list(header))
            writer.writeheader()
            writer.writerows(csv_rows)


@dataclass(frozen=True)
class Report:
    """A Markdown file at `path`, with a CSV file per table and a PNG file per plot next to it.

    Those files are named after `path` and their title, up to the title's first parenthesis.
    """

    path: Path
    tables: list[Table] = field(default_factory=list)
    plot_paths: dict[str, Path] = field(default_factory=dict)  # keyed by title

    def add_plot(self, title: str) -> Path:
        """Link a plot from the report, and return the path that the caller must save it to."""
        return self.plot_paths.setdefault(title, self._get_sibling_path(title, "png"))

    def write_files(self) -> str:
        """Write the Markdown and CSV files, and return the tables as Markdown."""
        for table in self.tables:
            table.write_csv(self._get_sibling_path(table.title, "csv"))
        sections = [table.to_markdown() for table in self.tables]
        images = [f"![{title}](<{path.name}>)" for title, path in self.plot_paths.items()]
        self.path.write_text("\n\n".join(sections + images) + "\n", encoding="utf-8")
        return "\n\n".join(sections)

    def _get_sibling_path(self, title: str, suffix: str) -> Path:
        slug = "-".join(re.findall(r"\w+", title.partition(" (")[0].lower()))
        return self.path.with_name(f"{self.path.stem}.{slug}.{suffix}")


def get_paper_column(column_name: str) -> str:
    """Return the name of the column with the paper's values for a measured column."""
    return f"{column_name}, paper"


def _format_value(value: TableValue) -> str:
    return "" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([|<])", r"\\\1", text)


def _to_csv_fields(column_name: str, value: TableValue) -> Iterable[tuple[str, object]]:
    """Return (header, value) pairs: two for an `Estimate`, and one for any other value."""
    header = _escape_formula(column_name)
    if isinstance(value, Estimate):
        deviation = None if value.standard_deviation is None else round(value.standard_deviation, 6)
        return (header, round(value.mean, 6)), (f"{header} deviation", deviation)
    return ((header, _escape_formula(value) if isinstance(value, str) else value),)


def _escape_formula(text: str) -> str:
    """Stop a spreadsheet from evaluating `text`, which may come from a data set's file name."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
