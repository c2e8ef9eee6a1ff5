"""The scoring stage of a detector whose subject is `node`."""

import time
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from egowatch.config.pipeline import PipelineSettings
from egowatch.models.protocol import Detector, Scores, Subject
from egowatch.snapshots.ego import EgoGraphs
from egowatch.snapshots.events import TIME_TYPE
from egowatch.snapshots.graph_loader import GraphLoader
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.data_files import NODE_SCORE_SCHEMA
from egowatch.snapshots.store.repositories.cursors import (
    ALL_SHARDS,
    SHARD_COUNT,
    advance_cursors,
    find_pending_span,
)
from egowatch.snapshots.store.repositories.leases import Lease
from egowatch.snapshots.store.repositories.spans import Span
from egowatch.stream.scoring.assignment import assign_span_models
from egowatch.stream.scoring.thread_pool import ThreadPool
from egowatch.stream.training.registry import ModelRegistry

_GRAPHS_PER_BATCH = 4096


class NodeScoringWorker:
    """Scores each node in each slice in which it is active. Without a model the scores are null."""

    subject: Subject = "node"

    def __init__(
        self,
        store: Store,
        settings: PipelineSettings,
        registry: ModelRegistry,
        detector: str,
        graph_loader: GraphLoader,
        wait_for_training: bool,
    ) -> None:
        self._store = store
        self._settings = settings
        self._registry = registry
        self._detector = detector
        self._graph_loader = graph_loader
        self._thread_pool = ThreadPool()
        self._wait_for_training = wait_for_training

    def run_step(self, shards: Collection[int] = ALL_SHARDS, *leases: Lease) -> bool:
        """Score `shards` of one span. Return False if none is pending, or it waits for a model."""
        store, detector = self._store, self._detector
        if not (pending := find_pending_span(store, detector, shards)):
            return False
        span = assign_span_models(store, self._registry, pending[0], self._wait_for_training)
        if span is None:
            return False
        start_time, pending_shards = time.perf_counter(), pending[1]
        version = span.model_versions.get(detector)
        model = self._registry.load_model(version) if version else None
        scores = self._score_span(span, pending_shards, model)
        file = store.files.stage_table("node_scores", scores, detector=detector)
        with store.commit(*leases) as commit:
            advance_cursors(commit, detector, span, pending_shards)
            commit.add_files([file])
            commit.increment_counters(**{f"seconds_{detector}": time.perf_counter() - start_time})
        return True

    def _score_span(
        self, span: Span, shards: list[int], model: Detector[EgoGraphs] | None
    ) -> pa.Table:
        graph = self._graph_loader.load_span(span)
        nodes, slices = graph.get_active_nodes(span.first_slice, span.last_slice)
        if len(shards) < SHARD_COUNT:
            shard_mask = np.isin(graph.ids.get_hashes(nodes) % SHARD_COUNT, shards)
            nodes, slices = nodes[shard_mask], slices[shard_mask]
        score, trees_score = np.full((2, len(nodes)), np.nan, np.float32)
        if model is not None:
            keys, max_nodes = model.required_features, self._settings.ego_nodes

            def score_nodes(batch: slice) -> Scores:
                return model.score_batch(
                    graph.extract(nodes[batch], slices[batch], keys, max_nodes)
                )

            starts = range(0, len(nodes), _GRAPHS_PER_BATCH)
            batches = [slice(start, start + _GRAPHS_PER_BATCH) for start in starts]
            results = self._thread_pool.map(score_nodes, batches)
            for batch, scores in zip(batches, results, strict=True):
                score[batch] = scores.score
                if scores.trees is not None:
                    trees_score[batch] = scores.trees
        version = span.model_versions[model.name] if model else None
        columns = {
            "id": graph.ids.get_ids(nodes),
            "slice_start": pa.array(slices * int(self._settings.slice), TIME_TYPE),
            "segment": np.full(len(nodes), span.segment),
            "score": pa.array(score, from_pandas=True),
            "model_version": pa.repeat(pa.scalar(version, pa.int64()), len(nodes)),
            "trees_score": pa.array(trees_score, from_pandas=True),
            "slice": slices,
        }
        return pa.table(columns, NODE_SCORE_SCHEMA)
