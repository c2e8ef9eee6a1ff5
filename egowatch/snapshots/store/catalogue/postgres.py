"""PostgreSQL's connection options, and the advisory locks that exclude other writers."""

import sqlalchemy as sa

from egowatch.errors import EgowatchError

STALL_SECONDS = 15
"""A transaction whose client is idle for this long, paused or disconnected, is terminated."""

# Advisory locks are scoped to one database, so the numbers are arbitrary.
_WRITE_LOCK = 0x65676F
_EXCLUSIVE_WRITER_LOCK = _WRITE_LOCK + 1
_LOCK_NOT_AVAILABLE = "55P03"
_DEFAULT_OPTIONS = {
    "application_name": "egowatch",
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "tcp_user_timeout": "30000",
}
# idle_in_transaction_session_timeout does not apply within a batch of statements or a reply.
_TERMINATE_STALLED_WRITER = sa.text("""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND objid = :lock AND granted AND datname = current_database()
    AND wait_event_type = 'Client' AND state_change < now() - make_interval(secs => :seconds)
""")


def create_engine(address: str) -> sa.Engine:
    try:
        url = sa.make_url(address).set(drivername="postgresql+psycopg")
        return sa.create_engine(
            url.set(query=_DEFAULT_OPTIONS | dict(url.query)),
            pool_pre_ping=True,
            isolation_level="AUTOCOMMIT",
        )
    except ImportError as error:
        raise EgowatchError("a PostgreSQL catalogue needs the `postgres` extra") from error
    except (ValueError, sa.exc.ArgumentError):
        # The original error would quote the address and its password.
        raise EgowatchError("--catalogue takes postgresql://USER@HOST:PORT/DATABASE") from None


def begin_transaction(connection: sa.Connection) -> None:
    # At a stricter level, a writer would not see what was committed while it waited for the lock.
    begin = f"""
        BEGIN ISOLATION LEVEL READ COMMITTED;
        SET LOCAL idle_in_transaction_session_timeout = '{STALL_SECONDS}s';
        SET LOCAL lock_timeout = '{STALL_SECONDS}s';
        SELECT pg_advisory_xact_lock({_WRITE_LOCK})
    """
    while True:
        try:
            connection.exec_driver_sql(begin)
            return
        except sa.exc.OperationalError as error:
            if getattr(error.orig, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
                raise
        connection.exec_driver_sql("ROLLBACK")
        connection.execute(
            _TERMINATE_STALLED_WRITER, {"lock": _WRITE_LOCK, "seconds": STALL_SECONDS}
        )


def register_exclusive_writer(connection: sa.Connection) -> None:
    """Lasts as long as `connection`, which keepalives close within a minute of its host failing."""
    connection.exec_driver_sql(f"""
        SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET idle_session_timeout = 0;
        SELECT pg_advisory_lock_shared({_EXCLUSIVE_WRITER_LOCK})
    """)


def has_exclusive_writer(transaction: sa.Connection) -> bool:
    try_lock = f"SELECT pg_try_advisory_xact_lock({_EXCLUSIVE_WRITER_LOCK})"
    return not transaction.exec_driver_sql(try_lock).scalar()
