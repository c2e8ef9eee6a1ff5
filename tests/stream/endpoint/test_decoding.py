from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egowatch.config.settings import load_settings
from egowatch.snapshots.event_ids import compute_content_hash, compute_content_hashes
from egowatch.stream.endpoint.decoding import EventDecoder
from egowatch.stream.endpoint.replies import InvalidEventError
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder

MAX_TIME = 2 * 10**15
EVENT = {"src": "a", "dst": 7, "ts": 1_700_000_000.25, "amount": 12.5, "channel": "web"}
DECODERS = [
    EventDecoder(load_settings(options).reading, field_types)
    for field_types in ({"amount": "number", "note": "text", "a_b": "text"}, {})
    for options in (
        {},
        {"map": {"src": "From", "label": "flag"}, "ignore": "note", "time_unit": "ms"},
        {"entity": ["card=src", "shop=dst", "device=Device Id"], "features": "amount"},
        {"time_format": "%d/%m/%Y %H:%M"},
    )
]
TEXTS = ["", " ", " a ", "card:7", "NaN", "true", "None", "1e5", "1E+5", "-0", "007", "1,5", "½"]
TEXTS += [
    "café",
    "$5.00",
    "nil",
    "inf",
    "a\0",
    "\tb",
    "1.50",
    "\uff21",
    "2025-01-02",
    "0x10",
    "#DIV/0!",
    "+4",
]
NAMES = ["amount", "Amount", "note", "From", "flag", "device_id", "kind", "event_id", "label"]
NAMES += ["known_at", "is_fraud", "SRC", "features", "features.amount", "op", "a b", "", "0", 'q"']
SCALARS = st.one_of(
    st.sampled_from([*TEXTS, None, True, 0, 1, 2**53 + 1, 2**63, -0.0, 7.0]),
    st.floats(),
    st.integers(),
    st.text(max_size=4),
)
VALUES = st.one_of(
    SCALARS, SCALARS, SCALARS, st.dictionaries(st.sampled_from(NAMES), SCALARS, max_size=2)
)
TIMES = st.one_of(
    st.floats(-1e10, 3e12),
    st.floats(0, 2e9),
    st.integers(-(10**10), 10**13),
    st.datetimes(datetime(1600, 1, 1), datetime(2040, 1, 1)).flatmap(
        lambda time: st.sampled_from(["", "Z", "+05:30", "-23:59"]).map(time.isoformat().__add__)
    ),
    st.sampled_from(["2025-02-30T00:00:00", "2025-01-01 24:00:00", "01/02/2025 10:00", "17", True]),
)
IDS = st.one_of(st.sampled_from(["a", "b", 7, "card:7", "shop:1"]), st.integers(), SCALARS)


@settings(max_examples=400)
@given(
    st.sampled_from(DECODERS),
    st.fixed_dictionaries({"src": IDS, "dst": st.integers(0, 9), "ts": TIMES}),
    st.dictionaries(st.sampled_from(NAMES), VALUES, max_size=3),
)
def test_the_direct_route_agrees_with_the_message_decoder(decoder, roles, fields):
    if (decoded := decoder.decode_plain_event(roles | fields, MAX_TIME)) is not None:
        expected = decoder.decode_as_message(roles | fields, MAX_TIME)
        assert decoded == expected
        assert compute_content_hash(decoded) == compute_content_hash(expected)


@pytest.mark.parametrize("ts", [1_700_000_000, "2025-01-02T03:04:05.5Z", "2 Jan 2025"])
def test_an_ordinary_event_takes_the_direct_route(ts):
    event = EVENT | {"ts": ts, "features": {"fee": "1.50", "town": "Århus"}, "card": None}
    decoded = DECODERS[2].decode_plain_event(event, MAX_TIME)
    assert decoded == DECODERS[2].decode_as_message(event, MAX_TIME)
    assert (decoded["src"], decoded["dst"]) == ("card:a", "shop:7")


def test_an_event_has_the_content_hash_of_its_stored_row():
    message = b'{"src": "a", "dst": 7, "ts": 1700000000.25, "amount": 12.5, "channel": "web"}'
    edges = MessageDecoder(DECODERS[0].settings).decode_messages("edges", [message], str).edges
    assert compute_content_hash(DECODERS[0].decode_event(EVENT)) == compute_content_hashes(edges)[0]


def test_values_of_pandas_and_numpy_are_accepted():
    ts = pd.Timestamp(datetime.fromtimestamp(EVENT["ts"], UTC))
    event = EVENT | {"dst": np.int64(7), "ts": ts, "amount": np.float32(12.5), "fee": np.nan}
    assert DECODERS[0].decode_event(event) == DECODERS[0].decode_event(EVENT)
    assert DECODERS[0].decode_event(event | {"town": pd.NA}) == DECODERS[0].decode_event(EVENT)


def test_expressions_apply():
    reading = load_settings(derive="amount=amount * 2", where="channel = 'web'").reading
    assert EventDecoder(reading, {}).decode_event(EVENT)["num_amount"] == 25
    with pytest.raises(InvalidEventError, match="--where"):
        EventDecoder(reading, {}).decode_event(EVENT | {"channel": "shop"})


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (EVENT | {"src": None}, "src is missing"),
        (EVENT | {"ts": "2200-01-01T00:00:00"}, "--max-future"),
        (EVENT | {"amount": "a lot"}, "amount is not a number"),
        (EVENT | {"is_fraud": 1}, "named like a label"),
        (EVENT | {"note": "\ud800"}, "cannot be written as JSON"),
        (EVENT | {f"f{index}": 1 for index in range(5000)}, "field count"),
        ([EVENT], "not a JSON object"),
    ],
)
def test_an_invalid_event_raises_the_reason_of_its_reject(event, message):
    with pytest.raises(InvalidEventError, match=message):
        DECODERS[0].decode_event(event)
