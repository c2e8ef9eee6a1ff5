import csv
import io
from contextlib import suppress
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from egowatch.errors import EgowatchError
from egowatch.stream.ingest.sources import files

CLEAN_CSV = """\
src,dst,ts,amount,is_fraud
007,8,2024-01-31,1234.5,0
8,9,2024-02-01,-12.125,1
9,007,2024-02-03,2000,0
"""
HEADER, *ROWS = CLEAN_CSV.splitlines()
GERMAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")
CSV_VARIANTS = {
    "byte-order mark": "\ufeff" + CLEAN_CSV,
    "crlf": CLEAN_CSV.replace("\n", "\r\n"),
    "cr": CLEAN_CSV.replace("\n", "\r"),
    "no final newline": CLEAN_CSV.rstrip(),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "pipes": CLEAN_CSV.replace(",", "|"),
    "spaces": CLEAN_CSV.replace(",", " "),
    "space after commas": CLEAN_CSV.replace(",", ", "),
    "all quoted": '"' + CLEAN_CSV.replace(",", '","').replace("\n", '"\n"')[:-1],
    "decimal commas": GERMAN_CSV,
    "thousands points": GERMAN_CSV.replace("1234,5", "1.234,50 €").replace("2000", "2.000"),
    "thousands spaces": GERMAN_CSV.replace("1234", "1\xa0234"),
    "accounting": CLEAN_CSV.replace("1234.5", '"$1,234.50"').replace("-12.125", "(12.125)"),
    "trailing minus": CLEAN_CSV.replace("-12.125", "12.125-").replace("2000", '"2,000"'),
    "full-width digits": CLEAN_CSV.replace("1234", "\uff11234"),
    "header case": CLEAN_CSV.replace(HEADER, " SRC ,Dst,TS,Amount ,Is Fraud"),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,,\n  \n"),
    "title": "Payments, January,,,\n\n# exported today\n" + CLEAN_CSV,
    "separator hint": "sep=;\n" + GERMAN_CSV,
    "index column": "\n".join(
        [f",{HEADER}", *(f"{index},{row}" for index, row in enumerate(ROWS))]
    ),
    "trailing separator in rows": "\n".join([HEADER, *(f"{row}," for row in ROWS)]),
    "trailing separator in header": "\n".join([f"{HEADER},", *ROWS]),
    "boolean labels": CLEAN_CSV.replace(",0\n", ",FALSE\n").replace(",1\n", ",True\n"),
    "float labels": CLEAN_CSV.replace(",0\n", ",0.0\n").replace(",1\n", ",1.0E+00\n"),
    "day first": CLEAN_CSV.replace("2024-01-31", "31/01/2024")
    .replace("2024-02-01", "01/02/2024")
    .replace("2024-02-03", "3/2/2024"),
    "month first": CLEAN_CSV.replace("2024-01-31", "1/31/2024").replace("2024-02-01", "2/1/2024"),
}


@pytest.mark.parametrize("block_size", [16, 1 << 20])
@pytest.mark.parametrize("name", CSV_VARIANTS)
def test_csv_variant_gives_the_same_events_as_the_clean_file(
    read_events, write_file, monkeypatch, name, block_size
):
    expected = read_events(write_file(CLEAN_CSV), map=("label=is_fraud",))
    assert expected.edges["num_amount"].to_pylist() == [1234.5, -12.125, 2000]
    monkeypatch.setattr(files, "BLOCK_BYTES", block_size)
    assert read_events(write_file(CSV_VARIANTS[name]), map=("label=is_fraud",)) == expected


@pytest.mark.parametrize("first_line", ["", "From,To,Rating,When\n", "% a comment\n"])
def test_column_positions_work_with_or_without_a_header(read_events, write_file, first_line):
    events = read_events(
        write_file(f"{first_line}0,1,2,3\n4,5,6,7\n"), map=("src=1", "dst=0", "ts=3"), ignore=("2",)
    )
    assert events.edges.column_names == ["src", "dst", "ts", "kind", "event_id"]
    assert events.edges["src"].to_pylist() == ["1", "5"]
    assert not len(events.rejects)


def test_invalid_first_record_is_rejected_rather_than_skipped_as_a_title(read_events, write_file):
    events = read_events(write_file("a,,1\na,b,2\na,c,3\n"), map=("src=0", "dst=1", "ts=2"))
    assert events.rejects["record"].to_pylist() == ["a,,1"]


def test_id_column_saved_as_floats_is_read_as_integers(read_events, write_file):
    edges = read_events(write_file("src,dst,ts\n1.0,1.0,1\n1,20.0,2\n3,,3\n")).edges
    assert edges.select(["src", "dst"]).to_pydict() == {"src": ["1.0", "1"], "dst": ["1", "20"]}


