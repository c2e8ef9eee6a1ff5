import io
import json
import re
from statistics import fmean

import pytest
from rich.console import Console

from egowatch.config.settings import load_settings
from egowatch.console.report import write_report
from egowatch.console.summary import print_summary
from egowatch.snapshots.store.catalogue.tables import health_events, models, training_jobs
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.training.registry import TRAINED_BEFORE
from tests.console.store_builders import (
    ON_BOTH_CATALOGUES,
    add_alerts,
    add_data_file,
    add_labels,
    add_segment,
    generate_noisy_scores,
)
from tests.streams import DAY, build_label_events


def write_and_validate_report(store, source_name="stream"):
    """Check that the JSON is strict and the summary fits, then add `page` and `summary` keys."""
    output_directory = store.storage.directory
    report = write_report(store, output_directory, source_name, 1.5)
    assert (
        json.loads((output_directory / "report.json").read_text(), parse_constant=pytest.fail)
        == report
    )
    output = io.StringIO()
    print_summary(report, Console(file=output, width=80))
    assert "\N{HORIZONTAL ELLIPSIS}" not in output.getvalue()
    return report | {
        "page": (output_directory / "report.html").read_text(),
        "summary": output.getvalue(),
    }


def test_mean_auprc_is_in_the_page_and_the_summary(store):
    for index in range(3):
        scores, labels = generate_noisy_scores(range(4 * index, 4 * index + 4), seed=index)
        add_segment(store, index, scores)
        add_labels(store, labels)
    report = write_and_validate_report(store)
    mean = fmean(segment["auprc"] for segment in report["segments"][1:])
    assert f"{mean:.3f}" in report["page"] and f"{mean:.3f}" in report["summary"]


@ON_BOTH_CATALOGUES
def test_report_contains_alert_counts_and_iso_8601_times(store):
    add_segment(store, 0, [("acct-0", 0, 0.9), ("acct-1", 0, 0.1)])
    add_labels(store, [("acct-0", 0, 1), ("acct-1", 0, 0)])
    add_alerts(store, {"verdict": "confirmed"}, {"detector": "tabular"})
    report = write_and_validate_report(store)
    (segment,), (model,) = report["segments"], report["models"]
    assert (segment["start"], segment["end"]) == ("1970-01-01T00:00:00Z", "1970-01-02T00:00:00Z")
    expected = {"count": 2, "graph": 1, "labelled": 2, "hits": 1, "precision": 0.5, "recall": 1}
    assert segment["alerts"].items() >= expected.items()
    assert (model["alerts"], model["confirmed"], model["dismissed"]) == (2, 1, 0)


@pytest.mark.parametrize(
    ("score", "labels", "note"),
    [
        (None, [0, 1], "before there was a model"),
        (0.5, [], "has no labels"),
        (0.5, [1, 1], "Every label is anomalous"),
        (0.5, [0, 1], "there is no mean"),
    ],
)
def test_note_explains_an_undefined_mean(store, score, labels, note):
    add_segment(store, 0, [("0", -1, score), ("1", -1, score)], method=score and "trees")
    add_labels(store, [(str(index), -1, label) for index, label in enumerate(labels)])
    report = write_and_validate_report(store)
    assert report["mean"]["auroc"] is None
    assert note in report["notes"][0] and note in report["page"]


def test_headline_counts_unlabelled_alerts_against_the_precision(store):
    add_segment(store, 0, [(f"acct-{index}", 0, 0.5) for index in range(10)])
    add_labels(store, [("acct-0", 0, 1), ("acct-9", 0, 0)])
    add_alerts(store, *[{}] * 8)
    report = write_and_validate_report(store)
    assert "1 of 8 alerts hit a fraud (12.5%), and 7 have no label" in report["summary"]
    assert "12.5% of all alerts" in report["page"] and "7 of 8 alerts have no" in report["page"]


def test_note_names_a_label_id_that_matches_no_node(store):
    add_segment(store, 1, [("0xab", 0, 0.9), ("0xcd", 0, 0.1)])
    add_labels(store, [("0xAB", 0, 1), ("0xCD", 0, 0)])
    notes = " ".join(write_and_validate_report(store)["notes"])
    assert "2 of 2 labelled ids, such as '0xAB', match no node" in notes and "classes" not in notes


