"""A replay's report.json and report.html."""

from datetime import datetime, timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec

from egowatch.config.settings import dump_options
from egowatch.console.drift_charts import build_drift_charts
from egowatch.console.model_history import read_model_history
from egowatch.console.rendering import render_template
from egowatch.console.report_notes import build_notes
from egowatch.evaluation.reused_event_ids import find_reused_event_ids
from egowatch.evaluation.run import evaluate_store
from egowatch.evaluation.segments import RECALL_LEVELS
from egowatch.snapshots.slices import MIN_SLICE
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.models import list_models
from egowatch.snapshots.store.repositories.spans import get_event_totals, get_last_span
from egowatch.snapshots.times import EPOCH
from egowatch.stream.monitoring.fields import read_field_statuses
from egowatch.stream.monitoring.status import get_stage_seconds
from egowatch.stream.training.registry import TRAINED_BEFORE

SCHEMA_VERSION = 1

Report = dict[str, Any]


def write_report(
    store: Store, output_directory: Path, source_name: str, elapsed_seconds: float
) -> Report:
    """Write report.json and report.html to `output_directory`, and return the JSON's content."""
    # msgspec encodes datetimes as ISO 8601, and NaN and infinity as null, as strict JSON requires.
    encoded_report = msgspec.json.encode(_build_report(store, source_name, elapsed_seconds))
    report: Report = msgspec.json.decode(encoded_report)
    (output_directory / "report.json").write_bytes(msgspec.json.format(encoded_report) + b"\n")
    html = render_template(
        "report.html",
        **report,
        recall_levels=RECALL_LEVELS.tolist(),
        drift_charts=build_drift_charts(store, store.get_settings().pipeline.slice),
    )
    (output_directory / "report.html").write_text(html, encoding="utf-8")
    return report


def _build_report(store: Store, source_name: str, elapsed_seconds: float) -> Report:
    settings, counters = store.get_settings(), store.get_counters()
    evaluation = evaluate_store(store, settings)
    counts = get_event_totals(store)
    counts |= dict.fromkeys(("rejects", "filtered", "skipped", "alerts", "alerts_held_back"), 0)
    counts |= {
        name: int(value) for name, value in counters.items() if not name.startswith("seconds_")
    }
    counts |= {
        name: sum(segment[name] for segment in evaluation["segments"])
        for name in ("rows", "scored")
    }
    counts["labels"] += _count_pending_labels(store)
    report = {
        "schema_version": SCHEMA_VERSION,
        "egowatch": version("egowatch"),
        "source": source_name,
        "alerts": evaluation["alerts"],
        "counts": counts,
        "timings": {"seconds": elapsed_seconds, "stages": get_stage_seconds(counters)},
        **evaluation,
        "imported_training_end": _find_imported_training_end(store, evaluation["segments"]),
        **read_model_history(store, settings.pipeline.slice),
        "fields": msgspec.to_builtins(read_field_statuses(store)),
        "settings": dump_options(settings.pipeline, settings.detector, settings.alerting),
    }
    return report | {"notes": build_notes(report, settings, find_reused_event_ids(store))}


def _count_pending_labels(store: Store) -> int:
    """Count the buffered labels known only after the last span, which span totals omit."""
    last_span = get_last_span(store)
    first_slice = last_span.last_slice + 1 if last_span else MIN_SLICE
    return len(store.files.read_slices("inbox_labels", first_slice, columns=["label"]))


def _find_imported_training_end(store: Store, segments: list[dict[str, Any]]) -> datetime | None:
    """Return the end of the imported models' training data, if that is after the stream's start."""
    times = [record.summary.get(TRAINED_BEFORE) for record in list_models(store)]
    ends = [EPOCH + timedelta(microseconds=time) for time in times if time is not None]
    return max(ends) if ends and segments and max(ends) > segments[0]["start"] else None
