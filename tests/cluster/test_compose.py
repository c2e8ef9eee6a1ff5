"""Runs the cluster profile's commands and environment outside Docker, on the tests' servers."""

import subprocess
import sys
import urllib.request
import uuid
from pathlib import Path

import yaml

from egowatch.snapshots.store import Store
from tests.cluster.clusters import CLUSTER_MARKS
from tests.live import wait_until
from tests.live_streams import generate_payments
from tools.broker import HOST
from tools.servers import ACCESS_KEY, PASSWORD, SECRET_KEY

pytestmark = CLUSTER_MARKS

PROFILE_PATH = Path(__file__).parents[2] / "docker" / "compose.cluster.yaml"
SERVICES = yaml.safe_load(PROFILE_PATH.read_text())["services"]


def test_cluster_profile_starts_every_role_and_scores_events(
    egowatch, topics, object_store, postgres_server
):
    object_store.wait_until_ready()
    bucket, catalogue = uuid.uuid4().hex, postgres_server.create_catalogue()
    replacements = {
        "kafka:19092": topics.bootstrap,
        "=payments": f"={topics.prefix}",
        "s3://egowatch": f"s3://{bucket}",
        "postgres:5432/egowatch": catalogue.partition("@")[2],
        "objects:8333": f"{HOST}:{object_store.port}",
        "127.0.0.1:8333": f"{HOST}:{object_store.port}",
        "0.0.0.0": HOST,
        "=8700": "=0",
        "${EGOWATCH_SECRET:-}": SECRET_KEY,
    }

    def localise_text(text):
        for old, new in replacements.items():
            text = text.replace(old, new)
        return text

    env = {name: localise_text(value) for name, value in SERVICES["bucket"]["environment"].items()}
    env |= {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "PGPASSWORD": PASSWORD}
    urllib.request.urlopen(localise_text(SERVICES["objects"]["healthcheck"]["test"][-1])).close()
    bucket_script = localise_text(*SERVICES["bucket"]["command"])
    subprocess.run([sys.executable, "-c", bucket_script], env=env, check=True)
    topics.create_topics(edges=3)
    topics.send_messages("edges", [*generate_payments(range(2)), b"invalid"])
    workers = {
        name: egowatch(
            *map(localise_text, [*service["entrypoint"][1:], *service["command"]]), env=env
        )
        for name, service in SERVICES.items()
        if service.get("entrypoint", [""])[0] == "egowatch"
    }
    assert len(workers) == 6
    wait_until(lambda: "The console is at" in workers["console"].stdout_text, *workers.values())
    workers["alert"].wait_for_log("assigned")
    wait_until(lambda: topics.read_messages("cluster-rejects"), *workers.values())
    with Store(object_store.build_store_url(bucket, "payments"), catalogue) as store:
        wait_until(lambda: store.files.list_files("node_scores"), *workers.values())
