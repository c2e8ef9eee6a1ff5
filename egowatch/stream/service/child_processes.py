"""What the service's child processes share. It imports nothing heavy."""

import multiprocessing
import os
import signal
import threading
from multiprocessing.context import SpawnContext

from egowatch.stream.service.logs import configure_logs

# A fork would copy open Kafka clients, and locks that other threads have acquired.
PROCESS_CONTEXT: SpawnContext = multiprocessing.get_context("spawn")


def set_up_child_process(log_level: str) -> None:
    """Leave Ctrl-C to the parent, and exit when the parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logs(log_level)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
