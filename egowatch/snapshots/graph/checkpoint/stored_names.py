"""The name under which checkpoints store each field of a structured array.

By array key, then by the field's name in its dtype. To rename a field, change only the left side.
"""

STORED_FIELD_NAMES: dict[str, dict[str, str]] = {
    "timeline.versions": {
        "slice": "slice",
        "last_active_slice": "last_active_slice",
        "last_event_slice": "last_event_slice",
        "node": "node",
        "previous": "previous",
        "jump": "jump",
        "depth": "depth",
    },
    "edge_log.edges": {
        "slice": "slice",
        "ts": "ts",
        "src": "src",
        "dst": "dst",
        "arrival_effect": "arrival_effect",
        "expiry_effect": "expiry_effect",
    },
    "pairs.versions": {
        "slice": "slice",
        "low_node": "low_node",
        "high_node": "high_node",
        "forward_count": "forward_count",
        "reverse_count": "reverse_count",
        "previous": "previous",
    },
    "adjacency.lists": {"start": "start", "length": "length", "spare_capacity": "spare_capacity"},
    "structure.states": {
        "first_ts": "first_ts",
        "previous_ts": "previous_ts",
        "last_ts": "last_ts",
        "last_out_ts": "last_out_ts",
        "last_in_ts": "last_in_ts",
        "out_degree": "out_degree",
        "in_degree": "in_degree",
        "slice_out_degree": "slice_out_degree",
        "slice_in_degree": "slice_in_degree",
        "self_loop_count": "self_loop_count",
        "successor_count": "successor_count",
        "predecessor_count": "predecessor_count",
        "mutual_count": "mutual_count",
        "new_neighbour_count": "new_neighbour_count",
        "edge_slice_count": "edge_slice_count",
        "decayed_out_degree": "decayed_out_degree",
        "decayed_in_degree": "decayed_in_degree",
    },
    "paths.states": {"float16_bits": "float16_bits"},
    "labels.states": {
        "slice": "slice",
        "first_slice": "first_slice",
        "last_ts": "last_ts",
        "top_record": "top_record",
        "count": "count",
        "decayed_count": "decayed_count",
        "last_label": "last_label",
        "event_lead": "event_lead",
        "previous": "previous",
    },
    "labels.records": {
        "slice": "slice",
        "ts": "ts",
        "node": "node",
        "previous": "previous",
        "label": "label",
        "event": "event",
    },
    "aggregates.counters": {"series": "series", "count": "count"},
    "aggregates.summaries": {
        "total": "total",
        "maximum": "maximum",
        "slice_total": "slice_total",
        "newest_entry": "newest_entry",
    },
    "aggregates.values": {"value": "value", "series": "series"},
    "aggregates.queue_entries": {
        "total": "total",
        "maximum": "maximum",
        "previous": "previous",
        "is_front": "is_front",
    },
}
STORED_FIELD_NAMES |= {
    "links.edge_pairs.versions": STORED_FIELD_NAMES["pairs.versions"],
    "links.link_pairs.versions": STORED_FIELD_NAMES["pairs.versions"],
    "links.structure.states": STORED_FIELD_NAMES["structure.states"],
}

ADDED_FIELDS = {"labels.states": {"event_lead"}, "labels.records": {"event"}}
"""The stored names that format version 3 added, by array key. They are zero in older versions."""
