import base64
import shlex
import subprocess
import sys

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egowatch.errors import EgowatchError
from egowatch.expressions import Expression, format_derive_option, quote_field, quote_text
from egowatch.expressions.engine import QueryError, fetch_rows

FAILED = "failed"


def evaluate_text(text, **columns):
    arrays = {name: pa.array(values) for name, values in columns.items()}
    row_count = max(map(len, arrays.values()), default=1)
    values, failed = Expression(text, "--test").evaluate_rows(arrays, row_count)
    return [
        FAILED if is_failed else value
        for value, is_failed in zip(values.to_pylist(), failed.to_pylist(), strict=True)
    ]


@pytest.mark.parametrize(
    ("text", "columns", "expected"),
    [
        ("a * 2", {"a": ["1.5", None, "x"]}, [3, None, FAILED]),
        ("a || '!'", {"a": ["007", "1.50"]}, ["007!", "1.50!"]),
        ("replace(a, '.', '')", {"a": [1.5]}, ["15"]),
        ("a = 0", {"a": ["0.4", "0.0"]}, [False, True]),
        ("a = 9007199254740993", {"a": ["9007199254740992"]}, [False]),
        ("a > b", {"a": ["9", "11"], "b": ["10", "10"]}, [False, True]),
        ("a = b", {"a": ["07", "x"], "b": ["7", "x"]}, [False, True]),
        ("a >= '2025-02'", {"a": ["2025-01-31", "2025-02-01"]}, [False, True]),
        ("hour(a)", {"a": ["2025-01-31 23:00:00"]}, [23]),
        ("if(a LIKE '%k', rtrim(a, 'k')::INT * 1000, a * 1)", {"a": ["2k", "5"]}, [2000, 5]),
        ("a[2]", {"a": ['["x", "y"]']}, ["y"]),
        ("list_sum([x * b FOR x IN a])", {"a": [[1.0, 2.0]], "b": [10]}, [30]),
        ('"current_date" || "é b"', {"current_date": ["x"], "é b": ["y"]}, ["xy"]),
        ("1 + 1 -- a comment", {}, [2]),
        # TRY does not catch this error.
        (
            "hour(timezone(a, TIMESTAMP '2025-01-01'))",
            {"a": ["?", "Etc/GMT+2", "?"]},
            [FAILED, 2, FAILED],
        ),
    ],
)
def test_each_reference_gets_the_type_that_its_use_needs(text, columns, expected):
    assert evaluate_text(text, **columns) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("é + + ) 1", "character 7: syntax error"),
        ("1; SELECT 2", "one expression"),
        ("1; SET threads = 2", "one expression"),
        ("a, b", "one expression"),
        ("Flow Duration", "one expression"),
        ("a FROM range(3)", "one expression"),
        ("a WHERE a", "one expression"),
        ("1 UNION SELECT 2", "one expression"),
        ("a + (SELECT 1)", "character 5: a subquery"),
        ("a - sum(a) OVER ()", "character 5: a window function"),
        ("a - avg(a)", "character 5: avg is not a function of a single record"),
        ("1 + lenght(a)", "character 5: lenght"),
        ("unnest([1, 2])", "unnest"),
        ("geomean(a::INT)", "aggregate"),
        ("*", "a list of columns"),
        ("a + RANDOM()", "character 5: random is not allowed"),
        ("a < now()", "character 5: now is not allowed"),
        ("a < CURRENT_DATE", "character 5: current_date is not allowed"),
        ("age(a::TIMESTAMP)", "age is not allowed"),
        ("ago(INTERVAL 1 DAY)", "ago is not allowed"),
        ("strptime(a, '%Q')", "character 10: .*%Q"),
    ],
)
def test_invalid_expression_is_refused_with_its_position(text, message):
    with pytest.raises(EgowatchError, match=f"(?i)^--test: .*{message}"):
        Expression(text, "--test")


def test_connection_cannot_read_files_or_be_reconfigured(tmp_path):
    (path := tmp_path / "a.txt").write_text("text")
    with pytest.raises(QueryError, match="disabled by configuration"):
        fetch_rows("SELECT * FROM read_text(?)", str(path))
    with pytest.raises(QueryError, match="locked"):
        fetch_rows("SET TimeZone = 'Asia/Tokyo'")


def test_decode_decimal_reads_signed_values_of_any_length():
    values = [(0, 1), (6505, 2), (-100, 1), (-129, 2), (128, 2), (10**12 + 1, 6), (-(2**63), 8)]
    cells = [base64.b64encode(value.to_bytes(size, signed=True)).decode() for value, size in values]
    expected = [value / 100 for value, _ in values]
    assert evaluate_text("decode_decimal(a, 2)", a=[*cells, "?"]) == [*expected, FAILED]


@settings(max_examples=25, deadline=None)
@given(st.text("a '\"$`\\!é", min_size=1, max_size=5), st.text("a '\"$\\", max_size=5))
def test_suggested_option_survives_the_shell(field, text):
    option = format_derive_option("x", f"{quote_field(field)} || {quote_text(text)}")
    output = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {option}"], text=True)
    assert output.splitlines() == shlex.split(option)
    expression = output.splitlines()[1].removeprefix("x=")
    assert evaluate_text(expression, **{field: ["v"]}) == [f"v{text}"]


def test_duckdb_is_not_imported_without_an_expression(tmp_path):
    (path := tmp_path / "edges.csv").write_text("src,dst,ts,amount\na,b,2025-01-31 10:00:00,1.5\n")
    script = (
        "import sys; from egowatch.config.reading import ReadSettings;"
        "from egowatch.stream.ingest.sources import open_source;"
        "assert len(next(open_source(sys.argv[1], ReadSettings()).read_batches())) == 1;"
        "assert 'duckdb' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)
