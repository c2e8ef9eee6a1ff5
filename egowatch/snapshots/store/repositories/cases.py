"""Look-ups of alerts by id, case or entity, and of their verdicts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.tables import alerts, verdicts
from egowatch.snapshots.store.catalogue.transaction import Reader, split_parameters
from egowatch.snapshots.store.repositories.alert_queue import SortKey


@dataclass(frozen=True)
class AlertRecord:
    sort_key: SortKey
    payload: str  # the alert's JSON
    verdict: str | None
    amount: float | None


@dataclass(frozen=True)
class VerdictRecord:
    seq: int
    alert_id: str
    verdict: str
    analyst: str
    note: str
    decided_at: float  # wall clock, in Unix seconds
    known_at: int  # of the verdict's label: event time, in microseconds
    action_seq: int


_SELECT_RECORDS = sa.select(
    *alerts.c["slice", "threshold_margin", "seq", "payload", "verdict", "amount"]
)


def read_alert_records(reader: Reader, seqs: Sequence[int]) -> list[AlertRecord]:
    """Return the alerts in the order of `seqs`, omitting any that were erased concurrently."""
    records = {
        row.seq: AlertRecord(SortKey(*row[:3]), *row[3:])
        for row in reader.fetch_rows(_SELECT_RECORDS.where(alerts.c.seq.in_(seqs)))
    }
    return [records[seq] for seq in seqs if seq in records]


def find_alerts(reader: Reader, alert_ids: Collection[str]) -> list[AlertRecord]:
    """Return the alerts in `alert_ids`, in no particular order."""
    statement = sa.select(alerts.c.seq).where(alerts.c.alert_id.in_(alert_ids))
    return _read_selected_alerts(reader, statement)


def list_case_alerts(
    reader: Reader, case_id: str, limit: int, *, excluded_seq: int, is_open: bool
) -> list[AlertRecord]:
    """Return up to `limit` of a case's open or decided alerts, highest priority first."""
    statement = sa.select(alerts.c.seq).filter_by(case_id=case_id)
    statement = statement.where(
        alerts.c.seq != excluded_seq,
        alerts.c.verdict.is_(None) if is_open else alerts.c.verdict.is_not(None),
    )
    statement = statement.order_by(alerts.c.threshold_margin.desc(), alerts.c.seq.desc())
    return _read_selected_alerts(reader, statement.limit(limit))


def list_open_alert_ids(
    reader: Reader, case_id: str, last_alert_seq: int, last_verdict_seq: int | None
) -> list[str]:
    """Return a case's alerts up to `last_alert_seq` that are open, or were decided too recently.

    Those with a verdict after `last_verdict_seq` are included so that they cause a conflict.
    """
    is_recent = sa.false() if last_verdict_seq is None else verdicts.c.seq > last_verdict_seq
    recent_ids = sa.select(verdicts.c.alert_id).where(is_recent)
    statement = sa.select(alerts.c.alert_id).where(
        alerts.c.case_id == case_id,
        alerts.c.seq <= last_alert_seq,
        alerts.c.verdict.is_(None) | alerts.c.alert_id.in_(recent_ids),
    )
    return [row.alert_id for row in reader.fetch_rows(statement)]


def list_entity_alerts(reader: Reader, entity: str, limit: int) -> list[AlertRecord]:
    """Return up to `limit` of the alerts on `entity`, newest first."""
    statement = sa.select(alerts.c.seq).filter_by(entity=entity).order_by(alerts.c.seq.desc())
    return _read_selected_alerts(reader, statement.limit(limit))


def find_alerted_slices(reader: Reader, entity: str, detector: str) -> set[int]:
    """Return the slices in which `detector` raised an alert on `entity`."""
    statement = sa.select(alerts.c.slice).filter_by(entity=entity, detector=detector)
    return {row.slice for row in reader.fetch_rows(statement)}


def list_verdicts(
    reader: Reader, alert_ids: Collection[str], after_seq: int = 0
) -> list[VerdictRecord]:
    """Return the verdicts on `alert_ids` whose `seq` exceeds `after_seq`, oldest first."""
    statement = verdicts.select().where(verdicts.c.seq > after_seq)
    rows = [
        row
        for batch in split_parameters(alert_ids)
        for row in reader.fetch_rows(statement.where(verdicts.c.alert_id.in_(batch)))
    ]
    return [VerdictRecord(*row) for row in sorted(rows, key=lambda row: row.seq)]


def get_last_verdict_seq(reader: Reader) -> int:
    """Return the `seq` of the newest verdict, or 0 if there is none."""
    return int(reader.fetch_scalar(sa.select(sa.func.max(verdicts.c.seq))) or 0)


def _read_selected_alerts(reader: Reader, seq_statement: sa.Select[int]) -> list[AlertRecord]:
    return read_alert_records(reader, [row.seq for row in reader.fetch_rows(seq_statement)])
