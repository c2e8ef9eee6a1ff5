"""Reports the service's state: HTTP health, status and metrics endpoints, and the heartbeat."""

import asyncio
import socket
import time

import msgspec
from aiohttp import web
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    ProcessCollector,
    generate_latest,
)

from egowatch.errors import UnavailableError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.heartbeat import HEARTBEAT
from egowatch.stream.endpoint.replies import ErrorReply
from egowatch.stream.endpoint.server import build_response
from egowatch.stream.monitoring.status import get_store_status
from egowatch.stream.service.metrics import StoreCollector
from egowatch.stream.service.topology import Topology


class MonitoringServer:
    def __init__(self, store: Store, topology: Topology, address: str, refusal: str) -> None:
        """`address` is the public one. `refusal` says why this server does not score events."""
        self.address = address
        self._refusal = refusal
        self._store = store
        self._topology = topology
        self._metrics_registry = CollectorRegistry()
        self._metrics_registry.register(StoreCollector(store))
        ProcessCollector(registry=self._metrics_registry)
        app = web.Application()
        app.router.add_get("/healthz", self._handle_health)
        app.router.add_get("/readyz", self._handle_readiness)
        app.router.add_get("/status", self._handle_status)
        app.router.add_get("/metrics", self._handle_metrics)
        app.router.add_route("*", "/v1/{path}", self._refuse_scoring)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)

    async def start_serving(self, listener: socket.socket) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, listener).start()

    async def stop_serving(self) -> None:
        await self._runner.cleanup()

    def write_heartbeat(self) -> None:
        """Renew the heartbeat that `egowatch status` reads, or clear it during shutdown."""
        heartbeat = {"at": time.time(), "address": self.address, "outages": self._list_outages()}
        with self._store.commit() as commit:
            commit.set_metadata(HEARTBEAT, None if self._topology.is_draining else heartbeat)

    def _list_outages(self) -> list[str]:
        return sorted(set(self._topology.outages.copy().values()))

    async def _refuse_scoring(self, _: web.Request) -> web.Response:
        return build_response(ErrorReply(self._refusal), 403)

    async def _handle_health(self, _: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _handle_readiness(self, _: web.Request) -> web.Response:
        faults = ["stopping"] if self._topology.is_draining else self._list_outages()
        return web.Response(
            text="\n".join(faults or ["ready"]) + "\n", status=503 if faults else 200
        )

    async def _handle_status(self, _: web.Request) -> web.Response:
        try:
            body = msgspec.json.encode(await asyncio.to_thread(get_store_status, self._store))
        except UnavailableError as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from error
        return web.Response(body=body, content_type="application/json")

    async def _handle_metrics(self, _: web.Request) -> web.Response:
        try:
            body = await asyncio.to_thread(generate_latest, self._metrics_registry)
        except UnavailableError as error:
            raise web.HTTPServiceUnavailable(text=str(error)) from error
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
