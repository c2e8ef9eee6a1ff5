"""A store with a `SnapshotWriter`, for tests that buffer events and close slices."""

from egowatch.stream.slicing.snapshot_writer import SnapshotWriter
from tests.streams import buffer_events, build_edge_events, build_label_events, create_store


class SlicingHarness:
    def __init__(self, directory, **options):
        self.store, self.settings = create_store(directory, **options)
        self.writer = self.create_writer()

    def create_writer(self, segment_boundaries=None):
        return SnapshotWriter(self.store, self.settings, segment_boundaries)

    def add_edges(self, *rows):
        buffer_events(self.store, build_edge_events(*rows))

    def add_labels(self, *rows):
        buffer_events(self.store, build_label_events(*rows))

    def close_slices(self, before_slice):
        while self.writer.close_slices(before_slice):
            pass

    def read_rows(self, table_name, *columns):
        """Return the snapshot rows of `table_name`, as tuples of `columns`."""
        rows = self.store.files.read_slices(table_name).to_pylist()
        return [tuple(row[column] for column in columns) for row in rows]
