"""Add case summaries and case actions, and the amount and entity kind of alerts."""

import unicodedata

import sqlalchemy as sa
from alembic import op

revision = "3_cases"
down_revision = "3_event_batches"

_SERIAL = sa.BigInteger().with_variant(sa.Integer, "sqlite")
_ALERT_FILTERS = ("verdict", "detector", "explore", "entity", "entity_kind", "amount")
_ALERT_INDEXES = {
    "alerts_by_rank": ("threshold_margin", "seq", "slice", "case_id"),
    "alerts_by_slice": ("slice", "threshold_margin", "seq", "case_id"),
    "alerts_by_case": ("case_id", "threshold_margin", "seq", "slice"),
}
_CASE_FILTERS = (
    *("first_slice", "case_id", "status", "explore"),
    *("detectors", "entity_kinds", "amount"),
)
_SUMMARISE_CASES = """
    INSERT INTO cases (
        case_id, status, alert_count, open_count, confirmed_count, first_slice, last_slice,
        first_seq, last_seq, threshold_margin, detectors, explore
    )
    SELECT
        case_id,
        CASE WHEN count(verdict) < count(*) THEN 'open' ELSE min(verdict) END,
        count(*),
        count(*) - count(verdict),
        count(CASE WHEN verdict = 'confirmed' THEN 1 END),
        min(slice), max(slice), min(seq), max(seq), max(threshold_margin),
        ',' || {detector_names} || ',',
        count(CASE WHEN explore THEN 1 END) > 0
    FROM alerts GROUP BY case_id
"""


def upgrade() -> None:
    op.add_column("alerts", sa.Column("entity_kind", sa.Text))
    op.add_column("alerts", sa.Column("amount", sa.Double))
    for index_name, key_columns in _ALERT_INDEXES.items():
        op.drop_index(index_name)
        op.create_index(index_name, "alerts", [*key_columns, *_ALERT_FILTERS])
    _add_cases()
    _add_case_actions()


def _add_cases() -> None:
    counts = ("alert_count", "open_count", "confirmed_count")
    ranges = ("first_slice", "last_slice", "first_seq", "last_seq")
    op.create_table(
        "cases",
        sa.Column("case_id", sa.Text, primary_key=True),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("assignee", sa.Text, nullable=False, server_default=""),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in (*counts, *ranges)),
        sa.Column("threshold_margin", sa.Double, nullable=False),
        sa.Column("amount", sa.Double),
        sa.Column("detectors", sa.Text, nullable=False),
        sa.Column("entity_kinds", sa.Text),
        sa.Column("explore", sa.Boolean, nullable=False),
    )
    is_sqlite = op.get_bind().dialect.name == "sqlite"
    names = "group_concat(DISTINCT detector)" if is_sqlite else "string_agg(DISTINCT detector, ',')"
    op.execute(_SUMMARISE_CASES.format(detector_names=names))
    rank_columns = ["threshold_margin", "first_seq"]
    op.create_index("cases_by_rank", "cases", [*rank_columns, "last_slice", *_CASE_FILTERS])
    op.create_index("cases_by_slice", "cases", ["last_slice", *rank_columns, *_CASE_FILTERS])
    op.create_index("cases_by_assignee", "cases", ["assignee", "case_id"])


def _add_case_actions() -> None:
    """The verdicts of one call have equal times, and become one action per case."""
    actions = op.create_table(
        "case_actions",
        sa.Column("seq", _SERIAL, primary_key=True),
        sa.Column("case_id", sa.Text, nullable=False, index=True),
        *(
            sa.Column(name, sa.Text, nullable=False)
            for name in ("action", "analyst", "note", "folded_note")
        ),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("alert_id", sa.Text),
        sa.Column("alert_count", sa.BigInteger, nullable=False),
        sa.Column("assignee", sa.Text),
        sqlite_autoincrement=True,
    )
    action_seq = sa.Column("action_seq", sa.BigInteger, nullable=False, server_default="0")
    op.add_column("verdicts", action_seq)
    connection = op.get_bind()
    groups = connection.exec_driver_sql("""
        SELECT case_id, verdicts.verdict AS action, analyst, note, decided_at AS created_at,
            min(alert_id) AS alert_id, count(*) AS alert_count
        FROM verdicts JOIN alerts USING (alert_id)
        GROUP BY case_id, verdicts.verdict, analyst, note, decided_at ORDER BY min(verdicts.seq)
    """)
    if rows := [
        {**row, "folded_note": unicodedata.normalize("NFKC", row["note"]).casefold()}
        for row in groups.mappings()
    ]:
        connection.execute(actions.insert(), rows)
    op.execute("""
        UPDATE verdicts SET action_seq = (
            SELECT min(case_actions.seq) FROM alerts JOIN case_actions USING (case_id)
            WHERE alerts.alert_id = verdicts.alert_id AND created_at = verdicts.decided_at
        )
    """)
    op.create_index("ix_verdicts_action_seq", "verdicts", ["action_seq"])