@pytest.mark.parametrize(("trained_before", "overlaps"), [(5 * DAY, False), (6 * DAY, True)])
def test_imported_model_that_may_have_seen_the_stream_is_noted(store, trained_before, overlaps):
    add_segment(store, 0, [("a", 5, 0.9), ("b", 5, 0.1)])
    add_labels(store, [("a", 5, 1), ("b", 5, 0)])
    with store.commit() as commit:
        commit.execute(models.update().values(summary={TRAINED_BEFORE: trained_before}))
    report = write_and_validate_report(store)
    assert ("scored before it is learned from" in report["page"]) != overlaps
    assert ("learned from events before 1970-01-07" in " ".join(report["notes"])) == overlaps


def test_note_names_the_fields_in_which_events_with_one_event_id_differ(store):
    add_segment(store, 0, [("a", 0, 0.9)])
    row = {"src": "a", "slice": 0, "event_id": "t1"}
    add_data_file(
        store, "edges", [row | {"dst": "b"}, row | {"dst": "c"}, row | {"event_id": None}]
    )
    note = write_and_validate_report(store)["notes"][-1]
    assert "at least 1. They differ in: dst." in note


def test_empty_store_produces_a_report(store):
    assert write_and_validate_report(store)["segments"] == []


def test_report_lists_all_segments_and_the_summary_is_truncated(store):
    for index in range(70):
        add_segment(
            store, index, [("a", index, 0.9), ("b", index, 0.2)], "trees" if index > 1 else "adaen"
        )
    add_labels(store, [(node, index, int(node == "a")) for index in range(70) for node in "ab"])
    report = write_and_validate_report(store)
    assert (report["mean"]["segments"], report["mean"]["auroc"]) == (69, 1)
    assert [segment["f1"] for segment in report["segments"][:3]] == [None, None, 1]
    assert len(report["summary"].splitlines()) < 24


@pytest.mark.parametrize(
    ("delay", "known_at", "expects_note"), [("0", 0, True), ("7d", 0, False), ("0", 1, False)]
)
def test_zero_label_delay_is_noted_only_if_a_label_is_undelayed(
    store, delay, known_at, expects_note
):
    store.save_settings(load_settings(label_delay=delay))
    add_segment(store, 0, [("a", 0, 0.5)])
    add_data_file(store, "labels", [{"id": "a", "slice": 0, "label": 1, "known_at": known_at}])
    assert ("optimistic" in write_and_validate_report(store)["page"]) == expects_note


def test_page_is_self_contained_and_escapes_notes_and_health_events(store):
    add_segment(store, 0, [("a", 0, 0.5)])
    job = {"slice": 1, "segment": 1, "starts_segment": True, "note": "training waits for a class"}
    event = {"slice": 0, "kind": "feature_drift", "subject": "", "message": "<img> [/b] moved"}
    with store.commit() as commit:
        commit.execute(training_jobs.insert().values(job | {"state": "due"}))
        commit.execute(health_events.insert().values(raised_at=0, **event))
        commit.execute(models.update().values(summary={"loss": [float("nan")]}))
        commit.increment_counters(seconds_graph=2.5)
    report = write_and_validate_report(store, source_name="<script>.csv")
    assert report["timings"] == {"seconds": 1.5, "stages": {"graph": 2.5}}
    assert "training waits for a class" in report["summary"] and "[/b] moved" in report["summary"]
    assert "&lt;img&gt; [/b] moved" in report["page"]
    assert not re.search(r"<script|<img|<link|https?://", report["page"])


def test_labels_known_after_the_last_span_are_counted_and_evaluated(store):
    add_segment(store, 0, [("a", 0, 0.9), ("b", 0, 0.1)])
    labels = ({"id": node, "ts": 0, "known_at": 90, "label": int(node == "a")} for node in "ab")
    EventBuffer(store, store.get_settings().pipeline).add_events(build_label_events(*labels))
    report = write_and_validate_report(store)
    assert (report["counts"]["labels"], report["segments"][0]["auroc"]) == (2, 1)
