"""Runs alert selection on generated scores, without a store.

Scores are data frames with the columns `detector`, `day`, `entity`, `score` and `is_probability`.
A detector whose name starts with `graph` scores nodes, and any other events.
"""

import json

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from egowatch.config.settings import load_settings
from egowatch.snapshots.ids import IdIndex
from egowatch.snapshots.store.repositories.alerts import ALERT_SUMMARY_SCHEMA
from egowatch.stream.alerting.budget import BudgetLimits
from egowatch.stream.alerting.recent import RecentAlerts
from egowatch.stream.alerting.scored_rows import DetectorScores, ScoredRows
from egowatch.stream.alerting.selector import SelectorState, select_alerts
from tests.streams import DAY


class SelectorHarness:
    """Keeps the state between steps as the alert worker does. `options` are settings."""

    def __init__(self, **options):
        self.suppressed_count = 0
        self.limits = BudgetLimits.from_settings(load_settings(options))
        self.state = SelectorState()
        self._recent = RecentAlerts(["graph", "graph_2"], ALERT_SUMMARY_SCHEMA.empty_table())

    def select_alerts(self, *frames, model_version=1):
        """Process one step, and return its alerts."""
        ids = IdIndex()
        scores = [
            DetectorScores(name, hash((name, model_version)), self._convert_rows(name, rows, ids))
            for name, rows in pd.concat(frames).groupby("detector")
        ]
        selected, thresholds, suppressed_count, state = select_alerts(
            scores, ids, self.limits, self.state, self._recent
        )
        stored_state = json.dumps(msgspec.to_builtins(state), allow_nan=False)
        self.state = msgspec.convert(json.loads(stored_state), SelectorState)
        self.suppressed_count += suppressed_count
        alerts = pa.table(
            {
                "entity": ids.get_ids(selected["entity"]),
                "detector": pa.array([name for name, *_ in scores]).take(selected["detector"]),
                "day": selected["tick"] // 2 / DAY,
                "threshold": thresholds,
                "threshold_margin": selected["priority"],
                "case_id": pa.repeat("case", len(selected)),
                **{name: selected[name] for name in ("slice", "model_version", "score", "explore")},
            }
        )
        self._recent.add_alerts(alerts)
        return alerts.to_pandas()

    def _convert_rows(self, detector, rows, ids):
        times = (rows["day"] * DAY).round().astype(np.int64)
        rows = rows.assign(effective_time=times, slice=times // self.limits.slice_width)
        if detector.startswith("graph"):
            table = pa.Table.from_pandas(rows.rename(columns={"entity": "id"}))
            return ScoredRows.from_node_scores(table, ids, self.limits.slice_width)
        keys = pd.util.hash_pandas_object(rows[["day", "entity", "score"]], index=False)
        rows = rows.assign(event_key=keys.to_numpy()).sort_values(["effective_time", "event_key"])
        rows["dst"] = rows["dst"].fillna(rows["entity"]) if "dst" in rows else rows["entity"]
        return ScoredRows.from_event_scores(pa.Table.from_pandas(rows), ids)


def build_rows(detector, days, scores, entities=None, is_probability=True):
    """By default, each row has a new entity."""
    days, scores = np.broadcast_arrays(np.atleast_1d(days).astype(float), scores)
    if entities is None:
        seed = abs(int(days.sum() * 1e3 + np.nansum(scores) * 1e6))
        entities = np.random.default_rng(seed).integers(2**62, size=len(days)).astype(str)
    columns = {"day": days, "entity": entities, "score": scores.astype(np.float32)}
    return pd.DataFrame(columns).assign(detector=detector, is_probability=is_probability)


def spread_days(day_count, rows_per_day, first_day=0):
    return first_day + (np.arange(day_count * rows_per_day) + 0.5) / rows_per_day


def generate_probabilities(detector, days, seed=0, mean=-6.0):
    """The log-odds are normal, and wide enough that about 3% are far above the base rate."""
    log_odds = np.random.default_rng(seed).normal(mean, 2.2, len(days))
    return build_rows(detector, days, 1 / (1 + np.exp(-log_odds)))


def generate_ordinary_scores(detector, days, seed=0, scale=0.25):
    scores = np.random.default_rng(seed).exponential(scale, len(days))
    return build_rows(detector, days, scores, is_probability=False)
