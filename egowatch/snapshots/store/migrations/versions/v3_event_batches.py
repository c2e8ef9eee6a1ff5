"""Add event batches, which advance with the watermark inside the open slice."""

import sqlalchemy as sa
from alembic import op

revision = "3_event_batches"
down_revision = "2"


def upgrade() -> None:
    json_type = sa.JSON().with_variant(sa.Text(), "postgresql")
    op.add_column("data_files", sa.Column("last_time", sa.BigInteger))
    op.create_table(
        "event_batches",
        sa.Column("start_time", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("stop_time", sa.BigInteger, nullable=False),
        sa.Column("first_slice", sa.BigInteger, nullable=False),
        sa.Column("last_slice", sa.BigInteger, nullable=False),
        sa.Column("assigned", sa.Boolean, nullable=False),
        sa.Column("model_versions", json_type, nullable=False, server_default="{}"),
        sa.Column("scored_shards", json_type, nullable=False, server_default="{}"),
    )
