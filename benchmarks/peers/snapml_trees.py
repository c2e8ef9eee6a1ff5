"""IBM Snap ML's graph features over a one-slice window, scored by 200 XGBoost trees."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from snapml import GraphFeaturePreprocessor
from xgboost import XGBClassifier

_TRAINING_EDGE_COUNT = 60_000
# The fastest batch sizes. Per edge, a larger batch is slower to transform and faster to predict.
_EDGES_PER_TRANSFORM = 64
_EDGES_PER_PREDICTION = 4096


def train_model(stream_directory: Path, window_seconds: int) -> XGBClassifier:
    """Train realistic trees to time. An edge is positive if an endpoint has any anomalous label."""
    edges = _read_edges(stream_directory)
    labels = pd.read_parquet(stream_directory / "labels.parquet")
    anomalous_ids = labels.id[labels.label == 1]
    is_anomalous = (edges.src.isin(anomalous_ids) | edges.dst.isin(anomalous_ids)).to_numpy()
    return fit_trees(edges, is_anomalous, window_seconds)


def fit_trees(edges: pd.DataFrame, is_anomalous: np.ndarray, window_seconds: int) -> XGBClassifier:
    features = np.vstack(list(_compute_features(edges, window_seconds)))
    training_indices = np.random.default_rng(0).permutation(len(edges))[:_TRAINING_EDGE_COUNT]
    model = XGBClassifier(n_estimators=200, learning_rate=0.05, subsample=0.8, n_jobs=1)
    return model.fit(features[training_indices], is_anomalous[training_indices])


def score_stream(stream_directory: Path, window_seconds: int, model: XGBClassifier) -> None:
    """Read the edges and score them in memory. Unlike a replay, it stores and explains nothing."""
    score_edges(_read_edges(stream_directory), window_seconds, model)


def score_edges(edges: pd.DataFrame, window_seconds: int, model: XGBClassifier) -> None:
    for features in _compute_features(edges, window_seconds):
        model.get_booster().inplace_predict(features)


def _read_edges(stream_directory: Path) -> pd.DataFrame:
    return pd.read_parquet(stream_directory / "edges.parquet").sort_values("ts", kind="stable")


def _compute_features(edges: pd.DataFrame, window_seconds: int) -> Iterator[np.ndarray]:
    src, dst = pd.factorize(pd.concat([edges.src, edges.dst]))[0].reshape(2, -1)
    timestamps = edges.ts.dt.as_unit("s").astype("int64").to_numpy()
    attributes = edges.select_dtypes("number").to_numpy()
    edge_ids = np.arange(len(edges))
    rows = np.column_stack([edge_ids, src, dst, timestamps, attributes]).astype(np.float64)
    preprocessor = GraphFeaturePreprocessor()
    window_names = ("time_window", "vertex_stats_tw", "fan_tw", "degree_tw")
    preprocessor.set_params(
        {
            **dict.fromkeys(window_names, window_seconds),
            "num_threads": 1,  # gives its highest rate per CPU-second
            "degree": True,
            "vertex_stats_cols": list(range(3, rows.shape[1])),
        }
    )
    for prediction_rows in _split_batches(rows, _EDGES_PER_PREDICTION):
        batches = map(preprocessor.transform, _split_batches(prediction_rows, _EDGES_PER_TRANSFORM))
        yield np.vstack([batch[:, 3:] for batch in batches], dtype=np.float32)


def _split_batches(rows: np.ndarray, batch_size: int) -> list[np.ndarray]:
    return np.split(rows, range(batch_size, len(rows), batch_size))
