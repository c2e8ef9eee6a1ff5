"""ADAEN's scoring rate and training time, compared with PyOD's isolation forest."""

from functools import partial

import numpy as np
from pyod.models.iforest import IForest

from benchmarks.measurement import Measurement, measure_cpu_seconds
from egowatch.models.adaen import ADAEN
from egowatch.models.device import use_single_thread

TRAINING_ROW_COUNT = 5000
SCORING_ROW_COUNT = 200_000
COLUMN_COUNTS = (6, 62, 165)
PEER_NAME = "PyOD IForest"


def run_benchmark() -> list[Measurement]:
    ADAEN(device="cpu").fit(_generate_table(100, 2))  # warm-up: torch's first calls are slow
    return [
        measurement
        for column_count in COLUMN_COUNTS
        for measurement in _compare_models(column_count)
    ]


def _compare_models(column_count: int) -> list[Measurement]:
    table = _generate_table(TRAINING_ROW_COUNT + SCORING_ROW_COUNT, column_count)
    training_rows, scoring_rows = np.split(table, [TRAINING_ROW_COUNT])
    model, peer_model = ADAEN(device="cpu"), IForest(random_state=0)
    fit_seconds = measure_cpu_seconds(partial(model.fit, training_rows))
    peer_fit_seconds = measure_cpu_seconds(partial(peer_model.fit, training_rows))
    refit = partial(ADAEN(device="cpu").fit, training_rows, previous=model)
    refit_seconds = measure_cpu_seconds(refit)
    with use_single_thread():  # the peer is single-threaded
        rate = _measure_scoring_rate(model, scoring_rows)
        peer_rate = _measure_scoring_rate(peer_model, scoring_rows)
    scoring_workload = f"ADAEN scoring, {column_count} columns"
    shape = f"{TRAINING_ROW_COUNT:,} rows of {column_count} columns"
    return [
        Measurement(scoring_workload, "rows/CPU-s", rate, peer_rate, PEER_NAME, "2x"),
        Measurement(f"ADAEN fit, {shape}", "CPU-s", fit_seconds, peer_fit_seconds, PEER_NAME),
        Measurement(f"ADAEN warm refit, {shape}", "CPU-s", refit_seconds),
    ]


def _measure_scoring_rate(model: ADAEN | IForest, rows: np.ndarray) -> float:
    """Return rows per CPU-second in the faster of two runs."""
    score_rows = partial(model.decision_function, rows)
    return len(rows) / min(measure_cpu_seconds(score_rows) for _ in range(2))


def _generate_table(row_count: int, column_count: int) -> np.ndarray:
    """Return correlated log-normal columns, which resemble amounts and counts."""
    rng = np.random.default_rng(0)
    correlated = rng.normal(size=(row_count, 3)) @ rng.normal(0, 0.4, (3, column_count))
    return np.exp(correlated + rng.normal(0, 0.5, (row_count, column_count)))
