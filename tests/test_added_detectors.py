"""Copying one file into `egowatch/models/detectors/` adds a detector to the whole product."""

import html
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path
from urllib.request import urlopen

import pandas as pd
import pytest

import egowatch
from egowatch.config.units import Duration
from egowatch.stream.alerting.alert import decode_alert
from egowatch.stream.alerting.sentences import describe_reasons
from tests.models.detectors.examples import amount, fan_in
from tests.streams import generate_transfers, read_exported_alerts, read_scores, write_stream

DAILY_BUDGET = 14
DAY_COUNT = 40
LARGE_AMOUNT = 1e6

pytestmark = pytest.mark.xdist_group("added-detectors")


@pytest.fixture(scope="module")
def working_directory(tmp_path_factory):
    """`python -m egowatch` imports the package from here, with the two example detectors."""
    directory = tmp_path_factory.mktemp("added_detectors")
    source = Path(egowatch.__file__).parent
    package = shutil.copytree(source, directory / "egowatch")
    # Most kernels are in these packages. A link shares their numba cache with the other tests.
    for name in ("snapshots", "stream", "models/trees", "models/adaen"):
        shutil.rmtree(package / name)
        (package / name).symlink_to(source / name)
    for module in (fan_in, amount):
        shutil.copy(module.__file__, package / "models" / "detectors")
    return directory


@pytest.fixture(scope="module")
def input_edges():
    edges, _ = generate_transfers(day_count=DAY_COUNT, daily_edge_count=400, account_count=20_000)
    # `tabular` has no model for this kind, or its alert on the event would be the only one.
    edges.loc[len(edges) // 2, ["amount", "kind"]] = LARGE_AMOUNT, "wire"
    return edges


@pytest.fixture(scope="module")
def run_directory(working_directory, input_edges):
    write_stream(working_directory / "stream", input_edges)
    options = ["--segment=20d", f"--alert-budget={DAILY_BUDGET}/1d", "--device=cpu"]
    run_command(working_directory, "replay", "stream", "--out=run", *options)
    return working_directory / "run"


def run_command(directory, *arguments):
    command = [sys.executable, "-m", "egowatch", *arguments]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def get_top_alert(run_directory, detector):
    alerts = [
        alert for alert in read_exported_alerts(run_directory) if alert["detector"] == detector
    ]
    return max(alerts, key=lambda alert: alert["score"])


def test_every_active_node_is_scored_outside_scores_parquet(run_directory, input_edges):
    paths = sorted((run_directory / "detector_scores").glob("fan_in-*.parquet"))
    scores = pd.concat(map(pd.read_parquet, paths)).set_index(["id", "slice"]).score
    graph_scores = read_scores(run_directory).set_index(["id", "slice"]).score
    assert graph_scores.index.is_unique
    assert set(scores.index) == set(graph_scores.index)
    in_degrees = input_edges.groupby(["dst", input_edges.ts // 86_400]).size()
    last_day = scores.xs(DAY_COUNT - 1, level="slice")
    expected = in_degrees.xs(DAY_COUNT - 1, level="ts").reindex(last_day.index, fill_value=0)
    assert (last_day - expected).nunique() == 1


def test_detectors_share_one_budget_and_do_not_repeat_each_other(run_directory):
    alerts = read_exported_alerts(run_directory)
    assert len(alerts) <= DAILY_BUDGET * DAY_COUNT
    assert {"fan_in", "amount"} <= {alert["detector"] for alert in alerts}
    node_alerts = (alert for alert in alerts if alert["evidence"]["event"] is None)
    counts = Counter((alert["entity"], alert["slice_start"]) for alert in node_alerts)
    assert max(counts.values()) == 1


def test_reasons_show_display_names_and_input_values(run_directory, input_edges):
    node_alert = get_top_alert(run_directory, "fan_in")
    (reason,) = node_alert["reasons"]
    assert reason["feature"] == "payments received in this slice"
    is_same_day = (
        input_edges.ts // 86_400 == pd.Timestamp(node_alert["slice_start"]).timestamp() // 86_400
    )
    assert reason["value"] == (input_edges.dst[is_same_day] == node_alert["entity"]).sum() >= 6
    event_alert = get_top_alert(run_directory, "amount")
    (reason,) = event_alert["reasons"]
    assert (reason["feature"], reason["value"]) == ("payment size", LARGE_AMOUNT)
    assert event_alert["entity"] == input_edges.src[input_edges.amount.idxmax()]


@pytest.mark.parametrize("detector", ["fan_in", "amount"])
def test_explain_recomputes_the_alert(working_directory, run_directory, detector):
    alert = get_top_alert(run_directory, detector)
    output = run_command(working_directory, "explain", alert["alert_id"], "--store=run", "--json")
    assert json.loads(output) == alert


def test_models_command_rolls_back_only_that_detector(working_directory, run_directory):
    def get_serving_versions(*arguments):
        output = run_command(working_directory, "models", *arguments, "--store=run", "--json")
        records = map(json.loads, output.splitlines())
        return {row["detector"]: row["version"] for row in records if row["state"] == "serving"}

    before, after = get_serving_versions(), get_serving_versions("rollback", "--detector=fan_in")
    assert before.keys() == {"graph", "tabular", "fan_in", "amount"}
    assert after.pop("fan_in") < before.pop("fan_in")
    assert after == before


def test_console_shows_alerts_and_drift(working_directory, run_directory):
    command = [sys.executable, "-m", "egowatch", "console", "run", "--port=0"]
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        command, cwd=working_directory, env=environment, stdout=subprocess.PIPE, text=True
    ) as console:
        try:
            url = next(word for word in console.stdout.readline().split() if "http://" in word)
            alert = get_top_alert(run_directory, "fan_in")
            queue, case, health = (
                urlopen(url.rstrip("/") + path).read().decode()
                for path in ("/?detector=fan_in", f"/alerts/{alert['alert_id']}", "/health")
            )
        finally:
            console.terminate()
    assert ">fan_in</span>" in queue
    assert ">tabular</span>" not in queue
    assert alert["entity"] in case
    (reason,) = describe_reasons(decode_alert(json.dumps(alert)), Duration.parse("1d"))
    assert reason.sentence in html.unescape(case)
    assert "Fan_in: " in health
    assert "Amount: " in health
