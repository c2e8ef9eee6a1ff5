"""Property tests: each record becomes one event or one reject, independently of its batch."""

import json

import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from egowatch.snapshots.events import TABLES, Events
from egowatch.stream.ingest.decoding.message_encoder import encode_messages

STRINGS = st.one_of(
    st.text("0123456789.,+-eEx \0", max_size=6),
    st.sampled_from(
        ["true", "NaN", "1e999", "2024-01-31", "2024-01-31T10", "31 Jan 2024", "\uff11"]
    ),
    st.text(max_size=4),
)
SCALARS = st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), STRINGS)
FIELD_NAMES = st.sampled_from(["x", "X ", "features", "kind", "event_id", "src", "0"]) | st.text(
    max_size=3
)
VALUES = st.recursive(
    SCALARS,
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(FIELD_NAMES, children, max_size=3)
    ),
    max_leaves=4,
)
VALID_RECORD = {"src": "a", "dst": 7, "id": "n", "ts": 5, "bad": 1}
RECORDS = st.dictionaries(
    FIELD_NAMES | st.sampled_from(list(VALID_RECORD)), VALUES, max_size=4
).map(VALID_RECORD.__or__)
READ_OPTIONS = {"map": ("label=bad",)}


def format_rows(table):
    """Return each row's non-null values as a repr, which distinguishes 0.0 from -0.0."""
    rows = table.to_pylist()
    return [repr(sorted(item for item in row.items() if item[1] is not None)) for row in rows]


@given(
    st.sampled_from(TABLES),
    st.lists(RECORDS, min_size=2, max_size=6),
    st.sampled_from(["number", "text"]),
)
def test_message_decodes_identically_individually_and_in_batch(
    decode_values, table, records, field_type
):
    options = {"table": table, "field_type": field_type, **READ_OPTIONS}
    batch_events = decode_values(*records, **options)
    individual_events = Events.concat(decode_values(record, **options) for record in records)
    assert len(batch_events[table]) + len(batch_events.rejects) == len(records)
    for name in TABLES:
        assert format_rows(batch_events[name]) == format_rows(individual_events[name])

    def list_rejects(events):
        """The hint after the colon covers all of a batch's invalid cells."""
        rejects = events.rejects.to_pylist()
        return sorted((row["record"], row["reason"].partition(": ")[0]) for row in rejects)

    assert list_rejects(batch_events) == list_rejects(individual_events)


@pytest.mark.parametrize("message_format", ["json", "arrow"])
@given(table=st.sampled_from(TABLES), records=st.lists(RECORDS, max_size=5))
@example(table="edges", records=[VALID_RECORD | {"x": {"x": "E", "X ": False}}])
def test_encode_decode_round_trip(decode_values, message_format, table, records):
    rows = decode_values(*records, table=table, **READ_OPTIONS)[table]
    decoded_events = decode_values(
        *encode_messages(table, rows, message_format), table=table, **READ_OPTIONS
    )
    assert not len(decoded_events.rejects)
    assert format_rows(decoded_events[table]) == format_rows(rows)


def build_arrow_message(compression):
    record = VALID_RECORD | {"features": [1.5, 2], "o": {"k": "text"}, "tags": ["a", "b"]}
    table = pa.Table.from_pylist([record] * 3)
    table = table.append_column("kind", pa.array(["p", "q", "p"]).dictionary_encode())
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    "message",
    [
        json.dumps(VALID_RECORD | {"o": {"k": [1]}}).encode(),
        build_arrow_message(None),
        build_arrow_message("zstd"),
    ],
    ids=["json", "arrow", "zstd"],
)
@given(random=st.randoms(use_true_random=True))
def test_corrupted_messages_never_raise(decode_values, message, random):
    corrupted_messages = [bytearray(message) for _ in range(5)]
    for buffer in corrupted_messages:
        for _ in range(random.randint(1, 3)):
            buffer[random.randrange(len(buffer))] = random.choice(
                [0, 1, 127, 255, random.randrange(256)]
            )
    events = decode_values(
        *map(bytes, corrupted_messages), message[: random.randrange(len(message))], message
    )
    assert len(events.edges) >= 1
    for table in (events.edges, events.rejects):
        table.validate(full=True)
