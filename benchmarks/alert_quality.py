"""Recounts a replay's alerts against the labels of its input, over the second half of the stream.

The recount reads only alerts.jsonl and edges.parquet, and shares no code with egowatch's report.
For an existing run:

    python -m benchmarks.alert_quality STREAM_DIRECTORY RUN_DIRECTORY [--by-detector]
"""

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks.measurement import Measurement
from benchmarks.real_streams import PAYMENT_OPTIONS, get_stream_directory
from benchmarks.subprocesses import run_egowatch

SLICE_WIDTH = "1D"
TARGETS = {
    "handbook": {"share of alerts that hit": "0.5", "hits": "700"},
    "sparkov": {
        "share of alerts that hit": "0.5",
        "hits": "150",
        "share of payers alerted": "0.95",
    },
}


def run_benchmark() -> list[Measurement]:
    measurements = []
    for name, options in PAYMENT_OPTIONS.items():
        stream_directory = get_stream_directory(name, "payments")
        with TemporaryDirectory() as directory:
            run_egowatch("replay", stream_directory, "--out", directory, *options)
            edges, alerts = read_second_half(stream_directory, Path(directory))
        measurements += [
            Measurement(f"alerts, {name}", unit, value, target=TARGETS.get(name, {}).get(unit, ""))
            for unit, value in recount_alerts(edges, alerts).items()
        ]
    return measurements


def read_edges(stream_directory: Path) -> pd.DataFrame:
    edges = pd.read_parquet(stream_directory / "edges.parquet")
    edges = edges.astype(dict.fromkeys(("event_id", "src", "dst"), str))
    return edges.assign(slice_start=pd.to_datetime(edges.ts, utc=True).dt.floor(SLICE_WIDTH))


def read_alerts(run_directory: Path) -> pd.DataFrame:
    """`event_id` is null in an alert on a node."""
    with (run_directory / "alerts.jsonl").open(encoding="utf-8") as lines:
        rows = [
            (
                alert["detector"],
                alert["entity"],
                alert["slice_start"],
                (alert["evidence"]["event"] or {}).get("event_id"),
            )
            for alert in map(json.loads, lines)
        ]
    alerts = pd.DataFrame(rows, columns=["detector", "entity", "slice_start", "event_id"])
    return alerts.assign(slice_start=pd.to_datetime(alerts.slice_start, utc=True))


def read_second_half(
    stream_directory: Path, run_directory: Path
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the edges and alerts of the slices in the second half of the time range.

    Ids get the `KIND:` prefixes of the run's alerts, which `PAYMENT_OPTIONS` gives by end.
    """
    edges, alerts = read_edges(stream_directory), read_alerts(run_directory)
    for option in PAYMENT_OPTIONS.get(stream_directory.name, ()):
        kind, _, end = option.partition("=")
        if end in ("src", "dst") and alerts.entity.str.contains(":").any():
            edges[end] = f"{kind}:" + edges[end]
    first, last = edges.slice_start.min(), edges.slice_start.max()
    start = (first + (last - first) / 2).ceil(SLICE_WIDTH)
    return edges[edges.slice_start >= start], alerts[alerts.slice_start >= start]


def recount_alerts(edges: pd.DataFrame, alerts: pd.DataFrame) -> dict[str, float]:
    """An alert hits if its event, or any event of its node in its slice, has the label 1.

    A defrauded payer is alerted if a hit on one of its frauds names it as the alert's entity.
    """
    frauds = edges[edges.label == 1].reset_index(names="fraud")
    alerts = alerts.reset_index(names="alert")
    node_alerts = alerts[alerts.event_id.isna()].drop(columns="event_id")
    pairs = pd.concat(
        [
            alerts.dropna(subset="event_id").merge(frauds, on=["event_id", "slice_start"]),
            *(
                node_alerts.merge(
                    frauds, left_on=["entity", "slice_start"], right_on=[end, "slice_start"]
                )
                for end in ("src", "dst")
            ),
        ]
    )
    caught, payer_count = pairs.drop_duplicates("fraud"), frauds.src.nunique()
    alerted_payer_count = pairs.src[pairs.src == pairs.entity].nunique()
    return {
        "alerts": len(alerts),
        "hits": pairs.alert.nunique(),
        "share of alerts that hit": pairs.alert.nunique() / max(len(alerts), 1),
        "frauds": len(frauds),
        "frauds caught": len(caught),
        "defrauded payers": payer_count,
        "payers with a fraud caught": caught.src.nunique(),
        "payers alerted": alerted_payer_count,
        "share of payers alerted": alerted_payer_count / max(payer_count, 1),
        "share of the amount caught": caught.amount.sum() / (frauds.amount.sum() or 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stream_directory", type=Path)
    parser.add_argument("run_directory", type=Path)
    parser.add_argument("--by-detector", action="store_true")
    arguments = parser.parse_args()
    edges, alerts = read_second_half(arguments.stream_directory, arguments.run_directory)
    groups = {"all": alerts} | (
        dict(iter(alerts.groupby("detector"))) if arguments.by_detector else {}
    )
    columns = {name: recount_alerts(edges, group) for name, group in groups.items()}
    print(pd.DataFrame(columns).to_string(float_format=lambda value: f"{value:,.6g}"))


if __name__ == "__main__":
    main()
