import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score
from typer.testing import CliRunner

from egowatch.cli.app import app
from egowatch.snapshots.store import Store
from egowatch.stream.training.feature_selection import MAX_FIELD_FEATURES
from egowatch.stream.training.registry import ModelRegistry
from tests.streams import DAY_SECONDS, read_report, read_scores, replay_frames, skip_training

ROW_COUNT = 3000


def generate_payments(rng, row_count=ROW_COUNT):
    """Each payment has a new payer, so only its fields can predict the label."""
    return pd.DataFrame(
        {
            "src": [f"payer-{row}" for row in range(row_count)],
            "dst": [f"shop-{shop}" for shop in rng.integers(row_count // 4, size=row_count)],
            "ts": np.arange(row_count) * 20 * DAY_SECONDS // row_count,
        }
    )


def generate_categories(rng, row_count=ROW_COUNT, category_count=200, risky_count=6):
    codes = rng.integers(category_count, size=row_count)
    return pd.DataFrame({"country": [f"c{code}" for code in codes]}), codes < risky_count


def generate_numbers(rng, row_count=ROW_COUNT):
    fields = pd.DataFrame(rng.normal(size=(row_count, 150))).add_prefix("a")
    return fields.rename(columns={"a149": "z"}), fields["a149"] > 1.7


def replay_fields(directory, table, fields, is_fraud, **options):
    """Return the run, and the AUPRC of the payers in its last 10 days."""
    edges = generate_payments(np.random.default_rng(1), len(fields))
    nodes = edges[["src", "ts"]].rename(columns={"src": "id"})
    labels = nodes.assign(label=np.asarray(is_fraud, int))
    tables = (
        (edges.join(fields), labels) if table == "edges" else (edges, labels, nodes.join(fields))
    )
    run = replay_frames(directory, *tables, slice="1d", segment="10d", **options)
    scored = read_scores(run).merge(labels[labels["ts"] >= 10 * DAY_SECONDS], on="id")
    return run, average_precision_score(scored["label"], scored["score"])


def list_required_features(run):
    with Store(run) as store:
        registry = ModelRegistry(store)
        return {
            record.detector: registry.load_model(record.version).required_features
            for record in registry.list_serving_records()
        }


@pytest.mark.parametrize("table", ["edges", "nodes"])
@pytest.mark.parametrize("generate_fields", [generate_categories, generate_numbers])
def test_a_signal_in_wide_input_is_learned(tmp_path, monkeypatch, table, generate_fields):
    skip_training(monkeypatch, "tabular", "unsupervised")
    run, auprc = replay_fields(tmp_path, table, *generate_fields(np.random.default_rng(0)))
    assert auprc > 0.9
    assert len(list_required_features(run)["graph"]) < MAX_FIELD_FEATURES + 64


@pytest.mark.parametrize("table", ["edges", "nodes"])
def test_no_model_uses_a_leak_or_a_clock(tmp_path, monkeypatch, table):
    skip_training(monkeypatch, "unsupervised")
    rng = np.random.default_rng(0)
    is_fraud, amounts = rng.random(1000) < 0.1, rng.lognormal(size=1000)
    fields = pd.DataFrame(
        {"amount": amounts, "ticket": is_fraud * amounts, "height": np.arange(1000) // 3}
    )
    run, auprc = replay_fields(tmp_path, table, fields, is_fraud, label_delay="3d")
    assert auprc < 0.25
    features = {name: " ".join(keys) for name, keys in list_required_features(run).items()}
    assert features.keys() == {"graph", "tabular"}
    for keys in features.values():
        assert "amount" in keys
        assert "ticket" not in keys
        assert "height" not in keys
    report = read_report(run)
    uses = {
        row["field"]: (row["use"], row["detail"])
        for row in report["fields"]
        if row["table"] == table
    }
    assert uses["ts"] == ("role", "ts")
    assert uses["amount"] == ("feature", "number")
    assert uses["ticket"] == ("dropped", "it gives the label away")
    assert any("'ticket'" in note for note in report["notes"])
    assert "<td>height</td>" in (run / "report.html").read_text()
    status = CliRunner().invoke(app, ["status", "--store", str(run)]).output
    assert f"{table}, dropped (it gives the label away): ticket" in status


def test_a_field_that_features_names_is_not_screened(tmp_path, monkeypatch):
    skip_training(monkeypatch, "tabular", "unsupervised")
    is_fraud = np.random.default_rng(0).random(600) < 0.1
    fields = pd.DataFrame({"On List": is_fraud})
    assert replay_fields(tmp_path, "edges", fields, is_fraud, features=["on list"])[1] > 0.99
