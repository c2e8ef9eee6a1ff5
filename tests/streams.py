"""Generators of small event streams, and readers of a replay's output."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa

import egowatch
from egowatch.config.settings import load_settings
from egowatch.snapshots import graph_loader
from egowatch.snapshots.events import EDGE_SCHEMA, LABEL_SCHEMA, Events
from egowatch.snapshots.store import Store
from egowatch.stream.ingest.event_buffer import EventBuffer
from egowatch.stream.slicing import span_planning
from egowatch.stream.training.training_set import StoreTrainingSet

DAY_SECONDS = 86_400
DAY = DAY_SECONDS * 1_000_000
"""In microseconds, the unit of stored times."""

_TRAINING_FUNCTIONS = {
    "tabular": "egowatch.models.detectors.tabular.TabularTrainer.train_model",
    "unsupervised": "egowatch.models.detectors.graph._train_unsupervised",
}


def generate_transfers(day_count=24, daily_edge_count=70, account_count=400, seed=0):
    """Return frames of edges and labels, with `ts` in seconds.

    Each day has `daily_edge_count` random transfers, and 3 new anomalous accounts that receive 6
    more each. Those 3 accounts and 15 normal recipients are labelled.
    """
    rng = np.random.default_rng(seed)
    edges, labels = [], []
    for day in range(day_count):
        src, dst = rng.integers(account_count, size=(2, daily_edge_count))
        anomalous_accounts = account_count + day * 3 + np.arange(3)
        src = np.r_[src, rng.integers(account_count, size=18)]
        dst = np.r_[dst, np.repeat(anomalous_accounts, 6)]
        ts = day * DAY_SECONDS + rng.integers(DAY_SECONDS, size=len(src))
        amount = rng.lognormal(3, 1, len(src)).round(2)
        edges.append(pd.DataFrame({"src": src, "dst": dst, "ts": ts, "amount": amount}))
        rows = np.r_[np.arange(15), daily_edge_count + 6 * np.arange(3)]
        labels.append(
            pd.DataFrame({"id": dst[rows], "ts": ts[rows], "label": rows >= daily_edge_count})
        )
    edges, labels = pd.concat(edges, ignore_index=True), pd.concat(labels, ignore_index=True)
    for frame, column in ((edges, "src"), (edges, "dst"), (labels, "id")):
        frame[column] = "acct-" + frame[column].astype(str).str.zfill(4)
    return edges, labels.astype({"label": int})


def generate_card_payments(day_count=20, daily_count=200, seed=0):
    """Return labelled payments by 60 cards at 15 terminals, with `ts` in seconds.

    Each card has its own typical amount. Each day, two cards make three payments of 8 times theirs
    within an hour.
    """
    rng = np.random.default_rng(seed)
    typical_amounts, frames = rng.lognormal(3, 1, 60), []
    for day in range(day_count):
        cards = np.r_[rng.integers(60, size=daily_count), np.repeat(rng.integers(60, size=2), 3)]
        is_fraud = np.arange(len(cards)) >= daily_count
        burst_times = np.repeat(rng.integers(DAY_SECONDS - 3600, size=2), 3)
        seconds = np.r_[
            rng.integers(DAY_SECONDS, size=daily_count), burst_times + rng.integers(3600, size=6)
        ]
        amounts = typical_amounts[cards] * rng.lognormal(0, 0.3, len(cards)) * (1 + 7 * is_fraud)
        columns = {"src": cards, "dst": rng.integers(15, size=len(cards))}
        columns |= {"ts": day * DAY_SECONDS + seconds, "amount": amounts.round(2)}
        frames.append(pd.DataFrame(columns | {"label": is_fraud}))
    payments = pd.concat(frames).sort_values("ts", ignore_index=True)
    return payments.assign(event_id=[f"pay-{index}" for index in range(len(payments))])


def write_stream(directory, edges, labels=None, nodes=None):
    directory.mkdir(parents=True, exist_ok=True)
    for name, frame in (("edges", edges), ("labels", labels), ("nodes", nodes)):
        if frame is not None:
            frame.to_parquet(directory / f"{name}.parquet", index=False)
    return directory


def replay_frames(directory, edges, labels=None, nodes=None, **options):
    """Return the output directory. `detector` defaults to `trees`, which trains fastest."""
    source = write_stream(directory / "stream", edges, labels, nodes)
    egowatch.replay(source, directory / "run", **{"detector": "trees", "device": "cpu"} | options)
    return directory / "run"


def read_scores(run_directory):
    scores = pd.read_parquet(run_directory / "scores.parquet")
    return scores.sort_values(["slice_start", "id"], ignore_index=True)


def find_recipients(scores, edges):
    """Return a mask of the `scores` whose node has received an edge by their slice."""
    return scores.id.map(edges.groupby("dst").ts.min()) // DAY_SECONDS <= scores.slice


def read_event_scores(run_directory):
    scores = pd.read_parquet(run_directory / "event_scores.parquet")
    return scores.sort_values(["effective_time", "event_id"], ignore_index=True)


def read_exported_alerts(run_directory):
    return [json.loads(line) for line in (run_directory / "alerts.jsonl").read_text().splitlines()]


def read_report(run_directory):
    return json.loads((run_directory / "report.json").read_text())


def create_store(directory, **options):
    store, settings = Store(directory, create=True), load_settings(options)
    store.save_settings(settings)
    return store, settings


def buffer_events(store, events):
    """Commit `events` through a new `EventBuffer`, as a restarted process would."""
    EventBuffer(store, store.get_settings().pipeline).add_events(events)


def build_edge_events(*rows):
    """Each of `rows` is (src, dst, day) or (src, dst, day, event_id)."""
    records = [
        {"src": src, "dst": dst, "ts": int(day * DAY), "event_id": next(iter(event_id), None)}
        for src, dst, day, *event_id in rows
    ]
    return Events(edges=pa.Table.from_pylist(records, EDGE_SCHEMA))


def build_label_events(*rows):
    """Each of `rows` is a dict whose `ts` and `known_at` are in days."""
    time_columns = ("ts", "known_at")
    records = [
        row | {name: int(row[name] * DAY) for name in time_columns if name in row} for row in rows
    ]
    return Events(labels=pa.Table.from_pylist(records, LABEL_SCHEMA))


def skip_training(monkeypatch, *model_types):
    """Disable the training of `model_types`: `tabular`, `unsupervised` or `supervised`."""
    for model_type in model_types:
        if model_type == "supervised":
            monkeypatch.setattr(StoreTrainingSet, "load_labelled_nodes", lambda *_: None)
        else:
            monkeypatch.setattr(_TRAINING_FUNCTIONS[model_type], lambda *_: None)


def use_small_spans(monkeypatch):
    """Write one span per slice, and load and checkpoint the graph about every 100 events."""
    monkeypatch.setattr(span_planning, "MAX_SPAN_EVENTS", 1)
    monkeypatch.setattr(graph_loader, "MAX_SPAN_EVENTS", 100)
    monkeypatch.setattr(graph_loader, "_MIN_CHECKPOINT_EVENTS", 100)
