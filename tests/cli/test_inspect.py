import pytest
from typer.testing import CliRunner

from egowatch.cli.app import app
from egowatch.config.settings import load_settings, read_config
from egowatch.snapshots.events import Events
from egowatch.stream.ingest.sources import open_source


def run_inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


def write_export(path, header, row_template):
    rows = (
        row_template.format(
            index=index, src=index % 37, dst=index % 23, label=index % 9 // 8, ms=index * 600_000
        )
        for index in range(400)
    )
    path.write_text("\n".join([header, *rows]))
    return path


@pytest.mark.parametrize(
    ("header", "row_template", "expected"),
    [
        (
            "Transaction ID,From Bank,From Account,To Account,Created,Amount,Is Fraud",
            "t{index},1,a{src},b{dst},1700{ms:09},{index}.5,{label}",
            {
                "map": [
                    "src=From Account",
                    "dst=To Account",
                    "ts=Created",
                    "event_id=Transaction ID",
                    "label=Is Fraud",
                ],
                "time_unit": "ms",
                "slice": "1h",
            },
        ),
        (
            "step,type,amount,nameOrig,nameDest,isFraud,isFlaggedFraud",
            "{index},PAYMENT,{index}.5,C{src},M{dst},{label},0",
            {
                "map": ["src=nameOrig", "dst=nameDest", "ts=step", "label=isFraud"],
                "ignore": ["isFlaggedFraud"],
                "time_unit": None,
            },
        ),
        (
            "Seq,LoggedStamp,SRC_PORT,srcip,DST_PORT,dstip,elapsed_time",
            "0,1700{index:03}000,5{index},10.0.0.{src},443,10.0.1.{dst},{index}",
            {"map": ["src=srcip", "dst=dstip", "ts=LoggedStamp"]},
        ),
        (
            "n,day_no,x_ref,y_ref,Txn Fraud Flag",
            "{index},{dst},u{src},u{dst},{label}",
            {
                "map": ["src=x_ref", "dst=y_ref", "ts=day_no", "label=Txn Fraud Flag"],
                "time_unit": "d",
            },
        ),
        (
            "Timestamp,From Bank,Account,To Bank,Account,Amount Paid",
            "2022/09/01 00:{dst:02},{dst},8A{src},{src},8B{dst},{index}.5",
            {"map": ["src=Account", "dst=Account.1", "ts=Timestamp"]},
        ),
        ("", "{src},{dst},0.5,1700{index:03}000", {"map": ["src=0", "dst=1", "ts=3"]}),
    ],
)
def test_written_config_reads_the_file_without_rejects(tmp_path, header, row_template, expected):
    path = write_export(tmp_path / "export.csv", header, row_template)
    config_path = tmp_path / "egowatch.toml"
    result = run_inspect(path, "--write-config", config_path)
    assert result.exit_code == 0, result.exception
    options = read_config(config_path)
    assert {name: options.get(name) for name in expected} == expected
    events = Events.concat(open_source(path, load_settings(options).reading).read_batches())
    assert (len(events.edges), len(events.rejects)) == (400, 0)
    assert f"--config {config_path}" in result.output


def test_output_has_fields_time_range_and_rejects(tmp_path):
    path = tmp_path / "edges.csv"
    path.write_text("src,dst,ts,fee,memo\na,b,0,2,\x1b[2J\nb,c,86400,5,\nb,c,soon,1,x\n")
    output = " ".join(run_inspect(path).output.split())
    assert "1970-01-01 00:00:00 to 1970-01-02 00:00:00 UTC" in output
    assert "fee number 100% 2 to 5" in output
    assert "memo text 50%" in output
    assert f"1 rejected, first at {path} line 4: ts is not a time" in output
    assert "\x1b" not in output


def test_user_settings_override_suggestions_and_replacing_a_config_needs_overwrite(tmp_path):
    path = write_export(tmp_path / "export.csv", "from,to,time", "a{src},b{dst},{index}")
    config_path = tmp_path / "egowatch.toml"
    config_path.write_text('slice = "2h"\nmap = {src = "to", dst = "from"}')
    arguments = (path, "--config", config_path, "--write-config", config_path)
    assert "--overwrite" in str(run_inspect(*arguments).exception)
    assert run_inspect(*arguments, "--overwrite").exit_code == 0
    assert read_config(config_path)["map"] == ["src=to", "dst=from", "ts=time"]
    assert read_config(config_path)["slice"] == "2h"


def test_the_unit_of_a_step_count_is_asked_for(tmp_path):
    path = write_export(tmp_path / "export.csv", "from,to,tick", "a{src},b{dst},{index}")
    output = run_inspect(path, "--map", "ts=tick").output
    assert "What is the unit of 'tick'?" in output
    assert "--slice" not in output
    assert (
        "What is the unit" not in run_inspect(path, "--map", "ts=tick", "--time-unit", "d").output
    )


@pytest.mark.parametrize(
    ("time_header", "time_cells", "expected"),
    [("At", "1:05 PM", "13:05:00"), ("At,TZ", "13:05:09,CET", "12:05:09")],
)
def test_split_date_and_time_are_joined(tmp_path, time_header, time_cells, expected):
    header, row = f"from,to,Booking Date,{time_header}", "a{src},b{dst},31.01.2025," + time_cells
    assert (
        f"2025-01-31 {expected} to"
        in run_inspect(write_export(tmp_path / "a.csv", header, row)).output
    )


def test_every_field_is_listed_with_its_use(tmp_path):
    header = "from,to,time,device,is_fraud,queue,height,note,empty,amount"
    row = "a{src},b{dst},1700{index:03}000,d{dst},{label},{label},{index},x,,{src}.5"
    path = write_export(tmp_path / "export.csv", header, row)
    output = " ".join(
        run_inspect(path, "--ignore", "note", "--entity", "device=device").output.split()
    )
    for expected in (
        "from role src",
        "device entity device",
        "is_fraud role label",
        "queue dropped it gives the label away",
        "height dropped it is a clock",
        "note dropped --ignore",
        "empty dropped it has no values",
        "amount number",
    ):
        assert expected in output
