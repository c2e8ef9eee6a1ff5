import re

import pytest

from egowatch.console.detectors import read_detector_styles
from egowatch.console.rendering import STATIC_DIRECTORY
from egowatch.console.report import write_report
from egowatch.snapshots.store.repositories.drift import DriftMetrics, QuantileSummary
from tests.console.store_builders import (
    ON_BOTH_CATALOGUES,
    add_alerts,
    add_drift_window,
    add_model,
)


@pytest.fixture
def three_detector_store(store):
    add_model(store, 1, "velocity")
    summaries = {name: QuantileSummary([0.5], 0.125) for name in ("graph", "velocity")}
    add_drift_window(store, 0, DriftMetrics(summaries, {}, 0, 0))
    return store


@ON_BOTH_CATALOGUES
def test_default_detectors_precede_the_others_in_order_of_first_model(store):
    assert list(read_detector_styles(store)) == ["graph", "tabular"]
    for version, detector in enumerate(["velocity", "tabular", "amount", "velocity"], 1):
        add_model(store, version, detector)
    assert list(read_detector_styles(store)) == ["graph", "tabular", "velocity", "amount"]


def test_every_detector_style_is_defined_in_the_style_sheet(store):
    for version in range(1, 11):
        add_model(store, version, f"custom_{version}")
    css_classes = re.findall(r"\.(detector-\d+) ", (STATIC_DIRECTORY / "base.css").read_text())
    assert set(read_detector_styles(store).values()) == set(css_classes)


def test_queue_filter_accepts_only_the_detectors_of_the_store(three_detector_store, console_client):
    add_alerts(three_detector_store, {"detector": "tabular"})
    assert '<span class="tag detector-1">tabular</span>' in console_client.get("/").text
    html = console_client.get("/", detector="velocity").text
    assert '<option value="velocity" selected>Velocity</option>' in html
    assert "No open cases match" in html
    for path in ("/", "/alerts.csv"):
        assert console_client.get(path, detector="unknown").status == 400


def test_third_detector_has_a_drift_series_and_a_model_row(
    three_detector_store, console_client, tmp_path
):
    write_report(three_detector_store, tmp_path, "stream", 0)
    for html in (console_client.get("/health").text, (tmp_path / "report.html").read_text()):
        assert '<span class="detector-2">Velocity</span>' in html
        assert "Velocity: 0.125" in html
        assert "<td>velocity</td>" in html
