"""The log of analysts' verdicts, and each alert's current verdict."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.tables import alerts, verdicts
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction, split_parameters


class AlertSubject(NamedTuple):
    entity: str
    slice: int
    case_id: str
    payload: str
    """The alert's JSON, which identifies the event of an event alert."""


class LoggedVerdict(NamedTuple):
    alert_id: str
    verdict: str
    known_at: int
    subject: AlertSubject


class Decision(NamedTuple):
    """The columns that the verdicts of one action share."""

    verdict: str
    analyst: str
    note: str
    decided_at: float
    action_seq: int


def get_alert_subjects(reader: Reader, alert_ids: Collection[str]) -> dict[str, AlertSubject]:
    query = sa.select(alerts.c.alert_id, *alerts.c[AlertSubject._fields])
    return {
        row.alert_id: AlertSubject(*row[1:])
        for batch in split_parameters(alert_ids)
        for row in reader.fetch_rows(query.where(alerts.c.alert_id.in_(batch)))
    }


def list_entity_verdicts(reader: Reader, entities: Collection[str]) -> list[LoggedVerdict]:
    """Return every verdict on an alert of one of `entities`, each entity's oldest first."""
    columns = (*verdicts.c["alert_id", "verdict", "known_at"], *alerts.c[AlertSubject._fields])
    query = sa.select(*columns).where(verdicts.c.alert_id == alerts.c.alert_id)
    query = query.order_by(verdicts.c.seq)
    return [
        LoggedVerdict(row.alert_id, row.verdict, row.known_at, AlertSubject(*row[3:]))
        for batch in split_parameters(entities)
        for row in reader.fetch_rows(query.where(alerts.c.entity.in_(batch)))
    ]


def list_action_alerts(reader: Reader, action_seq: int) -> set[str]:
    query = sa.select(verdicts.c.alert_id).filter_by(action_seq=action_seq)
    return {row.alert_id for row in reader.fetch_rows(query)}


def insert_verdicts(
    commit: Transaction, decisions: Mapping[str, Decision], known_at: Mapping[str, int]
) -> None:
    """Log `decisions` and make them current. `known_at` gives the time of each alert's label."""
    rows = [
        decision._asdict() | {"alert_id": alert_id, "known_at": known_at[alert_id]}
        for alert_id, decision in decisions.items()
    ]
    commit.execute(verdicts.insert(), rows)
    for verdict in {decision.verdict for decision in decisions.values()}:
        update = alerts.update().values(verdict=None if verdict == "withdrawn" else verdict)
        alert_ids = [key for key, decision in decisions.items() if decision.verdict == verdict]
        for batch in split_parameters(alert_ids):
            batch_update = update.where(alerts.c.alert_id.in_(batch))
            commit.execute_fenced(batch_update, "the alerts", len(batch))


def delete_entity_verdicts(commit: Transaction, entity: str) -> int:
    """Return the number of verdicts deleted."""
    alert_ids = sa.select(alerts.c.alert_id).filter_by(entity=entity)
    return commit.execute(verdicts.delete().where(verdicts.c.alert_id.in_(alert_ids))).rowcount
