import csv

from egowatch.experiments.aggregation import Estimate
from egowatch.experiments.reports import Report, Table


def test_report_writes_tables_as_escaped_markdown_and_csv(tmp_path):
    estimate = Estimate.from_values([0.5, 0.7])
    rows = [{"table": "=a|b", "ADAEN": estimate, "paper": 0.9, "empty": None}]
    Report(tmp_path / "report.md", [Table("AUROC (note)", rows)]).write_files()
    assert "| =a\\|b | 0.600 ± 0.141 | 0.900 |\n" in (tmp_path / "report.md").read_text("utf-8")
    assert list(csv.DictReader((tmp_path / "report.auroc.csv").read_text().splitlines())) == [
        {"table": "'=a|b", "ADAEN": "0.6", "ADAEN deviation": "0.141421", "paper": "0.9"}
    ]
