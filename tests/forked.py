"""The entry point of a test's egowatch process, and patches that inject faults into it."""

import multiprocessing
import os
import pkgutil
import signal
import sys
import time
from multiprocessing import forkserver


def main(arguments, directory, env, patches, server_address):
    from egowatch.cli.app import main as run_cli

    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(directory / name, os.O_WRONLY | os.O_APPEND), descriptor)
    os.environ.update(env)
    # Fork the training process from the same fork server, so that it also skips the imports.
    forkserver._forkserver._forkserver_address = server_address
    forkserver._forkserver.ensure_running = lambda: None
    _set_training_start_method("forkserver")
    for patch in patches:
        patch()
    sys.argv = ["egowatch", *arguments]
    run_cli()


def set_attribute(target, value):
    """Set the existing attribute with the dotted name `target` to `value`."""
    owner_name, _, name = target.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    assert hasattr(owner, name), f"cannot patch {target}: it does not exist"
    setattr(owner, name, value)


def kill_after_call(target):
    """Send SIGKILL after the first call of `target` that does not return False (no work done)."""
    original = pkgutil.resolve_name(target)

    def call_then_kill(*arguments, **keywords):
        if original(*arguments, **keywords) is not False:
            os.kill(os.getpid(), signal.SIGKILL)
        return False

    set_attribute(target, call_then_kill)


def delay_calls(target, seconds):
    original = pkgutil.resolve_name(target)

    def sleep_then_call(*arguments, **keywords):
        time.sleep(seconds)
        return original(*arguments, **keywords)

    set_attribute(target, sleep_then_call)


def use_spawn_for_training():
    """Start training processes with the "spawn" method, as in production."""
    _set_training_start_method("spawn")


def _set_training_start_method(start_method):
    context = multiprocessing.get_context(start_method)
    for module in ("training", "endpoint_process"):
        set_attribute(f"egowatch.stream.service.{module}.PROCESS_CONTEXT", context)


def crash_training_process():
    set_attribute("egowatch.stream.service.training._run_trainer_process", _kill_current_process)


def block_until_parent_exits(*_):
    multiprocessing.parent_process().join()


def _kill_current_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def pause_topic(topic, resume_path):
    """Keep partition 0 of `topic` paused until the file `resume_path` exists."""
    from egowatch.stream.kafka.reader import BatchReader

    original = BatchReader.pause_partitions
    BatchReader.pause_partitions = lambda self, partitions: original(
        self, partitions if resume_path.exists() else {(topic, 0)}
    )


def set_consumer_options(**options):
    from egowatch.stream.kafka.reader import CONSUMER_OPTIONS

    CONSUMER_OPTIONS.update(options)
