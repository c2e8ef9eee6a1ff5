import networkx as nx
import pandas as pd
import pytest

from egowatch.stream.synthetic import write_payments


@pytest.fixture(scope="module")
def generated_stream(tmp_path_factory):
    directory = tmp_path_factory.mktemp("payments")
    ground_truth = write_payments(directory)
    edges = pd.read_parquet(directory / "edges.parquet")
    edges["fraud_type"] = edges.event_id.map(ground_truth.events).fillna("normal")
    return edges, pd.read_parquet(directory / "labels.parquet"), ground_truth


def test_edges_have_the_expected_count_and_are_sorted_and_unique(generated_stream):
    edges, _, _ = generated_stream
    assert 23_000 < len(edges) < 27_000
    assert edges.ts.dt.date.nunique() == 60
    assert edges.ts.is_monotonic_increasing
    assert edges.event_id.is_unique


def test_only_takeovers_have_anomalous_amounts(generated_stream):
    edges, _, _ = generated_stream
    transfer_medians = edges[edges.category == "transfer"].groupby("fraud_type").amount.median()
    assert transfer_medians.max() < 1.2 * transfer_medians.min()
    median_amounts = edges.groupby("fraud_type").amount.median()
    assert median_amounts.takeover > 10 * median_amounts.normal


def test_cycles_are_strongly_connected_and_mules_have_high_fan_in(generated_stream):
    edges, _, ground_truth = generated_stream
    cycles = nx.DiGraph(edges[edges.fraud_type == "cycle"][["src", "dst"]].to_numpy().tolist())
    assert all(
        map(nx.is_strongly_connected, map(cycles.subgraph, nx.weakly_connected_components(cycles)))
    )
    assert set(cycles) <= set(ground_truth.accounts)
    fan_in = edges[edges.fraud_type == "mule"].groupby("dst").src.nunique()
    assert (fan_in >= 5).sum() >= 30


def test_labels_are_correct_and_delayed(generated_stream):
    _, labels, ground_truth = generated_stream
    assert set(labels[labels.label == 1].id) < set(ground_truth.accounts)
    assert 0.02 < labels.label.mean() < 0.1
    assert (labels.known_at - labels.ts).min() >= pd.Timedelta("1D")


def test_accounts_with_only_incoming_payments_are_labelled(generated_stream):
    edges, labels, _ = generated_stream
    merchants = set(edges.dst) - set(edges.src)
    assert labels[labels.label == 0].id.isin(merchants).mean() > 0.1


def test_output_is_determined_by_the_seed(tmp_path):
    def generate_edges_bytes(seed):
        write_payments(tmp_path, seed=seed, accounts=50, days=1)
        return (tmp_path / "edges.parquet").read_bytes()

    assert generate_edges_bytes(1) == generate_edges_bytes(1) != generate_edges_bytes(2)


def test_transactions_add_devices_and_correct_labels_on_payments(tmp_path, generated_stream):
    ground_truth = write_payments(tmp_path, transactions=True)
    edges = pd.read_parquet(tmp_path / "edges.parquet")
    assert edges.drop(columns="device").equals(generated_stream[0].drop(columns="fraud_type"))
    labels = pd.read_parquet(tmp_path / "labels.parquet").dropna(subset="event_id")
    assert (labels.label == labels.event_id.isin(ground_truth.events)).all()
    assert labels.label.sum() > 300
    payers_by_device = edges.groupby("device").src.nunique()
    shared = edges[edges.device.isin(payers_by_device.index[payers_by_device > 1])]
    assert set(shared.event_id.map(ground_truth.events)) == {"takeover"}
