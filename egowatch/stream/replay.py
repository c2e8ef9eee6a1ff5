"""Runs the stages over historical files. Scoring waits for every training job."""

import time
from collections import Counter
from itertools import islice
from typing import Protocol

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.settings import Settings
from egowatch.errors import EgowatchError
from egowatch.snapshots.events import ACTIVITY_TABLES, Events, concat_tables
from egowatch.snapshots.labels import get_effective_labels
from egowatch.snapshots.slices import MAX_SLICE, get_slice_numbers
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import BUFFER_KIND_BY_TABLE
from egowatch.snapshots.store.repositories.rejects import read_rejects
from egowatch.snapshots.store.repositories.spans import get_event_totals
from egowatch.snapshots.store.repositories.training_jobs import (
    SUPERSEDED,
    cancel_pending_jobs,
    list_pending_jobs,
)
from egowatch.stream.gc_tuning import raise_gc_threshold
from egowatch.stream.ingest.decoding.inventory import INVENTORY_KEY
from egowatch.stream.ingest.event_buffer import REPLAYED_UNTIL, EventBuffer, read_all_labels
from egowatch.stream.ingest.sources import Source
from egowatch.stream.maintenance.compaction import compact_store
from egowatch.stream.pipeline import Pipeline
from egowatch.stream.slicing.edge_labels import EdgeLabelResolver
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from egowatch.stream.training.schedule import compute_boundaries

_READ_STATE_KEY = "replay_reading"
_DEFAULT_SEGMENT_COUNT = 5
# Above this many rejects, the reject rate is checked before the source has been read to its end.
_EARLY_CHECK_REJECTS = 200_000
_SAMPLED_REJECTS = 1000


class ProgressCallback(Protocol):
    def __call__(self, task: str, completed: float, total: float | None, /) -> None: ...


class _ReadState(msgspec.Struct):
    """How much of the source has been read. It is committed with each batch."""

    batch_count: int = msgspec.field(default=0, name="batches")
    event_count: int = msgspec.field(default=0, name="events")
    label_count: int = msgspec.field(default=0, name="labels")
    reject_count: int = msgspec.field(default=0, name="rejects")
    max_event_time: int | None = msgspec.field(default=None, name="until")
    is_finished: bool = msgspec.field(default=False, name="finished")
    segment_boundaries: list[int] | None = msgspec.field(default=None, name="cuts")

    def add_batch(self, events: Events) -> None:
        self.batch_count += 1
        self.label_count += len(events.labels)
        self.reject_count += len(events.rejects)
        for table in filter(len, (events[name] for name in ACTIVITY_TABLES)):
            self.event_count += len(table)
            max_time = pc.max(table["ts"].cast(pa.int64())).as_py()
            if self.max_event_time is None or max_time > self.max_event_time:
                self.max_event_time = max_time


class MostlyRejectedError(EgowatchError):
    """More records were rejected than accepted, so the reading options are probably wrong."""


@raise_gc_threshold()
def run_replay(
    store: Store, source: Source, settings: Settings, train: bool, on_progress: ProgressCallback
) -> None:
    """Resumes from the progress that `store` has recorded."""
    state = msgspec.convert(store.get_metadata(_READ_STATE_KEY) or {}, _ReadState)
    if not state.is_finished:
        _read_source(store, source, settings, state, on_progress)
    writer = SnapshotWriter(store, settings, state.segment_boundaries)
    pipeline = Pipeline(
        store,
        settings,
        live=False,
        wait_for_training=True,
        on_training_progress=lambda fraction: on_progress("Training", fraction, 1),
    )

    def process_spans() -> None:
        if not train and list_pending_jobs(store):
            with store.commit() as commit:
                cancel_pending_jobs(commit, SUPERSEDED, "training is off")
        while pipeline.training_worker.run_step():
            pass
        pipeline.process_closed_spans()
        if settings.pipeline.retention:
            pipeline.graph_loader.save_checkpoint_if_needed()
            pipeline.batch_loader.save_checkpoints_if_needed()
        if settings.pipeline.disk_retention:
            compact_store(store, settings.pipeline)
        totals = get_event_totals(store)
        processed_count = totals["edges"] + totals["nodes"] + totals["duplicates"]
        on_progress("Scoring", processed_count, state.event_count)

    process_spans()
    last_slice = writer.get_last_buffered_slice()
    while last_slice is not None and writer.close_slices(last_slice):
        process_spans()
    writer.flush_slices()
    process_spans()
    pipeline.batch_loader.save_checkpoints_if_needed()
    with store.commit() as commit:
        commit.set_metadata(REPLAYED_UNTIL, state.max_event_time)


def _read_source(
    store: Store,
    source: Source,
    settings: Settings,
    state: _ReadState,
    on_progress: ProgressCallback,
) -> None:
    buffer, start_time = EventBuffer(store, settings.pipeline), time.perf_counter()
    for events in islice(source.read_batches(), state.batch_count, None):
        staged = buffer.stage_events(events)
        state.add_batch(events)
        with store.commit() as commit:
            staged.add_to_commit(commit)
            commit.set_metadata(_READ_STATE_KEY, msgspec.to_builtins(state))
        on_progress("Reading", state.event_count, None)
        if state.reject_count > _EARLY_CHECK_REJECTS:
            _check_reject_rate(store, source, state)
    _check_reject_rate(store, source, state)
    if not state.event_count:
        condition = " that satisfy --where" if settings.reading.where else ""
        raise EgowatchError(f"the source contains no edge or node events{condition}")
    on_progress("Reading", state.event_count, state.event_count)
    EdgeLabelResolver(store, settings).resolve_labels(MAX_SLICE)
    state.segment_boundaries, state.is_finished = _compute_segment_boundaries(store, settings), True
    with store.commit() as commit:
        commit.set_metadata(_READ_STATE_KEY, msgspec.to_builtins(state))
        commit.set_metadata(INVENTORY_KEY, source.inventory.to_json())
        commit.increment_counters(seconds_reading=time.perf_counter() - start_time)


def _check_reject_rate(store: Store, source: Source, state: _ReadState) -> None:
    # In a single file, labels are a column of the events and not separate records.
    accepted_count = state.event_count + (state.label_count if len(source.paths) > 1 else 0)
    if state.reject_count <= accepted_count:
        return
    rejects = [msgspec.json.decode(row.payload) for row in read_rejects(store, 0, _SAMPLED_REJECTS)]
    reason = Counter(reject["reason"] for reject in rejects).most_common(1)[0][0]
    origin = next(reject["origin"] for reject in rejects if reject["reason"] == reason)
    raise MostlyRejectedError(
        f"{state.reject_count} of {state.reject_count + accepted_count} records were rejected, "
        f"for example at {origin}: {reason}"
    )


def _compute_segment_boundaries(store: Store, settings: Settings) -> list[int] | None:
    """Return None for segments of equal length."""
    pipeline = settings.pipeline
    if pipeline.segment:
        return None
    examples = get_effective_labels(read_all_labels(store), pipeline.slice)
    if not len(examples):
        if not pipeline.segments:
            return None
        kinds = (BUFFER_KIND_BY_TABLE[name] for name in ACTIVITY_TABLES)
        examples = concat_tables(store.files.read_slices(kind, columns=["ts"]) for kind in kinds)
    return compute_boundaries(
        get_slice_numbers(examples), pipeline.segments or _DEFAULT_SEGMENT_COUNT
    )