def test_duplicate_column_name_gets_a_numeric_suffix(read_events, write_file):
    path = write_file("ts,Account,Account\n1,a,b\n")
    assert read_events(path, map=("src=Account", "dst=Account.1")).edges["dst"].to_pylist() == ["b"]


@pytest.mark.parametrize("block_size", [16, 1 << 20])
def test_reject_origin_has_the_line_number(read_events, write_file, monkeypatch, block_size):
    monkeypatch.setattr(files, "BLOCK_BYTES", block_size)
    lines = [
        "Title",
        "src,dst,ts,memo",
        'a,b,1,"two',
        'lines"',
        "",
        "short,row",
        'a,b,2,"never closed',
        "a,b,3,after",
        "a,b,soon,x",
        'a,b,4,"5"" pipe"',
        'a,b,5,6" pipe',
        'a",b,6,"open',
        "a,b,7,last",
    ]
    events = read_events(path := write_file("\n".join(lines)))
    memos = ["two\nlines", "after", '5" pipe', '6" pipe', "last"]
    assert events.edges["text_memo"].to_pylist() == memos
    record_by_origin = {row["origin"]: row["record"] for row in events.rejects.to_pylist()}
    assert record_by_origin == {
        f"{path} line {number}": lines[number - 1] for number in (6, 7, 9, 12)
    }


@pytest.mark.parametrize(
    ("content", "message", "options"),
    [
        ("src,dst,ts\na,b,01/02/2024\n", "--time-format", {"time_format": "%d/%m/%Y"}),
        ("src,dst,ts\na,b,1706745600000\n", "--time-unit ms", {"time_unit": "ms"}),
        ("src,dst,ts\na,b,45323\n", "--time-unit excel", {"time_unit": "excel"}),
        ("src,dst,ts\na,b,20240201\n", "--time-format %Y%m%d", {"time_format": "%Y%m%d"}),
        ("src;dst;ts;x\na;b;2024-02-01;1,234\n", "--decimal comma", {"decimal": "comma"}),
        ("src;dst;ts;x\na;b;2024-02-01;1.234\n", "--decimal point", {"decimal": "point"}),
        ("src,dst,ts\né,b,2024-02-01\n".encode("cp1252"), "--encoding", {"encoding": "cp1252"}),
        ("src,dst,ts\na,b,2024-02-01\n".encode("utf-16"), "--encoding", {"encoding": "utf-16"}),
        ("From,dst,ts\na,b,2024-02-01\n", "--map src=NAME.*'From'", {"map": ("src=From",)}),
        ("a,b,2024-02-01\n", "no header", {"map": ("src=0", "dst=1", "ts=2")}),
        ("src,dst,ts,Class\na,b,2024-02-01,1\n", "label=Class.*--ignore", {"ignore": ("class",)}),
    ],
)
def test_error_for_ambiguous_input_names_the_option_that_resolves_it(
    read_events, write_file, content, message, options
):
    with pytest.raises(EgowatchError, match=message):
        read_events(write_file(content))
    assert (
        str(read_events(write_file(content), **options).edges["ts"][0].as_py().date())
        == "2024-02-01"
    )


@given(st.lists(st.text('ab,;"\n é', max_size=8), min_size=1, max_size=8), st.integers(8, 200))
def test_csv_module_output_round_trips(read_events, tmp_path_factory, memos, block_size):
    text = io.StringIO()
    rows = [["a", "b", 1, f"<{memo}>"] for memo in memos]
    csv.writer(text).writerows([["src", "dst", "ts", "memo"], *rows])
    path = tmp_path_factory.mktemp("csv") / "edges.csv"
    path.write_bytes(text.getvalue().encode())
    with patch.object(files, "BLOCK_BYTES", block_size):
        assert read_events(path).edges["text_memo"].to_pylist() == [row[3] for row in rows]


@given(st.lists(st.sampled_from(["a,b,1,", "a,b,2,x\n", "1,5", '"', '""', ",", "\n", "\0", " "])))
def test_malformed_text_gives_the_same_result_at_any_block_size(
    read_events, tmp_path_factory, fragments
):
    path = tmp_path_factory.mktemp("csv") / "edges.csv"
    path.write_text("src,dst,ts,memo\na,b,0,first\n" + "".join(fragments))
    results = []
    for block_size in (5, 1 << 20):
        with patch.object(files, "BLOCK_BYTES", block_size), suppress(EgowatchError):
            events = read_events(path)
            edges = events.edges.select(sorted(events.edges.column_names))
            results.append((edges, events.rejects.sort_by("origin")))
    assert not results or results[0] == results[1]
