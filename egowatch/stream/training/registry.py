"""The models in a store: adding and loading them, and choosing which one serves each detector."""

import threading
import time
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from egowatch.config.detector_names import DETECTOR_NAMES
from egowatch.errors import EgowatchError
from egowatch.snapshots.slices import MAX_SLICE, MIN_SLICE
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.data_files import DataFile
from egowatch.snapshots.store.repositories import models
from egowatch.snapshots.store.repositories.audit_log import (
    SYSTEM_ACTOR,
    Actor,
    AuditAction,
    append_entry,
    get_local_actor,
)
from egowatch.snapshots.store.repositories.data_files import get_data_file
from egowatch.snapshots.store.repositories.models import PROMOTED, REJECTED, ModelRecord
from egowatch.stream.training.promotion import Decision

if TYPE_CHECKING:
    from egowatch.models.protocol import Detector

TRAINED_BEFORE = "trained_before"
"""The key, in an imported model's summary, of the time in microseconds at which its data ended."""

_IMPORTED = Decision(True, "from another run")
# The alert stage may still need a detector's previous model while scoring uses the next.
_CACHED_MODELS_PER_DETECTOR = 2


@dataclass(frozen=True)
class Candidate:
    """A serialised model and its promotion decision, before they are committed."""

    detector: str
    method: str
    content: bytes
    summary: dict[str, Any]
    decision: Decision


class ModelRegistry:
    def __init__(self, store: Store, device: str = "auto") -> None:
        self._store = store
        self._device = device
        self._load_lock = threading.Lock()
        cache_size = _CACHED_MODELS_PER_DETECTOR * len(DETECTOR_NAMES)
        self.load_model = lru_cache(cache_size)(self._read_model)

    def list_records(self) -> list[ModelRecord]:
        return models.list_models(self._store)

    def get_record(self, version: int) -> ModelRecord:
        if record := models.find_model(self._store, version):
            return record
        raise EgowatchError(f"this store has no model {version}")

    def get_serving_record(
        self, detector: str, slice_number: int = MAX_SLICE
    ) -> ModelRecord | None:
        version = models.get_serving_version(self._store, detector, slice_number)
        return None if version is None else self.get_record(version)

    def list_serving_records(self, slice_number: int = MAX_SLICE) -> list[ModelRecord]:
        records = (self.get_serving_record(name, slice_number) for name in DETECTOR_NAMES)
        return list(filter(None, records))

    def has_node_model(self, slice_number: int = MAX_SLICE) -> bool:
        """Every stream has nodes, so this is false only until training first succeeds."""
        from egowatch.models.detectors import get_trainers

        return any(
            trainer.subject == "node" and self.get_serving_record(name, slice_number)
            for name, trainer in get_trainers().items()
        )

    def get_states(self) -> dict[int, str]:
        """Return each version's state, with `serving` or `pinned` for those in use."""
        records = self.list_records()
        states = {record.version: record.state for record in records}
        for detector in {record.detector for record in records}:
            if version := models.get_serving_version(self._store, detector, MAX_SLICE):
                is_pinned = models.get_pinned_version(self._store, detector)
                states[version] = "pinned" if is_pinned else "serving"
        return states

    def stage_model(self, candidate: Candidate, training_slice: int) -> DataFile:
        files = self._store.files
        return files.stage_binary(
            "models", training_slice, lambda file: file.write(candidate.content)
        )

    def add_model(
        self, commit: Commit, candidate: Candidate, file: DataFile, version: int | None = None
    ) -> None:
        commit.add_files([file])
        record = ModelRecord(
            version=version or models.get_next_version(commit),
            detector=candidate.detector,
            method=candidate.method,
            training_slice=file.first_slice,
            path=file.path,
            state=PROMOTED if candidate.decision.promoted else REJECTED,
            decision=candidate.decision.reason,
            summary=candidate.summary,
            created_at=time.time(),
        )
        models.insert_model(commit, record)
        if record.state == PROMOTED:
            _audit_change(commit, SYSTEM_ACTOR, "model_promoted", record.detector, record.version)

    def import_models(self, source: "ModelRegistry") -> None:
        """Copy the serving models of another store, with their version numbers."""
        slice_width, staged = int(source._store.get_settings().pipeline.slice), []
        for record in source.list_serving_records():
            # If `source` imported the model too, its summary already has the right time.
            summary = {TRAINED_BEFORE: record.training_slice * slice_width} | record.summary
            content = source._read_content(record)
            candidate = Candidate(record.detector, record.method, content, summary, _IMPORTED)
            staged.append((candidate, self.stage_model(candidate, MIN_SLICE), record.version))
        with self._store.commit() as commit:
            for candidate, file, version in staged:
                self.add_model(commit, candidate, file, version)

    def pin_model(self, version: int) -> None:
        """Serve `version` from the next span on, whatever is trained later."""
        detector = self.get_record(version).detector
        with self._store.commit() as commit:
            models.set_pinned_version(commit, detector, version)
            _audit_change(commit, get_local_actor(), "model_pinned", detector, version)

    def unpin_model(self, detector: str) -> None:
        with self._store.commit() as commit:
            if version := models.get_pinned_version(commit, detector):
                models.set_pinned_version(commit, detector, None)
                _audit_change(commit, get_local_actor(), "model_unpinned", detector, version)

    def promote_model(self, version: int) -> None:
        """Serve `version` until a newer model is promoted."""
        self._promote_record(self.get_record(version), "model_promoted")

    def roll_back(self, detector: str) -> ModelRecord:
        """Promote the promoted model that precedes the serving one, and return its record."""
        serving = self.get_serving_record(detector)
        earlier = [
            record
            for record in self.list_records()
            if serving and record.detector == detector and record.version < serving.version
            if record.state == PROMOTED
        ]
        if not earlier:
            raise EgowatchError(f"there is no earlier {detector} model to roll back to")
        self._promote_record(earlier[-1], "model_rolled_back")
        return earlier[-1]

    def _promote_record(self, record: ModelRecord, action: AuditAction) -> None:
        with self._store.commit() as commit:
            models.set_pinned_version(commit, record.detector, None)
            models.promote_model(commit, record)
            _audit_change(commit, get_local_actor(), action, record.detector, record.version)

    def _read_content(self, record: ModelRecord) -> bytes:
        return bytes(self._store.files.read_bytes(get_data_file(self._store, record.path)))

    def _read_model(self, version: int) -> "Detector[Any]":
        from egowatch.models.detectors import get_trainers

        record = self.get_record(version)
        if record.detector not in DETECTOR_NAMES:
            raise EgowatchError(
                f"model {version} needs the detector {record.detector!r}, which is not installed"
            )
        content = self._read_content(record)
        # Trainers import their modules on first use, which two threads must not do at once.
        with self._load_lock:
            return get_trainers()[record.detector].load_model(content, record.method, self._device)


def _audit_change(
    commit: Commit, actor: Actor, action: AuditAction, detector: str, version: int
) -> None:
    serving_version = models.get_serving_version(commit, detector, MAX_SLICE)
    append_entry(
        commit, actor, action, detector=detector, version=version, serving_version=serving_version
    )
