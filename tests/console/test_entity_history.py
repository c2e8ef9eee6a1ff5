import random

import pytest

from egowatch.console import entity_history
from egowatch.console.entity_history import PageCursor, read_event_page, read_score_page
from egowatch.snapshots.slices import MAX_SLICE
from tests.console.store_builders import add_data_file


@pytest.fixture
def small_read_budget(monkeypatch):
    monkeypatch.setattr(entity_history, "MAX_SCAN_FILES", 4)


def test_paging_returns_each_edge_once_when_a_slice_spans_pages(store, small_read_budget):
    rng, expected_ids = random.Random(0), []
    for file_index in range(14):
        row_count = 0 if 3 < file_index < 10 else 60 if file_index == 11 else 9
        slices = sorted(3 * file_index + rng.randrange(3) for _ in range(row_count))
        rows = [
            dict(zip(("src", "dst"), rng.sample(["a", "b"], 2), strict=True))
            | {"slice": slice_number, "event_id": f"{file_index}-{row_index}"}
            for row_index, slice_number in enumerate(slices)
        ]
        add_data_file(store, "edges", [*rows, {"src": "b", "dst": "c", "slice": 3 * file_index}])
        expected_ids += [row["event_id"] for row in rows]
    cursor, ids_by_page = PageCursor(), []
    while cursor:
        page = read_event_page(store, "edges", "a", cursor)
        ids_by_page.append(page.rows["event_id"].to_pylist())
        cursor = page.earlier_cursor
    assert [event_id for page_ids in ids_by_page for event_id in page_ids] == expected_ids[::-1]
    assert max(map(len, ids_by_page)) == entity_history.PAGE_SIZE


def test_centred_score_page_reads_whole_slices_around_the_alert(store, small_read_budget):
    for slice_number in range(12):
        for entity in "bac":
            add_data_file(
                store, "node_scores", [{"id": entity, "slice": slice_number, "score": 0.5}]
            )
    page = read_score_page(store, "a", 5, centred=True)
    assert page.rows["slice"].to_pylist() == [5, 6]
    assert (page.earlier_cursor, page.has_later_slices) == (PageCursor(4), True)


def test_downsampling_preserves_the_maximum_score(store):
    rows = [{"id": "a", "slice": index, "score": float(index == 1234)} for index in range(3000)]
    add_data_file(store, "node_scores", rows)
    scores = read_score_page(store, "a", MAX_SLICE).rows
    assert len(scores) == 400
    assert [row["slice"] for row in scores.to_pylist() if row["score"]] == [1234]
