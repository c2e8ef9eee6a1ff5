"""Fixes the model versions of a span or an event batch, so that all workers use the same ones."""

from dataclasses import replace

from egowatch.config.detector_names import DETECTOR_NAMES
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.repositories.event_batches import (
    BatchRecord,
    reload_batch,
    set_batch_models,
)
from egowatch.snapshots.store.repositories.models import get_serving_version, record_first_use
from egowatch.snapshots.store.repositories.spans import Span, reload_span, set_model_versions
from egowatch.snapshots.store.repositories.training_jobs import list_pending_jobs
from egowatch.stream.training.registry import ModelRegistry


def assign_span_models(
    store: Store, registry: ModelRegistry, span: Span, wait_for_training: bool
) -> Span | None:
    """Return `span` with its `model_versions`, or None while it must wait for a training job."""
    if span.assigned:
        return span
    if _must_wait(store, registry, span.first_slice, wait_for_training):
        return None
    with store.commit() as commit:
        if (span := reload_span(commit, span)).assigned:
            return span
        versions = _select_versions(commit, span.first_slice)
        set_model_versions(commit, span, versions)
    return replace(span, assigned=True, model_versions=versions)


def assign_batch_models(
    store: Store, registry: ModelRegistry, batch: BatchRecord, wait_for_training: bool
) -> BatchRecord | None:
    """As `assign_span_models`. A new event model therefore serves from the middle of a slice."""
    if batch.assigned:
        return batch
    if _must_wait(store, registry, batch.first_slice, wait_for_training):
        return None
    with store.commit() as commit:
        if (batch := reload_batch(commit, batch)).assigned:
            return batch
        versions = _select_versions(commit, batch.first_slice)
        set_batch_models(commit, batch, versions)
    return replace(batch, assigned=True, model_versions=versions)


def _must_wait(
    store: Store, registry: ModelRegistry, slice_number: int, wait_for_training: bool
) -> bool:
    has_pending_job = any(job.slice <= slice_number for job in list_pending_jobs(store))
    # What is assigned before the first model exists is never scored.
    return has_pending_job and (wait_for_training or not registry.has_node_model())


def _select_versions(commit: Commit, slice_number: int) -> dict[str, int]:
    versions = {
        name: version
        for name in DETECTOR_NAMES
        if (version := get_serving_version(commit, name, slice_number))
    }
    record_first_use(commit, versions.values(), slice_number)
    return versions
