from pathlib import PurePosixPath

import pandas as pd

from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.spans import get_event_totals, list_spans
from egowatch.stream.maintenance import compaction
from egowatch.stream.maintenance.compaction import compact_buffer, compact_store
from tests.stream.event_builders import generate_background_events
from tests.stream.slicing.harness import SlicingHarness
from tests.streams import generate_transfers, read_scores, replay_frames, use_small_spans

DIRECTORY_BY_DETECTOR = {
    "graph": "scores.parquet",
    "tabular": "event_scores.parquet",
    "amount": "detector_scores",
    "fan_in": "detector_scores",
}


def test_score_files_are_merged_separately_for_each_detector(
    create_harness, event_model, example_models, monkeypatch
):
    monkeypatch.setattr(compaction, "_MAX_FILES_PER_MERGE", 3)
    harness = create_harness(extra_models=[event_model, *example_models])
    for day in range(4):
        harness.add_events(generate_background_events([day], seed=day)).raise_alerts(day + 1)
    original_scores = {name: harness.read_scores(name) for name in DIRECTORY_BY_DETECTOR}

    compaction.compact_store(harness.store, harness.settings.pipeline)

    for detector, directory in DIRECTORY_BY_DETECTOR.items():
        files = harness.list_score_files(detector)
        extents = [(file.first_slice, file.last_slice, file.merge_level) for file in files]
        assert extents == [(0, 2, 1), (3, 3, 0)]
        assert {PurePosixPath(file.path).parent.name for file in files} == {directory}
        assert harness.read_scores(detector).equals(original_scores[detector])


def test_compaction_merges_files_and_spans_and_changes_no_row(tmp_path, monkeypatch):
    use_small_spans(monkeypatch)
    monkeypatch.setattr(compaction, "_UNMERGED_SPAN_COUNT", 5)
    monkeypatch.setattr(compaction, "_MAX_EXAMINED_FILES", 20)
    run = replay_frames(
        tmp_path, *generate_transfers(day_count=40, daily_edge_count=30), segment="100d"
    )
    scores = read_scores(run)
    with Store(run) as store:
        edges, totals = store.files.read_slices("edges"), get_event_totals(store)
        compact_store(store, store.get_settings().pipeline)
        merge_levels = [file.merge_level for file in store.files.list_files("edges")]
        assert merge_levels == [0] * 19 + [1] + [0] * 5
        assert len(list_spans(store)) < 12
        assert (store.files.read_slices("edges"), get_event_totals(store)) == (edges, totals)
    pd.testing.assert_frame_equal(read_scores(run), scores)


def test_buffer_compaction_bounds_the_file_count_and_loses_no_event(tmp_path):
    harness = SlicingHarness(tmp_path)
    for index in range(40):
        harness.add_edges(("a", "b", index % 3), ("c", "d", 9))
        compact_buffer(harness.store)
    # 32 of the 40 files are merged into 2.
    assert len(list((tmp_path / "inbox").iterdir())) == 2 + 40 - 32
    harness.writer.flush_slices()
    assert get_event_totals(harness.store)["edges"] == 80
