"""Edges, labels and graph scores, encoded for the behaviour kernel."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from egowatch.snapshots.event_ids import compute_content_hashes
from egowatch.snapshots.features.behaviour.encoding import (
    NO_ROWS,
    EncodedEvents,
    StreamUpdates,
    encode_events,
    encode_labels,
    encode_node_scores,
)
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout
from egowatch.snapshots.features.behaviour.records import NO_KEY


class EncodedUpdates(NamedTuple):
    """Node events are left out, since no feature of an edge depends on them."""

    hashes: NDArray[np.uint64]
    """The content hash of each of `edges`."""
    edges: EncodedEvents
    labels: EncodedEvents
    scores: EncodedEvents

    @classmethod
    def from_tables(cls, layout: BehaviourLayout, updates: StreamUpdates) -> Self:
        return cls(
            compute_content_hashes(updates.edges),
            encode_events(layout, "edges", updates.edges),
            encode_labels(updates.labels),
            encode_node_scores(updates.node_scores),
        )

    def iterate_chunks(self, row_count: int) -> Iterator[Self]:
        """Cut the rows in the kernel's order: at equal times scores, edges, and then labels."""
        tables = (self.scores, self.edges, self.labels)
        order = np.argsort(np.concatenate([rows.times[:, 0] for rows in tables]), kind="stable")
        table_indices = np.repeat(np.arange(3), [len(rows.times) for rows in tables])[order]
        starts = np.zeros(3, np.int64)
        for start in range(0, len(order), row_count):
            stops = starts + np.bincount(table_indices[start : start + row_count], minlength=3)
            ranges = list(map(np.arange, starts, stops))
            scores, edges, labels = map(EncodedEvents.take, tables, ranges)
            yield type(self)(self.hashes[ranges[1]], edges, labels, scores)
            starts = stops


class FutureOutcomes:
    """Labels or graph scores that take effect after every event read so far, indexed by key."""

    def __init__(self, rows: EncodedEvents = NO_ROWS) -> None:
        self._rows = rows
        keys = rows.keys.ravel()
        order = np.argsort(keys)[np.count_nonzero(keys == NO_KEY) :]  # NO_KEY sorts first
        self._keys, self._row_indices = keys[order], order // max(rows.keys.shape[1], 1)
        self._times = rows.times[self._row_indices, 0]
        self._first_time = self._times.min(initial=np.inf)

    def select_rows(self, event: EncodedEvents) -> EncodedEvents:
        """Return those that share a key with the one `event` and are not later than it."""
        if (time := event.times[0, 0]) < self._first_time:
            return NO_ROWS
        keys = event.keys[0]
        starts, stops = self._keys.searchsorted(keys), self._keys.searchsorted(keys, "right")
        indices: set[int] = set()
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            if start < stop:
                indices.update(
                    self._row_indices[start:stop][self._times[start:stop] <= time].tolist()
                )
        return self._rows.take(np.array(sorted(indices))) if indices else NO_ROWS


def split_at_time(rows: EncodedEvents, time: float) -> tuple[EncodedEvents, FutureOutcomes]:
    """Return the `rows` up to and including `time`, and the later ones."""
    is_future = rows.times[:, 0] > time
    return rows.take(~is_future), FutureOutcomes(rows.take(is_future))
