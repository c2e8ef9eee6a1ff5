"""Exports that need more than a mapping: each is read correctly, or stops and names the option."""

import base64
import json
import shlex
import shutil
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from egowatch.errors import EgowatchError

EDGE = {"src": "a", "dst": "b", "ts": 1}
CHANGE_MAP = ("src=after.src", "dst=after.dst", "ts=after.ts")


def format_jsonl(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def encode_decimal(unscaled, size=2):
    return base64.b64encode(unscaled.to_bytes(size, signed=True)).decode()


def build_change(operation, **fields):
    return {"op": operation, "after": EDGE | fields, "source": {"connector": "mysql"}}


@pytest.fixture
def read_with_suggestion(read_events):
    """Expects a stop, then reads again with the option that the message's first line suggests."""

    def read_again(path, message, flag, **options):
        with pytest.raises(EgowatchError, match=message) as error:
            read_events(path, **options)
        arguments = shlex.shlex(str(error.value).partition(f"{flag} ")[2], posix=True)
        arguments.whitespace_split = True
        return read_events(path, **options, **{flag[2:]: (arguments.get_token(),)})

    return read_again


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["Port Scan", "Can't tell", "clean", "Clean", "", "N/A"], [1, 1, 0, 0]),
        (["smurf", "smurf", "normal"], [1, 1, 0]),
        (["2", "2", "1"], [0, 0, 1]),
    ],
)
def test_word_labels_are_mended(read_with_suggestion, write_file, words, expected):
    path = write_file("src,dst,ts,Attack Type\n" + "".join(f"a,b,1,{word}\n" for word in words))
    events = read_with_suggestion(path, "not 1 and 0", "--derive", map=("label=Attack Type",))
    assert (len(events.edges), events.labels["label"].to_pylist()) == (len(words), expected)


def test_few_unknown_labels_are_only_rejected(read_events, write_file):
    path = write_file("src,dst,ts,y\n" + "".join(f"a,b,1,{label}\n" for label in "111xz"))
    assert len(read_events(path, map=("label=y",)).rejects) == 2


def test_time_as_a_list_is_mended(read_with_suggestion, write_file):
    lists = [[2024, 2, 29], [2024, 3, 1, 4, 5], [2024, 3, 1, 4, 5, 6, 500_000_000], [2024, 13, 1]]
    path = write_file(format_jsonl(*({"src": 1, "dst": 2, "at": at} for at in lists)), "a.jsonl")
    events = read_with_suggestion(path, "at is a list", "--derive", map=("ts=at",))
    assert [f"{time:%F %T.%f}"[:21] for time in events.edges["ts"].to_pylist()] == [
        "2024-02-29 00:00:00.0",
        "2024-03-01 04:05:00.0",
        "2024-03-01 04:05:06.5",
    ]
    assert events.rejects["origin"].to_pylist() == [f"{path} line 4"]


def test_rows_wider_than_the_header_are_mended(read_with_suggestion, write_file):
    path = write_file("src,dst,ts\na,b,1,x\na,c,2,y\n")
    assert len(read_with_suggestion(path, "wider than the header", "--ignore").edges) == 2


@pytest.mark.parametrize("is_flat", [False, True])
def test_debezium_updates_are_mended(read_with_suggestion, write_file, is_flat):
    changes = [EDGE | {"__op": op} if is_flat else build_change(op) for op in "rcud"]
    path = write_file(format_jsonl(*changes), "edges.jsonl")
    events = read_with_suggestion(
        path, "line 3: _*op marks", "--where", map=CHANGE_MAP * (not is_flat)
    )
    assert (len(events.edges), events.filtered_count) == (2, 2)


def test_field_named_op_outside_an_envelope_is_a_feature(read_events, write_file):
    assert read_events(write_file("src,dst,ts,op\na,b,1,u\n")).edges["text_op"].to_pylist() == ["u"]


@pytest.mark.parametrize("has_envelope", [True, False])
def test_debezium_decimal_without_a_scale_is_mended(read_with_suggestion, write_file, has_envelope):
    fees = [encode_decimal(-250), encode_decimal(1_000_001, 3), encode_decimal(5, 1)]
    records = [build_change("c", fee=fee) if has_envelope else EDGE | {"fee": fee} for fee in fees]
    path = write_file(format_jsonl(*records), "edges.jsonl")
    edges = read_with_suggestion(path, "base64", "--derive", map=CHANGE_MAP * has_envelope).edges
    name = "num_after.fee" if has_envelope else "num_fee"
    assert edges[name].to_pylist() == [-2.5, 10_000.01, 0.05]


def test_debezium_decimal_is_decoded_with_the_scale_in_its_record(read_events, write_file):
    def build_record(scale):
        fee = {"field": "fee", "name": "org.apache.kafka.connect.data.Decimal"}
        after = {"field": "after", "fields": [fee | {"parameters": {"scale": str(scale)}}]}
        rate = {"scale": scale + 1, "value": encode_decimal(15)}
        payload = build_change("c", fee=encode_decimal(-1234), rate=rate)
        return {"schema": {"type": "struct", "fields": [after]}, "payload": payload}

    path = write_file(format_jsonl(build_record(1), build_record(3)), "edges.jsonl")
    mapping = tuple(entry.replace("=", "=payload.") for entry in CHANGE_MAP)
    edges = read_events(path, map=mapping, where=("payload.after.fee < 0",)).edges
    assert edges["num_payload.after.fee"].to_pylist() == [-123.4, -1.234]
    assert edges["num_payload.after.rate"].to_pylist() == [0.15, 0.0015]
    assert not any("schema" in name or "scale" in name for name in edges.column_names)


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        ("_delta_log/0.json", "_delta_log"),
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/a", "Hudi"),
    ],
)
def test_table_format_with_a_log_is_an_error(read_events, tmp_path, entry, name):
    table = tmp_path / "stream" / "edges"
    (table / entry).parent.mkdir(parents=True)
    (table / entry).write_text("{}")
    (table / "data").mkdir()
    pq.write_table(pa.Table.from_pylist([EDGE]), table / "data" / "0.parquet")
    zip_path = shutil.make_archive(tmp_path / "archive", "zip", table)
    for path in (table.parent, table, table / "data", zip_path):
        with pytest.raises(EgowatchError, match=name):
            read_events(path)


