"""A one-node Apache Kafka broker on loopback, run from Kafka's own Maven artifacts.

python -m tools.broker [--port 9092] [--directory DIR]
"""

import argparse
import hashlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from filelock import FileLock

HOST = "127.0.0.1"
_POM_PATH = Path(__file__).with_name("kafka-pom.xml")
_CLASS_PATH_GOAL = "org.apache.maven.plugins:maven-dependency-plugin:3.8.1:build-classpath"
_CLUSTER_ID = "egowatch-local-brokerA"
_START_TIMEOUT_SECONDS = 180
_QUICK_START_JVM_OPTIONS = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xshare:auto")
_DEFAULT_PROPERTIES = {
    "process.roles": "broker,controller",
    "node.id": "1",
    "controller.listener.names": "CONTROLLER",
    "inter.broker.listener.name": "PLAINTEXT",
    "auto.create.topics.enable": "false",
    "offsets.topic.num.partitions": "1",
    "offsets.topic.replication.factor": "1",
    "transaction.state.log.num.partitions": "1",
    "transaction.state.log.replication.factor": "1",
    "transaction.state.log.min.isr": "1",
    "share.coordinator.state.topic.replication.factor": "1",
    "share.coordinator.state.topic.min.isr": "1",
    "group.initial.rebalance.delay.ms": "0",
    "group.min.session.timeout.ms": "1000",
    # A killed broker cannot register again until its previous session has expired.
    "broker.heartbeat.interval.ms": "500",
    "broker.session.timeout.ms": "5000",
    "log.cleaner.dedupe.buffer.size": str(4 << 20),
    "log.index.size.max.bytes": str(1 << 20),
    "num.io.threads": "2",
    "num.network.threads": "2",
}


def find_missing_programs() -> list[str]:
    return [name for name in ("java", "mvn") if not shutil.which(name)]


def find_free_port() -> int:
    with socket.socket() as listener:
        listener.bind((HOST, 0))
        return int(listener.getsockname()[1])


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "egowatch"


def resolve_class_path() -> str:
    """Return the class path of Kafka's jars, which Maven downloads if they are not cached."""
    cache_directory = get_cache_directory()
    cache_directory.mkdir(parents=True, exist_ok=True)
    pom_digest = hashlib.sha256(_POM_PATH.read_bytes()).hexdigest()[:12]
    class_path_file = cache_directory / f"kafka-{pom_digest}.classpath"
    with FileLock(class_path_file.with_suffix(".lock")):
        jars = class_path_file.read_text().split(os.pathsep) if class_path_file.exists() else []
        if not jars or not all(Path(jar).is_file() for jar in jars):
            output_option = f"-Dmdep.outputFile={class_path_file}"
            _run_command(["mvn", "-B", "-q", "-f", _POM_PATH, _CLASS_PATH_GOAL, output_option])
        return class_path_file.read_text()


def build_java_command(
    main_class: str, *arguments: str | Path, quick_start: bool = True
) -> list[str]:
    """Return the command that runs one of Kafka's classes, such as its console producer."""
    options = ["-Xmx512m", *(_QUICK_START_JVM_OPTIONS if quick_start else ())]
    return ["java", *options, "-cp", resolve_class_path(), main_class, *map(str, arguments)]


class Broker:
    """A Kafka broker process that keeps its configuration, log and topics in `directory`.

    `listeners` names security protocols to serve in addition to PLAINTEXT, each on its own port.
    `quick_start` lowers the JVM's start-up time at the cost of its peak speed, which suits tests.
    """

    def __init__(
        self,
        directory: Path,
        port: int | None = None,
        *,
        listeners: Sequence[str] = (),
        properties: Mapping[str, str] | None = None,
        format_options: Sequence[str] = (),
        quick_start: bool = True,
    ) -> None:
        self.directory = directory
        self.ports = {name: find_free_port() for name in (*listeners, "CONTROLLER")}
        self.ports["PLAINTEXT"] = port or find_free_port()
        self.bootstrap = self.get_address("PLAINTEXT")
        self._properties = properties or {}
        self._format_options = format_options
        self._quick_start = quick_start
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start_server()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_server()

    def get_address(self, listener: str) -> str:
        return f"{HOST}:{self.ports[listener]}"

    def start_server(self) -> None:
        """Start the broker and wait until it is ready. A restarted broker keeps its topics."""
        config_path, log_path = self._write_config(), self.directory / "broker.log"
        if not (self.directory / "data" / "meta.properties").exists():
            options = ["-t", _CLUSTER_ID, "-c", config_path, *self._format_options]
            _run_command(build_java_command("kafka.tools.StorageTool", "format", *options))
        with log_path.open("wb") as log_file:
            command = build_java_command("kafka.Kafka", config_path, quick_start=self._quick_start)
            self._process = subprocess.Popen(command, stdout=log_file, stderr=log_file)
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while b"Kafka Server started" not in log_path.read_bytes():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.kill_server()
                raise RuntimeError(f"the broker did not start:\n{log_path.read_text()[-3000:]}")
            time.sleep(0.1)

    def wait_for_exit(self) -> None:
        if self._process:
            self._process.wait()

    def stop_server(self) -> None:
        self._signal_and_wait(signal.SIGTERM)

    def kill_server(self) -> None:
        self._signal_and_wait(signal.SIGKILL)

    def _signal_and_wait(self, signal_number: signal.Signals) -> None:
        if self._process:
            self._process.send_signal(signal_number)
            self._process.wait()

    def _write_config(self) -> Path:
        protocols = {name: name for name in self.ports} | {"CONTROLLER": "PLAINTEXT"}
        properties = _DEFAULT_PROPERTIES | {
            "log.dirs": (self.directory / "data").as_posix(),
            "controller.quorum.voters": f"1@{self.get_address('CONTROLLER')}",
            "listeners": ",".join(f"{name}://{self.get_address(name)}" for name in self.ports),
            "listener.security.protocol.map": ",".join(map(":".join, protocols.items())),
            **self._properties,
        }
        self.directory.mkdir(parents=True, exist_ok=True)
        config_path = self.directory / "server.properties"
        config_path.write_text("".join(f"{name}={value}\n" for name, value in properties.items()))
        return config_path


def _run_command(command: Sequence[str | Path]) -> None:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{(result.stdout + result.stderr)[-3000:]}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run Apache Kafka on loopback until Ctrl-C.")
    parser.add_argument("--port", type=int, default=9092)
    parser.add_argument(
        "--directory", type=Path, help="The directory for topic data. Default: a temporary one."
    )
    arguments = parser.parse_args()
    if missing := find_missing_programs():
        sys.exit(f"the broker needs Java 17 or later and Maven: {missing[0]} is not on the PATH")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as temporary_directory:
        # Kafka's default. Without it, a producer blocks silently until its topic is created.
        properties = {"auto.create.topics.enable": "true"}
        directory = arguments.directory or Path(temporary_directory)
        broker = Broker(directory, arguments.port, properties=properties, quick_start=False)
        try:
            broker.start_server()
            print(f"Kafka is ready: --bootstrap {broker.bootstrap}", flush=True)
            broker.wait_for_exit()
            sys.exit("the broker has stopped")
        except RuntimeError as error:
            sys.exit(str(error))
        except KeyboardInterrupt:
            broker.stop_server()


if __name__ == "__main__":
    main()
