"""`egowatch alerts`."""

import sys
from collections.abc import Iterable
from typing import Annotated

import typer

from egowatch.cli.options import CatalogueOption, add_settings_options
from egowatch.config.kafka import KafkaSettings
from egowatch.config.settings import Options, load_settings
from egowatch.errors import EgowatchError


@add_settings_options(KafkaSettings)
def print_alerts(
    options: Options,
    store: Annotated[
        str | None, typer.Option(help="Read this store instead of the topic.", metavar="DIR")
    ] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Wait for new alerts.")] = False,
    text: Annotated[bool, typer.Option("--text", help="Print text instead of JSON.")] = False,
    catalogue: CatalogueOption = None,
) -> None:
    """Print alerts from a store or from the alerts topic, one JSON object per line."""
    settings = load_settings(options).kafka
    if store:
        _print_from_store(store, catalogue, follow, text)
    elif settings.bootstrap:
        _print_from_topic(settings, follow, text)
    else:
        raise EgowatchError("either --store, or --bootstrap with --topic-prefix, is required")


def _print_from_store(location: str, catalogue: str | None, follow: bool, as_text: bool) -> None:
    from egowatch.snapshots.store import Store
    from egowatch.stream.alerting.reader import iterate_alert_pages

    with Store(location, catalogue) as store:
        for page in iterate_alert_pages(store, follow=follow):
            _write_alerts((alert.payload.encode() for alert in page), as_text)


def _print_from_topic(settings: KafkaSettings, follow: bool, as_text: bool) -> None:
    from egowatch.stream.kafka.admin import Admin
    from egowatch.stream.kafka.connection import Connection
    from egowatch.stream.kafka.tail import read_topic

    with Admin(Connection(settings)) as admin:
        read_topic(
            admin,
            settings.get_topic("alerts"),
            lambda records: _write_alerts(
                filter(None, (record.value for record in records)), as_text
            ),
            follow=follow,
        )


def _write_alerts(payloads: Iterable[bytes], as_text: bool) -> None:
    if as_text:
        payloads = map(_render_as_text, payloads)
    sys.stdout.buffer.write(b"".join(payload + b"\n" for payload in payloads))
    sys.stdout.buffer.flush()


def _render_as_text(payload: bytes) -> bytes:
    import msgspec

    from egowatch.stream.alerting.alert import decode_alert
    from egowatch.stream.alerting.text import render_alert

    try:
        return f"{render_alert(decode_alert(payload))}\n".encode()
    except msgspec.DecodeError as error:
        raise EgowatchError(
            f"a message on the alerts topic is not a valid alert: {error}"
        ) from error
