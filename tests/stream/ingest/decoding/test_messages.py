import json
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest

from egowatch.errors import EgowatchError
from egowatch.stream.ingest.decoding.message_encoder import encode_messages
from egowatch.stream.ingest.decoding.rejects import FixableCause

EDGE = {"src": "a", "dst": "b", "ts": 1}


def get_extra_values(table):
    return [
        {name: value for name, value in row.items() if "_" in name and value is not None}
        for row in table.to_pylist()
    ]


def get_reasons_by_origin(events):
    return dict(zip(*events.rejects.select(["origin", "reason"]).to_pydict().values(), strict=True))


def test_ids_are_converted_to_exact_strings(decode_values):
    ids = [7, "7", "007", 7.0, " 7 ", 2**63 + 1, 10**30 + 1, -3, "1.0"]
    events = decode_values(*(EDGE | {"src": node_id} for node_id in ids))
    expected = ["7", "7", "007", "7", "7", str(2**63 + 1), str(10**30 + 1), "-3", "1.0"]
    assert events.edges["src"].to_pylist() == expected


@pytest.mark.parametrize("node_id", [7.5, 1e18, "1.23457E+15"])
def test_inexact_float_id_is_rejected(decode_values, node_id):
    assert (
        "floating-point"
        in get_reasons_by_origin(decode_values(EDGE, EDGE | {"dst": node_id}))["#1"]
    )


def test_invalid_messages_are_rejected_individually(decode_values):
    invalid_values = [
        None,
        b"",
        b"{",
        b"[1]",
        b'{"src":"\xff"}',
        b"\0\0",
        b"\xff\xff\xff\xff\x01",
        {"src": 1},
    ]
    events = decode_values(EDGE, *invalid_values, EDGE | {"src": "z"})
    assert events.edges["src"].to_pylist() == ["a", "z"]
    reasons = get_reasons_by_origin(events)
    assert sorted(reasons) == [f"#{index}" for index in range(1, 9)]
    assert "tombstone" in reasons["#1"]
    assert "not a JSON object" in reasons["#4"]
    assert "Arrow" in reasons["#7"]
    assert reasons["#8"].startswith("dst is missing")


def test_values_of_a_numeric_field_are_numbers_missing_or_rejected(decode_values):
    values = [2, "2.5", True, "FALSE", "web", None, "", "n/a", float("nan"), float("inf"), 1e308]
    events = decode_values(*(EDGE | {"X y": value} for value in values))
    numbers = [{"num_x_y": number} for number in (2, 2.5, 1, 0)]
    assert get_extra_values(events.edges) == [
        *numbers,
        *[{}] * 5,
        {"num_x_y": 1e308},
    ]
    assert events.rejects["origin"].to_pylist() == ["#4"]


def test_json_and_arrow_flatten_lists_and_objects_identically(decode_values):
    record = EDGE | {"features": {"age": 3, "src": 4}, "v": [1, None], "o": {"k": "x"}, "t": ["a"]}
    expected = {"num_age": 3, "num_features.src": 4, "num_v.0": 1, "text_o.k": "x"}
    events = decode_values(record, pa.Table.from_pylist([record]), EDGE | {"features": [5, 6]})
    assert get_extra_values(events.edges)[:2] == [expected | {"text_t": '["a"]'}] * 2
    assert get_extra_values(events.edges)[2] == {"num_features.0": 5, "num_features.1": 6}


def test_features_option_selects_fields_and_ignore_option_drops_them(decode_values):
    record = EDGE | {"amount": 1, "fee": 2, "memo": "hi", "device": {"os": "x", "age": 3}}
    events = decode_values(record, features=("Amount", "device.age"), ignore=("device.os",))
    assert get_extra_values(events.edges) == [
        {"context_memo": "hi", "num_amount": 1, "num_device.age": 3}
    ]


def test_mapping_falls_back_to_standard_name_per_record(decode_values):
    mapped_record = {"payer": {"id": "p"}, "dst": "b", "When": 5}
    events = decode_values(mapped_record, EDGE, map=("src=payer.id", "ts=when"))
    assert events.edges["src"].to_pylist() == ["p", "a"]
    assert get_extra_values(events.edges) == [{}, {}]


@pytest.mark.parametrize("name", ["label", "isFraud", "Class", "Is Laundering", "fraud_flag"])
def test_label_like_field_rejects_only_its_message(decode_values, name):
    events = decode_values(EDGE, EDGE | {name: 1})
    assert len(events.edges) == 1
    assert "--map label=" in get_reasons_by_origin(events)["#1"]
    assert "--ignore" in get_reasons_by_origin(events)["#1"]
    assert get_extra_values(decode_values(EDGE | {name: 1}, ignore=(name,)).edges) == [{}]


@pytest.mark.parametrize(("side", "ids"), [("src", ["a"]), ("dst", ["b"]), ("both", ["a", "b"])])
def test_edge_label_applies_to_label_side_unless_empty(decode_values, side, ids):
    messages = [EDGE | {"bad": value} for value in (True, None, "", "maybe")]
    events = decode_values(*messages, map=("label=bad",), label_side=side)
    assert events.labels.select(["id", "label"]).to_pydict() == {"id": ids, "label": [1] * len(ids)}
    assert (len(events.edges), list(get_reasons_by_origin(events))) == (3, ["#3"])


