import csv

import numpy as np
import pytest
from typer.testing import CliRunner

from egowatch.cli.app import app
from egowatch.errors import EgowatchError
from egowatch.stream.synthetic import write_payments


@pytest.fixture
def run_experiment(tmp_path):
    def invoke_command(name, source, options):
        arguments = [name, str(source), "--out", str(tmp_path / "out"), "--device", "cpu"]
        result = CliRunner().invoke(
            app, ["experiment", *arguments, *options.split()], catch_exceptions=False
        )
        assert result.exit_code == 0, result.output
        return result.output

    return invoke_command


@pytest.fixture
def dataset_path(tmp_path):
    y = np.arange(200) < 15
    X = np.random.default_rng(0).normal(size=(200, 4)) + 5 * y[:, None]
    X[20, 0], X[21, 1] = np.nan, np.inf
    np.savez(tmp_path / "Pima.npz", X=X, y=y)
    return tmp_path / "Pima.npz"


def read_csv_rows(tmp_path, file_name, key_column):
    """Return the rows of an output file, keyed by their value in `key_column`."""
    rows = csv.DictReader((tmp_path / "out" / file_name).read_text().splitlines())
    return {row[key_column]: row for row in rows}


def list_plot_names(tmp_path):
    return {file.name for file in (tmp_path / "out").glob("*.png")}


def test_tabular_writes_comparison_ablation_and_boundaries(run_experiment, dataset_path, tmp_path):
    options = (
        "--parts comparison,losses,boundaries --methods adaen,knn --protocols one-class --steps 1"
    )
    output = run_experiment("tabular", dataset_path.parent, f"{options} --seeds 15,42")
    assert "| table | ADAEN | KNN |" in output
    mean = read_csv_rows(tmp_path, "tabular.auroc-one-class.csv", "table")["mean"]
    assert float(mean["ADAEN"]) > 0.98 and float(mean["KNN"]) > 0.98 and mean["KNN deviation"]
    assert read_csv_rows(tmp_path, "tabular.losses.csv", "losses")["none"]["Pima, paper"] == "0.612"
    assert list_plot_names(tmp_path) == {
        f"tabular.{name}.png" for name in ("one-class", "losses", "boundaries")
    }


def test_static_experiments_share_cached_cells_and_report_paper_results(run_experiment, tmp_path):
    rng, y = np.random.default_rng(0), np.arange(200) < 40
    x, edges = rng.normal(size=(200, 3)) + 3 * y[:, None], rng.integers(200, size=(2, 120))
    np.savez(source := tmp_path / "reddit.npz", x=x, edge_index=edges, y=y)
    options = "--backbone gcn --augments none,weights --seed 15"
    run_experiment("inductive", source, f"{options} --detectors baed")
    baseline = read_csv_rows(tmp_path, "inductive-reddit.test-nodes.csv", "method")["gcn, none"]
    assert float(baseline["AUROC"]) > 0.9 and baseline["AUROC, paper"] == "0.508"

    run_experiment("augmentation", source, f"{options} --anomalies all --guidances average")
    assert len(list((tmp_path / "out" / "cells").iterdir())) == 3
    rows = read_csv_rows(tmp_path, "augmentation-reddit.all-labelled-anomalies.csv", "augment")
    gain = float(rows["none"]["AUPRC"]) - float(rows["weights"]["AUPRC"])
    assert float(rows["none"]["AUPRC gain over weights"]) == pytest.approx(gain, abs=1e-5)
    statistics = read_csv_rows(
        tmp_path, "augmentation-reddit.generated-and-real-ego-graphs.csv", "ego-graphs"
    )
    real_edge_count = float(statistics["real anomalous"]["edges"])
    generated_edge_count = float(statistics["generated, average"]["edges"])
    assert generated_edge_count == pytest.approx(real_edge_count, rel=0.3)
    assert len(list_plot_names(tmp_path)) == 5


def test_dynamic_reports_four_segments_and_the_base_rate(run_experiment, tmp_path):
    write_payments(tmp_path / "payments", accounts=500, days=40)
    run_experiment("dynamic", tmp_path / "payments", "--detectors trees --seeds 15")
    rows = read_csv_rows(tmp_path, "dynamic-payments.auprc.csv", "method")
    assert list(rows["trees"]) == ["method"] + [
        f"{name}{suffix}"
        for name in ("T=1", "T=2", "T=3", "T=4", "mean")
        for suffix in ("", " deviation")
    ]
    assert float(rows["trees"]["mean"]) > 2 * float(rows["base rate"]["mean"])


@pytest.mark.parametrize(
    "name, options, expected_message",
    [
        ("tabular", "--methods svm", "'svm' is not one of adaen"),
        ("tabular", "--seeds 1,two", "'two' is not an integer"),
        ("augmentation", "--anomalies 2", "integer of at least 6"),
        ("inductive", "", "no array named edge_index"),
    ],
)
def test_invalid_argument_is_rejected(
    run_experiment, dataset_path, name, options, expected_message
):
    with pytest.raises(EgowatchError, match=expected_message):
        run_experiment(name, dataset_path, options)
