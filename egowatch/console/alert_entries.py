"""Decoded alerts with their queue position, status and case, loaded by id, case or entity."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.alert_queue import SortKey
from egowatch.snapshots.store.repositories.case_summaries import CaseSummary, read_case_summaries
from egowatch.snapshots.store.repositories.cases import (
    AlertRecord,
    find_alerts,
    list_case_alerts,
    list_entity_alerts,
    read_alert_records,
)
from egowatch.stream.alerting.alert import Alert, decode_alert

MAX_LISTED_ALERTS = 100


@dataclass(frozen=True)
class AlertEntry:
    sort_key: SortKey
    alert: Alert
    status: str  # open, confirmed or dismissed
    amount: float | None
    case: CaseSummary


def load_entries(store: Store, seqs: Sequence[int]) -> list[AlertEntry]:
    """Return the alerts in the order of `seqs`, omitting any that were erased concurrently."""
    return _decode_records(store, read_alert_records(store, seqs))


def find_entries(store: Store, alert_ids: Collection[str]) -> list[AlertEntry]:
    return _decode_records(store, find_alerts(store, alert_ids))


def list_case_entries(store: Store, entry: AlertEntry) -> list[AlertEntry]:
    """Return `entry`, then its case's open alerts, then its decided ones, each by priority."""
    records: list[AlertRecord] = []
    for is_open in (True, False):
        records += list_case_alerts(
            store,
            entry.alert.case_id,
            MAX_LISTED_ALERTS - 1 - len(records),
            excluded_seq=entry.sort_key.seq,
            is_open=is_open,
        )
    return [entry, *_decode_records(store, records)]


def list_entity_entries(store: Store, entity: str) -> list[AlertEntry]:
    """Return the newest alerts on `entity`, newest first."""
    return _decode_records(store, list_entity_alerts(store, entity, MAX_LISTED_ALERTS))


def _decode_records(store: Store, records: list[AlertRecord]) -> list[AlertEntry]:
    alerts = [decode_alert(record.payload) for record in records]
    cases = read_case_summaries(store, {alert.case_id for alert in alerts})
    return [
        AlertEntry(record.sort_key, alert, record.verdict or "open", record.amount, case)
        for record, alert in zip(records, alerts, strict=True)
        if (case := cases.get(alert.case_id))
    ]
