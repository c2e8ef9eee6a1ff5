import csv
import json
from unittest.mock import patch

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from egowatch.config.settings import load_settings
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.spans import get_event_totals
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.ingest.sources import files, open_source
from egowatch.stream.slicing.snapshot_writer import SnapshotWriter

VALID_RECORD = {"event_id": "first", "src": "a", "dst": "b", "ts": "2024-01-01", "cents": "100"}
RECORDS = st.fixed_dictionaries(
    {
        "event_id": st.sampled_from(["", "p1"]),
        "src": st.sampled_from(["a", "a", ""]),
        "dst": st.just("b"),
        "ts": st.sampled_from(["2024-01-01", "2024-01-01", "2024-01-03", "soon", "2200-01-01"]),
        "cents": st.sampled_from(["100", "100", "-5", "", "many"]),
    }
)


@settings(max_examples=15, deadline=None, derandomize=True, phases=[Phase.generate])
@given(
    st.lists(RECORDS | st.just(VALID_RECORD), min_size=10, max_size=30),
    st.sampled_from(["csv", "jsonl"]),
    st.integers(0, 2),
    st.sampled_from([300, 1 << 20]),
)
def test_every_record_is_stored_rejected_filtered_or_a_duplicate(
    tmp_path_factory, records, suffix, malformed_count, block_size
):
    directory, records = tmp_path_factory.mktemp("accounting"), [VALID_RECORD, *records]
    with (path := directory / f"edges.{suffix}").open("w") as file:
        if suffix == "csv":
            writer = csv.DictWriter(file, VALID_RECORD)
            writer.writeheader()
            writer.writerows(records)
        else:
            file.writelines(f"{json.dumps(record)}\n" for record in records)
        file.write("{oops\n" * malformed_count)
    run_settings = load_settings(derive="amount=cents / 100", where="amount > 0")
    with (
        Store(directory / "run", create=True) as store,
        patch.object(files, "BLOCK_BYTES", block_size),
    ):
        store.save_settings(run_settings)
        for events in open_source(path, run_settings.reading).read_batches():
            EventBuffer(store, run_settings.pipeline).add_events(events)
        SnapshotWriter(store, run_settings, None).flush_slices()
        counters, stored_count = store.get_counters(), len(store.files.read_slices("edges"))
        duplicate_count = get_event_totals(store)["duplicates"]

    filtered_count, reject_count = counters.get("filtered", 0), counters.get("rejects", 0)
    assert filtered_count == sum(record["cents"] in ("-5", "") for record in records)
    assert duplicate_count >= records.count(VALID_RECORD) - 1
    assert len(records) + malformed_count == (
        stored_count + reject_count + filtered_count + duplicate_count
    )
