"""Training jobs. One job trains every detector on what was known before its slice."""

from dataclasses import dataclass

import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.tables import training_jobs
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction

# The states, as reports and `status` show them.
PENDING = "due"
DONE = "done"
FAILED = "failed"
SUPERSEDED = "overtaken"


@dataclass(frozen=True)
class TrainingJob:
    slice: int
    segment: int
    starts_segment: bool
    state: str
    note: str
    seconds: float | None


_SELECT_JOBS = training_jobs.select().order_by(training_jobs.c.slice)
_SELECT_PENDING_JOBS = _SELECT_JOBS.filter_by(state=PENDING)


def list_training_jobs(reader: Reader) -> list[TrainingJob]:
    return [TrainingJob(*row) for row in reader.fetch_rows(_SELECT_JOBS)]


def list_pending_jobs(reader: Reader) -> list[TrainingJob]:
    return [TrainingJob(*row) for row in reader.fetch_rows(_SELECT_PENDING_JOBS)]


def find_segment_start(reader: Reader, before_slice: int) -> int | None:
    """Return the slice of the last job before `before_slice` that started a segment."""
    columns = training_jobs.c
    query = sa.select(sa.func.max(columns.slice))
    start: int | None = reader.fetch_scalar(
        query.where(columns.starts_segment, columns.slice < before_slice)
    )
    return start


def insert_job(commit: Transaction, slice_number: int, segment: int, starts_segment: bool) -> None:
    """Add a pending job, unless `slice_number` already has a job."""
    row = {"slice": slice_number, "segment": segment, "starts_segment": starts_segment}
    commit.insert_missing(training_jobs, [row | {"state": PENDING}])


def complete_job(
    commit: Transaction, slice_number: int, state: str, note: str, seconds: float
) -> None:
    """Record the outcome of a pending job, and supersede the pending jobs before it."""
    pending = training_jobs.update().filter_by(state=PENDING)
    update = pending.filter_by(slice=slice_number).values(state=state, note=note, seconds=seconds)
    commit.execute_fenced(update, f"the training job for slice {slice_number}")
    commit.execute(pending.where(training_jobs.c.slice < slice_number).values(state=SUPERSEDED))


def cancel_pending_jobs(commit: Transaction, state: str, note: str) -> None:
    """End every pending job, so that scoring continues with the existing models."""
    commit.execute(training_jobs.update().filter_by(state=PENDING).values(state=state, note=note))
