"""Writes the sample store of the current format version: `python -m tests.formats.make_store`.

Run it when `FORMAT_VERSION` increases. The sample stores of released versions never change.
"""

import json
import shutil
import tempfile
from pathlib import Path
from unittest.mock import patch

import pandas as pd

from egowatch.snapshots import graph_loader
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.catalogue.tables import FORMAT_VERSION
from egowatch.snapshots.store.repositories.spans import get_event_totals
from egowatch.stream.alerting.verdicts import record_verdict
from egowatch.stream.output_directory import REPLAY
from egowatch.stream.slicing import span_planning
from tests.streams import generate_transfers, read_exported_alerts, replay_frames

OPTIONS = {"detector": "blend", "segment": "6d", "retention": "4d", "label_delay": "1d"}


def generate_frames():
    """Return edges, labels and nodes. One edge is invalid, and one has an outlying amount."""
    edges, labels = generate_transfers(day_count=9, daily_edge_count=25, account_count=60)
    edges["event_id"] = [f"t{index}" for index in range(len(edges))]
    edges["channel"] = ["web" if index % 3 else "app" for index in range(len(edges))]
    edges.loc[len(edges) - 30, "amount"] = 1e6
    edges.loc[0, "src"] = None
    nodes = pd.DataFrame({"id": sorted(set(edges.dst)), "ts": 0})
    return edges, labels, nodes.assign(age=nodes.index)


def main():
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        patch.object(graph_loader, "_MIN_CHECKPOINT_EVENTS", 100),
        patch.object(span_planning, "MAX_SPAN_EVENTS", 200),
    ):
        store_path = replay_frames(Path(temporary_directory), *generate_frames(), **OPTIONS)
        with Store(store_path) as store:
            last_alert_id = read_exported_alerts(store_path)[-1]["alert_id"]
            record_verdict(store, last_alert_id, "confirmed", "test", "a note")
            (store_path / "totals.json").write_text(json.dumps(get_event_totals(store)))
            with store.commit() as commit:
                # The replay's request contains local paths.
                commit.set_metadata(REPLAY, {"request": None, "finished": True})
            store.database.vacuum_tables()
        for file_name in ("report.html", "report.json", "writer.lock"):
            (store_path / file_name).unlink(missing_ok=True)
        shutil.make_archive(Path(__file__).with_name(f"store-{FORMAT_VERSION}"), "zip", store_path)


if __name__ == "__main__":
    main()
