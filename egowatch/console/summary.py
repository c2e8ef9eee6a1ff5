"""The terminal summary of a replay's report."""

from functools import reduce
from operator import getitem
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from egowatch.console.formatting import (
    format_duration,
    format_metric,
    format_number,
    format_percent,
)

_MAX_SEGMENT_ROWS = 8


def print_summary(report: dict[str, Any], console: Console) -> None:
    counts = {name: format_number(count) for name, count in report["counts"].items()}
    filtered = f", {counts['filtered']} filtered" if report["counts"]["filtered"] else ""
    console.print(
        f"{counts['edges']} edges, {counts['nodes']} node events and {counts['labels']} labels; "
        f"{counts['rejects']} rejected{filtered}. {counts['scored']} rows scored and "
        f"{counts['alerts']} alerts in {format_duration(report['timings']['seconds'])}.",
        highlight=False,
    )
    if report["labels"]["examples"] and report["alerts"]["count"]:
        console.print(Text(_describe_alerts(report["alerts"]), "bold"))
        console.print(_build_alerts_table(report["alerts"]["groups"]))
    if report["mean"]["segments"] or report["mean"]["transactions"]["segments"]:
        console.print(_build_segments_table(report))
    if health_events := report["health"]:
        last_message = health_events[-1]["message"]
        console.print(Text(f"Health events: {len(health_events)}. The last: {last_message}"))
    for note in report["notes"]:
        console.print(Text(note, "yellow"))


def _describe_alerts(alerts: dict[str, Any]) -> str:
    counts = {name: format_number(value) for name, value in alerts.items() if name != "groups"}
    amount = alerts["amount"]
    share = f" ({format_percent(alerts['amount_caught'] / amount)} of the amount)" if amount else ""
    return (
        f"{counts['hits']} of {counts['count']} alerts hit a fraud "
        f"({format_percent(alerts['precision'])}), and {counts['unlabelled']} have no label. They "
        f"caught {counts['frauds_caught']} of {counts['frauds']} frauds{share}, of "
        f"{counts['entities_caught']} of {counts['entities']} entities."
    )


def _build_alerts_table(groups: list[dict[str, Any]]) -> Table:
    caught_titles = ("Frauds\ncaught", "Entities\ncaught")
    table = _create_table("Detector, kind", "Alerts", "Hits", "Prec.", "No\nlabel", *caught_titles)
    for group in groups:
        table.add_row(
            Text(", ".join(filter(None, (group["detector"], group["kind"])))),
            format_number(group["count"]),
            format_number(group["hits"]),
            format_metric(group["precision"]),
            *(
                format_number(group[name])
                for name in ("unlabelled", "frauds_caught", "entities_caught")
            ),
        )
    return table


def _build_segments_table(report: dict[str, Any]) -> Table:
    mean = report["mean"]
    paths: dict[str, tuple[str, ...]] = {
        "Node\nbase rate": ("base_rate",),
        "Node\nAUROC": ("auroc",),
        "Node\nAUPRC": ("auprc",),
    }
    if mean["trees"]["auprc"] not in (None, mean["auprc"]):
        paths["Trees'\nAUPRC"] = ("trees", "auprc")
    if mean["transactions"]["segments"]:
        paths = {"Event\nAUPRC": ("transactions", "auprc"), **paths}

    def format_cells(row: Any) -> list[str]:
        return [format_metric(reduce(getitem, path, row)) for path in paths.values()]

    table = _create_table("T", "Alerts", "Prec.", "Recall", *paths)
    test_segments = [segment for segment in report["segments"] if segment["segment"]]
    if len(test_segments) > _MAX_SEGMENT_ROWS:
        table.add_row("...")
    for segment in test_segments[-_MAX_SEGMENT_ROWS:]:
        alerts = segment["alerts"]
        alert_cells = map(format_metric, (alerts["precision"], alerts["recall"]))
        table.add_row(
            str(segment["segment"]),
            format_number(alerts["count"]),
            *alert_cells,
            *format_cells(segment),
        )
    table.add_row("mean", "", "", "", *format_cells(mean), style="bold")
    return table


def _create_table(*titles: str) -> Table:
    columns = (Column(title, justify="right", overflow="fold") for title in titles)
    return Table(*columns, box=box.SIMPLE_HEAD, collapse_padding=True)
