"""`egowatch status`."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from egowatch.cli.options import CatalogueOption, StoreOption

if TYPE_CHECKING:
    from egowatch.stream.monitoring.status import PartitionStatus, Status


def print_status(
    store: StoreOption,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    catalogue: CatalogueOption = None,
) -> None:
    """Show a store's lag, watermark, counts, models and health."""
    import msgspec

    from egowatch.snapshots.store import Store
    from egowatch.stream.monitoring.status import get_store_status

    with Store(store, catalogue) as opened_store:
        store_status = get_store_status(opened_store)
    if as_json:
        typer.echo(msgspec.json.encode(store_status))
    else:
        lines = _format_lines(store_status)
        typer.echo("\n".join(f"{heading:<11}{text}" for heading, text in lines))


def _format_lines(status: "Status") -> Iterator[tuple[str, str]]:
    """Yield the heading and the text of each output line."""
    from egowatch.stream.alerting.text import escape_unprintable
    from egowatch.stream.monitoring.fields import summarise_field_statuses

    yield "service", f"running, at {status.address}" if status.running else "not running"
    for fault in status.health or ["no faults"]:
        yield "health", fault
    yield "lag", f"{status.lag:,} offsets" + ("" if status.running else ", when it last ran")
    for partition in status.partitions:
        yield "", _format_partition(partition)
    yield "watermark", _format_time(status.watermark)
    closed_until = status.closed_until
    yield "closed", f"until {_format_time(closed_until)}" if closed_until else "no slice"
    backlog = {"events in open slices": status.waiting, "spans to score": status.unscored_spans}
    backlog |= {f"{name} to publish": count for name, count in status.unpublished.items()}
    yield "waiting", _format_counts(backlog)
    yield "counts", _format_counts(status.counts)
    for model in status.models:
        age = timedelta(seconds=round(model.age_seconds))
        yield "model", f"{model.detector}: version {model.version} ({model.method}), {age} old"
    for job in status.fits:
        note = job.note and f"; {job.note}"
        yield "fit", f"before {_format_time(job.before)}: {job.state}{note}"
    for event in status.drift:
        yield "drift", event
    for line in summarise_field_statuses(status.fields):
        yield "fields", escape_unprintable(line)


def _format_partition(partition: "PartitionStatus") -> str:
    name = f"{partition.topic}[{partition.partition}]"
    time_suffix = f", at {_format_time(partition.event_time)}" if partition.event_time else ""
    idle_suffix = ", idle" if partition.idle else ""
    progress = f"offset {partition.next_offset:,}, lag {partition.lag:,}"
    return f"{name}: {progress}{time_suffix}{idle_suffix}"


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items())


def _format_time(timestamp: datetime | None) -> str:
    return f"{timestamp:%Y-%m-%d %H:%M:%S} UTC" if timestamp else "none yet"
