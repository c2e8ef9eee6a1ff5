import csv

import pytest
from typer.testing import CliRunner

from egowatch.cli.app import app
from egowatch.errors import EgowatchError
from tests.streams import generate_card_payments


def run_experiment(source, output_directory, options):
    arguments = ["features", str(source), "--out", str(output_directory), "--seeds=1"]
    result = CliRunner().invoke(
        app, ["experiment", *arguments, "--device=cpu", *options.split()], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output


def test_fraud_relative_to_a_cards_history_needs_more_than_the_fields(tmp_path):
    source = tmp_path / "cards.parquet"
    generate_card_payments(day_count=16, daily_count=100).to_parquet(source)
    options = "--map label=label --label-delay 1d --segment 10d --detector trees"
    run_experiment(source, tmp_path / "out", options)
    text = (tmp_path / "out/features-cards.transaction-auprc.csv").read_text()
    rows = {row["features"]: row for row in csv.DictReader(text.splitlines())}
    auprc = {name: float(row["AUPRC"]) for name, row in rows.items()}
    assert auprc["all features"] > auprc["only the fields"] + 0.2
    assert auprc["base rate"] == pytest.approx(6 / 106, abs=1e-3)
    assert float(rows["only the fields"]["change"]) < -0.2
    assert "without the graph scores" in rows

    (run,) = (tmp_path / "out/runs").iterdir()
    run_experiment(run, tmp_path / "out", "--no-run")
    with pytest.raises(EgowatchError, match="is a run, whose settings are fixed"):
        run_experiment(run, tmp_path / "out", "--slice 1h")
