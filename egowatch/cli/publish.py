"""`egowatch publish`: sends a source's events to Kafka."""

from typing import Annotated, Literal

import typer

from egowatch.cli.options import SourceArgument, add_settings_options
from egowatch.config.kafka import KafkaSettings
from egowatch.config.reading import ReadSettings
from egowatch.config.settings import Options, load_settings
from egowatch.errors import EgowatchError


@add_settings_options(KafkaSettings, ReadSettings)
def publish_source(
    source: SourceArgument,
    options: Options,
    speed: Annotated[
        float | None,
        typer.Option(help="Seconds of event time per second. Default: no limit.", metavar="NUMBER"),
    ] = None,
    partitions: Annotated[
        int, typer.Option(min=1, help="The partition count of new topics.", metavar="N")
    ] = 1,
    message_format: Annotated[
        Literal["json", "arrow"],
        typer.Option("--format", help="One JSON event per message, or Arrow IPC batches."),
    ] = "json",
) -> None:
    """Publish historical events to Kafka topics, in time order."""
    from egowatch.console.progress import show_progress_bars
    from egowatch.stream.ingest.decoding.derivation import format_applied_steps
    from egowatch.stream.ingest.sources import open_source
    from egowatch.stream.kafka import publisher
    from egowatch.stream.kafka.admin import Admin
    from egowatch.stream.kafka.connection import Connection

    if speed is not None and not speed > 0:
        raise EgowatchError(f"--speed must be greater than 0; got {speed:g}")
    settings = load_settings(options)
    event_source = open_source(source, settings.reading)
    with Admin(Connection(settings.kafka)) as admin, show_progress_bars(True) as report_progress:
        result = publisher.publish_events(
            event_source.read_batches(),
            admin,
            partition_count=partitions,
            message_format=message_format,
            speed=speed,
            applied_steps=format_applied_steps(settings.reading),
            on_progress=lambda completed, total: report_progress("publishing", completed, total),
        )
    for topic, event_count in sorted(result.row_counts.items()):
        typer.echo(f"{topic}: {event_count:,} events")
    if result.filtered_count:
        typer.echo(f"{result.filtered_count:,} filtered by --where", err=True)
    for reason, reject_count in result.reject_counts.most_common():
        typer.echo(f"{reject_count:,} left out: {reason}", err=True)
    if slice_width := event_source.default_options.get("slice"):
        typer.echo(f"Run the service on this source with --slice {slice_width}.", err=True)
