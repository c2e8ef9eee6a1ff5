"""Fixtures for tests against a real Kafka broker: the broker, topics and egowatch processes."""

import json
import multiprocessing
import subprocess
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

import pytest

from tools.broker import Broker, find_missing_programs

KAFKA_MARKS = [pytest.mark.kafka, pytest.mark.xdist_group("kafka")]

PASSWORD = "correct-horse-battery"
KEY_PASSWORD = "key-stays-shut"
TIMEOUT_SECONDS = 240


def wait_until(condition, *processes):
    """Poll `condition` and return its first truthy value. Fail if one of `processes` exits."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        exited = [process for process in processes if not process.is_alive()]
        if value := condition():
            return value
        assert not exited, f"egowatch has exited:\n{exited[0].stderr_text}"
        assert time.monotonic() < deadline, "\n".join(
            [
                f"timed out after {TIMEOUT_SECONDS} s",
                *(process.stderr_text for process in processes),
            ]
        )
        time.sleep(0.03)


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A directory with a CA certificate, and broker and client certificates signed by that CA."""
    directory = tmp_path_factory.mktemp("certificates")

    def issue_certificate(name, *options):
        command = ["openssl", "req", "-x509", "-subj", f"/CN={name}", "-out", f"{name}.pem"]
        command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
        command += ["-keyout", f"{name}.key", *options]
        subprocess.run(command, cwd=directory, check=True, capture_output=True)

    ca_options = ["-CA", "ca.pem", "-CAkey", "ca.key", "-addext", "basicConstraints=CA:FALSE"]
    issue_certificate("ca", "-noenc", "-addext", "keyUsage=keyCertSign")
    issue_certificate("broker", "-noenc", *ca_options, "-addext", "subjectAltName=IP:127.0.0.1")
    issue_certificate("client", "-passout", f"pass:{KEY_PASSWORD}", *ca_options)
    key_and_certificate = [
        (directory / f"broker.{suffix}").read_text() for suffix in ("key", "pem")
    ]
    (directory / "keystore.pem").write_text("".join(key_and_certificate))
    return directory


@pytest.fixture(scope="session")
def broker(tmp_path_factory, request):
    """A broker whose SSL listener requires a client certificate, and SASL_SSL the user analyst."""
    if missing := find_missing_programs():
        pytest.skip(f"the broker needs Java and Maven, and {missing[0]} is not on the PATH")
    certificates = request.getfixturevalue("certificates")
    listener, package = "listener.name.sasl_ssl", "org.apache.kafka.common.security"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": certificates / "keystore.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": certificates / "ca.pem",
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        f"{listener}.plain.sasl.jaas.config": (
            f'{package}.plain.PlainLoginModule required user_analyst="{PASSWORD}";'
        ),
        f"{listener}.scram-sha-512.sasl.jaas.config": f"{package}.scram.ScramLoginModule required;",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "allow.everyone.if.no.acl.found": "true",
        "super.users": "User:ANONYMOUS",
    }
    with Broker(
        tmp_path_factory.mktemp("broker"),
        listeners=["SSL", "SASL_SSL"],
        properties=properties,
        format_options=["--add-scram", f"SCRAM-SHA-512=[name=analyst,password={PASSWORD}]"],
    ) as running_broker:
        yield running_broker