def test_null_label_is_accepted_and_absent_label_is_rejected(decode_values):
    label_key = {"id": 7, "ts": 1}
    events = decode_values(
        label_key | {"label": None}, label_key, label_key | {"label": 2}, table="labels"
    )
    assert events.labels["label"].to_pylist() == [None]
    assert list(get_reasons_by_origin(events)) == ["#1", "#2"]


def test_label_can_refer_to_edge_by_event_id(decode_values):
    events = decode_values({"event_id": 9, "known_at": 60, "label": 1, "by": "ann"}, table="labels")
    expected_time = datetime(1970, 1, 1, 0, 1, tzinfo=UTC)
    expected = {
        "id": None,
        "ts": expected_time,
        "label": 1,
        "known_at": expected_time,
        "event_id": "9",
    }
    assert events.labels.to_pylist() == [expected]


def test_registry_framed_message_is_decoded(decode_values):
    framed_message = b"\0\0\0\0\x07" + json.dumps(EDGE).encode()
    assert decode_values(framed_message).edges.equals(decode_values(EDGE).edges)
    record = EDGE | {"ts": datetime.fromtimestamp(1, UTC), "amount": Decimal("1.10")}
    assert (
        decode_values(framed_message, deserialise_framed=lambda _: record).edges
        == decode_values(EDGE | {"amount": 1.1}).edges
    )
    assert (
        "invalid literal"
        in get_reasons_by_origin(decode_values(framed_message, deserialise_framed=int))["#0"]
    )


def test_registry_connection_error_propagates(decode_values):
    def raise_connection_error(_):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        decode_values(b"\0\0\0\0\x07", deserialise_framed=raise_connection_error)


def test_arrow_types_decode_like_equivalent_json(decode_values):
    uuid = UUID(int=5)
    table = pa.table(
        {
            "src": pa.array([2**64 - 1], pa.uint64()),
            "dst": pa.array(["b"], pa.large_string()).dictionary_encode(),
            "ts": pa.array([1_500_000_999], pa.timestamp("ns", "Asia/Tokyo")),
            "event_id": pa.array([uuid.bytes], pa.uuid()),
            "amount": pa.array([Decimal("0.30")]),
            "view": pa.array(["v"], pa.string_view()),
            "nothing": pa.nulls(1),
        }
    )
    json_record = {"src": 2**64 - 1, "dst": "b", "ts": 1.5, "event_id": str(uuid), "amount": 0.3}
    assert decode_values(table).edges == decode_values(json_record | {"view": "v"}).edges


def test_invalid_arrow_row_is_rejected_individually(decode_values):
    events = decode_values(pa.Table.from_pylist([EDGE, EDGE | {"dst": None}]))
    assert len(events.edges) == 1
    assert events.rejects["origin"].to_pylist() == ["#0 row 2"]
    assert json.loads(events.rejects["record"][0].as_py()) == EDGE | {"dst": None}


def test_encoded_arrow_messages_are_below_default_broker_limit(decode_values):
    edges = decode_values(
        pa.table({"src": range(60_000), "dst": range(60_000), "ts": range(60_000)})
    ).edges
    messages = encode_messages("edges", edges, "arrow")
    assert len(messages) > 1
    assert max(map(len, messages)) < 1_000_000
    assert decode_values(*messages).edges == edges


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"map": ("scr=From",)}, "did you mean 'src'"),
        ({"map": ("src",)}, "expected ROLE=FIELD, as in src=From"),
        ({"map": ("nodes.src=From",)}, "no standard field 'src'"),
        ({"time_format": "%Q"}, "%Q"),
    ],
)
def test_invalid_settings_raise_in_constructor(decode_values, options, message):
    with pytest.raises(EgowatchError, match=message):
        decode_values(**options)


def test_reject_has_index_of_its_message_in_every_format(decode_values):
    invalid_edge = EDGE | {"dst": None}
    framed_message = b"\0\0\0\0\x07" + json.dumps(invalid_edge).encode()
    arrow_table = pa.Table.from_pylist([EDGE, invalid_edge])
    events = decode_values(EDGE, None, arrow_table, b"{", EDGE, framed_message, invalid_edge)
    indices = {reject["origin"]: reject["message_index"] for reject in events.rejects.to_pylist()}
    assert indices == {"#1": 1, "#2 row 2": 2, "#3": 3, "#5": 5, "#6": 6}


@pytest.mark.parametrize(
    ("fields", "cause", "field"),
    [
        ({"dst": None}, FixableCause.MISSING_FIELD, "dst"),
        ({"isFraud": 1}, FixableCause.LABEL_LIKE_FIELD, "isFraud"),
        ({"ts": "soon"}, FixableCause.UNPARSABLE_TIME, "ts"),
        ({"ts": "01/02/2024"}, FixableCause.AMBIGUOUS_DATE, "ts"),
        ({"ts": 1706696130123}, FixableCause.WRONG_TIME_UNIT, "ts"),
        ({"ts": "0001-01-01"}, None, None),
        ({"src": 7.5}, None, None),
        ({"x" * 300: 1}, None, None),
    ],
)
def test_reject_has_cause_only_if_an_option_could_fix_it(decode_values, fields, cause, field):
    (reject,) = decode_values(EDGE | fields).rejects.to_pylist()
    assert (reject["fixable_cause"], reject["fixable_field"]) == (cause, field)
