"""Records and undoes analysts' verdicts, with the labels that they produce."""

import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Literal, get_args

from egowatch.errors import EgowatchError
from egowatch.snapshots.events import Events
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.repositories.audit_log import Actor, Authentication, append_entry
from egowatch.snapshots.store.repositories.case_actions import find_action, insert_action
from egowatch.snapshots.store.repositories.case_summaries import refresh_cases
from egowatch.snapshots.store.repositories.cases import VerdictRecord, list_verdicts
from egowatch.snapshots.store.repositories.verdicts import (
    AlertSubject,
    Decision,
    get_alert_subjects,
    insert_verdicts,
    list_action_alerts,
    list_entity_verdicts,
)
from egowatch.stream.alerting.casework import ConflictError, validate_author
from egowatch.stream.alerting.verdict_labels import build_verdict_labels
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.slicing.snapshot_writer import get_open_slice

Verdict = Literal["confirmed", "dismissed", "withdrawn"]


class VerdictConflictError(ConflictError):
    """`verdicts` are the current verdicts that prevented the change, one per alert."""

    def __init__(self, message: str, verdicts: Iterable[VerdictRecord]) -> None:
        super().__init__(message)
        self.verdicts = list({record.alert_id: record for record in verdicts}.values())


def record_verdict(
    store: Store,
    alert_ids: str | Iterable[str],
    verdict: Verdict,
    analyst: str,
    note: str = "",
    *,
    after_seq: int | None = None,
    authentication: Authentication = "local",
) -> list[int]:
    """Record `verdict` on one or more alerts, with its labels, in one commit.

    Any process may call it, also while the service is running. `after_seq` is the store's last
    verdict when the analyst read the alerts: a later one on any of them raises
    `VerdictConflictError`. Returns the `seq` of one action per case, for `undo_verdict`.
    `authentication` is how `analyst` was identified, for the audit log.
    """
    if verdict not in get_args(Verdict):
        raise EgowatchError(f"a verdict is confirmed, dismissed or withdrawn, not {verdict!r}")
    validate_author(analyst, note)
    subjects = _get_subjects(store, [alert_ids] if isinstance(alert_ids, str) else alert_ids)
    ids_by_case = defaultdict(list)
    for alert_id, subject in subjects.items():
        ids_by_case[subject.case_id].append(alert_id)

    def insert_actions(commit: Commit) -> dict[str, Decision]:
        decisions: dict[str, Decision] = {}
        for case_id, ids in ids_by_case.items():
            action_seq = _insert_audited_action(
                commit, Actor(analyst, authentication), case_id, verdict, ids, note
            )
            decision = Decision(verdict, analyst, note, time.time(), action_seq)
            decisions |= dict.fromkeys(ids, decision)
        return decisions

    verdicts = dict.fromkeys(subjects, verdict)
    return _commit_verdicts(store, subjects, verdicts, after_seq, insert_actions)


def undo_verdict(
    store: Store, action_seq: int, analyst: str, *, authentication: Authentication = "local"
) -> None:
    """Restore what preceded `analyst`'s own verdict, on each alert where it is still current.

    An earlier verdict is restored with its analyst, note and time. An alert that had none reopens.
    """
    action = find_action(store, action_seq)
    if not action or action.action not in get_args(Verdict):
        raise EgowatchError(f"this store has no verdict with action number {action_seq}")
    if action.analyst != analyst:
        raise EgowatchError(f"only {action.analyst} can undo that verdict")
    log = list_verdicts(store, list_action_alerts(store, action_seq))
    current: dict[str, VerdictRecord] = {}
    preceding: dict[str, VerdictRecord | None] = {}
    for record in log:
        if record.action_seq == action_seq:
            preceding.setdefault(record.alert_id, current.get(record.alert_id))
        current[record.alert_id] = record
    restored = {
        alert_id: record
        for alert_id, record in preceding.items()
        if current[alert_id].action_seq == action_seq
    }
    if not restored:
        raise VerdictConflictError("your verdict has been replaced or undone", current.values())

    def insert_actions(commit: Commit) -> dict[str, Decision]:
        actor = Actor(analyst, authentication)
        seq = _insert_audited_action(commit, actor, action.case_id, "undone", list(restored))
        withdrawal = Decision("withdrawn", analyst, "", time.time(), seq)
        return {
            alert_id: Decision(*(getattr(record or withdrawal, name) for name in Decision._fields))
            for alert_id, record in restored.items()
        }

    verdicts = {
        alert_id: record.verdict if record else "withdrawn" for alert_id, record in restored.items()
    }
    _commit_verdicts(store, _get_subjects(store, restored), verdicts, log[-1].seq, insert_actions)


def check_conflicts(commit: Commit, alert_ids: Collection[str], after_seq: int) -> None:
    """Raise if an alert has a verdict after `after_seq`. `commit` excludes other writers."""
    if newer := list_verdicts(commit, alert_ids, after_seq):
        analysts = " and ".join(dict.fromkeys(record.analyst for record in newer))
        raise VerdictConflictError(f"{analysts} gave a verdict in the meantime", newer)


def _insert_audited_action(
    commit: Commit, actor: Actor, case_id: str, verdict: str, alert_ids: list[str], note: str = ""
) -> int:
    details = {"case_id": case_id, "alert_id": alert_ids[0], "alert_count": len(alert_ids)}
    append_entry(commit, actor, "verdict", verdict=verdict, **details)
    return insert_action(commit, case_id, verdict, actor.name, note=note, alert_ids=alert_ids)


def _get_subjects(store: Store, alert_ids: Iterable[str]) -> dict[str, AlertSubject]:
    """Return the subjects in the order of `alert_ids`, all of which must exist."""
    unique_ids = dict.fromkeys(alert_ids)
    subjects = get_alert_subjects(store, unique_ids)
    if missing := [alert_id for alert_id in unique_ids if alert_id not in subjects]:
        raise EgowatchError(f"this store has no alert {missing[0]!r}")
    return {alert_id: subjects[alert_id] for alert_id in unique_ids}


def _commit_verdicts(
    store: Store,
    subjects: dict[str, AlertSubject],
    verdicts: Mapping[str, str],
    after_seq: int | None,
    insert_actions: Callable[[Commit], dict[str, Decision]],
) -> list[int]:
    """Commit `verdicts`, by alert id, and return the `action_seq` values of their decisions."""
    entities, settings = {subject.entity for subject in subjects.values()}, store.get_settings()
    # A label depends on the earlier verdicts, so it is built again after a concurrent one.
    while subjects:
        earlier = list_entity_verdicts(store, entities)
        labels, known_at = build_verdict_labels(
            subjects, verdicts, earlier, settings, get_open_slice(store)
        )
        staged = EventBuffer(store, settings.pipeline).stage_events(Events(labels=labels))
        try:
            with store.commit() as commit:
                if after_seq is not None:
                    check_conflicts(commit, subjects, after_seq)
                if len(list_entity_verdicts(commit, entities)) == len(earlier):
                    decisions = insert_actions(commit)
                    insert_verdicts(commit, decisions, known_at)
                    refresh_cases(commit, {subject.case_id for subject in subjects.values()})
                    staged.add_to_commit(commit)
                    return sorted({decision.action_seq for decision in decisions.values()})
        except ConflictError:
            store.storage.discard_staged(file.path for file in staged.files if file)
            raise
        store.storage.discard_staged(file.path for file in staged.files if file)
    return []
