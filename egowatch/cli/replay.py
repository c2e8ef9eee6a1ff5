"""`egowatch replay` and `egowatch demo`."""

import shlex
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Annotated, Any

import typer

from egowatch.cli.options import SourceArgument, add_settings_options
from egowatch.config.alerting import AlertSettings
from egowatch.config.detector import DetectorSettings
from egowatch.config.detector_names import GRAPH_DETECTOR, TABULAR_DETECTOR
from egowatch.config.pipeline import PipelineSettings
from egowatch.config.reading import ReadSettings
from egowatch.config.settings import Options

OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace an existing run.")]


@add_settings_options(ReadSettings, PipelineSettings, DetectorSettings, AlertSettings)
def replay_history(
    source: SourceArgument,
    out: Annotated[Path, typer.Option(help="The directory for the run.", metavar="RUN")],
    options: Options,
    model: Annotated[
        str | None, typer.Option(help="Start from this run's last models.", metavar="RUN")
    ] = None,
    train: Annotated[bool, typer.Option(help="Retrain at the end of each segment.")] = True,
    overwrite: OverwriteOption = False,
) -> None:
    """Run the pipeline on historical events, with no broker. An interrupted replay resumes."""
    from egowatch import api

    report = api.replay(source, out, model=model, train=train, overwrite=overwrite, **options)
    _print_summary(report)
    _print_next_steps(out)


@add_settings_options(PipelineSettings, DetectorSettings, AlertSettings)
def run_demo(
    options: Options,
    out: Annotated[
        Path | None,
        typer.Option(help="The directory for the run. Default: a new one.", metavar="RUN"),
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Replay a generated payments stream with planted fraud."""
    from egowatch import api
    from egowatch.stream.synthetic import write_payments

    out = out.expanduser() if out else Path(mkdtemp(prefix="egowatch-demo-"))
    with TemporaryDirectory() as temporary_directory:
        source = Path(temporary_directory, "generated payments")
        write_payments(source, transactions=True)
        options.setdefault("alert_budget", "10/1d")
        report = api.replay(source, out, overwrite=overwrite, entity="device=device", **options)
    _print_summary(report)
    _print_sample_alerts(out)
    _print_next_steps(out)


def _print_summary(report: dict[str, Any]) -> None:
    from rich.console import Console

    from egowatch.console.summary import print_summary

    print_summary(report, Console(highlight=False))


def _print_sample_alerts(run: Path) -> None:
    from egowatch.stream.alerting.alert import decode_alert
    from egowatch.stream.alerting.text import render_alert
    from egowatch.stream.output_directory import ALERTS_FILE

    alerts = [decode_alert(line) for line in (run / ALERTS_FILE).read_bytes().splitlines()]
    for detector, count in ((TABULAR_DETECTOR, 2), (GRAPH_DETECTOR, 1)):
        detector_alerts = [alert for alert in alerts if alert.detector == detector]
        recent = detector_alerts[-len(detector_alerts) // 5 :]
        # Those that are compared with an entity's own history come first.
        recent.sort(key=lambda alert: (alert.reasons[0].usual_for is None, -alert.score))
        for alert in recent[:count]:
            typer.echo(f"\n{render_alert(alert)}")


def _print_next_steps(run: Path) -> None:
    typer.echo(f"\nReport: {run / 'report.html'}\nAlerts: egowatch console {shlex.quote(str(run))}")
