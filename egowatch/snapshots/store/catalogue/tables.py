"""The catalogue's tables. Any change here needs a migration and a new `FORMAT_VERSION`."""

import json
from typing import Any

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
)

FORMAT_VERSION = 3

schema = MetaData()

# SQLite auto-increments only a column that is declared exactly INTEGER.
Serial = BigInteger().with_variant(Integer, "sqlite")


class _JsonText(TypeDecorator[Any]):
    """PostgreSQL's JSON types reject NaN and infinity, which a loss or a threshold may be."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: object) -> str | None:
        return None if value is None else json.dumps(value)

    def process_result_value(self, value: str | None, dialect: object) -> Any:
        return None if value is None else json.loads(value)


Json = JSON(none_as_null=True).with_variant(_JsonText(), "postgresql")

# Every release reads this table and `leases` before it knows the format version, so their stored
# names and columns never change.
metadata = Table(
    "facts",
    schema,
    Column("name", Text, primary_key=True),
    Column("value", Json),
)

leases = Table(
    "leases",
    schema,
    Column("name", Text, primary_key=True),
    Column("epoch", BigInteger, nullable=False),
)

counters = Table(
    "counters",
    schema,
    Column("name", Text, primary_key=True),
    Column("value", Double, nullable=False),
)

data_files = Table(
    "data_files",
    schema,
    Column("path", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("first_slice", BigInteger, nullable=False),
    Column("last_slice", BigInteger, nullable=False),
    Column("row_count", BigInteger, nullable=False),
    Column("size_bytes", BigInteger, nullable=False),
    Column("merge_level", Integer, nullable=False),
    Column("consumed_row_count", BigInteger, nullable=False),
    Column("detector", Text, nullable=False, server_default=""),
    Column("last_time", BigInteger),
    Index("data_files_by_time", "kind", "last_slice"),
)

spans = Table(
    "spans",
    schema,
    Column("id", Serial, primary_key=True),
    Column("first_slice", BigInteger, nullable=False),
    Column("last_slice", BigInteger, nullable=False, unique=True),
    Column("segment", BigInteger, nullable=False),
    Column("provisional", Boolean, nullable=False),
    Column("edges", BigInteger, nullable=False),
    Column("nodes", BigInteger, nullable=False),
    Column("labels", BigInteger, nullable=False),
    Column("late", BigInteger, nullable=False),
    Column("duplicates", BigInteger, nullable=False),
    Column("closed_at", Double, nullable=False),
    Column("assigned", Boolean, nullable=False, default=False),  # `model_versions` is final
    Column("model_versions", Json, nullable=False, server_default="{}"),  # by detector name
    sqlite_autoincrement=True,
)

# A row is deleted when its alerts are committed. The times are effective times.
event_batches = Table(
    "event_batches",
    schema,
    Column("start_time", BigInteger, primary_key=True, autoincrement=False),
    Column("stop_time", BigInteger, nullable=False),
    Column("first_slice", BigInteger, nullable=False),
    Column("last_slice", BigInteger, nullable=False),
    Column("assigned", Boolean, nullable=False, default=False),  # `model_versions` is final
    Column("model_versions", Json, nullable=False, server_default="{}"),  # by detector name
    Column("scored_shards", Json, nullable=False, server_default="{}"),  # by detector name
)

cursors = Table(
    "cursors",
    schema,
    Column("stage", Text, primary_key=True),  # a node detector's name, or "alerts"
    Column("shard", Integer, primary_key=True),
    Column("last_slice", BigInteger, nullable=False),
)

training_jobs = Table(
    "training_jobs",
    schema,
    Column("slice", BigInteger, primary_key=True, autoincrement=False),
    Column("segment", BigInteger, nullable=False),
    Column("starts_segment", Boolean, nullable=False),
    Column("state", Text, nullable=False, index=True),
    Column("note", Text, nullable=False, default=""),
    Column("seconds", Double),
)

models = Table(
    "models",
    schema,
    Column("version", BigInteger, primary_key=True, autoincrement=False),
    Column("detector", Text, nullable=False),
    Column("method", Text, nullable=False),
    Column("training_slice", BigInteger, nullable=False),
    Column("path", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("decision", Text, nullable=False),
    Column("summary", Json, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("first_served", BigInteger),
)

rejects = Table(
    "rejects",
    schema,
    Column("seq", Serial, primary_key=True),
    Column("payload", Text, nullable=False),  # JSON: origin, reason, record
    sqlite_autoincrement=True,
)

_QUEUE_FILTERS = ("verdict", "detector", "explore", "entity", "entity_kind", "amount")

alerts = Table(
    "alerts",
    schema,
    Column("seq", Serial, primary_key=True),  # increases in commit order, and is never reused
    Column("alert_id", Text, nullable=False, unique=True),
    Column("case_id", Text, nullable=False),
    Column("detector", Text, nullable=False),
    Column("entity", Text, nullable=False, index=True),
    Column("slice", BigInteger, nullable=False),
    Column("score", Double, nullable=False),
    # The alert's priority: its score as log-odds, on a scale that all detectors and models share.
    Column("threshold_margin", Double, nullable=False),
    Column("model_version", BigInteger, nullable=False),
    Column("explore", Boolean, nullable=False),
    Column("live", Boolean, nullable=False),
    Column("verdict", Text),  # confirmed or dismissed; null while open
    Column("payload", Text, nullable=False),  # the alert's JSON, as published
    Column("entity_kind", Text),
    Column("amount", Double),
    # These indexes cover the queue's filters, so that paging does not read the payloads.
    Index("alerts_by_rank", "threshold_margin", "seq", "slice", "case_id", *_QUEUE_FILTERS),
    Index("alerts_by_slice", "slice", "threshold_margin", "seq", "case_id", *_QUEUE_FILTERS),
    Index("alerts_by_case", "case_id", "threshold_margin", "seq", "slice", *_QUEUE_FILTERS),
    Index("alerts_by_model", "model_version", "verdict"),
    sqlite_autoincrement=True,
)

_CASE_FILTERS = (
    *("first_slice", "case_id", "status", "explore"),
    *("detectors", "entity_kinds", "amount"),
)

# Every column but `assignee` is derived from the case's alerts: see repositories/case_summaries.py.
cases = Table(
    "cases",
    schema,
    Column("case_id", Text, primary_key=True),
    Column("status", Text, nullable=False),
    Column("assignee", Text, nullable=False, server_default=""),
    Column("alert_count", BigInteger, nullable=False),
    Column("open_count", BigInteger, nullable=False),
    Column("confirmed_count", BigInteger, nullable=False),
    Column("first_slice", BigInteger, nullable=False),
    Column("last_slice", BigInteger, nullable=False),
    Column("first_seq", BigInteger, nullable=False),
    Column("last_seq", BigInteger, nullable=False),
    Column("threshold_margin", Double, nullable=False),
    Column("amount", Double),
    Column("detectors", Text, nullable=False),
    Column("entity_kinds", Text),
    Column("explore", Boolean, nullable=False),
    Index("cases_by_rank", "threshold_margin", "first_seq", "last_slice", *_CASE_FILTERS),
    Index("cases_by_slice", "last_slice", "threshold_margin", "first_seq", *_CASE_FILTERS),
    Index("cases_by_assignee", "assignee", "case_id"),
)

case_actions = Table(
    "case_actions",
    schema,
    Column("seq", Serial, primary_key=True),
    Column("case_id", Text, nullable=False, index=True),
    Column("action", Text, nullable=False),  # a verdict, undone, commented or assigned
    Column("analyst", Text, nullable=False),
    Column("note", Text, nullable=False),
    Column("folded_note", Text, nullable=False),  # for caseless search
    Column("created_at", Double, nullable=False),  # wall clock, in Unix seconds
    Column("alert_id", Text),
    Column("alert_count", BigInteger, nullable=False),
    Column("assignee", Text),
    sqlite_autoincrement=True,
)

# An alert's last row is its current verdict. An undo appends a copy of the row that it restores.
verdicts = Table(
    "verdicts",
    schema,
    Column("seq", Serial, primary_key=True),
    Column("alert_id", Text, nullable=False, index=True),
    Column("verdict", Text, nullable=False),  # confirmed, dismissed or withdrawn
    Column("analyst", Text, nullable=False),
    Column("note", Text, nullable=False),
    Column("decided_at", Double, nullable=False),  # wall clock, in Unix seconds
    Column("known_at", BigInteger, nullable=False),  # of its label: event time, in microseconds
    Column("action_seq", BigInteger, nullable=False, server_default="0", index=True),
    sqlite_autoincrement=True,
)

sessions = Table(
    "sessions",
    schema,
    Column("cookie_hash", Text, primary_key=True),
    Column("credential_id", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("role", Text, nullable=False),
    Column("authentication", Text, nullable=False),
    Column("expires_at", Double, nullable=False),  # wall clock, in Unix seconds
)

audit_log = Table(
    "audit_log",
    schema,
    Column("seq", Serial, primary_key=True),
    Column("created_at", Double, nullable=False),  # wall clock, in Unix seconds
    Column("actor", Text, nullable=False),
    Column("authentication", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("details", Json, nullable=False),
    sqlite_autoincrement=True,
)

drift_windows = Table(
    "drift_windows",
    schema,
    Column("last_slice", BigInteger, primary_key=True, autoincrement=False),
    Column("first_slice", BigInteger, nullable=False),
    Column("row_count", BigInteger, nullable=False),
    Column("metrics", Json),  # null until the window has been measured
    Column("model_versions", Json, nullable=False, server_default="{}"),  # by detector name
)

health_events = Table(
    "health_events",
    schema,
    Column("seq", Serial, primary_key=True),
    Column("slice", BigInteger, nullable=False),  # the last slice of the drift window
    Column("kind", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("message", Text, nullable=False),
    Column("raised_at", Double, nullable=False),
    sqlite_autoincrement=True,
)

partitions = Table(
    "partitions",
    schema,
    Column("topic", Text, primary_key=True),
    Column("partition", Integer, primary_key=True, autoincrement=False),
    Column("topic_id", Text, nullable=False),  # changes when a topic is deleted and recreated
    Column("next_offset", BigInteger, nullable=False),
    Column("events", BigInteger, nullable=False, default=0),  # read so far, excluding stale ones
    Column("event_time", BigInteger),  # of the last event that was not late, in microseconds
    Column("end_offset", BigInteger),  # null while no service consumes the topic
    Column("idle", Boolean, nullable=False, default=False),
)

outboxes = Table(
    "outboxes",
    schema,
    Column("name", Text, primary_key=True),  # alerts, rejects or scores
    Column("published_seq", BigInteger, nullable=False),  # every entry up to it is in the topic
    Column("topic", Text),
    Column("offsets", Json, nullable=False, default=dict),  # later entries lie after these offsets
    Column("delivered_ids", Json, nullable=False, default=list),  # later entries in the topic
)
