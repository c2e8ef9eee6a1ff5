"""A store's models, training jobs and health events, for the report and the health page."""

from datetime import datetime
from typing import Any

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.drift import read_health_events
from egowatch.snapshots.store.repositories.statistics import (
    ModelAlertCounts,
    count_alerts_by_model,
)
from egowatch.snapshots.store.repositories.training_jobs import list_training_jobs
from egowatch.snapshots.times import get_slice_start
from egowatch.stream.training.registry import ModelRegistry


def read_model_history(store: Store, slice_width: int) -> dict[str, list[dict[str, Any]]]:
    """Return the `models`, `fits` and `health` sections of the report, each oldest first."""
    training_jobs = [
        {
            "before": get_slice_start(job.slice, slice_width),
            "segment": job.segment,
            "state": job.state,
            "note": job.note,
            "seconds": job.seconds,
        }
        for job in list_training_jobs(store)
    ]
    health_events = [
        {
            "at": get_slice_start(event.slice, slice_width),
            "kind": event.kind,
            "subject": event.subject,
            "message": event.message,
        }
        for event in read_health_events(store)
    ]
    models = _describe_models(store, slice_width)
    return {"models": models, "fits": training_jobs, "health": health_events}


def _describe_models(store: Store, slice_width: int) -> list[dict[str, Any]]:
    registry = ModelRegistry(store)
    records, states = registry.list_records(), registry.get_states()
    counts_by_version = count_alerts_by_model(store)
    descriptions = []
    for record in records:
        alert_counts = counts_by_version.get(record.version, ModelAlertCounts())
        descriptions.append(
            {
                "version": record.version,
                "detector": record.detector,
                "method": record.method,
                "state": states[record.version],
                "decision": record.decision,
                "first_served": _get_optional_start(record.first_served, slice_width),
                "alerts": alert_counts.total,
                "confirmed": alert_counts.confirmed,
                "dismissed": alert_counts.dismissed,
                "summary": record.summary,
            }
        )
    return descriptions


def _get_optional_start(slice_number: int | None, slice_width: int) -> datetime | None:
    return None if slice_number is None else get_slice_start(slice_number, slice_width)
