"""Key model versions, score files and thresholds by detector name, and rename tables and columns.

A migration describes two fixed formats, so it imports nothing from the package.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

_DETECTORS = ("graph", "tabular")
_TABLE_NAMES = {"parts": "data_files", "fits": "training_jobs", "drift_periods": "drift_windows"}
_COLUMN_NAMES = {
    "data_files": {
        "rows": "row_count",
        "size": "size_bytes",
        "level": "merge_level",
        "taken": "consumed_row_count",
    },
    "cursors": {"through": "last_slice"},
    "models": {"fit_slice": "training_slice"},
    "alerts": {"rank": "threshold_margin"},
    "drift_windows": {"rows": "row_count", "figures": "metrics"},
    "outboxes": {"through": "published_seq", "found": "delivered_ids"},
}
# Version 1 stored these values as lists, in this order.
_BUDGET_KEYS = (
    "last_slice",
    "period_tokens",
    "share_tokens",
    "accrued_tokens",
    "explore_tokens",
    "decayed_slice_count",
    "decayed_row_count",
)
_THRESHOLD_KEYS = (
    "model_version",
    "transformed_score",
    "integral_error",
    "total_target",
    "decayed_row_count",
)


def upgrade() -> None:
    _rename_tables_and_columns()
    _add_file_detectors()
    _merge_model_columns("spans")
    _merge_model_columns("drift_windows")
    _convert_alert_state()


def _rename_tables_and_columns() -> None:
    op.drop_index("parts_by_time")
    op.drop_index("ix_fits_state")
    for old_name, new_name in _TABLE_NAMES.items():
        op.rename_table(old_name, new_name)
        if op.get_bind().dialect.name == "postgresql":
            op.execute(f"ALTER INDEX {old_name}_pkey RENAME TO {new_name}_pkey")
    op.create_index("data_files_by_time", "data_files", ["kind", "last_slice"])
    op.create_index("ix_training_jobs_state", "training_jobs", ["state"])
    for table_name, names in _COLUMN_NAMES.items():
        for old_name, new_name in names.items():
            op.alter_column(table_name, old_name, new_column_name=new_name)


def _add_file_detectors() -> None:
    op.add_column("data_files", sa.Column("detector", sa.Text, nullable=False, server_default=""))
    op.execute(
        "UPDATE data_files SET kind = 'node_scores', detector = 'graph' WHERE kind = 'scores'"
    )
    op.execute("UPDATE data_files SET detector = 'tabular' WHERE kind = 'event_scores'")


def _merge_model_columns(table_name: str) -> None:
    json_type = sa.JSON().with_variant(sa.Text(), "postgresql")
    op.add_column(
        table_name, sa.Column("model_versions", json_type, nullable=False, server_default="{}")
    )
    columns = [sa.column(f"{detector}_model", sa.BigInteger) for detector in _DETECTORS]
    table = sa.table(table_name, sa.column("model_versions", sa.Text), *columns)
    graph, tabular = (sa.cast(column, sa.Text) for column in columns)
    # Concatenation with NULL gives NULL, which omits a detector that had no model.
    both = '"graph": ' + graph + ', "tabular": ' + tabular
    members = sa.func.coalesce(both, '"graph": ' + graph, '"tabular": ' + tabular, "")
    op.execute(table.update().values(model_versions="{" + members + "}"))
    # Batch mode rebuilds the table on SQLite, which has no DROP COLUMN before 3.35.
    table_options = {"sqlite_autoincrement": table_name == "spans"}
    with (
        _preserve_sequence(table_name),
        op.batch_alter_table(table_name, table_kwargs=table_options) as batch,
    ):
        for column in columns:
            batch.drop_column(column.name)


@contextmanager
def _preserve_sequence(table_name: str) -> Iterator[None]:
    """Rebuilding a SQLite table resets its sequence, so that deleted rows' ids would be reused."""
    connection = op.get_bind()
    sequences = sa.table("sqlite_sequence", sa.column("name"), sa.column("seq"))
    query = sa.select(sequences.c.seq).filter_by(name=table_name)
    last_id = connection.scalar(query) if connection.dialect.name == "sqlite" else None
    yield
    if last_id is not None:
        op.execute(sequences.delete().filter_by(name=table_name))
        op.execute(sequences.insert().values(name=table_name, seq=last_id))


def _convert_alert_state() -> None:
    metadata = sa.table("facts", sa.column("name", sa.Text), sa.column("value", sa.Text))
    is_alert_state = metadata.c.name == "alert_policy"
    stored = op.get_bind().scalar(sa.select(metadata.c.value).where(is_alert_state))
    if stored is None:
        return
    old = json.loads(stored)
    new = {
        "span_id": old["span"],
        "selector": old["policy"] and _convert_policy(*old["policy"]),
        "open_window": old["period"] and _convert_window(old["period"]),
        "provisional_suppressed_count": old["provisionally_held_back"],
    }
    op.execute(metadata.update().where(is_alert_state).values(value=json.dumps(new)))


def _convert_policy(budget: list[float], *thresholds: list[float]) -> dict[str, Any]:
    return {
        "budget": dict(zip(_BUDGET_KEYS, budget, strict=True)),
        "thresholds": {
            detector: dict(zip(_THRESHOLD_KEYS, threshold, strict=True))
            for detector, threshold in zip(_DETECTORS, thresholds, strict=True)
        },
    }


def _convert_window(window: dict[str, Any]) -> dict[str, Any]:
    versions = {detector: window[f"{detector}_model"] for detector in _DETECTORS}
    return {
        "first_slice": window["first_slice"],
        "last_slice": window["last_slice"],
        "row_count": window["rows"],
        "model_versions": {name: value for name, value in versions.items() if value is not None},
    }
