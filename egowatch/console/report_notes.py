"""The caveats that a replay's report states above its figures."""

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from egowatch.config.settings import Settings
from egowatch.console.formatting import format_number, format_time
from egowatch.evaluation.reused_event_ids import ReusedEventIds
from egowatch.models.screening import Cause

_MAX_LISTED_FIELDS = 5


def build_notes(report: dict[str, Any], settings: Settings, reused: ReusedEventIds) -> list[str]:
    return [
        *_generate_label_notes(report, settings),
        *_generate_training_notes(report),
        *_generate_event_id_notes(reused),
        *_generate_field_notes(report["fields"]),
    ]


def _generate_field_notes(fields: list[dict[str, str]]) -> Iterator[str]:
    for cause in Cause:
        names = [repr(field["field"]) for field in fields if field["detail"] == cause]
        if len(names) > _MAX_LISTED_FIELDS:
            names[_MAX_LISTED_FIELDS:] = [f"{len(names) - _MAX_LISTED_FIELDS} more"]
        if names:
            yield f"Left out of the models, since {cause}: {', '.join(names)}."


def _generate_label_notes(report: dict[str, Any], settings: Settings) -> Iterator[str]:
    labels, alerts = report["labels"], report["alerts"]
    has_unknown_ids = report["counts"]["rows"] and 2 * labels["unknown_ids"] > labels["ids"]
    if has_unknown_ids:
        yield (
            f"{format_number(labels['unknown_ids'])} of {format_number(labels['ids'])} labelled "
            f"ids, such as {labels['unknown_id_example']!r}, match no node that has an event. "
            "Check that the labels and the events spell their ids alike."
        )
    if not report["counts"]["scored"]:
        yield "No row has a score: the stream ended before there was a model."
    elif not labels["examples"]:
        yield "The stream has no labels, so its alerts and scores are not graded."
    elif labels["anomalies"] in (0, labels["examples"]):
        class_name = "anomalous" if labels["anomalies"] else "normal"
        yield f"Every label is {class_name}, so AUROC and AUPRC are undefined."
    elif not report["mean"]["segments"] and not has_unknown_ids:
        yield (
            "No segment after the warm-up has scored nodes with labels of both classes, so there "
            "is no mean."
        )
    if labels["known_at_once"] and not settings.pipeline.label_delay:
        yield (
            "The label delay is 0, which is optimistic: a label with no known_at counts as known "
            "at once. Set --label-delay to the time that yours take to arrive."
        )
    if labels["examples"] and alerts["unlabelled"] > alerts["labelled"]:
        yield (
            f"{format_number(alerts['unlabelled'])} of {format_number(alerts['count'])} alerts "
            "have no label. They do not count as hits, so the precision is a lower bound."
        )


def _generate_training_notes(report: dict[str, Any]) -> Iterator[str]:
    trained_before: datetime | None = report["imported_training_end"]
    if trained_before:
        yield (
            f"The models from --model learned from events before {format_time(trained_before)}, "
            "and this stream starts earlier. If they learned from its events, the figures up to "
            "then are those of training data, not of a test."
        )
    training_jobs = report["fits"]
    if training_jobs and (last_job_note := training_jobs[-1]["note"]):
        yield f"At the last fit: {last_job_note}."
    if failed_count := sum(job["state"] == "failed" for job in training_jobs):
        yield f"{format_number(failed_count)} of {len(training_jobs)} fits failed."


def _generate_event_id_notes(reused: ReusedEventIds) -> Iterator[str]:
    if reused.differing_fields:
        yield (
            "Events under the event_id of a different event were kept: at least "
            f"{format_number(reused.event_count)}. They differ in: "
            f"{', '.join(reused.differing_fields[:_MAX_LISTED_FIELDS])}. If they are retries, "
            "--ignore the fields that change between attempts."
        )
