"""Starts the service, and shuts it down on a signal, on an error or when it has caught up."""

import asyncio
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import Any

from egowatch.config.hosts import is_loopback
from egowatch.config.settings import Options, load_settings
from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.heartbeat import HEARTBEAT_SECONDS
from egowatch.snapshots.store.repositories.settings import write_reading_options
from egowatch.stream.endpoint.access import format_missing_token_message, load_token
from egowatch.stream.gc_tuning import raise_gc_threshold
from egowatch.stream.kafka.admin import Admin
from egowatch.stream.kafka.connection import Connection
from egowatch.stream.kafka.feeds import open_feeds
from egowatch.stream.output_directory import REPLAY
from egowatch.stream.service.cluster import add_cluster_role
from egowatch.stream.service.endpoint_process import (
    EndpointConfig,
    EndpointSupervisor,
    format_address,
    open_listener,
)
from egowatch.stream.service.logs import configure_logs
from egowatch.stream.service.monitoring import MonitoringServer
from egowatch.stream.service.roles import ServiceContext, add_all_roles
from egowatch.stream.service.topology import Topology

RoleSetup = Callable[[ServiceContext], Awaitable[None]]
"""Adds the stages that a process runs to the service's topology."""

_DRAIN_TIMEOUT_SECONDS = 20  # the default termination grace period of Kubernetes is 30 s
_STOP_TIMEOUT_SECONDS = 2
_CATCH_UP_OUTAGE_TIMEOUT_SECONDS = 120
_log = logging.getLogger(__name__)


def run_service(
    location: str,
    catalogue: str | None,
    options: Options,
    *,
    until_caught_up: bool = False,
    wait_for_training: bool = False,
    roles: RoleSetup = add_all_roles,
) -> None:
    """Run until SIGTERM or SIGINT, or with `until_caught_up` until the current input is processed.

    It acquires the store's lease, configures logging and installs signal handlers.
    """
    requested_settings = load_settings(options)
    if requested_settings.pipeline.segments:
        raise EgowatchError("--segments needs the whole stream in advance: use --segment with run")
    role = requested_settings.service.role
    if role and until_caught_up:
        raise EgowatchError(f"--until-caught-up requires a single process: leave out --role {role}")
    add_roles = partial(add_cluster_role, role) if role else roles
    configure_logs(requested_settings.service.log_level)
    # Connect to Kafka first, so that invalid Kafka settings do not create a store.
    with Admin(Connection(requested_settings.kafka)) as admin:
        input_partitions = admin.list_input_partitions()
        with Store(location, catalogue, create=True) as store:
            (store.acquire_shared_lease if role else store.acquire_exclusive_lease)()
            if not (store.get_metadata(REPLAY) or {"finished": True})["finished"]:
                raise EgowatchError(
                    f"the replay into {store.storage.location} was interrupted: run it again first"
                )
            settings = store.get_settings(options)
            store.save_settings(settings)
            if role in (None, "ingest"):
                with store.commit() as commit:
                    write_reading_options(commit, settings.reading)
            feeds = open_feeds(store, settings.service, is_publisher=role in (None, "alert"))
            admin.create_topics([settings.kafka.get_topic(feed.name) for feed in feeds])
            stop_offsets = (
                admin.get_offsets(input_partitions, "committed") if until_caught_up else None
            )
            outage_timeout = _CATCH_UP_OUTAGE_TIMEOUT_SECONDS if stop_offsets else float("inf")

            async def run_in_event_loop() -> None:
                topology = Topology(store, outage_timeout)
                async with AsyncExitStack() as exit_stack:
                    service = ServiceContext(
                        store,
                        catalogue,
                        settings,
                        admin,
                        feeds,
                        topology,
                        exit_stack,
                        wait_for_training,
                        stop_offsets,
                    )
                    await _run_topology(service, add_roles)

            asyncio.run(run_in_event_loop())


