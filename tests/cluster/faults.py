"""Patches that inject a fault into a worker's process, once, after a specified function call."""

import os
import pkgutil
import signal
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import psycopg

from tests.forked import set_attribute

# The ids of the threads whose next PostgreSQL commit loses its acknowledgement.
_pending_thread_ids = set()


class Fault:
    """Once enabled, calls `action` after one call of `target`, in a process that has `patch`.

    Calls that return an empty list are ignored, as are those whose positional arguments do not
    satisfy `predicate`. Only the process that deletes the trigger file runs `action`.
    """

    def __init__(self, directory, role, action, target, predicate=None):
        self._trigger_path = Path(directory, f"{role}-{action.__name__}-{target}")
        self.patch = partial(_install_fault, target, self._trigger_path, action, predicate)

    def enable_trigger(self):
        self._trigger_path.touch()

    def has_triggered(self):
        return not self._trigger_path.exists()


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def suspend_process():
    signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)


def drop_next_acknowledgement():
    """Make this thread's next commit take effect, and then raise a connection error.

    The process must have been patched with `patch_postgres_commit`.
    """
    _pending_thread_ids.add(threading.get_ident())


def patch_postgres_commit():
    original = psycopg.Connection.commit

    def commit_then_disconnect(connection):
        original(connection)
        if threading.get_ident() in _pending_thread_ids:
            _pending_thread_ids.discard(threading.get_ident())
            connection.execute("SELECT pg_terminate_backend(pg_backend_pid())")

    psycopg.Connection.commit = commit_then_disconnect


def _install_fault(target, trigger_path, action, predicate):
    original = pkgutil.resolve_name(target)

    def call_then_inject(*arguments, **keywords):
        result = original(*arguments, **keywords)
        is_empty_list = isinstance(result, list) and not result
        if not is_empty_list and (predicate is None or predicate(*arguments)):
            with suppress(FileNotFoundError):
                trigger_path.unlink()
                action()
        return result

    set_attribute(target, call_then_inject)
