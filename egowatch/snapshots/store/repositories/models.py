"""Model versions, their states, and each detector's pinned version."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.tables import models
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction
from egowatch.snapshots.store.repositories import metadata

PROMOTED = "promoted"
REJECTED = "rejected"
ROLLED_BACK = "rolled back"

_SELECT_NEWEST_PROMOTED = sa.select(sa.func.max(models.c.version)).where(
    models.c.detector == sa.bindparam("detector"),
    models.c.state == PROMOTED,
    models.c.training_slice <= sa.bindparam("slice_number"),
)


@dataclass(frozen=True)
class ModelRecord:
    version: int
    detector: str
    method: str
    training_slice: int
    """The model was trained on what was known before this slice."""
    path: str
    state: str
    decision: str
    summary: dict[str, Any]
    created_at: float
    first_served: int | None = None


def list_models(reader: Reader) -> list[ModelRecord]:
    rows = reader.fetch_rows(models.select().order_by(models.c.version))
    return [ModelRecord(*row) for row in rows]


def find_model(reader: Reader, version: int) -> ModelRecord | None:
    rows = reader.fetch_rows(models.select().filter_by(version=version))
    return ModelRecord(*rows[0]) if rows else None


def get_next_version(reader: Reader) -> int:
    return int(reader.fetch_scalar(sa.select(sa.func.max(models.c.version))) or 0) + 1


def get_pinned_version(reader: Reader, detector: str) -> int | None:
    version: int | None = metadata.get_value(reader, _get_pin_key(detector))
    return version


def get_serving_version(reader: Reader, detector: str, slice_number: int) -> int | None:
    """Return the pinned version, or the newest promoted one not trained on `slice_number`."""
    version: int | None = get_pinned_version(reader, detector) or reader.fetch_scalar(
        _SELECT_NEWEST_PROMOTED, detector=detector, slice_number=slice_number
    )
    return version


def insert_model(commit: Transaction, record: ModelRecord) -> None:
    commit.execute(models.insert(), [asdict(record)])


def set_pinned_version(commit: Transaction, detector: str, version: int | None) -> None:
    metadata.set_value(commit, _get_pin_key(detector), version)


def promote_model(commit: Transaction, record: ModelRecord) -> None:
    """Promote `record`, and roll back the newer promoted models of its detector."""
    commit.execute(models.update().filter_by(version=record.version).values(state=PROMOTED))
    promoted = models.update().filter_by(detector=record.detector, state=PROMOTED)
    commit.execute(promoted.where(models.c.version > record.version).values(state=ROLLED_BACK))


def record_first_use(commit: Transaction, versions: Collection[int], slice_number: int) -> None:
    is_unused = models.c.version.in_(list(versions)) & models.c.first_served.is_(None)
    commit.execute(models.update().where(is_unused).values(first_served=slice_number))


def _get_pin_key(detector: str) -> str:
    return f"pinned_{detector}_model"
