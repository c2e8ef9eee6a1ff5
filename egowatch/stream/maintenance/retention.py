"""Deletes the snapshots, scores and checkpoints that are older than --disk-retention."""

from egowatch.config.pipeline import PipelineSettings
from egowatch.snapshots.graph_loader import EXPIRED_THROUGH
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import SCORE_KINDS, SlicedKind
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.training_jobs import list_pending_jobs

# Labels are kept: they are small, and training reports how many have expired.
_EXPIRING_KINDS: tuple[SlicedKind, ...] = ("edges", "nodes", *SCORE_KINDS)


def delete_expired_files(
    store: Store, settings: PipelineSettings, final_slice: int, *leases: Lease
) -> None:
    """Delete up to the last expired checkpoint, from which later graph states are rebuilt.

    `final_slice` is the last slice that no stage will process again.
    """
    if not settings.disk_retention:
        return
    # A pending job that scoring has passed still needs the history as of its slice.
    reference_slice = min([final_slice, *(job.slice - 1 for job in list_pending_jobs(store))])
    horizon = reference_slice - settings.count_slices(settings.disk_retention)
    checkpoints = store.files.list_files("checkpoints", last=horizon)
    if not checkpoints:
        return
    last_slice = checkpoints[-1].last_slice
    expired = checkpoints[:-1] + [
        file
        for kind in _EXPIRING_KINDS
        for file in store.files.list_files(kind, last=last_slice)
        if file.last_slice <= last_slice
    ]
    if expired:
        with store.commit(*leases) as commit:
            commit.remove_files(expired)
            commit.set_metadata(EXPIRED_THROUGH, last_slice)
