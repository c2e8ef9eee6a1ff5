"""The console's aiohttp application: its routes and its lifecycle."""

import asyncio
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from aiohttp import web

from egowatch.config.oidc import OidcSettings
from egowatch.console import alert_pages, case_forms, entity_pages, sign_in
from egowatch.console.access import OIDC_CALLBACK_PATH
from egowatch.console.authentication import Authenticator
from egowatch.console.health_page import render_health_page
from egowatch.console.middleware import (
    STATIC_ROUTE,
    add_response_headers,
    enforce_access_control,
    render_errors,
    retry_on_missing_file,
)
from egowatch.console.rendering import STATIC_DIRECTORY
from egowatch.console.request_context import APP_STATE, AppState, wrap_in_thread
from egowatch.console.store_follower import StoreFollower
from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.audit_log import get_local_actor

_MAX_FORM_BYTES = 256 << 10
_ALERT_PATH = "/alerts/{alert_id}"


def serve_until_signal(
    store: Store,
    host: str,
    port: int,
    token_file: Path | None,
    oidc_settings: OidcSettings,
    on_ready: Callable[[str], object],
) -> None:
    """Serve until SIGINT or SIGTERM. Call from the main thread. `on_ready` receives the URL."""

    async def run_until_stopped() -> None:
        stop_event = asyncio.Event()
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            with suppress(NotImplementedError):  # on Windows, Ctrl+C interrupts the wait instead
                asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        async with run_server(store, host, port, token_file, oidc_settings) as url:
            on_ready(url)
            await stop_event.wait()

    asyncio.run(run_until_stopped())


@asynccontextmanager
async def run_server(
    store: Store,
    host: str,
    port: int,
    token_file: Path | None = None,
    oidc_settings: OidcSettings | None = None,
) -> AsyncIterator[str]:
    """Serve on the running event loop until the context exits. Yields the console's URL."""
    store_follower = StoreFollower(store)
    app = _create_app(
        store_follower, Authenticator(host, token_file, oidc_settings or OidcSettings())
    )
    # The access log is disabled because URLs contain entity ids and search text.
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=3)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            cause = error.strerror or error
            raise EgowatchError(f"the console cannot listen on {host}:{port}: {cause}") from error
        bound_host, bound_port = runner.addresses[0][:2]
        url_host = f"[{bound_host}]" if ":" in bound_host else bound_host
        yield f"http://{url_host}:{bound_port}/"
    finally:
        await runner.cleanup()
        store_follower.close()


def _create_app(store_follower: StoreFollower, authenticator: Authenticator) -> web.Application:
    app = web.Application(
        middlewares=[render_errors, enforce_access_control, retry_on_missing_file],
        client_max_size=_MAX_FORM_BYTES,
    )
    default_analyst = "" if authenticator.requires_sign_in else get_local_actor().name
    app[APP_STATE] = AppState(store_follower, authenticator, default_analyst)
    app.on_response_prepare.append(add_response_headers)
    app.add_routes(
        [
            web.get("/", wrap_in_thread(alert_pages.render_queue_page)),
            web.get("/alerts.csv", alert_pages.export_csv, allow_head=False),
            web.get(_ALERT_PATH, wrap_in_thread(alert_pages.render_case_page)),
            web.post(_ALERT_PATH, wrap_in_thread(case_forms.submit_case_form)),
            web.get(
                _ALERT_PATH + "/{direction:next|previous}",
                wrap_in_thread(alert_pages.redirect_to_adjacent_alert),
            ),
            web.get(_ALERT_PATH + "/graph.json", wrap_in_thread(alert_pages.render_graph_json)),
            web.get(_ALERT_PATH + "/graph.graphml", wrap_in_thread(alert_pages.export_graphml)),
            web.get("/entity", wrap_in_thread(entity_pages.render_entity_page)),
            web.get("/entity/events", wrap_in_thread(entity_pages.render_events_panel)),
            web.get("/entity/lookup", wrap_in_thread(entity_pages.render_lookup_panel)),
            web.get("/entity/scores", wrap_in_thread(entity_pages.render_scores_panel)),
            web.get("/health", wrap_in_thread(render_health_page)),
            web.get("/sign-in", wrap_in_thread(sign_in.open_sign_in_page)),
            web.post("/sign-in", wrap_in_thread(sign_in.sign_in_with_token)),
            web.get("/sign-in/oidc", wrap_in_thread(sign_in.redirect_to_provider)),
            web.get(OIDC_CALLBACK_PATH, wrap_in_thread(sign_in.complete_oidc_sign_in)),
            web.post("/sign-out", wrap_in_thread(sign_in.sign_out)),
            web.static("/static", STATIC_DIRECTORY, name=STATIC_ROUTE),
        ]
    )
    return app
