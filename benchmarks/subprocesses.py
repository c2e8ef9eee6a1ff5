"""Runs commands as subprocesses, so that their resource usage includes start-up."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class CommandResult:
    wall_seconds: float
    cpu_seconds: float
    peak_memory_gb: float
    stdout: str


def run_python(*arguments: object, **environment: str) -> CommandResult:
    start_time = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment
    ) as process:
        assert process.stdout
        stdout = process.stdout.read()
        _, wait_status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(wait_status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, stdout)
    return CommandResult(
        wall_seconds=time.perf_counter() - start_time,
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        peak_memory_gb=usage.ru_maxrss * 1024 / 1e9,
        stdout=stdout,
    )


def run_egowatch(*arguments: object, **environment: str) -> CommandResult:
    return run_python("-m", "egowatch", *arguments, **environment)
