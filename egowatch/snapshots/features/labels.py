"""Each version's label features. A label counts from the slice after the one it became known in.

A label record is one label for one node and timestamp, and optionally one event. A later record for
the same node and timestamp withdraws it, unless they are for different events. Each node has a
stack of records per class, so withdrawing its last label makes the previous one the last again.
"""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from egowatch.snapshots.features.arithmetic import compute_decay, compute_elapsed_days
from egowatch.snapshots.features.built_in import LABEL_FEATURES
from egowatch.snapshots.features.request import FeatureRequest, write_feature
from egowatch.snapshots.ids import hash_strings
from egowatch.snapshots.kernels.arrays import Array, GrowableArray
from egowatch.snapshots.kernels.compilation import inline_kernel, kernel
from egowatch.snapshots.kernels.hashing import HashIndex, hash_pair, hash_pairs
from egowatch.snapshots.ragged import compute_index_map
from egowatch.snapshots.timeline.versions import LABEL, NEVER, Changes

FEATURE_KEYS = tuple(feature.key for feature in LABEL_FEATURES)
WITHDRAWN = -1
_NO_EVENT = 0

_LABEL_VALUE = np.dtype([("event", "i8"), ("ts_slice", "i8"), ("label", "i1")], align=True)
LABEL_RECORD = np.dtype(
    [
        ("slice", "i8"),
        ("ts", "i8"),
        ("event", "i8"),  # a hash of the `event_id`, or `_NO_EVENT`
        ("node", "i4"),
        ("previous", "i4"),  # the next record down the stack
        ("label", "i1"),
    ],
    align=True,
)
# A node's labels at the end of `slice`. Each pair is indexed by class: normal, then anomalous.
LABEL_STATE = np.dtype(
    [
        ("slice", "i8"),
        ("first_slice", "i8"),  # earlier records predate the node's last expiry under retention
        ("last_ts", "i8", (2,)),
        ("top_record", "i4", (2,)),
        ("count", "i4", (2,)),
        ("decayed_count", "f4", (2,)),
        ("last_label", "i4"),
        ("previous", "i4"),
        # Each event record is known after slice `ts_slice - event_lead`. 0 if there is none.
        ("event_lead", "i8"),
    ],
    align=True,
)

_EMPTY_STATE = np.zeros(1, LABEL_STATE)
_EMPTY_STATE["last_ts"], _EMPTY_STATE["last_label"] = NEVER, WITHDRAWN
_EMPTY_STATE["top_record"] = _EMPTY_STATE["previous"] = -1

_ERASED_RECORD = np.zeros(1, LABEL_RECORD)
_ERASED_RECORD["node"] = _ERASED_RECORD["previous"] = -1
_ERASED_RECORD["label"] = WITHDRAWN


def encode_labels(labels: pa.Table, slice_width: int) -> Array:
    """Return the `labels` argument of `LabelFeatures.apply_changes`."""
    values = np.zeros(len(labels), _LABEL_VALUE)
    if len(labels):
        values["label"] = labels["label"].fill_null(WITHDRAWN)
        values["ts_slice"] = np.asarray(labels["ts"].cast(pa.int64())) // slice_width
        if "event_id" in labels.column_names:
            hashes = hash_strings(labels["event_id"]).view(np.int64) | 1  # never `_NO_EVENT`
            values["event"] = np.where(labels["event_id"].is_valid(), hashes, _NO_EVENT)
    return values