@pytest.mark.parametrize("subdirectory", ["", "edges/"])
def test_csv_parts_are_one_table(read_events, write_file, tmp_path, subdirectory):
    parts = [
        "src,dst,ts\na,b,01/02/2024\n",
        "",
        "src,dst,ts\n,b,01/02/2024\n",
        "dst,src,ts\nd,c,13/02/2024\n",
    ]
    write_file("done", f"{subdirectory}export.log")
    for index, text in enumerate(parts):
        write_file(text, f"{subdirectory}part-{index}.csv")
    events = read_events(tmp_path)
    assert [(row["src"], row["ts"].day) for row in events.edges.to_pylist()] == [
        ("a", 1),
        ("c", 13),
    ]
    assert len(events.rejects) == 1


def test_unrelated_csv_files_are_not_parts(read_events, write_file, tmp_path):
    write_file("src,dst,ts\na,b,1\n", "payments.csv")
    write_file("src,dst,ts,reason\na,b,1,x\n", "refunds.csv")
    with pytest.raises(EgowatchError, match="different columns"):
        read_events(tmp_path)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.log",
            "#path\tx\n#fields\tsrc\tdst\tts\n#types\ta\ta\tt\na\tb\t1\n#a\tb\tc\n#close\t9\n",
        ),
        ("a.log", "#Version: 1.0\n#Fields: src dst ts\na b 1\n"),
        ("a.txt", "# A graph\n# src dst ts\na b 1\n"),
        ("a.log", format_jsonl(EDGE)),
        ("a.jsonl", json.dumps([EDGE], indent=2)),
    ],
)
def test_logs_and_arrays_are_read(read_events, write_file, name, text):
    assert read_events(write_file(text, name)) == read_events(write_file("src,dst,ts\na,b,1\n"))


def test_json_lines_may_end_in_carriage_returns(read_events, write_file):
    path = write_file(format_jsonl(EDGE, {}, EDGE | {"src": "é"}).replace("\n", "\r"), "a.jsonl")
    events = read_events(path)
    assert events.edges["src"].to_pylist() == ["a", "é"]
    assert events.rejects["origin"].to_pylist() == [f"{path} line 2"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["7.000", "20", "-2.000.500"], [7000, 20, -2_000_500]),
        (["7.000", '"1.000,5"'], [7000, 1000.5]),
        (["7.125", "20", "1.500"], [7.125, 20, 1.5]),
    ],
)
def test_column_shows_whether_its_points_separate_thousands(
    read_events, write_file, cells, expected
):
    rows = "".join(f"a,b,1,192.168.100.200,{cell}\n" for cell in cells)
    events = read_events(write_file(f"src,dst,ts,ip,x\n{rows}"), derive=("y=x * 2",))
    assert events.edges["num_x"].to_pylist() == expected
    assert events.edges["num_y"].to_pylist() == [2 * value for value in expected]
    assert events.edges["text_ip"][0].as_py() == "192.168.100.200"


def test_row_is_not_used_before_its_known_at(read_events, write_file, tmp_path):
    write_file("src,dst,ts,known_at\na,b,5,5\n")
    write_file("id,ts,known_at\na,5,\nb,5,40\nc,5,1\n", "nodes.csv")
    assert [time.second for time in read_events(tmp_path).nodes["ts"].to_pylist()] == [5, 40, 5]
    path = write_file("src,dst,ts,known_at\na,b,5,5\na,b,5,40\n")
    with pytest.raises(EgowatchError, match=r"line 3: known_at is later.*edges.ts=known_at"):
        read_events(path)
    assert read_events(path, map=("edges.ts=known_at",)).edges["ts"][1].as_py().second == 40


def test_row_dated_in_the_future_is_rejected(read_events, write_file):
    tomorrow = datetime.now(UTC) + timedelta(days=1)
    events = read_events(write_file(f"src,dst,ts\na,b,2024-01-01\na,b,{tomorrow:%F %T}\n"))
    assert len(events.edges) == 1
    assert "--max-future" in events.rejects["reason"][0].as_py()


def test_expression_applies_to_the_tables_that_have_its_fields(read_events, write_file, tmp_path):
    write_file("Title\nsrc,dst,day,time,fee\na,b,13/01/2024,10:00,1\na,b,01/02/2024,11:00,0\n")
    write_file(format_jsonl({"id": "a", "ts": 1, "verdict": "bad", "note": None}), "labels.jsonl")
    derive = ("ts=day || ' ' || time", "label=verdict = 'bad'")
    events = read_events(tmp_path, derive=derive, where=("fee = 0", "note IS NULL"))
    assert [f"{time:%F %H}" for time in events.edges["ts"].to_pylist()] == ["2024-02-01 11"]
    assert (events.labels["label"].to_pylist(), events.filtered_count) == ([1], 1)
    with pytest.raises(EgowatchError, match="no field 'fees'; did you mean 'fee'"):
        read_events(tmp_path, derive=derive, where=("fees = 0",))
