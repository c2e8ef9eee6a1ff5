from datetime import UTC, datetime
from itertools import chain

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from egowatch.config.reading import ReadSettings
from egowatch.errors import EgowatchError
from egowatch.stream.ingest.decoding.derivation import format_applied_steps
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder
from egowatch.stream.ingest.decoding.message_encoder import encode_messages

EDGE = {"src": "a", "dst": "b", "ts": 1}


def test_failing_record_is_rejected_alone(decode_values):
    records = [EDGE | {"cents": cents} for cents in (250, "350", "many", 1.5, None, "NA")]
    events = decode_values(*records, derive=("amount=cents / 100",), ignore=("cents",))
    assert events.edges["num_amount"].to_pylist() == [2.5, 3.5, 0.015, None, None]
    assert events.rejects["origin"].to_pylist() == ["#2"]
    assert events.rejects["reason"][0].as_py().startswith("--derive amount fails")


def test_derived_field_replaces_a_field_and_is_seen_by_later_options(decode_values):
    events = decode_values(
        {"payer": {"id": " X "}, "dst": "b", "ts": 1, "Net Amount": 5},
        {"payer": {"id": "Y"}, "dst": "b", "ts": 2, "Net Amount": 1},
        derive=("sender=lower(payer.id)", "net_amount=net_amount * 2", "fee=net_amount / 10"),
        where=("fee >= 1",),
        map=("src=sender",),
        ignore=("payer",),
    )
    assert events.edges.drop_columns(["dst", "ts", "kind", "event_id"]).to_pylist() == [
        {"src": "x", "num_fee": 1, "num_net_amount": 10}
    ]
    assert events.filtered_count == 1


def test_filtered_record_is_not_rejected_for_its_other_fields(decode_values):
    records = [EDGE | {"state": "ok", "x": 1}, {"state": "void", "x": "?"}, EDGE]
    events = decode_values(*records, derive=("x=x + 1",), where=("state = 'ok'",))
    assert (len(events.edges), len(events.rejects), events.filtered_count) == (1, 0, 2)


def test_option_applies_to_the_node_messages_that_have_its_fields(decode_values):
    nodes = [{"id": "a", "ts": 1, "age": 2}, {"id": "b", "ts": 1, "months": 7}]
    options = {"derive": ("months=age * 12", "source='x'"), "where": ("amount > 0",)}
    events = decode_values(*nodes, table="nodes", **options)
    assert events.nodes["num_months"].to_pylist() == [24, 7]
    assert "text_source" not in events.nodes.column_names
    assert decode_values(*nodes, table="nodes", where=("nodes: age > 0",)).filtered_count == 1
    assert len(decode_values(EDGE, where=("nodes: age > 0",)).edges) == 1


def test_results_of_every_sql_type_become_fields(decode_values):
    derive = ("ts=ts + INTERVAL 1 HOUR", "wait=INTERVAL 2 MINUTE", "rate=1.234", "pair=[1, 2]")
    row = decode_values(EDGE, derive=derive).edges.to_pylist()[0]
    assert row["ts"] == datetime(1970, 1, 1, 1, 0, 1, tzinfo=UTC)
    assert (row["num_wait"], row["num_rate"], row["num_pair.1"]) == (120, 1.234, 2)


@pytest.mark.parametrize("message_format", ["json", "arrow"])
def test_published_events_skip_only_the_steps_that_were_applied(decode_values, message_format):
    options = {"derive": ("amount=amount / 100",), "where": ("state = 'ok'",), "ignore": ("state",)}
    edges = decode_values(EDGE | {"amount": 500, "state": "ok"}, **options).edges
    live_options = options | {"derive": (*options["derive"], "double=2 * amount")}
    events = MessageDecoder(ReadSettings(**live_options)).decode_messages(
        "edges",
        encode_messages("edges", edges, message_format),
        str,
        applied_steps=format_applied_steps(ReadSettings(**options)),
    )
    assert events.edges.select(["num_amount", "num_double"]).to_pylist() == [
        {"num_amount": 5, "num_double": 10}
    ]


@pytest.mark.parametrize("options", [{"derive": ("amount",)}, {"where": ("a >",)}])
def test_invalid_option_is_refused_before_any_message(options):
    with pytest.raises(EgowatchError, match=f"^--{next(iter(options))}"):
        MessageDecoder(ReadSettings(**options))


VALUES = st.sampled_from([None, 0, 3, 2.5, "4", "x", "", True, [1], [1, 2], ["s"], {"k": 1}])


@settings(max_examples=30, deadline=None)
@given(
    st.lists(st.dictionaries(st.sampled_from("xy"), VALUES), min_size=2, max_size=5),
    st.sampled_from(["x + y", "x || y", "coalesce(x, y, 0)", "x[2]", "x IS NULL", "x > y"]),
)
def test_result_of_a_record_does_not_depend_on_its_batch(decode_values, records, expression):
    def describe_outcomes(*batch):
        events = decode_values(
            *batch, derive=(f"z={expression}",), where=("y IS DISTINCT FROM 3",), ignore=("x", "y")
        )
        rows = [
            {name: value for name, value in row.items() if value is not None}
            for row in events.edges.to_pylist()
        ]
        return rows, sorted(events.rejects["record"].to_pylist()), events.filtered_count

    records = [EDGE | record for record in records]
    rows, rejects, filtered_counts = zip(*map(describe_outcomes, records), strict=True)
    expected = list(chain(*rows)), sorted(chain(*rejects)), sum(filtered_counts)
    assert describe_outcomes(*records) == expected
