"""A migrated version 1 store has the content and behaviour that the released code recorded."""

import hashlib
import json

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from egowatch.snapshots.events import TABLES, Events
from egowatch.snapshots.store.catalogue.tables import FORMAT_VERSION, schema
from egowatch.snapshots.store.repositories.alerts import read_alerts
from egowatch.snapshots.store.repositories.event_batches import list_batches
from egowatch.stream.alerting.alert import decode_alert
from egowatch.stream.alerting.recompute import recompute_alert
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.monitoring.status import get_store_status
from egowatch.stream.pipeline import Pipeline
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from egowatch.stream.training.registry import ModelRegistry
from tests.formats.recordings import POSTGRESQL, read_indexed_event_scores, read_stored_table

pytestmark = pytest.mark.parametrize(
    "recorded_store", ["replay", "sqlite", POSTGRESQL], indirect=True
)

# From the names in a recording to the current names. They are not imported from the migration, so
# that an error there is detected.
TABLE_NAMES = {"parts": "data_files", "fits": "training_jobs", "drift_periods": "drift_windows"}
COLUMN_NAMES = {
    "rows": "row_count",
    "size": "size_bytes",
    "level": "merge_level",
    "taken": "consumed_row_count",
    "through": "last_slice",
    "fit_slice": "training_slice",
    "rank": "threshold_margin",
    "figures": "metrics",
}
OUTBOX_COLUMN_NAMES = {"through": "published_seq", "found": "delivered_ids"}
KIND_NAMES = {"scores": "node_scores"}
DETECTOR_BY_RECORDED_KIND = {"scores": "graph", "event_scores": "tabular"}

TOLERANCE = {"rel": 1e-3, "abs": 1e-4}  # floating-point results differ between processors


def convert_row(recorded_table_name, recorded_row):
    names = OUTBOX_COLUMN_NAMES if recorded_table_name == "outboxes" else COLUMN_NAMES
    row = {names.get(name, name): value for name, value in recorded_row.items()}
    if "graph_model" in row:
        versions = {"graph": row.pop("graph_model"), "tabular": row.pop("tabular_model")}
        row["model_versions"] = {name: version for name, version in versions.items() if version}
    if recorded_table_name == "parts":
        row["detector"] = DETECTOR_BY_RECORDED_KIND.get(row["kind"], "")
        row["kind"] = KIND_NAMES.get(row["kind"], row["kind"])
    return row


def convert_tables(recorded_tables):
    """Return the rows that the migrated catalogue must have, by table name."""
    tables = {
        TABLE_NAMES.get(name, name): [convert_row(name, row) for row in rows]
        for name, rows in recorded_tables.items()
    }
    for row in tables["facts"]:
        if row["name"] == "identity":
            row["value"]["format_version"] = FORMAT_VERSION
    for row in tables.get("leases", ()):
        if row["name"] == "the store":
            row["epoch"] += 1  # the migration fences earlier writers
    return tables


def read_tables(store, expected_tables):
    """Return the rows of the tables in `expected_tables`, without the columns added since."""
    tables = {}
    for name, expected_rows in expected_tables.items():
        table = schema.tables[name]
        rows = store.fetch_rows(table.select().order_by(*table.primary_key))
        columns = expected_rows[0] if expected_rows else table.c.keys()
        tables[name] = [{column: row._mapping[column] for column in columns} for row in rows]
    return tables


def drop_converted_values(tables):
    """Remove what the migration converts. The tests of behaviour cover it."""
    facts = {row["name"]: row["value"] for row in tables["facts"]}
    del facts["alert_policy"]
    for key in ("position", "open_counts"):
        facts["schedule"].pop(key, None)
    converted_kinds = ("event_scores", "inbox_edges", "inbox_nodes")
    files = [row for row in tables.get("data_files", ()) if row["kind"] not in converted_kinds]
    alerts = [row | {"threshold_margin": None} for row in tables["alerts"]]
    return tables | {"facts": facts, "data_files": files, "alerts": alerts}


