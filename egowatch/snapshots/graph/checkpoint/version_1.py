"""The arrays of a version 1 checkpoint, whose header does not describe them.

This table describes existing files, so it never changes. It is in file order, and uses the stored
keys and stored field names of version 2.
"""

from typing import Any

import numpy as np

from egowatch.snapshots.graph.checkpoint.layout import describe_layout

_DTYPES: dict[str, np.dtype[Any]] = {
    "ids.text": np.dtype("|u1"),
    "ids.offsets": np.dtype("<i8"),
    "ids.hashes": np.dtype("<u8"),
    "ids.slots": np.dtype("<i4"),
    "timeline.versions": np.dtype(
        [
            ("slice", "<i8"),
            ("last_active_slice", "<i8"),
            ("last_event_slice", "<i8"),
            ("node", "<i4"),
            ("previous", "<i4"),
            ("jump", "<i4"),
            ("depth", "<i4"),
        ],
        align=True,
    ),
    "timeline.latest_versions": np.dtype("<i4"),
    "edge_log.edges": np.dtype(
        [
            ("slice", "<i8"),
            ("ts", "<i8"),
            ("src", "<i4"),
            ("dst", "<i4"),
            ("arrival_effect", "|i1"),
            ("expiry_effect", "|i1"),
        ],
        align=True,
    ),
    "pairs.versions": np.dtype(
        [
            ("slice", "<i8"),
            ("low_node", "<i4"),
            ("high_node", "<i4"),
            ("forward_count", "<u4"),
            ("reverse_count", "<u4"),
            ("previous", "<i4"),
        ],
        align=True,
    ),
    "pairs.slots": np.dtype("<i4"),
    "adjacency.lists": np.dtype(
        [("start", "<u4"), ("length", "<i2"), ("spare_capacity", "<i2")], align=True
    ),
    "adjacency.links": np.dtype("<i4"),
    "structure.states": np.dtype(
        [
            ("first_ts", "<i8"),
            ("previous_ts", "<i8"),
            ("last_ts", "<i8"),
            ("last_out_ts", "<i8"),
            ("last_in_ts", "<i8"),
            ("out_degree", "<u4"),
            ("in_degree", "<u4"),
            ("slice_out_degree", "<u4"),
            ("slice_in_degree", "<u4"),
            ("self_loop_count", "<u4"),
            ("successor_count", "<i4"),
            ("predecessor_count", "<i4"),
            ("mutual_count", "<i4"),
            ("new_neighbour_count", "<i4"),
            ("edge_slice_count", "<i4"),
            ("decayed_out_degree", "<f4"),
            ("decayed_in_degree", "<f4"),
        ],
        align=True,
    ),
    "paths.states": np.dtype([("float16_bits", "<u2", (6,))]),
    "labels.state_indices": np.dtype("<i4"),
    "labels.states": np.dtype(
        [
            ("slice", "<i8"),
            ("first_slice", "<i8"),
            ("last_ts", "<i8", (2,)),
            ("top_record", "<i4", (2,)),
            ("count", "<i4", (2,)),
            ("decayed_count", "<f4", (2,)),
            ("last_label", "<i4"),
            ("previous", "<i4"),
        ],
        align=True,
    ),
    "labels.records": np.dtype(
        [("slice", "<i8"), ("ts", "<i8"), ("node", "<i4"), ("previous", "<i4"), ("label", "|i1")],
        align=True,
    ),
    "labels.slots": np.dtype("<i4"),
    "attributes.record_indices": np.dtype("<i4"),
    "attributes.offsets": np.dtype("<i8"),
    "attributes.values": np.dtype("<f4"),
    "aggregates.counter_offsets": np.dtype("<i8"),
    "aggregates.counters": np.dtype([("series", "<i4"), ("count", "<u4")]),
    "aggregates.summaries": np.dtype(
        [("total", "<f8"), ("maximum", "<f4"), ("slice_total", "<f4"), ("newest_entry", "<i4")]
    ),
    "aggregates.value_offsets": np.dtype("<i8"),
    "aggregates.values": np.dtype([("value", "<f8"), ("series", "<i4")]),
    "aggregates.queue_entries": np.dtype(
        [("total", "<f8"), ("maximum", "<f4"), ("previous", "<i4"), ("is_front", "|i1")], align=True
    ),
}

VERSION_1_LAYOUTS = tuple(describe_layout(key, dtype) for key, dtype in _DTYPES.items())
