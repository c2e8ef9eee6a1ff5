"""PostgreSQL and an S3-compatible server, SeaweedFS, on loopback. Their data is discarded.

tools/install_test_servers.sh installs the programs.
"""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from tools.broker import HOST, find_free_port, get_cache_directory

PASSWORD = "tiger/lily@dawn"
ACCESS_KEY = "analyst-key"
SECRET_KEY = "otter/pebble+stream"

_REGION = "us-east-1"
_BUCKET = "stores"
_START_TIMEOUT_SECONDS = 180

# Stop S3 clients from querying the EC2 metadata service. Set on import so subprocesses inherit it.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"


def find_program(name: str) -> str | None:
    install_directories = ["/opt/egowatch-servers/bin", get_cache_directory() / "servers/bin"]
    debian_directories = Path("/usr/lib/postgresql").glob("*/bin")
    directories = [*os.get_exec_path(), *install_directories, *debian_directories]
    return shutil.which(name, path=os.pathsep.join(map(str, directories)))


def find_missing_servers() -> list[str]:
    return [name for name in ("initdb", "postgres", "weed") if not find_program(name)]


class Server(ABC):
    """A server process. When it is restarted after a crash, it keeps its data and its port."""

    _crash_signal = signal.SIGKILL

    def __init__(self) -> None:
        self.directory = Path(tempfile.mkdtemp(prefix="egowatch-"))
        self.port = find_free_port()
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start_server(wait=False)
        return self

    def __exit__(self, *_: object) -> None:
        self.crash_server()
        shutil.rmtree(self.directory, ignore_errors=True)

    def start_server(self, *, wait: bool = True) -> None:
        with (self.directory / "server.log").open("wb") as log_file:
            self._process = self._launch_process(
                cwd=self.directory, stdout=log_file, stderr=log_file
            )
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        assert self._process
        log_path = self.directory / "server.log"
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while not self._is_ready():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.crash_server()
                raise RuntimeError(f"the server did not start:\n{log_path.read_text()[-3000:]}")
            time.sleep(0.1)

    def crash_server(self) -> None:
        if self._process:
            self._process.send_signal(self._crash_signal)
            self._process.wait()

    @abstractmethod
    def _launch_process(self, **options: Any) -> subprocess.Popen[bytes]: ...

    @abstractmethod
    def _is_ready(self) -> bool: ...


class Postgres(Server):
    # Immediate shutdown: it also ends the child processes, and the next start runs crash recovery.
    _crash_signal = signal.SIGQUIT

    def get_url(self, database: str = "postgres") -> str:
        return f"postgresql://egowatch:{quote(PASSWORD, safe='')}@{HOST}:{self.port}/{database}"

    def create_catalogue(self) -> str:
        self.wait_until_ready()
        name = f"catalogue_{uuid.uuid4().hex[:10]}"
        self.execute_sql(f"CREATE DATABASE {name}")
        return self.get_url(name)

    def execute_sql(self, statement: str) -> None:
        import psycopg

        with psycopg.connect(self.get_url(), autocommit=True) as connection:
            connection.execute(statement)

    def _launch_process(self, **options: Any) -> subprocess.Popen[bytes]:
        if os.geteuid() == 0:
            options["user"] = "nobody"
            shutil.chown(self.directory, "nobody")
        if not (self.directory / "data").exists():
            (self.directory / "password").write_text(PASSWORD)
            (self.directory / "password").chmod(0o644)
            auth_options = ["--username=egowatch", "--pwfile=password", "--auth=scram-sha-256"]
            cluster_options = ["--encoding=UTF8", "--no-locale", "--no-sync"]
            command = [find_program("initdb"), "data", *auth_options, *cluster_options]
            subprocess.run(command, check=True, **options)
        # -F disables fsync, which is safe because only the process crashes, never the host.
        settings = ["-h", HOST, "-p", str(self.port), "-k", "", "-N", "200", "-F"]
        return subprocess.Popen([find_program("postgres"), "-D", "data", *settings], **options)

    def _is_ready(self) -> bool:
        import psycopg

        with suppress(psycopg.OperationalError):
            self.execute_sql("SELECT 1")
            return True
        return False


class ObjectStore(Server):
    """SeaweedFS. It rejects writes for its first 15 seconds, so start it before other servers."""

    def __init__(self) -> None:
        super().__init__()
        port_options = [
            f"{component}.port{suffix}"
            for component in ("master", "volume", "filer")
            for suffix in ("", ".grpc")
        ]
        self._ports = {name: find_free_port() for name in (*port_options, "s3.port.grpc")}

    def build_store_url(self, bucket: str = _BUCKET, prefix: str | None = None) -> str:
        self.wait_until_ready()
        credentials = f"{ACCESS_KEY}:{quote(SECRET_KEY, safe='')}"
        query = f"scheme=http&endpoint_override={HOST}:{self.port}&region={_REGION}"
        return f"s3://{credentials}@{bucket}/{prefix or uuid.uuid4().hex[:10]}?{query}"

    def crash_server(self) -> None:
        super().crash_server()
        for port in self._ports.values():
            for socket_path in Path("/tmp").glob(f"seaweedfs-*-grpc-{port}.sock"):
                socket_path.unlink()

    def _launch_process(self, **options: Any) -> subprocess.Popen[bytes]:
        options["env"] = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
        settings = self._ports | {
            "ip": HOST,
            "ip.bind": HOST,
            "dir": self.directory,
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "volume.minFreeSpace": "10MiB",
            "filer.localSocket": self.directory / "filer.sock",
            "s3": "true",
            "s3.localSocket": self.directory / "s3.sock",
            "s3.port": self.port,
            "s3.port.iceberg": 0,
        }
        flags = [f"-{name}={value}" for name, value in settings.items()]
        return subprocess.Popen([find_program("weed"), "server", *flags], **options)

    def _is_ready(self) -> bool:
        from pyarrow import fs

        client = fs.S3FileSystem(
            access_key=ACCESS_KEY,
            secret_key=SECRET_KEY,
            region=_REGION,
            endpoint_override=f"http://{HOST}:{self.port}",
            allow_bucket_creation=True,
            allow_delayed_open=True,
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        with suppress(OSError):
            client.create_dir(_BUCKET)
            for _ in range(2):  # the first write can succeed before the server is ready
                with client.open_output_stream(f"{_BUCKET}/ready") as file:
                    file.write(b"ready")
            return True
        return False