class Topics:
    """One test's topics, named PREFIX.SUFFIX. A `suffix` is "edges", "alerts" and so on."""

    def __init__(self, bootstrap):
        self.bootstrap = bootstrap
        self.prefix = f"t{uuid.uuid4().hex[:10]}"
        self.options = ["--bootstrap", bootstrap, "--topic-prefix", self.prefix]

    def __getitem__(self, suffix):
        return f"{self.prefix}.{suffix}"

    def create_admin_client(self):
        from kafka.admin import KafkaAdminClient

        return KafkaAdminClient(bootstrap_servers=self.bootstrap)

    def create_producer(self, **options):
        from kafka import KafkaProducer

        return KafkaProducer(bootstrap_servers=self.bootstrap, linger_ms=20, **options)

    def create_topics(self, configs=None, **partition_counts):
        topic_specs = {
            self[suffix]: {"num_partitions": count, "configs": configs or {}}
            for suffix, count in partition_counts.items()
        }
        with self.create_admin_client() as admin:
            admin.create_topics(topic_specs)
            admin.wait_for_topics(list(topic_specs), timeout_ms=1000 * TIMEOUT_SECONDS)

    def send_messages(self, suffix, messages, partition=None, key=None, **options):
        """Send `messages`, with dicts as JSON. If `partition` is None, assign them round-robin."""
        with self.create_producer(**options) as producer:
            partition_count = len(producer.partitions_for(self[suffix]))
            futures = [
                producer.send(
                    self[suffix],
                    json.dumps(message).encode() if isinstance(message, dict) else message,
                    key,
                    partition=index % partition_count if partition is None else partition,
                )
                for index, message in enumerate(messages)
            ]
            producer.flush()
            for future in futures:
                future.get()

    def read_records(self, suffix, isolation="read_committed"):
        from kafka import KafkaConsumer, TopicPartition

        consumer = KafkaConsumer(
            bootstrap_servers=self.bootstrap,
            isolation_level=isolation,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=10,
        )
        try:
            partition_ids = consumer.partitions_for_topic(self[suffix]) or ()
            partitions = [TopicPartition(self[suffix], index) for index in partition_ids]
            consumer.assign(partitions)
            end_offsets, records = consumer.end_offsets(partitions), []
            while any(consumer.position(partition) < end for partition, end in end_offsets.items()):
                records += [record for batch in consumer.poll(20).values() for record in batch]
            return records
        finally:
            consumer.close()

    def read_messages(self, suffix, isolation="read_committed"):
        """Return the topic's JSON messages. An open transaction truncates them, so poll."""
        return [json.loads(record.value) for record in self.read_records(suffix, isolation)]


@pytest.fixture
def topics(broker):
    return Topics(broker.bootstrap)


@dataclass
class EgowatchProcess:
    """A running command, whose stdout and stderr are files in `directory`."""

    handle: multiprocessing.Process
    directory: Path

    @property
    def stdout_text(self):
        return (self.directory / "stdout").read_text()

    @property
    def stderr_text(self):
        return (self.directory / "stderr").read_text()

    def find_logs(self, message):
        complete_lines = self.stderr_text.split("\n")[:-1]
        entries = [json.loads(line) for line in complete_lines if line.startswith("{")]
        return [entry for entry in entries if entry["message"] == message]

    def wait_for_log(self, message):
        return wait_until(lambda: self.find_logs(message), self)[-1]

    def is_alive(self):
        return self.handle.is_alive()

    def wait_for_exit(self):
        self.handle.join(TIMEOUT_SECONDS)
        assert not self.is_alive(), f"egowatch has not exited:\n{self.stderr_text}"
        return self.handle.exitcode

    def assert_success(self):
        """Wait for exit code 0, and return stdout."""
        assert self.wait_for_exit() == 0, self.stderr_text
        return self.stdout_text

    def assert_failure(self):
        """Wait for exit code 1 without a traceback, and return the last line of stderr."""
        assert self.wait_for_exit() == 1, self.stderr_text
        assert "Traceback" not in self.stderr_text
        return self.stderr_text.splitlines()[-1]

    def stop_process(self):
        self.handle.terminate()
        self.assert_success()

    def kill_process(self):
        self.handle.kill()
        self.handle.join()


class ProcessLauncher:
    """Runs commands through a fork server, so that the slow imports are done only once."""

    def __init__(self, directory):
        self._directory = directory
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for egowatch_process in self._processes:
            egowatch_process.kill_process()

    def __call__(self, *arguments, env=None, patches=()):
        """Start a command, after calling `patches` in its process; see tests/forked.py."""
        from multiprocessing import forkserver

        from tests import forked

        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.forked_imports"])
        forkserver.ensure_running()
        directory = self._directory / f"process-{uuid.uuid4().hex[:8]}"
        directory.mkdir()
        for name in ("stdout", "stderr"):
            (directory / name).touch()
        server_address = forkserver._forkserver._forkserver_address
        main_arguments = (list(map(str, arguments)), directory, env or {}, patches, server_address)
        handle = context.Process(target=forked.main, args=main_arguments)
        process = EgowatchProcess(handle, directory)
        self._processes.append(process)
        handle.start()
        return process


@pytest.fixture
def egowatch(tmp_path):
    with ProcessLauncher(tmp_path) as launcher:
        yield launcher
