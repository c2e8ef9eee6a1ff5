"""The model's input for each alert, stored so that its score can be recomputed.

A row of `alert_inputs` has `alert_id` and `slice`. For a node it also has `inputs`: the ego-graph's
features as 32-bit floats, in the order of the nodes in the alert's evidence, which also holds the
ids and edges. For an event it has `kind`, `ts`, the model's columns, and as `inputs` its
behaviour features.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from egowatch.errors import EgowatchError
from egowatch.models.protocol import EventBatch
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.kernels.arrays import Array
from egowatch.snapshots.store import Store
from egowatch.snapshots.times import EPOCH
from egowatch.stream.alerting.alert import Alert


def encode_graph_inputs(graphs: EgoGraphs) -> pa.Table:
    features = graphs.features.take(graphs.row_index, axis=0)
    return pa.table({"inputs": _encode_features(features, graphs.member_ptr)})


def encode_event_inputs(batch: EventBatch, columns: tuple[str, ...]) -> pa.Table:
    present = set(batch.rows.column_names)
    rows = batch.rows.select(["kind", "ts", *(name for name in columns if name in present)])
    if batch.behaviour is None:
        return rows
    features = np.ascontiguousarray(batch.behaviour, np.float32)
    return rows.append_column("inputs", _encode_features(features, np.arange(len(batch) + 1)))


def _encode_features(features: Array, row_ptr: Array) -> pa.Array:
    buffers = [None, pa.py_buffer(row_ptr * features[0].nbytes), pa.py_buffer(features)]
    return pa.Array.from_buffers(pa.large_binary(), len(row_ptr) - 1, buffers)


def read_alert_batch(store: Store, alert: Alert, feature_keys: tuple[str, ...]) -> Any:
    """Return the batch of one row that the alert's model scored."""
    microseconds = (alert.slice_start - EPOCH) // EPOCH.resolution
    slice_number = microseconds // store.get_settings().pipeline.slice
    rows = store.files.read_slices("alert_inputs", slice_number, slice_number)
    if len(rows):
        rows = rows.filter(np.asarray(rows["alert_id"]) == alert.alert_id)
    if not len(rows):
        raise EgowatchError(f"the store has no model inputs for alert {alert.alert_id}")
    encoded = rows["inputs"][0].as_py() if "inputs" in rows.column_names else None
    if event := alert.evidence.event:
        behaviour = None if encoded is None else np.frombuffer(encoded, np.float32)[None].copy()
        return EventBatch(event.table, rows, behaviour)
    ego_graph = alert.evidence.ego_graph
    members = np.arange(len(ego_graph.nodes), dtype=np.int32)
    features = np.frombuffer(encoded or b"", np.float32)
    return EgoGraphs(
        feature_keys=feature_keys,
        features=features.reshape(len(members), len(feature_keys)).copy(),
        node_index=members,
        member_ptr=np.array([0, len(members)]),
        row_index=members,
        hop=np.array(ego_graph.hops, np.int8),
        edge_ptr=np.array([0, len(ego_graph.edges)]),
        edge_index=np.array(ego_graph.edges, np.int32).reshape(-1, 2).T.copy(),
    )
