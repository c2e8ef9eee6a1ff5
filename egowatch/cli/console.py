"""The `egowatch console` command."""

from pathlib import Path
from typing import Annotated

import typer

from egowatch.cli.options import CatalogueOption, add_settings_options
from egowatch.config.oidc import OidcSettings
from egowatch.config.settings import Options, load_settings
from egowatch.errors import EgowatchError

_DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8700

TokenFileOption = Annotated[
    Path | None,
    typer.Option(
        "--token-file",
        help="File that contains the sign-in token. Default: $EGOWATCH_CONSOLE_TOKEN.",
        metavar="FILE",
    ),
]


@add_settings_options(OidcSettings)
def run_console(
    options: Options,
    directory: Annotated[
        str | None, typer.Argument(help="Equivalent to --store.", metavar="DIR")
    ] = None,
    store: Annotated[
        str | None,
        typer.Option(help="A run's output directory, or s3://bucket/prefix.", metavar="DIR"),
    ] = None,
    catalogue: CatalogueOption = None,
    host: Annotated[
        str,
        typer.Option(
            help="A non-loopback address requires a token or --oidc-issuer.", metavar="ADDRESS"
        ),
    ] = _DEFAULT_HOST,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="0 selects a free port.", metavar="N")
    ] = DEFAULT_PORT,
    token_file: TokenFileOption = None,
) -> None:
    """Serve the web console for a live store or a finished replay."""
    location = directory or store
    if not location or (directory and store):
        raise EgowatchError("pass exactly one of DIR and --store, as in: egowatch console DIR")
    serve_console(location, catalogue, host, port, token_file, load_settings(options).oidc)


def serve_console(
    location: str,
    catalogue: str | None,
    host: str,
    port: int,
    token_file: Path | None,
    oidc_settings: OidcSettings,
) -> None:
    """Open the store at `location` and serve it until SIGINT or SIGTERM."""
    from egowatch.console.server import serve_until_signal
    from egowatch.snapshots.store import Store

    with Store(location, catalogue) as store:
        serve_until_signal(
            store,
            host,
            port,
            token_file,
            oidc_settings,
            lambda url: typer.echo(f"The console is at {url}"),
        )
