"""The console's sign-ins, which every replica reads. Only a hash of each cookie is stored."""

import time
from typing import Literal, NamedTuple

from egowatch.snapshots.store.catalogue.tables import sessions
from egowatch.snapshots.store.catalogue.transaction import Reader, Transaction
from egowatch.snapshots.store.repositories.audit_log import Actor, Authentication, append_entry

Role = Literal["viewer", "analyst"]


class Session(NamedTuple):
    cookie_hash: str
    credential_id: str  # identifies the token or the OpenID Connect settings that were used
    name: str
    role: Role
    authentication: Authentication
    expires_at: float  # wall clock, in Unix seconds


def list_sessions(reader: Reader, **column_values: str) -> list[Session]:
    """Return the unexpired sessions that have `column_values`, oldest first."""
    query = sessions.select().filter_by(**column_values).where(sessions.c.expires_at > time.time())
    return [Session(*row) for row in reader.fetch_rows(query.order_by(sessions.c.expires_at))]


def insert_session(commit: Transaction, session: Session) -> None:
    """Also deletes the expired sessions, which bounds the table's size."""
    commit.execute(sessions.delete().where(sessions.c.expires_at <= time.time()))
    commit.execute(sessions.insert().values(session._asdict()))


def revoke_sessions(commit: Transaction, actor: Actor, reason: str, **column_values: str) -> int:
    """Delete the sessions that have `column_values`, with an audit entry for each unexpired one.

    Returns the number of those entries.
    """
    revoked = list_sessions(commit, **column_values)
    commit.execute(sessions.delete().filter_by(**column_values))
    for session in revoked:
        append_entry(commit, actor, "sign_out", name=session.name, reason=reason)
    return len(revoked)
