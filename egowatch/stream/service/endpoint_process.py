"""Runs `POST /v1/score` in a process of its own, where no stage competes with it for the GIL.

A single-process service gives its listening socket to a child, which forwards health checks and
metrics to the parent. In a cluster, the endpoint is the role `score`.
"""

import asyncio
import logging
import os
import signal
import socket
import sys
from multiprocessing.process import BaseProcess
from typing import NamedTuple

from aiohttp import ClientError, ClientSession, web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from egowatch.config.hosts import is_loopback
from egowatch.config.service import ServiceSettings
from egowatch.errors import EgowatchError
from egowatch.stream.endpoint.access import format_missing_token_message, load_token
from egowatch.stream.endpoint.server import ScoreServer
from egowatch.stream.service.child_processes import PROCESS_CONTEXT, set_up_child_process
from egowatch.stream.service.logs import configure_logs

_MONITORING_PATHS = ("/healthz", "/readyz", "/status", "/metrics")
_BACKLOG = 1024
# A request releases the GIL in each kernel, and would wait this long for the following thread.
_SWITCH_INTERVAL_SECONDS = 0.0002
_log = logging.getLogger(__name__)


class EndpointConfig(NamedTuple):
    location: str
    catalogue: str | None
    token: str | None
    log_level: str
    parent_address: str | None = None
    """Where the parent serves health checks and metrics."""


def open_listener(host: str, port: int) -> socket.socket:
    try:
        addresses = socket.getaddrinfo(
            host or None, port, 0, socket.SOCK_STREAM, 0, socket.AI_PASSIVE
        )
        # Of a name with both kinds of address, such as localhost, use the IPv4 one.
        family, *_, address = min(addresses, key=lambda entry: entry[0])
        return socket.create_server(address, family=family, backlog=_BACKLOG)
    except OSError as error:
        raise EgowatchError(
            f"cannot listen on --http-host {host} and --http-port {port}: {error}"
        ) from error


def format_address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class EndpointSupervisor:
    """The parent keeps the socket open, so connections wait while the child restarts."""

    def __init__(self, listener: socket.socket, config: EndpointConfig) -> None:
        self._arguments = listener, config
        self._process = self._start_process()
        self._logged_pid: int | None = None

    def poll_process(self) -> None:
        """Restart the child if it has exited."""
        if not self._process.is_alive():
            _log.error("endpoint died", extra={"exit_code": self._process.exitcode})
            self._process = self._start_process()
        if self._logged_pid != self._process.pid:
            self._logged_pid = self._process.pid
            _log.info("endpoint started", extra={"endpoint_pid": self._logged_pid})

    def kill_process(self) -> None:
        self._process.kill()
        self._process.join()

    def _start_process(self) -> BaseProcess:
        process = PROCESS_CONTEXT.Process(
            target=_run_child_process, args=self._arguments, daemon=True
        )
        process.start()
        return process


def run_score_role(location: str, catalogue: str | None, settings: ServiceSettings) -> None:
    """Serve until SIGTERM or SIGINT. It needs neither Kafka nor a lease."""
    token = load_token()
    if token is None and not is_loopback(settings.http_host):
        raise EgowatchError(format_missing_token_message(settings.http_host))
    configure_logs(settings.log_level)
    with open_listener(settings.http_host, settings.http_port) as listener:
        _log.info("started", extra={"http": format_address(listener)})
        config = EndpointConfig(location, catalogue, token, settings.log_level)
        asyncio.run(_serve_requests(listener, config))


def _run_child_process(listener: socket.socket, config: EndpointConfig) -> None:
    set_up_child_process(config.log_level)
    # A service manager sends SIGTERM to every process. The child serves until its parent is done.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    asyncio.run(_serve_requests(listener, config))


async def _serve_requests(listener: socket.socket, config: EndpointConfig) -> None:
    sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
    # The threads of a matrix product would cost more than they save on one row.
    os.environ["OMP_NUM_THREADS"] = "1"
    server = ScoreServer(config.location, config.catalogue, config.token)
    stop_event = asyncio.Event()
    async with ClientSession(config.parent_address) as session:
        if config.parent_address:
            _add_forwarding_routes(server, session)
        else:
            _add_monitoring_routes(server)
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(signal_number, stop_event.set)
        if config.token or not config.parent_address:
            server.start_loading()
        runner = web.AppRunner(server.app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        await stop_event.wait()
        await runner.cleanup()


def _add_forwarding_routes(server: ScoreServer, session: ClientSession) -> None:
    async def forward_request(request: web.Request) -> web.Response:
        try:
            async with session.get(request.path) as response:
                body = await response.read()
        except (ClientError, TimeoutError) as error:
            raise web.HTTPServiceUnavailable(text="the service does not respond") from error
        if request.path == "/metrics" and response.ok:
            body += generate_latest(server.metrics_registry)
        headers = {"Content-Type": response.headers["Content-Type"]}
        return web.Response(body=body, status=response.status, headers=headers)

    for path in _MONITORING_PATHS:
        server.app.router.add_get(path, forward_request)


def _add_monitoring_routes(server: ScoreServer) -> None:
    async def handle_health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def handle_metrics(_: web.Request) -> web.Response:
        body = generate_latest(server.metrics_registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    server.app.router.add_get("/healthz", handle_health)
    server.app.router.add_get("/readyz", server.handle_readiness)
    server.app.router.add_get("/metrics", handle_metrics)