class LabelFeatures:
    def __init__(self) -> None:
        self.state_indices = GrowableArray(np.int32)  # by version; -1 if it has no labels
        self.states = GrowableArray(LABEL_STATE)
        self.records = GrowableArray(LABEL_RECORD)
        self.slots = HashIndex()  # of `records`, by node, timestamp and event

    def apply_changes(
        self, changes: Changes, nodes: Array, times: Array, labels: Array, window: int
    ) -> None:
        self.state_indices.grow_by(len(changes.slices))
        if not self.states.size + len(labels):
            self.state_indices.used[changes.first_version :] = -1
            return
        self.states.reserve_capacity(len(labels))
        self.records.reserve_capacity(len(labels))
        if not self.slots.has_capacity(self.records.size + len(labels)):
            self._rebuild_index(len(labels))
        buffers = (self.state_indices.data, self.states.data, self.records.data, self.slots.data)
        sizes = (self.states.size, self.records.size)
        self.states.size, self.records.size = _apply_changes(
            *buffers, *sizes, nodes, times, labels, window, _EMPTY_STATE, changes
        )

    def fill_features(self, request: FeatureRequest, columns: Array) -> None:
        if self.states.size:
            _fill_features(self.state_indices.data, self.states.data, request, columns)

    def erase_node(self, node: int, versions: Array) -> None:
        """Erase the label records of `node`, and the label states that its `versions` can read."""
        state_indices = np.setdiff1d(self.state_indices.used[versions], [-1])
        previous_indices = np.setdiff1d(self.states.used["previous"][state_indices], [-1])
        self.states.used[np.union1d(state_indices, previous_indices)] = _EMPTY_STATE
        self.state_indices.used[versions] = -1
        records = self.records.used
        records[records["node"] == node] = _ERASED_RECORD

    def retain_versions(
        self, version_mask: NDArray[np.bool_], node_index_map: Array, last_expired_slice: int
    ) -> None:
        """Also drop the records of slices up to `last_expired_slice`, except each stack's top."""
        # Each mask has one extra element, so that indexing it with -1 is harmless.
        state_indices, states = self.state_indices.used[version_mask], self.states.used
        state_mask = np.zeros(len(states) + 1, np.bool_)
        state_mask[state_indices] = True
        state_mask[states["previous"][state_mask[:-1]]] = True
        state_index_map, states = compute_index_map(state_mask[:-1]), states[state_mask[:-1]]
        states["previous"] = state_index_map[states["previous"]]
        self.state_indices.replace_data(state_index_map[state_indices])

        records = self.records.used
        record_mask = np.append(records["slice"] > last_expired_slice, False)
        record_mask[states["top_record"]] = True
        record_index_map, records = compute_index_map(record_mask[:-1]), records[record_mask[:-1]]
        states["top_record"] = record_index_map[states["top_record"]]
        records["previous"] = record_index_map[records["previous"]]
        records["node"] = node_index_map[records["node"]]
        self.states.replace_data(states)
        self.records.replace_data(records)
        self._rebuild_index(0)

    def _rebuild_index(self, extra_count: int) -> None:
        records = self.records.used
        # A withdrawn record is never looked up. Hash it by its index, because many records with
        # one key would form a long probe sequence.
        times = np.where(records["label"] == WITHDRAWN, np.arange(len(records)), records["ts"])
        self.slots.rebuild_index(hash_pairs(records["node"], times ^ records["event"]), extra_count)


@kernel
def _apply_changes(
    state_indices: Array,
    states: Array,
    records: Array,
    slots: Array,
    state_count: int,
    record_count: int,
    nodes: Array,
    times: Array,
    labels: Array,
    window: int,
    empty_state: Array,
    changes: Changes,
) -> tuple[int, int]:
    """Return the updated `state_count` and `record_count`."""
    for index in range(len(changes.slices)):
        previous_version = changes.previous_versions[index]
        previous_state = state_indices[previous_version] if previous_version >= 0 else -1
        state_indices[changes.first_version + index] = previous_state
        if changes.types[changes.offsets[index + 1] - 1] != LABEL:  # labels are ordered last
            continue
        current_slice = changes.slices[index]
        states[state_count] = states[previous_state] if previous_state >= 0 else empty_state[0]
        state = states[state_count]
        state_indices[changes.first_version + index] = state_count
        state_count += 1
        if previous_state < 0:
            state.first_slice = state.slice = current_slice
        for label in range(2):
            state.decayed_count[label] *= compute_decay(current_slice - state.slice)
        state.slice, state.previous = current_slice, previous_state
        for change in range(changes.offsets[index], changes.offsets[index + 1]):
            if changes.types[change] == LABEL:
                row = changes.rows[change]
                record = records[record_count]
                record.slice, record.node, record.ts = current_slice, nodes[row], times[row]
                record.label, record.event = labels[row].label, labels[row].event
                if record.event != _NO_EVENT:
                    lead = max(labels[row].ts_slice - current_slice, 0) + 1
                    state.event_lead = max(state.event_lead, lead)
                    replaced = slots[_find_slot(records, slots, record.node, record.ts, _NO_EVENT)]
                    _withdraw_record(state, records, replaced, window)
                elif state.event_lead:
                    _withdraw_at_time(state, records, record.ts, labels[row].ts_slice, window)
                _push_record(state, records, slots, record_count, window)
                record_count += 1
        state.last_label = WITHDRAWN
        for label in range(2):
            top_record = state.top_record[label]
            state.last_ts[label] = records[top_record].ts if top_record >= 0 else NEVER
            if top_record > state.top_record[1 - label]:
                state.last_label = label
    return state_count, record_count


