"""Convert the alerts' margins to priorities, and keep only the tokens of the selector's state."""

import json
import math
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "3_alert_priorities"
down_revision = "3_cases"

_MAX_PRIORITY = 17.0
# The priority of an unsupervised score at about the 98th percentile, where its threshold was.
_THRESHOLD_PRIORITY = -4.0
_PAGE_SIZE = 10_000
_TOKEN_KEYS = ("period_tokens", "share_tokens")

_alerts = sa.table(
    "alerts",
    sa.column("seq", sa.BigInteger),
    sa.column("slice", sa.BigInteger),
    sa.column("score", sa.Double),
    sa.column("threshold_margin", sa.Double),
    sa.column("payload", sa.Text),
)


def upgrade() -> None:
    _convert_margins()
    op.execute(
        "UPDATE cases SET threshold_margin = "
        "(SELECT max(threshold_margin) FROM alerts WHERE alerts.case_id = cases.case_id)"
    )
    _convert_alert_state()


def _convert_margins() -> None:
    connection, columns = op.get_bind(), _alerts.c
    is_unsupervised = columns.payload.contains('"probability":null')
    shifted_margin = columns.threshold_margin + _THRESHOLD_PRIORITY
    op.execute(_alerts.update().where(is_unsupervised).values(threshold_margin=shifted_margin))
    # SQLite may be built without a logarithm.
    page = sa.select(columns.seq, columns.score).where(~is_unsupervised).order_by(columns.seq)
    update = _alerts.update().where(columns.seq == sa.bindparam("alert_seq"))
    last_seq = -1
    while rows := connection.execute(page.where(columns.seq > last_seq).limit(_PAGE_SIZE)).all():
        changes = [{"alert_seq": seq, "threshold_margin": _to_log_odds(p)} for seq, p in rows]
        connection.execute(update, changes)
        last_seq = rows[-1].seq


def _to_log_odds(probability: float) -> float:
    if not 0 < probability < 1:
        return math.copysign(_MAX_PRIORITY, probability - 0.5)
    return max(min(math.log(probability / (1 - probability)), _MAX_PRIORITY), -_MAX_PRIORITY)


def _convert_alert_state() -> None:
    metadata = sa.table("facts", sa.column("name", sa.Text), sa.column("value", sa.Text))
    is_alert_state = metadata.c.name == "alert_policy"
    stored = op.get_bind().scalar(sa.select(metadata.c.value).where(is_alert_state))
    if stored is None:
        return
    old = json.loads(stored)
    budget = _convert_budget(old["selector"]["budget"]) if old["selector"] else {}
    new = {"revision": 0, "selector": {"budget": budget}, "open_window": old["open_window"]}
    op.execute(metadata.update().where(is_alert_state).values(value=json.dumps(new)))


def _convert_budget(old: dict[str, Any]) -> dict[str, Any]:
    """The old state did not yet count the alerts of a provisional slice."""
    last_slice = old["last_slice"]
    query = sa.select(sa.func.count()).where(_alerts.c.slice > last_slice)
    provisional_count = op.get_bind().scalar(query)
    tokens = {key: old[key] - provisional_count for key in _TOKEN_KEYS}
    return tokens | {"last_slice": last_slice, "last_closed_slice": last_slice}
