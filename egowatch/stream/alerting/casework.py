"""Analysts' comments on cases, and the assignment of cases."""

from egowatch.errors import EgowatchError
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.repositories.case_actions import insert_action
from egowatch.snapshots.store.repositories.case_summaries import (
    CaseSummary,
    read_case_summaries,
    set_assignee,
)

MAX_ANALYST_LENGTH = 200
MAX_NOTE_LENGTH = 10_000


class ConflictError(EgowatchError):
    """Another analyst has changed the case since the caller read it. Nothing was recorded."""


def add_comment(store: Store, case_id: str, analyst: str, note: str) -> None:
    validate_author(analyst, note)
    if not note.strip():
        raise EgowatchError("a comment needs a note")
    with store.commit() as commit:
        _get_case(commit, case_id)
        insert_action(commit, case_id, "commented", analyst, note=note)


def assign_case(
    store: Store, case_id: str, analyst: str, assignee: str, expected_assignee: str
) -> None:
    """Replace `expected_assignee` with `assignee`. An empty name means that nobody has the case."""
    validate_author(analyst)
    validate_author(assignee or analyst)
    with store.commit() as commit:
        current_assignee = _get_case(commit, case_id).assignee
        if current_assignee == assignee:
            return
        if current_assignee != expected_assignee:
            raise ConflictError(f"the case is now assigned to {current_assignee or 'nobody'}")
        set_assignee(commit, case_id, assignee)
        insert_action(commit, case_id, "assigned", analyst, assignee=assignee)


def validate_author(analyst: str, note: str = "") -> None:
    if not 0 < len(analyst.strip()) <= MAX_ANALYST_LENGTH:
        raise EgowatchError(f"an analyst's name must have 1-{MAX_ANALYST_LENGTH} characters")
    if len(note) > MAX_NOTE_LENGTH:
        raise EgowatchError(f"a note may have {MAX_NOTE_LENGTH:,} characters, not {len(note):,}")
    if "\0" in analyst + note:
        raise EgowatchError("an analyst's name and note must not contain a NUL character")


def _get_case(commit: Commit, case_id: str) -> CaseSummary:
    if case := read_case_summaries(commit, [case_id]).get(case_id):
        return case
    raise EgowatchError(f"this store has no case {case_id!r}")
