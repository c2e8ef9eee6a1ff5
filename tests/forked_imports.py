"""The fork server imports this once. It must start no thread and open no connection."""

import importlib

import pyarrow as pa

from egowatch.snapshots.events import Events
from egowatch.snapshots.graph import TemporalGraph
from egowatch.snapshots.store.data_files import SCHEMAS

for name in (
    "egowatch.api",
    "egowatch.cli.app",
    "egowatch.models.detectors.graph.fitting",
    "egowatch.models.detectors.graph.unsupervised",
    "egowatch.models.detectors.tabular.training",
    "egowatch.stream.kafka.publisher",
    "egowatch.stream.pipeline",
    "egowatch.stream.service.lifecycle",
    "faust.agents",
    "faust.app",
    "faust.transport.drivers.aiokafka",
    "xgboost",
):
    importlib.import_module(name)

# Loading the graph's kernels takes as long as the imports.
edges = pa.Table.from_pylist([{"src": "a", "dst": "b", "ts": 0, "slice": 0}], SCHEMAS["edges"])
graph = TemporalGraph(1)
active = graph.append_events(
    Events(edges, *(SCHEMAS[name].empty_table() for name in ("nodes", "labels")))
)
graph.extract(active.nodes, active.slices, graph.get_feature_keys(0))
graph.ids.get_ids(active.nodes)