def flatten_values(value, path=(), excluded_keys=()):
    """Return the scalars in nested dicts and lists by their paths, for `pytest.approx`."""
    if not value or not isinstance(value, dict | list):
        return {path: repr(value) if isinstance(value, dict | list) else value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {
        scalar_path: scalar
        for key, item in items
        if key not in excluded_keys
        for scalar_path, scalar in flatten_values(item, (*path, key), excluded_keys).items()
    }


def assert_values_close(actual, expected, excluded_keys=()):
    """Compare floats within `TOLERANCE`, and all other values exactly."""
    assert flatten_values(actual, excluded_keys=excluded_keys) == {
        path: pytest.approx(value, **TOLERANCE) if isinstance(value, float) else value
        for path, value in flatten_values(expected, excluded_keys=excluded_keys).items()
    }


def compute_digest(table):
    rows_json = json.dumps(table.select(sorted(table.column_names)).to_pylist(), default=str)
    return {"row_count": len(table), "sha256": hashlib.sha256(rows_json.encode()).hexdigest()}


def test_every_catalogue_row_is_preserved(recorded_store):
    expected_tables = convert_tables(recorded_store.read_recording()["tables"])
    with recorded_store.open_store() as store:
        tables = read_tables(store, expected_tables)
    assert drop_converted_values(tables) == drop_converted_values(expected_tables)


def test_alerts_of_each_model_keep_their_order_in_the_queue(recorded_store):
    expected_tables = convert_tables(recorded_store.read_recording()["tables"])
    with recorded_store.open_store() as store:
        alerts = pd.DataFrame(read_tables(store, expected_tables)["alerts"])
    alerts["recorded_margin"] = [row["threshold_margin"] for row in expected_tables["alerts"]]
    for _, group in alerts.groupby(["model_version", "slice"]):
        assert group.sort_values("recorded_margin").threshold_margin.is_monotonic_increasing


def test_events_scores_and_alert_inputs_are_preserved(recorded_store):
    with recorded_store.open_store() as store:
        store.acquire_exclusive_lease()  # deletes every file that the catalogue does not list
        for kind, expected_digest in recorded_store.read_recording()["files"].items():
            table = read_stored_table(store, KIND_NAMES.get(kind, kind))
            if kind == "event_scores":
                table = pa.Table.from_pandas(read_indexed_event_scores(store))
            elif kind in ("inbox_edges", "inbox_nodes") and "effective_time" in table.column_names:
                # A provisional slice's rows have been sorted. The source was in order of `tN` ids.
                order = np.argsort([int(text[1:]) for text in table["event_id"].to_pylist()])
                table = table.drop_columns("effective_time").take(order)
            assert compute_digest(table) == expected_digest, kind


def test_status_and_model_states_are_preserved(recorded_store):
    recording = recorded_store.read_recording()
    with recorded_store.open_store() as store:
        status = msgspec.to_builtins(get_store_status(store))
        states = ModelRegistry(store).get_states()
    status = {key: status[key] for key in recording["status"]}
    excluded_keys = {"running", "address", "age_seconds", "filtered"}
    assert_values_close(status, recording["status"], excluded_keys)
    assert {str(version): state for version, state in states.items()} == recording["model_states"]


def test_every_model_reproduces_its_alert_score_and_reasons(recorded_store):
    with recorded_store.open_store() as store:
        alerts = [decode_alert(alert.payload) for alert in read_alerts(store)]
        alert_by_model = {alert.model_version: alert for alert in alerts}
        assert alert_by_model.keys() == ModelRegistry(store).get_states().keys()
        for alert in alert_by_model.values():
            recomputed = recompute_alert(store, alert)
            # A recorded reason has no `key`.
            assert_values_close(*map(msgspec.to_builtins, (recomputed, alert)), {"key"})


def test_events_of_a_span_that_raised_no_alerts_yet_are_scored_again(recorded_store):
    recording = recorded_store.read_recording()
    previous_span = recording["tables"]["spans"][-2]
    recorded_store.execute_sql(
        "UPDATE cursors SET through = :last WHERE stage = 'alerts'",
        last=previous_span["last_slice"],
    )
    with recorded_store.open_store() as store:
        assert read_indexed_event_scores(store).slice.max() == previous_span["last_slice"]
        settings = store.get_settings({"device": "cpu"})
        Pipeline(store, settings, live=True, wait_for_training=False).process_closed_spans()
        assert (
            len(read_indexed_event_scores(store)) == recording["files"]["event_scores"]["row_count"]
        )
        assert not list_batches(store)


def test_further_events_produce_recorded_scores_and_repeat_no_alert(recorded_store):
    directory = recorded_store.recording_directory / "continuation"
    expected_tables = convert_tables(recorded_store.read_recording("continuation/tables.json"))
    events = Events(**{name: pq.read_table(directory / f"{name}.parquet") for name in TABLES})
    with recorded_store.open_store() as store:
        settings = store.get_settings({"device": "cpu"})
        EventBuffer(store, settings.pipeline).add_events(events)
        snapshot_writer = SnapshotWriter(store, settings)
        pipeline = Pipeline(store, settings, live=True, wait_for_training=False)
        while snapshot_writer.close_slices(expected_tables["spans"][-1]["last_slice"] + 1):
            pipeline.process_closed_spans()

        for kind in DETECTOR_BY_RECORDED_KIND:
            expected_scores = pq.read_table(directory / f"{kind}.parquet").to_pandas()
            first_slice = expected_scores.slice[0]
            if kind == "scores":
                scores = read_stored_table(store, "node_scores", first_slice).to_pandas()
            else:
                scores = read_indexed_event_scores(store, first_slice)
            pd.testing.assert_frame_equal(scores, expected_scores, rtol=1e-3, atol=1e-4)
        tables = read_tables(store, expected_tables)
        alerts = [decode_alert(alert.payload) for alert in read_alerts(store)]

    for name in ("spans", "training_jobs"):
        assert_values_close(tables[name], expected_tables[name], {"closed_at"})
    # The budget selects other rows than the recorded code did, but must repeat none.
    stored_ids = [row["alert_id"] for row in recorded_store.read_recording()["tables"]["alerts"]]
    assert [alert.alert_id for alert in alerts[: len(stored_ids)]] == stored_ids
    subjects = [
        (
            alert.detector,
            alert.entity,
            alert.evidence.event.ts if alert.evidence.event else alert.slice_start,
        )
        for alert in alerts
    ]
    assert len(set(subjects)) == len(subjects) > len(stored_ids)
