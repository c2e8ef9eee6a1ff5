"""Replays of payments that have kinds or roles without labels."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import egowatch
from egowatch.errors import EgowatchError
from egowatch.snapshots.event_ids import get_event_ids
from egowatch.snapshots.store import Store
from egowatch.stream.maintenance.erasure import erase_entity
from tests.streams import DAY_SECONDS, read_scores, replay_frames

SHARED_DEVICE = "fraud-phone"
OPTIONS = {"map": {"label": "label"}, "segment": "8d", "alert_budget": "20/1d"}


def generate_payments(day_count=12, daily_count=120):
    """Cards and shops are both numbered from 0. Each day, 3 new cards use one device for fraud."""
    rng = np.random.default_rng(0)
    row_count = day_count * daily_count
    days, is_fraud = np.arange(row_count) // daily_count, np.arange(row_count) % daily_count < 3
    cards = np.where(is_fraud, 1000 + np.arange(row_count), rng.integers(600, size=row_count))
    return pd.DataFrame(
        {
            "src": cards,
            "dst": rng.integers(40, size=row_count),
            "ts": days * DAY_SECONDS + rng.integers(DAY_SECONDS, size=row_count),
            "amount": rng.lognormal(3, 1, row_count).round(2),
            "device": np.where(is_fraud, SHARED_DEVICE, np.char.add("phone-", cards.astype(str))),
            "label": is_fraud.astype(int),
        }
    )


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    entity = ["card=src", "shop=dst", "device=device"]
    directory = tmp_path_factory.mktemp("entities")
    return replay_frames(directory, generate_payments(), entity=entity, **OPTIONS)


def test_only_cards_are_scored_once_labels_train_the_model(run_directory):
    scores = read_scores(run_directory)
    scores["kind"] = scores["id"].str.partition(":")[0]
    day = (scores["slice_start"] - scores["slice_start"].min()).dt.days
    assert scores[day == 7].groupby("kind")["score"].count().gt(0).to_dict() == {
        "card": True,
        "device": True,
        "shop": True,
    }
    later_scores = scores[day >= 8].dropna(subset="score")
    assert set(later_scores["kind"]) == {"card"}
    is_fraud = later_scores["id"].str.removeprefix("card:").astype(int) >= 1000
    assert later_scores["score"][is_fraud].min() > later_scores["score"][~is_fraud].max()


def test_no_alert_cites_a_feature_that_its_whole_kind_lacks(run_directory):
    alerts = list(map(json.loads, (run_directory / "alerts.jsonl").read_text().splitlines()))
    reasons = [reason for alert in alerts for reason in alert["reasons"]]
    assert reasons
    assert not [reason for reason in reasons if reason["value"] is reason["usual"] is None]


def test_snapshot_has_linked_entities_and_one_edge_per_payment(run_directory):
    snapshots = egowatch.Snapshots(run_directory)
    snapshot = snapshots[min(snapshots)]
    graph, data = snapshot.to_networkx(), snapshot.to_pyg()
    assert graph.in_degree(f"device:{SHARED_DEVICE}") == 3
    assert data.edge_index.shape == data.link_index.shape == (2, 120)
    assert {data.ids[node].partition(":")[0] for node in data.link_index[1]} == {"device"}


def test_erasing_a_linked_entity_keeps_its_payments_and_their_labels(run_directory, tmp_path):
    with Store(shutil.copytree(run_directory, tmp_path / "run")) as store:
        store.acquire_exclusive_lease()
        with pytest.raises(EgowatchError, match=f"device:{SHARED_DEVICE}"):
            erase_entity(store, SHARED_DEVICE)
        assert erase_entity(store, f"device:{SHARED_DEVICE}")["mentions in alerts"]
        tables = {name: store.files.read_slices(name) for name in ("edges", "labels")}
        event_scores = store.files.list_files("event_scores")
        for table in (*tables.values(), *map(store.files.read_file, event_scores)):
            assert SHARED_DEVICE not in str(table.to_pydict())
    assert len(tables["edges"]) == len(generate_payments())
    assert set(get_event_ids(tables["edges"])) == set(tables["labels"]["event_id"])
    catalogue_files = [path for path in (tmp_path / "run").iterdir() if "sqlite" in path.name]
    assert catalogue_files
    assert not any(SHARED_DEVICE.encode() in path.read_bytes() for path in catalogue_files)
