"""Add the console's sessions and the audit log."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "3_alert_priorities"


def upgrade() -> None:
    op.create_table(
        "sessions",
        sa.Column("cookie_hash", sa.Text, primary_key=True),
        sa.Column("credential_id", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("role", sa.Text, nullable=False),
        sa.Column("authentication", sa.Text, nullable=False),
        sa.Column("expires_at", sa.Double, nullable=False),
    )
    op.create_table(
        "audit_log",
        sa.Column("seq", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("actor", sa.Text, nullable=False),
        sa.Column("authentication", sa.Text, nullable=False),
        sa.Column("action", sa.Text, nullable=False),
        sa.Column("details", sa.JSON().with_variant(sa.Text(), "postgresql"), nullable=False),
        sqlite_autoincrement=True,
    )
