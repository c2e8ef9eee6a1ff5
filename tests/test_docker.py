"""Runs the Compose file's commands outside Docker against the tests' broker."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.live import KAFKA_MARKS, Topics, wait_until
from tests.live_streams import read_status
from tools.broker import build_java_command, find_free_port

DOCKER_DIRECTORY = Path(__file__).parent.parent / "docker"
SERVICES = yaml.safe_load((DOCKER_DIRECTORY / "compose.yaml").read_text())["services"]

pytestmark = KAFKA_MARKS


@pytest.fixture
def localise_command(broker, tmp_path, monkeypatch):
    """A function that rewrites a container's command to run on the test host."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    prefix = Topics(broker.bootstrap).prefix
    replacements = {
        "kafka:19092": broker.bootstrap,
        "=payments": f"={prefix}",
        "=store": f"={tmp_path / 'store'}",
        "0.0.0.0": "127.0.0.1",
        "9464": str(find_free_port()),
        "--speed=43200": "--speed=43200000",
    }

    def apply_replacements(command):
        for old, new in replacements.items():
            command = [argument.replace(old, new) for argument in command]
        return command

    return apply_replacements


def test_compose_demo_publishes_once_and_ingests_every_event(localise_command, egowatch, tmp_path):
    topic_options = localise_command(SERVICES["topics"]["command"])
    topic_command = build_java_command("org.apache.kafka.tools.TopicCommand", *topic_options)
    subprocess.run(topic_command, check=True, capture_output=True)
    service = egowatch(*localise_command(SERVICES["service"]["command"]))
    service.wait_for_log("started")
    subprocess.run(localise_command(SERVICES["service"]["healthcheck"]["test"][1:]), check=True)

    publisher = SERVICES["publisher"]
    publish_command = [*publisher["entrypoint"], *localise_command(publisher["command"])]
    first_output = subprocess.check_output(publish_command, text=True)
    second_output = subprocess.check_output(publish_command, text=True)
    assert ".edges: " in first_output and not second_output
    message_count = sum(int(line.split()[1].replace(",", "")) for line in first_output.splitlines())
    wait_until(lambda: read_status(tmp_path / "store").counts["messages"] == message_count, service)
    assert read_status(tmp_path / "store").counts["rejects"] == 0
