"""Runs pending training jobs in a child process, so that training does not block scoring."""

import logging
import os
import signal
import time
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

from egowatch.config.settings import Options, Settings, dump_options, load_settings
from egowatch.errors import FencedError, UnavailableError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.training_jobs import (
    FAILED,
    cancel_pending_jobs,
    list_pending_jobs,
)
from egowatch.stream.service.child_processes import PROCESS_CONTEXT, set_up_child_process

Leases = tuple[Lease, ...]

_TRAINER_LEASE = "the trainer"
_MAX_ATTEMPTS = 2
_IDLE_TIMEOUT_SECONDS = 120  # exiting frees the trainer's copy of the graph, and the GPU
_POLL_INTERVAL_SECONDS = 0.1
_NICENESS_INCREMENT = 10
_log = logging.getLogger(__name__)


class TrainerSupervisor:
    def __init__(
        self, store: Store, catalogue: str | None, settings: Settings, wait_for_training: bool
    ) -> None:
        self._store = store
        options = dump_options(
            settings.pipeline, settings.detector, settings.alerting, settings.service
        )
        self._arguments = (store.storage.address, catalogue, options, wait_for_training)
        self._process: BaseProcess | None = None
        self._failed_slices: list[int] = []
        """The slice of the job that last crashed the trainer, repeated once per crash."""

    def poll_process(self, *leases: Lease) -> None:
        """Handle the exit of the trainer process, and start one if a job is pending."""
        if self._process and self._process.is_alive():
            return
        if self._process:
            self._handle_process_exit(self._process.exitcode or 0)
            self._process = None
        if list_pending_jobs(self._store):
            arguments = (*self._arguments, (self._store.acquire_lease(_TRAINER_LEASE), *leases))
            self._process = PROCESS_CONTEXT.Process(
                target=_run_trainer_process, args=arguments, daemon=True
            )
            self._process.start()
            _log.info("trainer started", extra={"trainer_pid": self._process.pid})

    def kill_process(self) -> None:
        """An interrupted job stays pending."""
        process, self._process = self._process, None
        if process:
            process.kill()
            process.join()

    def _handle_process_exit(self, exit_code: int) -> None:
        # SIGTERM is not a crash: a service manager sends it to all of the service's processes.
        if exit_code in (0, -signal.SIGTERM):
            return
        if exit_code < 0:
            cause = f"was killed by signal {-exit_code}"
        else:
            cause = f"exited with status {exit_code}"
        _log.error("trainer died", extra={"cause": cause})
        with self._store.commit() as commit:
            commit.increment_counters(trainer_deaths=1)
        if pending_jobs := list_pending_jobs(self._store):
            job_slice = pending_jobs[0].slice
            self._failed_slices = [job_slice] * (self._failed_slices.count(job_slice) + 1)
            if len(self._failed_slices) >= _MAX_ATTEMPTS:
                note = f"the trainer {cause}; the previous models keep serving"
                with self._store.commit() as commit:
                    cancel_pending_jobs(commit, FAILED, note)


def _run_trainer_process(
    location: str, catalogue: str | None, options: Options, wait_for_training: bool, leases: Leases
) -> None:
    """The entry point of the child process."""
    settings = load_settings(options)
    set_up_child_process(settings.service.log_level)
    try:
        with Store(location, catalogue) as store:
            _run_jobs_until_idle(store, settings, wait_for_training, leases)
    except (FencedError, UnavailableError) as error:
        _log.warning("training job will be retried", extra={"cause": str(error)})
    except Exception:
        _log.exception("training job failed")
        raise SystemExit(1) from None


def _run_jobs_until_idle(
    store: Store, settings: Settings, wait_for_training: bool, leases: Leases
) -> None:
    from egowatch.stream.pipeline import Pipeline

    pipeline = Pipeline(store, settings, live=True, wait_for_training=wait_for_training)
    last_active_at, can_lower_priority = time.monotonic(), not wait_for_training
    while (started_at := time.monotonic()) - last_active_at < _IDLE_TIMEOUT_SECONDS:
        # While scoring waits for the trainer, a lower priority would only benefit other programs.
        if can_lower_priority and pipeline.registry.has_node_model():
            _lower_priority()
            can_lower_priority = False
        if pipeline.training_worker.run_step(*leases):
            last_active_at = time.monotonic()
            seconds = round(last_active_at - started_at, 1)
            _log.info("training job finished", extra={"seconds": seconds})
        else:
            time.sleep(_POLL_INTERVAL_SECONDS)


def _lower_priority() -> None:
    """Renice every thread: Linux priorities are per thread, and torch may have started some."""
    niceness = os.getpriority(os.PRIO_PROCESS, 0) + _NICENESS_INCREMENT
    for thread_id in [int(task.name) for task in Path("/proc/self/task").glob("*")] or [0]:
        with suppress(ProcessLookupError):
            os.setpriority(os.PRIO_PROCESS, thread_id, niceness)
