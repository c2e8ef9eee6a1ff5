"""Runs stages as Faust agents over bounded in-memory channels.

Faust manages no offsets and does not connect to Kafka. A stage is synchronous code, so it runs on a
named single-threaded executor. Stages that share state use the same executor.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import faust

from egowatch.errors import FencedError, MissingFileError, UnavailableError
from egowatch.snapshots.store import Store

Result = TypeVar("Result")
Item = TypeVar("Item")

_DEFAULT_INTERVAL_SECONDS = 0.25
_INITIAL_BACKOFF_SECONDS = 0.02
_MAX_BACKOFF_SECONDS = 2.0
# A retry succeeds at once if compaction replaced the file. A lost file stays missing.
_MISSING_FILE_TIMEOUT_SECONDS = 10
_OUTAGE_LOG_INTERVAL_SECONDS = 30
_log = logging.getLogger(__name__)


class Topology:
    """Add stages, channels and tasks, then call `start_stages`.

    The future `failure` receives the first unexpected error. An outage that lasts longer than
    `outage_timeout` seconds is such an error. By default outages are retried indefinitely.
    """

    def __init__(self, store: Store, outage_timeout: float = float("inf")) -> None:
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.outages: dict[str, str] = {}
        """The error message of each stage that is currently retrying an outage."""
        self.is_draining = False
        self._store = store
        self._outage_timeout = outage_timeout
        self._app = faust.App("egowatch", web_enabled=False, store="memory://")
        self._executors: dict[str, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self._wakeup_channels: dict[str, Any] = {}
        self._pending_wakeups: set[str] = set()
        self._unfinished_item_count = 0
        self._agents: list[Any] = []
        self._task_functions: list[Callable[[], Awaitable[None]]] = []
        self._tasks: list[asyncio.Task[None]] = []

    def add_stage(
        self,
        name: str,
        step: Callable[[], object],
        *,
        executor: str | None = None,
        downstream: Sequence[str] = (),
        interval_seconds: float = _DEFAULT_INTERVAL_SECONDS,
        run_while_draining: bool = True,
    ) -> None:
        """On each wake-up, call `step` until it returns a false value, which means no work.

        Each step that did work wakes the `downstream` stages. A timer also wakes this stage every
        `interval_seconds`, to detect commits by other processes. During shutdown, `step` is called
        only if `run_while_draining` is set.
        """

        async def run_steps(_: object) -> None:
            self._pending_wakeups.discard(name)
            while (run_while_draining or not self.is_draining) and bool(
                await self.call_with_retries(name, step, executor)
            ):
                await self.wake_stages(*downstream)

        async def wake_periodically() -> None:
            while not self.is_draining:
                await self.wake_stages(name)
                await asyncio.sleep(interval_seconds)

        self._wakeup_channels[name] = self.add_channel(name, run_steps, capacity=1)
        self.add_task(wake_periodically)

    def add_channel(
        self, name: str, handler: Callable[[Item], Awaitable[None]], capacity: int
    ) -> Callable[[Item], Awaitable[None]]:
        """Return a function that enqueues an item for `handler`.

        That function waits while the channel contains `capacity` items.
        """
        channel = self._app.channel(maxsize=capacity)

        async def consume_items(stream: Any) -> None:
            # Faust would restart a failed agent and skip its item, so errors must not reach it.
            async for (item,) in stream.noack():
                await self._capture_failure(handler(item))
                self._unfinished_item_count -= 1

        async def enqueue_item(item: Item) -> None:
            self._unfinished_item_count += 1
            await channel.put((item,))

        self._agents.append(self._app.agent(channel, name=name)(consume_items))
        return enqueue_item

    def add_task(self, function: Callable[[], Awaitable[None]]) -> None:
        """Add a coroutine function, which must return soon after `is_draining` is set."""
        self._task_functions.append(function)

    async def wake_stages(self, *names: str) -> None:
        """Stages that run in another process are skipped: their timers wake them."""
        for name in names:
            if name in self._wakeup_channels and name not in self._pending_wakeups:
                self._pending_wakeups.add(name)
                await self._wakeup_channels[name](None)

    async def call_with_retries(
        self,
        stage_name: str,
        function: Callable[[], Result],
        executor: str | None = None,
        *,
        on_fenced: Callable[[], Result] | None = None,
    ) -> Result:
        """Run `function` on `executor`, which defaults to `stage_name`, and return its result.

        Outages, missing files and commit conflicts are retried with exponential backoff. If
        `on_fenced` is set, a commit conflict returns `on_fenced()` instead.
        """
        started_at, logged_at = time.monotonic(), float("-inf")
        backoff_seconds = _INITIAL_BACKOFF_SECONDS
        while True:
            try:
                result = await asyncio.wrap_future(
                    self._executors[executor or stage_name].submit(self._call_once, function)
                )
                if self.outages.pop(stage_name, None):
                    _log.info("recovered", extra={"stage": stage_name})
                return result
            except _CommitConflictError:
                if on_fenced:
                    return on_fenced()
            except MissingFileError:
                if time.monotonic() - started_at > _MISSING_FILE_TIMEOUT_SECONDS:
                    raise
            except UnavailableError as error:
                if stage_name not in self.outages:
                    started_at = time.monotonic()
                self.outages[stage_name] = str(error)
                if time.monotonic() - started_at > self._outage_timeout:
                    raise
                if time.monotonic() - logged_at > _OUTAGE_LOG_INTERVAL_SECONDS:
                    logged_at = time.monotonic()
                    _log.warning("waiting", extra={"stage": stage_name, "cause": str(error)})
            await asyncio.sleep(backoff_seconds)
            backoff_seconds = min(2 * backoff_seconds, _MAX_BACKOFF_SECONDS)

    async def start_stages(self) -> None:
        self._app.finalize()
        self._app.flow_control.resume()
        for agent in self._agents:
            await agent.start()
        self._tasks = [
            asyncio.create_task(self._capture_failure(function()))
            for function in self._task_functions
        ]

    async def drain_stages(self) -> None:
        """Stop accepting input, and wait until every enqueued item has been processed."""
        self.is_draining = True
        await self.wake_stages(*self._wakeup_channels)
        while self._unfinished_item_count:
            await asyncio.sleep(0.01)

    async def stop_stages(self, timeout_seconds: float) -> bool:
        """Return False if an executor is still busy after `timeout_seconds`.

        A call that is running on a thread cannot be cancelled.
        """
        self.is_draining = True
        self.failure.cancel()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for agent in self._agents:
            await agent.stop()
        # A no-op completes only after the calls that were submitted before it.
        no_ops = [
            asyncio.wrap_future(executor.submit(bool)) for executor in self._executors.values()
        ]
        _, pending = await asyncio.wait(no_ops, timeout=timeout_seconds) if no_ops else ((), ())
        for executor in self._executors.values():
            executor.shutdown(wait=False)
        return not pending

    def _call_once(self, function: Callable[[], Result]) -> Result:
        try:
            return function()
        except FencedError as error:
            # If the store's own lease is lost, `commit` raises `FencedError`, which is fatal.
            with self._store.commit():
                raise _CommitConflictError from error

    async def _capture_failure(self, awaitable: Awaitable[None]) -> None:
        try:
            await awaitable
        except Exception as error:
            if not self.failure.done():
                self.failure.set_exception(error)


class _CommitConflictError(Exception):
    """Another worker committed the same work first, or has acquired its lease."""
