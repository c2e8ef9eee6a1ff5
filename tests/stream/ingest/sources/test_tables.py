import gzip
import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.snapshots.events import TABLES
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder
from egowatch.stream.ingest.decoding.message_encoder import encode_messages
from egowatch.stream.ingest.sources import files, open_source
from egowatch.stream.synthetic import write_payments


@pytest.fixture(scope="module")
def payments_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("payments")
    write_payments(directory, accounts=100, days=10)
    return directory


def write_table(table, path):
    if ".parquet" in path.name:
        pq.write_table(table, path)
    elif ".csv" in path.name:
        csv.write_csv(table, path)
    else:
        records = [json.dumps(row, default=str) for row in table.to_pylist()]
        path.write_text(f"[{','.join(records)}]" if path.suffix == ".json" else "\n".join(records))


@pytest.mark.parametrize("suffix", ["csv.gz", "jsonl", "jsonl.gz", "json", "parquet.gz"])
def test_every_format_and_compression_gives_the_same_events(
    read_events, payments_directory, tmp_path, suffix
):
    directory = tmp_path / "stream"
    directory.mkdir()
    for table in TABLES:
        rows = pq.read_table(payments_directory / f"{table}.parquet")
        write_table(rows, directory / f"{table}.{suffix.replace('.gz', '')}")
    for path in list(directory.iterdir()) if suffix.endswith(".gz") else []:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    assert read_events(directory) == read_events(payments_directory)
    zip_path = shutil.make_archive(directory, "zip", tmp_path, "stream")
    assert read_events(zip_path) == read_events(payments_directory)


@pytest.mark.parametrize("message_format", ["json", "arrow"])
@pytest.mark.parametrize("table", TABLES)
def test_file_and_messages_decode_to_the_same_rows(
    read_events, payments_directory, table, message_format
):
    options = {"features": ("amount", "category", "verified"), "time_unit": "ms"}
    rows = read_events(payments_directory, **options)[table]
    decoder = MessageDecoder(ReadSettings(**options))
    assert (
        decoder.decode_messages(table, encode_messages(table, rows, message_format), str)[table]
        == rows
    )


@pytest.mark.parametrize("subdirectory", ["", "edges", "edges.parquet/day=1"])
def test_multi_file_parquet_table_is_read_in_bounded_batches(
    read_events, payments_directory, tmp_path, monkeypatch, subdirectory
):
    edges = pq.read_table(payments_directory / "edges.parquet")
    (tmp_path / subdirectory).mkdir(parents=True, exist_ok=True)
    (tmp_path / subdirectory / "_SUCCESS").touch()
    pq.write_table(edges[:50], tmp_path / subdirectory / "part-0.parquet")
    pq.write_table(edges[50:], tmp_path / subdirectory / "part-1.parquet")
    monkeypatch.setattr(files, "BATCH_ROWS", 40)
    source = open_source(tmp_path, ReadSettings())
    assert max(map(len, source.read_batches())) == 40
    assert [path.name for path in source.paths] == ["part-0.parquet", "part-1.parquet"]
    assert read_events(tmp_path).edges == read_events(payments_directory).edges


def test_delta_encoded_parquet_strings_are_read(read_events, tmp_path):
    table = pa.table({"src": ["a"], "dst": ["b"], "ts": [1]})
    encodings = {"src": "DELTA_BYTE_ARRAY", "dst": "DELTA_LENGTH_BYTE_ARRAY"}
    pq.write_table(table, tmp_path / "a.parquet", use_dictionary=False, column_encoding=encodings)
    assert read_events(tmp_path).edges.select(["src", "dst"]) == table.select(["src", "dst"])


def test_one_mapping_applies_to_all_tables(read_events, write_file, tmp_path):
    write_file("id,From,To,When\nt1,a,b,1\n")
    write_file("id,ts\na,2\n", "nodes.csv")
    write_file("Account,Day,label\na,3,\n", "labels.csv")
    mapping = "src=From dst=To ts=When event_id=id labels.id=Account labels.ts=Day"
    events = read_events(tmp_path, map=tuple(mapping.split()))
    assert [events[table]["ts"][0].as_py().second for table in TABLES] == [1, 2, 3]
    assert [events[table]["event_id"][0].as_py() for table in TABLES] == ["t1", None, None]
    assert events.labels.select(["id", "label"]).to_pylist() == [{"id": "a", "label": None}]


