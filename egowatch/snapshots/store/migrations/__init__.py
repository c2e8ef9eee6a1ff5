"""Alembic migrations of the catalogue. The id of a version's last revision is its number.

The store's identity records the current version, so there is no `alembic_version` table and no
`env.py`, and opening an up-to-date store does not import Alembic.
"""

import threading
from pathlib import Path

import sqlalchemy as sa
from alembic.operations import Operations
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

# `alembic.op` is bound to one connection for the whole process.
_OPERATIONS_LOCK = threading.Lock()


def run_migrations(connection: sa.Connection, format_version: int) -> None:
    """Upgrade from `format_version` to the newest version, in the caller's transaction."""
    scripts = ScriptDirectory(Path(__file__).parent)
    newest_first = list(scripts.iterate_revisions("head", str(format_version)))
    with _OPERATIONS_LOCK, Operations.context(MigrationContext.configure(connection)):
        for script in reversed(newest_first):
            script.module.upgrade()
