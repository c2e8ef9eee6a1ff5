"""Generates the store of the `console` benchmark: a million alerts and ten million scores."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import sqlalchemy as sa

from egowatch.config.detector_names import GRAPH_DETECTOR, TABULAR_DETECTOR
from egowatch.config.settings import load_settings
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.catalogue.tables import alerts, case_actions, spans, verdicts
from egowatch.snapshots.store.data_files import SCHEMAS
from egowatch.snapshots.store.repositories.case_summaries import refresh_cases
from egowatch.snapshots.times import EPOCH
from egowatch.stream.alerting.alert import Alert, EgoGraph, Evidence, Reason

ALERT_COUNT = 1_000_000
ACCOUNT_COUNT = 500_000
SPAN_COUNT = 40
SLICES_PER_SPAN = 10
ROWS_PER_SLICE = 25_000

_MICROSECONDS_PER_DAY = 86_400_000_000


def generate_store(directory: Path, catalogue: str | None = None) -> None:
    with Store(directory, catalogue, create=True) as store:
        store.save_settings(load_settings(alert_budget="2500/1d"))
        _insert_alerts(store)
        _insert_verdicts(store)
        with store.commit() as commit:
            rows = commit.fetch_rows(sa.select(alerts.c.case_id).distinct())
            refresh_cases(commit, [row.case_id for row in rows])
        _add_spans(store)


def _insert_alerts(store: Store) -> None:
    """One case has a tenth of the alerts, and the others up to three. 1 in 20 has a verdict."""
    series = sa.select(sa.cast(sa.literal(0), sa.BigInteger).label("n")).cte(recursive=True)
    index = series.union_all(sa.select(series.c.n + 1).where(series.c.n < ALERT_COUNT - 1)).c.n
    alert_id = "alert-" + sa.cast(index, sa.Text)
    case_id = "case-" + sa.cast(sa.case((index % 10 == 0, 0), else_=1 + index // 3), sa.Text)
    entity = "acct-" + sa.cast(index % ACCOUNT_COUNT, sa.Text)
    payload: sa.ColumnElement[Any] = sa.literal(_build_payload_template())
    for placeholder, value in (("ALERT", alert_id), ("CASE", case_id), ("ENTITY", entity)):
        payload = sa.func.replace(payload, placeholder, value)
    columns: dict[str, sa.ColumnElement[Any]] = {
        "alert_id": alert_id,
        "case_id": case_id,
        "entity": entity,
        "detector": sa.case((index % 7 == 0, TABULAR_DETECTOR), else_=GRAPH_DETECTOR),
        "slice": index // (ALERT_COUNT // (SPAN_COUNT * SLICES_PER_SPAN)),
        "score": sa.literal(0.9),
        "threshold_margin": index * 611_953 % 1_000_003 / 1_000_003.0,
        "model_version": 1 + index // (ALERT_COUNT // 10),
        "explore": sa.literal(False),
        "live": sa.literal(False),
        "verdict": sa.case((index % 40 == 1, "confirmed"), (index % 40 == 2, "dismissed")),
        "payload": payload,
        "amount": index * 7_919 % 100_003 / 10.0,
    }
    with store.commit() as commit:
        commit.execute(alerts.insert().from_select(list(columns), sa.select(*columns.values())))


def _build_payload_template() -> str:
    """Return the JSON of an alert, with the placeholders ALERT, CASE and ENTITY for its ids."""
    ego_graph = EgoGraph(
        nodes=["ENTITY", *(f"acct-{index}" for index in range(11))],
        hops=[0] + [1] * 11,
        weights=[0.1] * 12,
        labels=[None] * 12,
        edges=[(0, index) for index in range(1, 12)],
    )
    alert = Alert(
        schema_version=1,
        alert_id="ALERT",
        case_id="CASE",
        detector=GRAPH_DETECTOR,
        entity="ENTITY",
        slice_start=EPOCH,
        score=0.9,
        threshold=0.5,
        probability=0.9,
        model_version=1,
        explore=False,
        reasons=[Reason(f"feature {index}", 12.5, 1.0, 0.4) for index in range(5)],
        evidence=Evidence(neighbours=[], edges=[], ego_graph=ego_graph, event=None),
    )
    return msgspec.json.encode(alert).decode()


def _insert_verdicts(store: Store) -> None:
    """Insert an action and a verdict record for each alert whose `verdict` column is set."""
    note, zero = sa.literal("spoke to the customer"), sa.literal(0)
    shared = {"alert_id": alerts.c.alert_id, "analyst": sa.literal("an analyst"), "note": note}
    action = {"seq": alerts.c.seq, "case_id": alerts.c.case_id, "action": alerts.c.verdict}
    action_extras = {"folded_note": note, "created_at": zero, "alert_count": sa.literal(1)}
    verdict = {"verdict": alerts.c.verdict, "action_seq": alerts.c.seq}
    columns_by_table: dict[sa.Table, dict[str, Any]] = {
        case_actions: {**shared, **action, **action_extras},
        verdicts: {**shared, **verdict, "decided_at": zero, "known_at": zero},
    }
    with store.commit() as commit:
        for table, columns in columns_by_table.items():
            labelled_columns = (column.label(name) for name, column in columns.items())
            decided_alerts = sa.select(*labelled_columns).where(alerts.c.verdict != "")
            commit.execute(table.insert().from_select(list(columns), decided_alerts))


def _add_spans(store: Store) -> None:
    """Add ten million edges and node scores in five segments, with a label on one row in fifty."""
    rng = np.random.default_rng(0)
    account_ids = pa.array(f"acct-{index}" for index in range(ACCOUNT_COUNT))
    row_count = SLICES_PER_SPAN * ROWS_PER_SLICE
    nulls = pa.nulls(row_count, pa.string())
    for span_index in range(SPAN_COUNT):
        first_slice, segment = span_index * SLICES_PER_SPAN, span_index * 5 // SPAN_COUNT
        slices = first_slice + np.arange(row_count) // ROWS_PER_SLICE
        timestamps = slices * _MICROSECONDS_PER_DAY
        ids = account_ids.take(rng.permutation(ACCOUNT_COUNT)[:row_count])
        scores = rng.random(row_count, np.float32)
        labels = (rng.random(row_count) < scores**8).astype(np.int8)
        segments, model_versions = np.full(row_count, segment), np.ones(row_count, int)
        edge_table = pa.table(
            [ids, ids[::-1], timestamps, nulls, nulls, slices], schema=SCHEMAS["edges"]
        )
        score_table = pa.table(
            [ids, timestamps, segments, scores, model_versions, scores, slices],
            schema=SCHEMAS["node_scores"],
        )
        label_table = pa.table(
            [ids, timestamps, labels, timestamps, nulls, slices], schema=SCHEMAS["labels"]
        )
        files = [
            store.files.stage_table("edges", edge_table),
            store.files.stage_table("node_scores", score_table, detector=GRAPH_DETECTOR),
            store.files.stage_table("labels", label_table.take(np.arange(0, row_count, 50))),
        ]
        insert_span = spans.insert().values(
            first_slice=first_slice,
            last_slice=int(slices[-1]),
            segment=segment,
            provisional=False,
            edges=row_count,
            nodes=0,
            labels=row_count // 50,
            late=0,
            duplicates=0,
            closed_at=span_index,
        )
        with store.commit() as commit:
            commit.add_files(files)
            commit.execute(insert_span)