def test_ignore_drops_a_required_field_only_when_scoped_to_its_table(
    read_events, write_file, tmp_path
):
    write_file("id,src,dst,ts,label\n1,a,b,1,wire\n")
    write_file("id,event_id,ts,label\n7,t1,2,1\n", "labels.csv")
    events = read_events(tmp_path, ignore=("id", "label"))
    assert events.edges.column_names == ["src", "dst", "ts", "kind", "event_id"]
    assert events.labels.select(["id", "label"]).to_pylist() == [{"id": "7", "label": 1}]
    assert read_events(tmp_path, ignore=("label", "labels.id")).labels["id"].to_pylist() == [None]


def test_edge_column_positions_do_not_apply_to_a_table_with_a_header(
    read_events, write_file, tmp_path
):
    write_file("a,b,5,1\n")
    write_file("id,ts,label,known_at\na,2,1,9\n", "labels.csv")
    assert read_events(tmp_path, map=("src=0", "dst=1", "ts=3")).labels["ts"][0].as_py().second == 2


def test_reject_origin_has_the_row_or_line_number(read_events, write_file, tmp_path):
    table = pa.table({"src": ["a", None], "dst": ["b", "c"], "ts": [1, 2]})
    pq.write_table(table, parquet_path := tmp_path / "a.parquet")
    assert read_events(parquet_path).rejects["origin"].to_pylist() == [f"{parquet_path} row 2"]
    jsonl_path = write_file('\ufeff{"src":1,"dst":2,"ts":3}\r\n\r\n{oops\r\n{"src":1}', "a.jsonl")
    assert read_events(jsonl_path).rejects["origin"].to_pylist() == [
        f"{jsonl_path} line 3",
        f"{jsonl_path} line 4",
    ]


@pytest.mark.parametrize(
    "options", [{"map": ("label=is_bda",)}, {"features": ("is_bda",)}], ids=["map", "features"]
)
def test_misspelt_field_is_an_error(read_events, write_file, options):
    with pytest.raises(EgowatchError, match="did you mean 'is_bad'"):
        read_events(write_file("src,dst,ts,is_bad\na,b,1,1\n"), **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("edges.csv", b"", "is empty"),
        ("edges.csv", b"src,dst,ts,SRC\n", "two columns"),
        ("edges.csv.gz", gzip.compress(b"src,dst,ts\na,b,1\n", mtime=0)[:-9], "cannot read"),
        ("edges.parquet", b"PAR1 cut short", "cannot read"),
        ("edges.zip", b"PK", "cannot read"),
        ("edges.npz", b"PK", "cannot read"),
        ("edges.json", b"[{}", "not a valid JSON array"),
        ("edges.jsonl", b'{"from":1}', "no valid record: src is missing"),
        ("edges.jsonl", b'{"src":1,"dst":2,"ts":3,"label":0}', "--map label=label"),
        ("edges.xlsx", b"PK", "save it as .csv"),
    ],
)
def test_error_for_an_unreadable_file_names_the_file(
    read_events, write_file, name, content, message
):
    with pytest.raises(EgowatchError, match=message) as error:
        read_events(write_file(content, name))
    assert name in str(error.value)


def test_missing_or_ambiguous_edges_file_is_an_error(read_events, write_file, tmp_path):
    with pytest.raises(EgowatchError, match="there is no file"):
        read_events(tmp_path / "absent")
    with pytest.raises(EgowatchError, match="contains no edges"):
        read_events(write_file("", "payments.xlsx").parent)
    write_file("", "edges.csv")
    with pytest.raises(EgowatchError, match="keep one"):
        read_events(write_file("", "edges.jsonl").parent)


def test_bitcoin_otc_is_read_in_its_published_format(read_events, data_directory):
    path = data_directory / "as-published" / "soc-sign-bitcoinotc.csv"
    events = read_events(path, map=("src=0", "dst=1", "ts=3"))
    assert (len(events.edges), len(events.rejects)) == (35_592, 0)
    assert str(events.edges["ts"][0].as_py()) == "2010-11-08 18:45:11.728360+00:00"
    assert events.edges["num_column_2"][:3].to_pylist() == [4, 2, 1]
