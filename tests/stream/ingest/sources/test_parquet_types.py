from datetime import datetime
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egowatch.errors import EgowatchError
from egowatch.stream.ingest.decoding import canonical_text


@pytest.fixture
def read_parquet_columns(read_events, tmp_path):
    def read_columns(columns, write_options=None, **options):
        row_count = len(next(iter(columns.values())))
        defaults = {"src": ["a"] * row_count, "dst": ["b"] * row_count, "ts": range(row_count)}
        path = tmp_path / "edges.parquet"
        pq.write_table(pa.table(defaults | columns), path, **write_options or {})
        return read_events(path, **options)

    return read_columns


@pytest.mark.parametrize("store_schema", [True, False])
def test_uuid_has_the_text_that_it_has_in_csv(read_parquet_columns, store_schema):
    text = "123e4567-e89b-12d3-a456-426614174000"
    ids = pa.array([None, UUID(text).bytes], pa.uuid())
    events = read_parquet_columns({"event_id": ids}, {"store_schema": store_schema})
    assert events.edges["event_id"].to_pylist() == [None, text]


def test_scale_of_a_decimal_has_no_effect(read_parquet_columns):
    def build_decimals(*values):
        return pa.array(map(Decimal, values), pa.decimal128(38, 12))

    columns = {
        "src": build_decimals("0", "100", "12345678901234567890123"),
        "y": build_decimals("0", "1", "0"),
        "amount": build_decimals("0.000000001", "-12.5", "100"),
    }
    events = read_parquet_columns(columns, map=("label=y",))
    assert events.edges["src"].to_pylist() == ["0", "100", "12345678901234567890123"]
    assert events.labels["label"].to_pylist() == [0, 1, 0]
    assert events.edges["num_amount"].to_pylist() == [1e-9, -12.5, 100]


def test_binary_is_text_if_it_can_be_and_otherwise_hexadecimal(read_parquet_columns):
    ids = pa.array(["é".encode(), b"\xff\x00", b"\x00\x01", b"\x01\x00", b"padded\0\0"])
    events = read_parquet_columns({"src": ids})
    assert events.edges["src"].to_pylist() == ["é", "ff00", "0001", "0100", "padded"]


@given(st.lists(st.none() | st.binary(max_size=5) | st.text(max_size=3).map(str.encode)))
def test_binary_column_has_the_text_of_its_single_values(values):
    column = pa.array([b"skipped", *values], pa.binary())[1:]
    expected = [value if value is None else canonical_text.format_bytes(value) for value in values]
    assert canonical_text.format_binary(column).to_pylist() == expected


def test_map_has_a_field_for_each_key(read_parquet_columns):
    maps = [{"fee": 1.5, "age": 3}, None, {"age": 4}, {}]
    columns = {"features": pa.array(maps, pa.map_(pa.string(), pa.float64()))}
    edges = read_parquet_columns(columns).edges
    assert edges["num_fee"].to_pylist() == [1.5, None, None, None]
    assert edges["num_age"].to_pylist() == [3, None, 4, None]


def test_map_with_too_many_keys_is_an_error_unless_ignored(read_parquet_columns):
    maps = pa.array([{f"key{index}": 1} for index in range(5000)], pa.map_(pa.string(), pa.int8()))
    with pytest.raises(EgowatchError, match="each key of 'tags' is a field"):
        read_parquet_columns({"tags": maps})
    assert len(read_parquet_columns({"tags": maps}, ignore=("tags",)).edges) == 5000


def test_int96_time_outside_the_supported_years_is_rejected(read_parquet_columns):
    times = pa.array([datetime(9999, 12, 31), datetime(2024, 5, 6, 7), datetime(1, 1, 1)])
    events = read_parquet_columns({"ts": times}, {"use_deprecated_int96_timestamps": True})
    assert [str(time) for time in events.edges["ts"].to_pylist()] == ["2024-05-06 07:00:00+00:00"]
    assert len(events.rejects) == 2
