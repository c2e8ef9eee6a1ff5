"""`egowatch run`."""

import signal
import sys
import time
from typing import Annotated

import typer

from egowatch.cli.console import DEFAULT_PORT, TokenFileOption, serve_console
from egowatch.cli.options import CatalogueOption, StoreOption, add_settings_options
from egowatch.config.alerting import AlertSettings
from egowatch.config.detector import DetectorSettings
from egowatch.config.kafka import KafkaSettings
from egowatch.config.oidc import OidcSettings
from egowatch.config.pipeline import PipelineSettings
from egowatch.config.reading import ReadSettings
from egowatch.config.service import ServiceSettings
from egowatch.config.settings import Options, load_settings


@add_settings_options(
    KafkaSettings,
    ServiceSettings,
    ReadSettings,
    PipelineSettings,
    DetectorSettings,
    AlertSettings,
    OidcSettings,
)
def run_live_service(
    store: StoreOption,
    options: Options,
    until_caught_up: Annotated[
        bool,
        typer.Option(
            "--until-caught-up",
            help="Process the topics' current messages, close the last slice, publish and exit.",
        ),
    ] = False,
    wait_for_training: Annotated[
        bool,
        typer.Option(
            "--wait-for-training", help="Pause scoring during each training job, as replay does."
        ),
    ] = False,
    catalogue: CatalogueOption = None,
    token_file: TokenFileOption = None,
) -> None:
    """Score Kafka topics live, and publish alerts. The store may come from a replay."""
    # Until the service installs its SIGTERM handler, there is no work to drain.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    settings = load_settings(options)
    service_settings = settings.service
    if service_settings.role == "console":
        _wait_for_workers(store, catalogue)
        port = service_settings.http_port if "http_port" in options else DEFAULT_PORT
        serve_console(store, catalogue, service_settings.http_host, port, token_file, settings.oidc)
        return
    if service_settings.role == "score":
        from egowatch.stream.service.endpoint_process import run_score_role

        _wait_for_workers(store, catalogue)
        run_score_role(store, catalogue, service_settings)
        return
    from egowatch.stream.service.lifecycle import run_service

    run_service(
        store,
        catalogue,
        options,
        until_caught_up=until_caught_up,
        wait_for_training=wait_for_training,
    )


def _wait_for_workers(location: str, catalogue: str | None) -> None:
    """Block until a worker has saved the store's settings, as another role may start first."""
    from egowatch.snapshots.store import Store

    with Store(location, catalogue, create=True) as store:
        if not store.get_metadata("settings"):
            typer.echo(f"Waiting for a worker to start on {store.storage.location}", err=True)
        while not store.get_metadata("settings"):
            time.sleep(0.5)
