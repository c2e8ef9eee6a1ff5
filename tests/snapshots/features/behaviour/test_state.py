"""The oracle computes each feature from its definition, over all earlier rows of a data frame."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from egowatch.errors import EgowatchError
from egowatch.snapshots.features.behaviour.declarations import parse_feature_key
from egowatch.snapshots.features.behaviour.encoding import (
    StreamUpdates,
    encode_event,
    encode_events,
)
from egowatch.snapshots.features.behaviour.layout import BehaviourLayout, TableLayout
from egowatch.snapshots.features.behaviour.scopes import ScopeType
from egowatch.snapshots.features.behaviour.state import BehaviourState

HOUR = 3600 * 10**6
DAY = 24 * HOUR
HALF_LIVES = {"5m": HOUR / 12, "1h": HOUR, "1d": DAY, "7d": 7 * DAY, "30d": 30 * DAY}
LAYOUT = BehaviourLayout(
    TableLayout(
        ("src", "dst", "entity_device"),
        ("sender", "receiver", "device"),
        ("num_amount", "num_fee"),
        ("text_channel",),
    ),
    TableLayout(("id",), ("node",), ("num_amount",)),
)
TIME = "effective_time"


def generate_stream(seed, row_count=90, entity_count=5):
    """Return frames with ties, self-loops, nulls, late rows, withdrawals and times before 1970."""
    rng = np.random.default_rng(seed)
    times = np.cumsum(rng.choice([0, HOUR // 60, HOUR, DAY], row_count)) - 5 * DAY

    def create_frame(*id_columns):
        frame = pd.DataFrame({TIME: np.sort(rng.choice(times, row_count))})
        frame["ts"] = frame[TIME] - rng.choice([0, 0, 30 * HOUR], row_count)
        for name in id_columns:
            frame[name] = [f"n{index}" for index in rng.integers(entity_count, size=row_count)]
        return frame

    def add_nulls(values):
        return pd.Series(values).where(rng.random(row_count) > 0.2)

    edges, nodes = create_frame("src", "dst", "entity_device"), create_frame("id")
    edges["entity_device"] = add_nulls(edges.entity_device)
    edges["text_channel"] = add_nulls(rng.choice(["shop", "web"], row_count))
    edges["num_fee"] = add_nulls(rng.integers(-2, 3, row_count))
    for frame in (edges, nodes):
        frame["num_amount"] = add_nulls(rng.lognormal(3, 2, row_count))
    labels = create_frame("id", "entity_dst", "entity_device")
    labels["label"] = add_nulls(rng.integers(2, size=row_count)).astype("Int8")
    is_on_edge = rng.random(row_count) < 0.7
    labels["entity_src"] = labels.id
    labels.loc[~is_on_edge, ["entity_src", "entity_dst", "entity_device"]] = None
    labels["event_id"] = labels.index.astype(str)
    scores = create_frame("id").drop(columns="ts")
    scores["score"] = add_nulls(rng.random(row_count))
    scores["is_probability"] = rng.random(row_count) < 0.5
    return edges, nodes, labels, scores


def build_updates(frames, start=-np.inf, stop=np.inf):
    parts = (frame[frame[TIME].between(start, stop, inclusive="left")] for frame in frames)
    return StreamUpdates(*(pa.Table.from_pandas(part, preserve_index=False) for part in parts))


def compute_signed_log(values):
    return np.sign(values) * np.log1p(np.abs(values))


def divide(value, divisor):
    return value / divisor if divisor else np.nan


def compute_z_score(earlier_logs, log):
    if not len(earlier_logs):
        return np.nan
    return (log - earlier_logs.mean()) / np.sqrt(earlier_logs.var() + 1 / len(earlier_logs))


def compute_event_statistics(rows, is_new, stream_age):
    """The last of `rows` is the event."""
    times, now = rows[TIME], rows[TIME][-1]
    weights = {key: 0.5 ** ((now - times) / half_life) for key, half_life in HALF_LIVES.items()}
    age = stream_age + 10**6
    windows = {key: h * (1 - 0.5 ** (age / h)) / np.log(2) for key, h in HALF_LIVES.items()}
    is_today, day_count = times // DAY == now // DAY, now // DAY - times[0] // DAY
    hours = rows["ts"] % DAY / HOUR
    angles = hours / 24 * 2 * np.pi

    def compute_burst(count, expected):
        return max(count - expected, 0) / np.sqrt(1 + expected + expected**2 / 4)

    result = {
        "count": len(times) - 1,
        "gap": (now - times[-2]) / 1e6 if len(times) > 1 else np.nan,
        "age": (now - times[0]) / DAY,
        "count_today": is_today.sum(),
        "daily_count": divide((~is_today).sum(), day_count),
        "counterparties": is_new.sum(),
        "new_today": is_new[is_today].sum(),
        "daily_new": divide(is_new[~is_today].sum(), day_count),
        "new_burst_1d": compute_burst(weights["1d"] @ is_new, is_new.sum() * windows["1d"] / age),
        "previous_hour": hours[-2] if len(times) > 1 else np.nan,
        "clock_cosine_1d": np.average(np.cos(angles), weights=weights["1d"]),
        "clock_sine_1d": np.average(np.sin(angles), weights=weights["1d"]),
        "hour_similarity": (weights["30d"] * np.cos(angles - angles[-1]))[:-1].sum()
        / weights["30d"].sum(),
    }
    for key, weight in weights.items():
        expected = weights["30d"][:-1].sum() * windows[key] / windows["30d"]
        result[f"count_{key}"], result[f"new_{key}"] = weight[:-1].sum(), weight @ is_new
        result[f"burst_{key}"] = compute_burst(weight[:-1].sum(), expected)
    return result


def compute_number_statistics(times, values):
    """The last of `values` is the event's."""
    value, now, is_present = values[-1], times[-1], ~np.isnan(values)
    earlier, logs = values[:-1][is_present[:-1]], compute_signed_log(values[is_present])
    earlier_logs, log = compute_signed_log(earlier), compute_signed_log(value)
    mean = earlier.mean() if len(earlier) else np.nan
    z_scores = np.array([compute_z_score(logs[:i], logs[i]) for i in range(len(earlier))])
    result = {
        "z_score": compute_z_score(earlier_logs, log),
        "log_ratio": log - earlier_logs.mean() if len(earlier) else np.nan,
        "mean": mean,
        "ratio": divide(value, mean),
        "max_ratio": divide(abs(value), np.abs(earlier).max(initial=0)),
        "total_today": np.nansum(values[times // DAY == now // DAY]),
    }
    for lag in (1, 2, 3):
        result[f"lag_{lag}"] = earlier[-lag] if lag <= len(earlier) else np.nan
    result["lag_ratio"] = divide(value, result["lag_1"])
    for key, half_life in HALF_LIVES.items():
        ages = (now - times[is_present]) / half_life
        level = np.average(logs, weights=0.5 ** (ages - ages[-1])) if len(logs) else np.nan
        result[f"level_{key}"] = level
        result[f"excess_{key}"] = np.nansum((z_scores - 1).clip(0, 5) * 0.5 ** ages[: len(earlier)])
    return result


def compute_label_statistics(labels, entity, now):
    is_named = (labels[["id", "entity_dst", "entity_device"]] == entity).any(axis=1)
    labels = labels[is_named & labels.label.notna() & (labels[TIME] < now)]
    is_fraud, ages = labels.label.to_numpy(bool), (now - labels.ts) / DAY
    run = ages[np.minimum.accumulate(is_fraud[::-1])[::-1]]
    result = {
        "frauds": is_fraud.sum(),
        "frauds_sent": (labels.entity_src[is_fraud] == entity).sum(),
        "fraud_run": len(run),
        "fraud_run_age": run.max(),
        "first_fraud_age": ages[is_fraud].max(),
        "fraud_age": ages[is_fraud].min(),
        "normal_age": ages[~is_fraud].min(),
    }
    for key in ("1d", "7d", "30d"):
        weights = 0.5 ** ((now - labels[TIME].to_numpy()) / HALF_LIVES[key])
        result[f"frauds_{key}"] = weights @ is_fraud
        result[f"fraud_rate_{key}"] = divide(weights @ is_fraud, weights.sum())
    return result


def compute_scope(scope, events, labels, scores):
    """Return the features of the last of `events`, by statistic and numeric column."""
    event = events.iloc[-1]
    ids, now = [event[name] for name in scope.columns], event[TIME]
    if any(map(pd.isna, ids)):
        return None
    if scope.type == ScopeType.LABELS:
        return {None: compute_label_statistics(labels, ids[0], now)}
    if scope.type == ScopeType.GRAPH_SCORE:
        known = scores[(scores.id == ids[0]) & (scores[TIME] <= now)].dropna().tail(1)
        by_sort = {"graph_probability": known.is_probability, "graph_score": ~known.is_probability}
        return {None: {key: known.score[mask].max() for key, mask in by_sort.items()}}
    columns = list(scope.columns)
    if scope.type == ScopeType.REVERSE:
        columns = [{"src": "dst", "dst": "src"}[name] for name in columns]
    is_selected = (events[columns] == ids).all(axis=1).to_numpy().copy()
    is_selected[-1] = True
    pairs = events[list(scope.pair or scope.columns)]
    is_new = (~pairs.duplicated() & pairs.notna().all(axis=1)).to_numpy(float)[is_selected]
    rows = {name: events[name].to_numpy()[is_selected] for name in (TIME, "ts", *scope.numbers)}
    result = {name: compute_number_statistics(rows[TIME], rows[name]) for name in scope.numbers}
    return result | {None: compute_event_statistics(rows, is_new, now - events[TIME][0])}


@pytest.mark.parametrize("seed", range(2))
def test_features_equal_pandas_oracle(seed):
    edges, nodes, labels, scores = frames = generate_stream(seed)
    actual = BehaviourState(LAYOUT).apply_updates(build_updates(frames))
    for name, events in (("edges", edges), ("nodes", nodes)):
        for row in [0, 1, *range(2 + seed, len(events), 7)]:
            by_scope = {
                scope: compute_scope(scope, events[: row + 1], labels, scores)
                for scope in LAYOUT.get_table(name).list_scopes()
            }
            time = pd.Timestamp(events.ts[row], unit="us")
            by_scope[None] = {
                None: {"hour": time.hour + time.minute / 60, "weekday": time.weekday()}
            }
            features = LAYOUT.get_features(name)
            expected = {
                f.key: by_scope[f.scope][f.number][f.statistic] if by_scope[f.scope] else np.nan
                for f in features
            }
            computed = dict(zip(expected, actual[name][row].tolist(), strict=True))
            assert computed == pytest.approx(expected, rel=1e-5, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize("retention", [None, 2 * DAY])
@pytest.mark.parametrize("seed", range(3))
def test_cuts_and_checkpoints_change_no_feature(seed, retention):
    frames = generate_stream(seed, row_count=400, entity_count=12)
    expected = BehaviourState(LAYOUT, retention).apply_updates(build_updates(frames))
    cuts = np.unique(np.random.default_rng(seed).choice(frames[0][TIME], 12))
    state, parts = BehaviourState(LAYOUT, retention), []
    for index, (start, stop) in enumerate(zip([-np.inf, *cuts], [*cuts, np.inf], strict=True)):
        parts.append(state.apply_updates(build_updates(frames, start, stop)))
        if index % 2:
            state = BehaviourState.from_bytes(state.to_bytes(), retention)
    for name, features in expected.items():
        np.testing.assert_array_equal(np.concatenate([part[name] for part in parts]), features)


def test_selected_rows_equal_those_of_all_rows():
    updates, indices = build_updates(generate_stream(0)), np.array([3, 40, 89])
    selected = BehaviourState(LAYOUT).apply_updates(updates, {"edges": indices})
    expected = BehaviourState(LAYOUT).apply_updates(updates)["edges"][indices]
    np.testing.assert_array_equal(selected["edges"], expected)
    assert len(selected["nodes"]) == 0


def test_untracked_table_has_one_empty_feature_row_per_event():
    updates, layout = build_updates(generate_stream(0)), BehaviourLayout(LAYOUT.edges)
    assert BehaviourState(layout).apply_updates(updates)["nodes"].shape == (90, 0)
    selected = {"nodes": np.array([3, 40])}
    assert BehaviourState(layout).apply_updates(updates, selected)["nodes"].shape == (2, 0)


def build_edges(senders, times):
    return pa.table({"src": senders, "dst": ["shop"] * len(times), TIME: np.int64(times)})


def get_column(features, key):
    return features["edges"][:, [f.key for f in LAYOUT.get_features("edges")].index(key)].tolist()


def test_retention_forgets_idle_entities_and_bounds_memory():
    state = BehaviourState(LAYOUT, retention=DAY)
    edges = build_edges(["a"] * 4, [0, DAY, 2 * DAY, 3 * DAY + 1])
    assert get_column(state.apply_updates(StreamUpdates(edges)), "src.count") == [0, 1, 2, 0]
    for day in range(4, 40):
        senders = [f"{day}-{index}" for index in range(500)]
        state.apply_updates(StreamUpdates(build_edges(senders, [day * DAY] * 500)))
        assert state.record_count < 6000


def test_edge_labelled_on_both_ends_counts_once():
    copies = {"event_id": ["e"] * 2, "entity_src": ["a"] * 2, "entity_dst": ["shop"] * 2}
    labels = pa.table({"id": ["a", "shop"], "label": [1, 1], TIME: [5, 5], **copies})
    updates = StreamUpdates(build_edges(["a", "a"], [5, 6]), labels=labels)
    features = BehaviourState(LAYOUT).apply_updates(updates)
    assert get_column(features, "src.frauds") == get_column(features, "dst.frauds") == [0, 1]


def test_extreme_values_give_no_infinite_feature():
    amounts = [1e-300, np.inf, -1e308, 0.0, 1e308, 5.0]
    edges = build_edges(["a"] * 6, range(6)).append_column("num_amount", [amounts])
    assert not np.isinf(BehaviourState(LAYOUT).apply_updates(StreamUpdates(edges))["edges"]).any()


def test_copy_gives_one_event_its_features_and_leaves_state_unchanged():
    frames = generate_stream(1)
    state, time = BehaviourState(LAYOUT), int(max(frame[TIME].max() for frame in frames)) + 1
    state.apply_updates(build_updates(frames))
    checkpoint, event = state.to_bytes(), {"src": "n1", "dst": "n1", "num_amount": 7.5}
    encoded = encode_event(LAYOUT, "edges", event, time)
    features = state.copy_entities(encoded).apply_events("edges", encoded)
    assert state.to_bytes() == checkpoint
    rows = pa.Table.from_pylist([event | {TIME: time}])
    np.testing.assert_array_equal(encode_events(LAYOUT, "edges", rows).keys, encoded.keys)
    np.testing.assert_array_equal(features, state.apply_updates(StreamUpdates(rows))["edges"])


def test_checkpoint_has_no_id_and_a_truncated_one_is_rejected():
    state = BehaviourState(LAYOUT)
    state.apply_updates(StreamUpdates(build_edges(["alice-4417"], [0])))
    assert b"alice" not in state.to_bytes()
    with pytest.raises(EgowatchError, match="corrupt"):
        BehaviourState.from_bytes(state.to_bytes()[:-8])


def test_every_key_is_distinct_and_gives_its_declaration():
    features = LAYOUT.get_features("edges")
    assert len({feature.display_name for feature in features}) == len(features)
    for feature in features:
        assert parse_feature_key(feature.key).description == feature.description
    assert parse_feature_key("num_amount") is None
