"""Functions that insert rows directly into a store, so that most tests train no model."""

from datetime import timedelta

import msgspec
import numpy as np
import pyarrow as pa
import pytest

from egowatch.snapshots.store.catalogue.tables import alerts, drift_windows, models, spans
from egowatch.snapshots.store.data_files import SCHEMAS
from egowatch.snapshots.store.repositories.case_summaries import refresh_cases
from egowatch.snapshots.times import EPOCH
from egowatch.stream.alerting.alert import Alert, EgoGraph, Evidence, Link, Neighbour, Reason
from tests.streams import DAY

ON_BOTH_CATALOGUES = pytest.mark.parametrize(
    "catalogue_backend", ["sqlite", pytest.param("postgres", marks=pytest.mark.cluster)]
)


def add_alerts(store, *overrides, first_index=0):
    """Insert alert-0, alert-1 and so on, one per dict of column overrides.

    The extra keys `neighbour`, `event` and `reasons` set those parts of the payload.
    """
    rows = []
    for index, override in enumerate(overrides, first_index):
        row = {
            "alert_id": f"alert-{index}",
            "case_id": f"case-{index}",
            "detector": "graph",
            "entity": f"acct-{index}",
            "slice": 0,
            "score": 0.9,
            "threshold_margin": float(-index),
            "model_version": 1,
            "explore": False,
            "live": False,
            "verdict": None,
            "entity_kind": None,
            "amount": None,
        } | override
        entity, neighbour = row["entity"], row.pop("neighbour", "payee")
        evidence = Evidence(
            [Neighbour(neighbour, 1, 0.5, 1)],
            [Link(entity, neighbour)],
            EgoGraph([entity, neighbour], [0, 1], [1.0, 0.5], [None, 1], [(0, 1)]),
            row.pop("event", None),
        )
        reasons = row.pop("reasons", [Reason("amount", 950.0, 20.0, 1.5)])
        alert = Alert(
            **{name: row[name] for name in Alert.__struct_fields__ if name in row},
            schema_version=1,
            slice_start=EPOCH + timedelta(days=row["slice"]),
            threshold=0.5,
            probability=0.9,
            reasons=reasons,
            evidence=evidence,
        )
        rows.append(row | {"payload": msgspec.json.encode(alert).decode()})
    with store.commit() as commit:
        commit.execute(alerts.insert(), rows)
        refresh_cases(commit, {row["case_id"] for row in rows})


def add_data_file(store, kind, rows):
    """Write `rows` as one file. Their timestamps default to the start of their `slice`."""
    timestamped_rows = [
        dict.fromkeys(("ts", "known_at", "slice_start"), row["slice"] * DAY) | row for row in rows
    ]
    table = pa.Table.from_pylist(timestamped_rows, SCHEMAS[kind]).sort_by("slice")
    data_file = store.files.stage_table(
        kind, table, detector="graph" if kind == "node_scores" else ""
    )
    with store.commit() as commit:
        commit.add_files([data_file])


def add_model(store, version, detector="graph", method="trees"):
    row = {"version": version, "detector": detector, "method": method, "state": "promoted"}
    row |= {"training_slice": 0, "path": "", "decision": "", "summary": {}, "created_at": 0}
    with store.commit() as commit:
        commit.execute(models.insert().values(row))


def add_segment(store, segment, scores, method="trees"):
    """Insert a span, its model and its `scores`, which are (id, slice, score[, trees_score])."""
    version = None if method is None else segment + 1
    rows = [
        dict(zip(("id", "slice", "score", "trees_score"), row, strict=False))
        | {"segment": segment, "model_version": version}
        for row in scores
    ]
    add_data_file(store, "node_scores", rows)
    slices = [int(row["slice"]) for row in rows]
    span = {"first_slice": min(slices), "last_slice": max(slices), "segment": segment}
    span |= dict.fromkeys(("nodes", "labels", "late", "duplicates", "closed_at"), 0)
    with store.commit() as commit:
        commit.execute(spans.insert().values(span | {"edges": len(rows), "provisional": False}))
    if method:
        add_model(store, version, method=method)


def add_labels(store, labels):
    """Write `labels`, which are (id, slice, label), as one file."""
    rows = [dict(zip(("id", "slice", "label"), label, strict=True)) for label in labels]
    add_data_file(store, "labels", rows)


def add_drift_window(store, slice_number, metrics):
    """Insert a measured window of one slice, with `metrics` as its `DriftMetrics`."""
    row = {"first_slice": slice_number, "last_slice": slice_number, "row_count": 1}
    with store.commit() as commit:
        commit.execute(drift_windows.insert().values(metrics=msgspec.to_builtins(metrics), **row))


def generate_noisy_scores(slices, seed):
    """Return the arguments of `add_segment` and `add_labels` for 100 accounts in each slice."""
    rng = np.random.default_rng(seed)
    keys = [(f"acct-{index}", slice_number) for slice_number in slices for index in range(100)]
    labels = rng.random(len(keys)) < 0.2
    score_columns = (0.3 * labels + 0.7 * rng.random((2, len(keys)))).astype(np.float32).tolist()
    return (
        [(*key, *scores) for key, *scores in zip(keys, *score_columns, strict=True)],
        [(*key, int(label)) for key, label in zip(keys, labels, strict=True)],
    )
