"""Each case's history: analysts' verdicts, undos, comments and assignments."""

import time
import unicodedata
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from egowatch.snapshots.store.catalogue.tables import case_actions, cases, verdicts
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction


@dataclass(frozen=True)
class CaseAction:
    seq: int
    case_id: str
    action: str  # a verdict, undone, commented or assigned
    analyst: str
    note: str
    created_at: float  # wall clock, in Unix seconds
    alert_id: str | None  # the first of the alerts that a verdict or an undo changed
    alert_count: int
    assignee: str | None  # of an assignment; empty if it released the case
    is_current: bool  # whether it is the current verdict of any alert


def fold_text(text: str) -> str:
    """Normalise `text` for caseless matching, which neither database provides for all letters."""
    return unicodedata.normalize("NFKC", text).casefold()


def find_action(reader: Reader, seq: int) -> CaseAction | None:
    rows = reader.fetch_rows(_select_actions().where(case_actions.c.seq == seq))
    return CaseAction(*rows[0]) if rows else None


def list_case_actions(reader: Reader, case_id: str, limit: int) -> list[CaseAction]:
    """Return the newest `limit` actions on a case, newest first."""
    query = _select_actions().where(case_actions.c.case_id == case_id)
    rows = reader.fetch_rows(query.order_by(case_actions.c.seq.desc()).limit(limit))
    return [CaseAction(*row) for row in rows]


def search_notes(reader: Reader, substring: str) -> dict[int, str]:
    """Return the notes that contain `substring`, by their action's `seq`."""
    query = case_actions.select().where(case_actions.c.note.contains(substring, autoescape=True))
    return {row.seq: row.note for row in reader.fetch_rows(query)}


def insert_action(
    commit: Transaction,
    case_id: str,
    action: str,
    analyst: str,
    *,
    note: str = "",
    alert_ids: list[str] | None = None,
    assignee: str | None = None,
) -> int:
    """Return the new action's `seq`."""
    insert = case_actions.insert().values(
        case_id=case_id,
        action=action,
        analyst=analyst,
        note=note,
        folded_note=fold_text(note),
        created_at=time.time(),
        alert_id=alert_ids[0] if alert_ids else None,
        alert_count=len(alert_ids or ()),
        assignee=assignee,
    )
    return int(commit.execute(insert.returning(case_actions.c.seq)).scalar_one())


def replace_note(commit: Transaction, seq: int, note: str) -> None:
    """Replace the note of an action, and its copy in each of the action's verdicts."""
    update = case_actions.update().filter_by(seq=seq)
    commit.execute(update.values(note=note, folded_note=fold_text(note)))
    commit.execute(verdicts.update().filter_by(action_seq=seq).values(note=note))


def delete_orphan_actions(commit: Transaction) -> None:
    """Delete the actions whose case, or whose every verdict, has been erased."""
    has_case = sa.exists().where(cases.c.case_id == case_actions.c.case_id)
    has_verdicts = sa.exists().where(verdicts.c.action_seq == case_actions.c.seq)
    is_verdict = case_actions.c.action.in_(("confirmed", "dismissed", "withdrawn"))
    commit.execute(case_actions.delete().where(~has_case | is_verdict & ~has_verdicts))


def _select_actions() -> sa.Select[Any]:
    later = verdicts.alias()
    is_replaced = sa.exists().where(
        later.c.alert_id == verdicts.c.alert_id, later.c.seq > verdicts.c.seq
    )
    is_current = sa.exists().where(verdicts.c.action_seq == case_actions.c.seq, ~is_replaced)
    *stored_names, _ = CaseAction.__annotations__
    return sa.select(*case_actions.c[tuple(stored_names)], is_current)
