"""Generates a small payment stream for the live service, and reads the results from its store."""

import json
import random
from operator import itemgetter

import numpy as np

from egowatch.config.detector_names import GRAPH_DETECTOR, TABULAR_DETECTOR
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.alerts import read_alerts
from egowatch.stream.monitoring.status import get_store_status

SECONDS_PER_DAY = 86_400
FIRST_DAY = 19_800  # days since the Unix epoch; a multiple of SEGMENT_DAYS
WARM_UP_DAYS = 12
SEGMENT_DAYS = 60
EVENTS_PER_DAY = 60
DETECTOR_BY_KIND = {"node_scores": GRAPH_DETECTOR, "event_scores": TABULAR_DETECTOR}
DETECTOR_OPTIONS = ["--detector", "trees", "--segment", f"{SEGMENT_DAYS}d"]


def get_timestamp(day, seconds=0):
    return (FIRST_DAY + day) * SECONDS_PER_DAY + seconds


def build_edge(day, seconds=0, **fields):
    return {"src": "a", "dst": "b", "ts": get_timestamp(day, seconds)} | fields


def generate_payments(days):
    """Return edge events for `days`.

    From the last two warm-up days on, a new account each day sends anomalously large amounts to
    many others, which raises alerts.
    """
    events = []
    for day in days:
        rng = random.Random(day)
        for index in range(EVENTS_PER_DAY):
            is_anomalous = day >= WARM_UP_DAYS - 2 and index % 6 == 0
            log_mean = 9 + day / 4 if is_anomalous else 3
            events.append(
                {
                    "event_id": f"{day}-{index}",
                    "src": f"mule{day}" if is_anomalous else f"user{rng.randrange(80)}",
                    "dst": f"user{rng.randrange(80)}",
                    "ts": get_timestamp(day, 60 + index * 1000),
                    "amount": round(rng.lognormvariate(log_mean, 0.5), 2),
                }
            )
    return events


def write_payment_days(directory, days, extra_messages=()):
    path = directory / f"days-{days[0]}-{days[-1]}.jsonl"
    path.write_text(
        "".join(f"{json.dumps(event)}\n" for event in [*generate_payments(days), *extra_messages])
    )
    return path


def read_status(store_path):
    with Store(store_path) as store:
        return get_store_status(store)


def read_stored_rows(store_path, kind="edges"):
    """Scores are those of the built-in detectors."""
    with Store(store_path) as store:
        detector = DETECTOR_BY_KIND.get(kind, "")
        return store.files.read_slices(kind, detector=detector).to_pylist()


def read_stored_alerts(store_path, live_only=False):
    with Store(store_path) as store:
        return [json.loads(alert.payload) for alert in read_alerts(store, live_only=live_only)]


def get_alert_ids(alerts):
    return sorted(alert["alert_id"] for alert in alerts)


def assert_same_scores(actual_store, expected_store):
    for kind, get_key in (
        ("node_scores", itemgetter("slice", "id", "slice_start", "segment", "model_version")),
        ("event_scores", itemgetter("effective_time", "event_id", "model_version")),
    ):
        tables = [
            sorted(read_stored_rows(store_path, kind), key=get_key)
            for store_path in (actual_store, expected_store)
        ]
        actual_keys, expected_keys = (list(map(get_key, rows)) for rows in tables)
        assert actual_keys == expected_keys
        scores = [np.array([row["score"] for row in rows], float) for rows in tables]
        assert np.isfinite(scores[0]).any()
        np.testing.assert_allclose(*scores, atol=1e-4)
