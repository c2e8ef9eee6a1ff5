import tempfile
from pathlib import Path
from unittest import mock

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from egowatch.snapshots.events import EDGE_SCHEMA, LABEL_SCHEMA, Events
from egowatch.stream.kafka import external_sort
from egowatch.stream.kafka.external_sort import ExternalSorter, get_sort_times

TIME_LISTS = st.lists(st.integers(-5, 30), max_size=40)


def build_batch(edge_times, label_times):
    edges = [{"src": "a", "dst": "b", "ts": time} for time in edge_times]
    labels = [{"id": "a", "ts": -10, "known_at": time, "label": 1} for time in label_times]
    return Events(
        pa.Table.from_pylist(edges, EDGE_SCHEMA), labels=pa.Table.from_pylist(labels, LABEL_SCHEMA)
    )


def sort_into_windows(batches):
    """Return each window's rows in publishing order, as (time, table name) pairs."""
    dense_sampling = mock.patch.object(external_sort, "_SAMPLE_INTERVAL_BYTES", 100)
    with tempfile.TemporaryDirectory() as spill_directory, dense_sampling:
        return [
            [
                (time, table_name)
                for table_name, rows in window.items()
                for time in get_sort_times(table_name, rows).tolist()
            ]
            for window in ExternalSorter(batches, Path(spill_directory)).iterate_windows(400)
        ]


@given(st.lists(st.tuples(TIME_LISTS, TIME_LISTS), max_size=5))
def test_tables_are_sorted_and_labels_precede_later_edges(batch_times):
    windows = sort_into_windows(build_batch(*times) for times in batch_times)
    rows = [row for window in windows for row in window]
    for table_index, table_name in enumerate(("edges", "labels")):
        expected = sorted(time for times in batch_times for time in times[table_index])
        assert [time for time, name in rows if name == table_name] == expected
    last_edge_time = -100
    for time, table_name in rows:
        if table_name == "edges":
            last_edge_time = time
        else:
            assert time > last_edge_time


def test_window_size_is_bounded_for_equal_and_distinct_times():
    for times in ([7] * 500, range(500, 0, -1)):
        assert max(map(len, sort_into_windows([build_batch(times, [])] * 3))) < 30
