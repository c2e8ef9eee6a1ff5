from datetime import UTC, datetime, timedelta, timezone

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from egowatch.config.reading import ReadSettings
from egowatch.stream.ingest.decoding import times

EPOCH = datetime.fromtimestamp(0, UTC)


def parse_cells(*cells, **options):
    return times.parse_times(pa.array(cells), ReadSettings(**options), lambda: None).tolist()


def to_microseconds(timestamp):
    return (timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)


@pytest.mark.parametrize(
    ("cell", "expected_iso_time", "options"),
    [
        ("2024-01-31", "2024-01-31", {}),
        (" 2024-01-31 10:15 ", "2024-01-31T10:15", {}),
        ("2024-01-31T10:15:30.123456789Z", "2024-01-31T10:15:30.123456", {}),
        ("2024-01-31t10:15:30,5+0530", "2024-01-31T04:45:30.5", {}),
        ("2024-01-31 10:15:30 UTC", "2024-01-31T10:15:30", {}),
        ("2024-01-31 10:15:30 -03", "2024-01-31T13:15:30", {}),
        ("20240131T101530Z", "2024-01-31T10:15:30", {}),
        ("2024/1/31 12:05 AM", "2024-01-31T00:05", {}),
        ("01.02.2024 9:05", "2024-02-01T09:05", {}),
        ("Wed, 31 Jan 2024 10:15:30 GMT", "2024-01-31T10:15:30", {}),
        ("September 3, 2024 1:15 pm", "2024-09-03T13:15", {}),
        ("03-FEB-2024", "2024-02-03", {}),
        ("Wednesday, 3 Sept. 2024 3:15pm", "2024-09-03T15:15", {}),
        ("20240131T1015+1", "2024-01-31T09:15", {}),
        ("2016-12-31 23:59:60", "2017-01-01", {}),
        ("Jan 31, 2024, 3:04\u202fPM", "2024-01-31T15:04", {}),
        ("1/2/2024, 3:04\u202fPM", "2024-01-02T15:04", {"time_format": "%m/%d/%Y, %I:%M %p"}),
        ("1/2/2024 3:04\xa0PM", "2024-01-02T15:04", {"time_format": "%m/%d/%Y"}),
        ("2 March 24", "2024-03-02", {"time_format": "%e %b %y"}),
        ("2/1/24 0:0:1.5000009Z", "2024-01-02T00:00:01.5", {"time_format": "%d/%m/%y %T.%f%z"}),
        ("2/1/24 3 GMT", "2024-01-02T03:00", {"time_format": "%d/%m/%y %H %Z"}),
        ("2024-01-02 03:04", "2024-01-02T03:04", {"time_format": "%d/%m/%Y"}),
        ("60", "1970-01-01T00:01", {"time_format": "%d/%m/%Y", "time_unit": "s"}),
        ("1289241911,72836", "2010-11-08T18:45:11.72836", {}),
        (1289241911.72836, "2010-11-08T18:45:11.72836", {}),
        (-0.5, "1969-12-31T23:59:59.5", {}),
        (1706696130123, "2024-01-31T10:15:30.123", {"time_unit": "ms"}),
        ("1706696130123456999", "2024-01-31T10:15:30.123456", {"time_unit": "ns"}),
        (45322.5, "2024-01-31T12:00", {"time_unit": "excel"}),
        (20240131, "2024-01-31", {"time_format": "%Y%m%d"}),
        ("01/02/24 3:04", "2024-02-01T03:04", {"time_format": "%d/%m/%y"}),
        ("1/2/2024 03.04.05.6", "2024-01-02T03:04:05.6", {"time_format": "%m/%d/%Y %H.%M.%S.%f"}),
        ("2024-01-02T00:00:00Z", "2024-01-02", {"time_format": "%Y-%d-%m"}),
    ],
)
def test_supported_time_format_is_parsed(cell, expected_iso_time, options):
    expected = to_microseconds(datetime.fromisoformat(expected_iso_time))
    assert parse_cells(cell, **options) == [expected]
    assert parse_cells(str(cell), "junk", None, **options) == [
        expected,
        times.FORMAT_MISMATCH if "time_format" in options else times.UNPARSABLE,
        times.MISSING,
    ]


@pytest.mark.parametrize(
    ("cell", "code"),
    [
        ("01/02/2024", times.AMBIGUOUS),
        ("1.2.24", times.AMBIGUOUS),
        ("2023-02-29", times.UNPARSABLE),
        ("2024-01-31 10:15 EST", times.UNPARSABLE),
        ("2024-01-31 13:15 PM", times.UNPARSABLE),
        ("2024-01-31 10:15 +99", times.UNPARSABLE),
        ("epoch", times.UNPARSABLE),
        ("31 Jan 24", times.UNPARSABLE),
        ("0x10", times.UNPARSABLE),
        ("nan", times.UNPARSABLE),
        ("0001-01-01T00:00:00Z", times.OUT_OF_RANGE),
        (1706696130123, times.WRONG_UNIT),
        (float("inf"), times.WRONG_UNIT),
        ("9" * 30, times.WRONG_UNIT),
    ],
)
def test_invalid_or_ambiguous_time_gets_error_code(cell, code):
    assert parse_cells(cell) == [code]


@pytest.mark.parametrize(
    ("cell", "time_format"),
    [
        ("20250131", "%d/%m/%Y"),
        (20251331, "%Y%m%d"),
        ("31.01.2025", "%m.%d.%Y"),
        ("2025-01-31", "%Y-%d-%m"),
        ("31/02/2025", "%d/%m/%Y"),
        ("epoch", "%Y"),
    ],
)
def test_value_that_does_not_match_the_time_format_is_rejected(cell, time_format):
    assert parse_cells(cell, time_format=time_format) == [times.FORMAT_MISMATCH]


@given(
    st.datetimes(datetime(1701, 1, 1), datetime(2249, 1, 1)),
    st.integers(-14 * 60, 14 * 60).map(lambda minutes: timezone(timedelta(minutes=minutes))),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S.%f%z", "%d %B %Y %I:%M:%S %p", "%m/%d/%Y %H:%M", "%F"]),
)
def test_time_format_matches_strptime(timestamp, zone, pattern):
    text = timestamp.replace(tzinfo=zone).strftime(pattern)
    expected = to_microseconds(datetime.strptime(text, pattern.replace("%F", "%Y-%m-%d")))
    assert parse_cells(text, time_format=pattern) == [expected]