async def _run_topology(service: ServiceContext, add_roles: RoleSetup) -> None:
    topology, shutdown_requested = service.topology, asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(signal_number, shutdown_requested.set)
    monitoring = await _start_http_servers(service)
    await add_roles(service)
    write_heartbeat = service.heartbeat_assignment.bind_leases(
        lambda *_: monitoring.write_heartbeat()
    )
    topology.add_stage("heartbeat", write_heartbeat, interval_seconds=HEARTBEAT_SECONDS)
    _tune_interpreter()
    service.exit_stack.enter_context(raise_gc_threshold())
    await topology.start_stages()
    _log.info(
        "started", extra={"store": service.store.storage.location, "http": monitoring.address}
    )
    exit_code = 1
    try:
        await _wait_for_any(topology, shutdown_requested.wait(), _wait_until_caught_up(service))
        _log.info("draining")
        await _wait_for_any(
            topology, topology.drain_stages(), asyncio.sleep(_DRAIN_TIMEOUT_SECONDS)
        )
        exit_code = 0
        _log.info("stopped")
    finally:
        if not await topology.stop_stages(_STOP_TIMEOUT_SECONDS):
            _schedule_forced_exit(exit_code)
        elif exit_code:
            with suppress(EgowatchError):
                write_heartbeat()


async def _start_http_servers(service: ServiceContext) -> MonitoringServer:
    settings, exit_stack, token = service.settings.service, service.exit_stack, load_token()
    listener = exit_stack.enter_context(open_listener(settings.http_host, settings.http_port))
    address, refusal = format_address(listener), ""
    if settings.role:
        refusal = "in a cluster, only the workers with --role score serve /v1/score"
    elif service.stop_offsets is not None:
        refusal = "a service with --until-caught-up does not serve /v1/score"
    elif token is None and not is_loopback(settings.http_host):
        refusal = format_missing_token_message(settings.http_host)
    else:
        public_listener, listener = listener, open_listener("127.0.0.1", 0)
        location, parent_address = service.store.storage.address, format_address(listener)
        config = EndpointConfig(
            location, service.catalogue, token, settings.log_level, parent_address
        )
        supervisor = EndpointSupervisor(public_listener, config)
        exit_stack.callback(supervisor.kill_process)
        service.topology.add_stage("endpoint", supervisor.poll_process, interval_seconds=1)
    monitoring = MonitoringServer(service.store, service.topology, address, refusal)
    exit_stack.push_async_callback(monitoring.stop_serving)
    await monitoring.start_serving(listener)
    return monitoring


async def _wait_for_any(topology: Topology, *awaitables: Awaitable[object]) -> None:
    """Wait for the first of `awaitables` to complete, or raise the error of a failed stage."""
    futures: list[asyncio.Future[Any]] = [asyncio.ensure_future(item) for item in awaitables]
    done, _ = await asyncio.wait([topology.failure, *futures], return_when=asyncio.FIRST_COMPLETED)
    for future in futures:
        future.cancel()
    for future in done:
        future.result()


async def _wait_until_caught_up(service: ServiceContext) -> None:
    """Wait for each completion check in order. Without stop offsets, this never returns."""
    if service.stop_offsets is None:
        await asyncio.Event().wait()
    for check in service.completion_checks:
        while not await service.topology.call_with_retries("finish", check):
            await asyncio.sleep(0.05)


def _tune_interpreter() -> None:
    # A stage releases the GIL in every Arrow or SQLite call. With the default switch interval it
    # would then wait 5 ms to reacquire it.
    sys.setswitchinterval(0.001)
    # Imported objects live as long as the process, so the garbage collector need not scan them.
    gc.freeze()


def _schedule_forced_exit(exit_code: int) -> None:
    """Exit despite a blocked thread, which Python would join. Commits are atomic, so it is safe."""
    timer = threading.Timer(_STOP_TIMEOUT_SECONDS, os._exit, [exit_code])
    timer.daemon = True
    timer.start()