@inline_kernel
def _find_slot(records: Array, slots: Array, node: int, ts: int, event: int) -> Any:
    """Return the slot of the last record with this key, or the empty slot for a first one."""
    mask = len(slots) - 1
    slot = np.int64(hash_pair(node, ts ^ event)) & mask
    while slots[slot] >= 0:
        record = records[slots[slot]]
        if record.node == node and record.ts == ts and record.event == event:
            break
        slot = (slot + 1) & mask
    return slot


@inline_kernel
def _withdraw_at_time(state: Any, records: Array, ts: int, ts_slice: int, window: int) -> None:
    """Withdraw the node's event records at `ts`, which is in `ts_slice`."""
    for label in range(2):
        index = state.top_record[label]
        while index >= 0 and records[index].slice > ts_slice - state.event_lead:
            if records[index].ts == ts:
                _withdraw_record(state, records, index, window)
            index = records[index].previous


@inline_kernel
def _push_record(state: Any, records: Array, slots: Array, index: int, window: int) -> None:
    """Withdraw any record with the key of record `index`, then push that record."""
    record = records[index]
    slot = _find_slot(records, slots, record.node, record.ts, record.event)
    _withdraw_record(state, records, slots[slot], window)
    slots[slot] = index
    record.previous = -1
    if record.label != WITHDRAWN:
        record.previous, state.top_record[record.label] = state.top_record[record.label], index
        state.count[record.label] += 1
        state.decayed_count[record.label] += 1


@inline_kernel
def _withdraw_record(state: Any, records: Array, index: int, window: int) -> None:
    """A record at least `window` slices old can be withdrawn only from the top of its stack."""
    if index < 0 or records[index].label == WITHDRAWN:
        return
    record = records[index]
    label, age = record.label, state.slice - record.slice
    top_record = state.top_record[label]
    if record.slice < state.first_slice or (age >= window and top_record != index):
        return
    record.label = WITHDRAWN
    state.count[label] -= 1
    decayed_count = max(state.decayed_count[label] - compute_decay(age), 0.0)
    state.decayed_count[label] = decayed_count if state.count[label] else 0.0
    while top_record >= 0 and records[top_record].label == WITHDRAWN:
        top_record = records[top_record].previous
        if top_record >= 0 and state.slice - records[top_record].slice >= window:
            top_record = -1
    state.top_record[label] = top_record


@kernel
def _fill_features(
    state_indices: Array, states: Array, request: FeatureRequest, columns: Array
) -> None:
    for row in range(len(request.features)):
        as_of = request.slices[row]
        state_index = state_indices[request.versions[row]] if request.versions[row] >= 0 else -1
        if state_index >= 0 and states[state_index].slice == as_of:
            state_index = states[state_index].previous
        if state_index < 0:
            continue
        state = states[state_index]
        decay, end_time = compute_decay(as_of - state.slice), (as_of + 1.0) * request.slice_width
        values = (  # in the order of `LABEL_FEATURES`
            1.0 * (state.last_label == 1),
            1.0 * (state.last_label == 0),
            float(state.count[1]),
            float(state.count[0]),
            state.decayed_count[1] * decay,
            state.decayed_count[0] * decay,
            state.count[1] / (state.count[0] + state.count[1]),
            compute_elapsed_days(state.last_ts[1], end_time),
            compute_elapsed_days(state.last_ts[0], end_time),
        )
        for index in range(len(values)):
            write_feature(request.features, row, columns[index], values[index])
