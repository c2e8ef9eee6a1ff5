"""`egowatch inspect`: profiles a source and suggests settings for it."""

import json
import shlex
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from egowatch.cli.options import SourceArgument, add_settings_options
from egowatch.config.reading import ReadSettings
from egowatch.config.settings import Options, dump_options, get_option_flag, load_settings
from egowatch.errors import EgowatchError

if TYPE_CHECKING:
    from egowatch.stream.ingest.decoding.inventory import FieldInventory
    from egowatch.stream.ingest.sources.profile import FieldProfile, SourceProfile
    from egowatch.stream.monitoring.fields import FieldStatus

_MAX_LISTED_REASONS = 10


@add_settings_options(ReadSettings)
def inspect_source(
    source: SourceArgument,
    options: Options,
    write_config: Annotated[
        Path | None, typer.Option(help="Save the settings, for --config.", metavar="FILE.toml")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the --write-config file if it exists.")
    ] = False,
) -> None:
    """Show how a file would be read, and suggest a mapping, a slice and a budget."""
    from egowatch.stream.ingest.sources import open_source
    from egowatch.stream.ingest.sources.profile import SourceProfile
    from egowatch.stream.ingest.sources.suggestions import suggest_read_settings
    from egowatch.stream.monitoring.fields import list_field_statuses
    from egowatch.stream.training.field_screening import screen_sample

    if write_config and write_config.exists() and not overwrite:
        raise EgowatchError(f"{write_config} exists: pass --overwrite to replace it")
    read_settings = load_settings(options).reading
    event_source, unitless_time_field = open_source(source, read_settings), None
    # Only the published data sets imply settings, and their formats need no mapping.
    if not event_source.default_options:
        read_settings, unitless_time_field = suggest_read_settings(
            Path(source).expanduser(), read_settings
        )
        event_source = open_source(source, read_settings)
    default_options = dump_options(ReadSettings())
    read_options = {
        name: value
        for name, value in dump_options(read_settings).items()
        if value != default_options[name]
    }
    _print_escaped(f"Reading {source} {_format_arguments(read_options)}".rstrip() + "\n")

    profile = SourceProfile(event_source.read_batches())
    if not len(profile.sampled_times):
        raise EgowatchError(f"{source} contains no edge or node events")
    suggested_options = (
        {"slice": str(profile.suggest_slice_width())}
        | event_source.default_options
        | options
        | read_options
    )
    settings = load_settings(suggested_options)
    budget = profile.suggest_budget(settings.pipeline.slice)
    suggested_options.setdefault("alert_budget", str(budget))
    causes = screen_sample(profile.get_first_events(), settings)
    statuses = list_field_statuses(event_source.inventory, causes, {})
    field_lines = _format_fields(statuses, event_source.inventory, profile)
    for line in (*_format_totals(profile), *field_lines, *_format_rejects(profile)):
        _print_escaped(line)

    if unitless_time_field:
        # The suggested slice and budget would depend on the unit.
        suggested_options = options | read_options
        _print_escaped(
            f"\nWhat is the unit of {unitless_time_field!r}? The times above take it as seconds."
            " Pass --time-unit d, h, m or s, and inspect will also suggest a slice and a budget."
        )
    arguments = _format_arguments(suggested_options)
    if write_config:
        _write_config(write_config, suggested_options)
        _print_escaped(f"\nSaved in {write_config}: {arguments}")
        arguments = f"--config {shlex.quote(str(write_config))}"
    if unitless_time_field:
        arguments += " --time-unit UNIT"
    _print_escaped(
        f"\nCheck the mapping, then:\n  egowatch replay {shlex.quote(source)} --out run {arguments}"
    )


def _write_config(path: Path, options: Options) -> None:
    # JSON strings, numbers and lists are also valid TOML.
    lines = (
        f"{name} = {json.dumps(value, ensure_ascii=False)}\n" for name, value in options.items()
    )
    path.write_text("".join(lines), encoding="utf-8")


def _format_totals(profile: "SourceProfile") -> Iterator[str]:
    labels = profile.label_counts
    class_counts = f"{labels[1]:,} anomalous, {labels[0]:,} normal, {labels[None]:,} withdrawn"
    first_time, last_time = (
        datetime.fromtimestamp(0, UTC) + timedelta(microseconds=int(time))
        for time in profile.sampled_times[[0, -1]]
    )
    yield f"edges    {profile.row_counts['edges']:,}"
    yield f"nodes    {profile.row_counts['nodes']:,}"
    yield f"labels   {labels.total():,} ({class_counts})" if labels else "labels   none"
    yield f"rejects  {profile.reject_counts.total():,}"
    if profile.filtered_count:
        yield f"filtered {profile.filtered_count:,}"
    yield f"time     {first_time:%Y-%m-%d %H:%M:%S} to {last_time:%Y-%m-%d %H:%M:%S} UTC"


def _format_fields(
    statuses: list["FieldStatus"], inventory: "FieldInventory", profile: "SourceProfile"
) -> Iterator[str]:
    from egowatch.snapshots.events import EXTRA_PREFIXES

    rows = [("table", "field", "read as", "filled", "values")]
    for status in statuses:
        record = inventory.fields[status.table].get(status.field)
        name = record.stored_name if record else status.field
        keys = ((status.table, prefix + name) for prefix in EXTRA_PREFIXES)
        field = next(filter(None, map(profile.field_profiles.get, keys)), None)
        if status.use == "dropped":
            cells = ("dropped", "", status.detail)
        elif field is None:
            cells = (f"{status.use} {status.detail}", "", "")
        else:
            non_null_fraction = field.non_null_count / profile.row_counts[status.table]
            cells = (status.detail or status.use, f"{non_null_fraction:.0%}", _format_values(field))
        rows.append((status.table, status.field, *cells))
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    yield ""
    yield from ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    if not any(status.use == "feature" for status in statuses):
        yield "\nfeatures none: models can learn only from the graph's structure and timing"


def _format_values(field: "FieldProfile") -> str:
    from egowatch.stream.ingest.sources.profile import MAX_DISTINCT_VALUES

    values = list(field.distinct_values)
    if not values:
        return f"{field.min_value:.10g} to {field.max_value:.10g}"
    value_count = (
        f"over {MAX_DISTINCT_VALUES}" if len(values) > MAX_DISTINCT_VALUES else len(values)
    )
    examples = ", ".join(repr(value[:20]) for value in values[:3])
    return f"{value_count} distinct, such as {examples}"


def _format_rejects(profile: "SourceProfile") -> Iterator[str]:
    for reason, reject_count in profile.reject_counts.most_common(_MAX_LISTED_REASONS):
        origin = profile.first_reject_origins[reason]
        yield f"\n{reject_count:,} rejected, first at {origin}:\n  {reason}"


def _format_arguments(options: Options) -> str:
    from egowatch.expressions.quoting import quote_argument

    def format_argument(name: str, value: object) -> str:
        if isinstance(value, bool):
            return get_option_flag(name if value else f"no_{name}")
        return f"{get_option_flag(name)} {quote_argument(str(value))}"

    return " ".join(
        format_argument(name, value)
        for name, values in options.items()
        for value in (values if isinstance(values, list | tuple) else [values])
    )


def _print_escaped(text: str) -> None:
    """Print `text` with control characters escaped, since it may quote an input file."""
    from egowatch.stream.alerting.text import escape_unprintable

    typer.echo("\n".join(map(escape_unprintable, text.split("\n"))))
