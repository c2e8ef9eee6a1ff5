import json
import time
from types import SimpleNamespace

import pyarrow as pa
from aiokafka import TopicPartition
from hypothesis import given
from hypothesis import strategies as st

from egowatch.config.reading import ReadSettings
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder
from egowatch.stream.ingest.decoding.rejects import FixableCause
from egowatch.stream.kafka import decoding
from egowatch.stream.kafka.reader import FetchedRange, MessageBatch

SECOND = 1_000_000
OUT_OF_RANGE_SECONDS = 30_000_000_000
INVALID_MESSAGES = [
    None,
    b"",
    b"{",
    b"[]",
    b'{"src": 1}',
    b"\0\0",
    b'{"src": 1, "dst": 2, "ts": %d}' % OUT_OF_RANGE_SECONDS,
]


def encode_json_edge(ts, **fields):
    return json.dumps({"src": "a", "dst": "b", "ts": ts} | fields).encode()


def encode_arrow_edges(*times):
    rows = pa.Table.from_pylist([{"src": "a", "dst": "b", "ts": ts} for ts in times])
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write_table(rows)
    return sink.getvalue().to_pybytes()


def decode_partitions(*partitions, closed_until=None, **options):
    batch = MessageBatch({}, 0)
    for partition_index, values in enumerate(partitions):
        records = [
            SimpleNamespace(
                topic="e", partition=partition_index, offset=offset, value=value, headers=()
            )
            for offset, value in enumerate(values)
        ]
        batch.partitions[TopicPartition("e", partition_index)] = FetchedRange(
            0, len(values), records
        )
    message_decoder = MessageDecoder(ReadSettings(**options))
    batch_decoder = decoding.BatchDecoder(
        message_decoder, {"e": "edges"}, 600 * SECOND, closed_until
    )
    return batch_decoder, list(batch_decoder.decode_chunks(batch))


def test_filtered_messages_are_not_counted_as_a_partitions_events():
    partitions = [[(1, 0), (2, 5), (3, 0)], [(4, 0)], [(5, 5), (6, "?"), (7, 5)]]
    batch_decoder, chunks = decode_partitions(
        *([encode_json_edge(time, fee=fee) for time, fee in items] for items in partitions),
        where=("fee > 0",),
    )
    assert [batch_decoder.event_counts["e", index] for index in range(3)] == [1, 0, 2]
    assert batch_decoder.event_times == {("e", 0): 2 * SECOND, ("e", 2): 7 * SECOND}
    assert (chunks[0].filtered_count, len(chunks[0].rejects)) == (3, 1)


@given(
    st.lists(
        st.lists(st.integers(0, 999) | st.sampled_from(INVALID_MESSAGES), max_size=8), max_size=4
    )
)
def test_event_count_and_last_time_are_tracked_per_partition(partitions):
    def encode_item(item):
        # Vary the fields and the framing, to exercise the decoder's separate code paths.
        if not isinstance(item, int):
            return item
        return b"\0\0\0\0\1" * (item % 2) + encode_json_edge(item, **{f"field{item % 3}": item})

    batch_decoder, _ = decode_partitions(
        *([encode_item(item) for item in items] for items in partitions)
    )
    for partition_index, items in enumerate(partitions):
        times = [item * SECOND for item in items if isinstance(item, int)]
        assert batch_decoder.event_counts["e", partition_index] == len(times)
        assert batch_decoder.event_times.get(("e", partition_index)) == (
            times[-1] if times else None
        )


def test_partition_time_is_capped_at_wall_clock():
    batch_decoder, (events,) = decode_partitions([encode_json_edge(time.time() + 300)])
    assert len(events.edges) == 1
    assert batch_decoder.event_times["e", 0] <= time.time() * SECOND


def test_arrow_messages_are_yielded_in_bounded_chunks(monkeypatch):
    monkeypatch.setattr(decoding, "_TARGET_CHUNK_BYTES", 1000)
    batch_decoder, chunks = decode_partitions(
        [encode_arrow_edges(*range(100)), encode_arrow_edges(200, OUT_OF_RANGE_SECONDS)],
        [encode_json_edge(5)],
    )
    assert [(len(chunk.edges), len(chunk.rejects)) for chunk in chunks] == [(100, 0), (2, 1)]
    assert batch_decoder.event_times == {("e", 0): 200 * SECOND, ("e", 1): 5 * SECOND}


def test_late_event_does_not_decrease_partition_time():
    mixed_messages, late_messages = (
        [encode_json_edge(60), encode_json_edge(70), encode_json_edge(3)],
        [encode_json_edge(49)],
    )
    batch_decoder, _ = decode_partitions(
        mixed_messages, late_messages, [encode_arrow_edges(50, 4)], closed_until=50 * SECOND
    )
    assert batch_decoder.event_times == {("e", 0): 70 * SECOND, ("e", 2): 50 * SECOND}


def test_outlier_times_at_end_of_large_batch_do_not_advance_partition_time():
    batch_decoder, _ = decode_partitions([encode_arrow_edges(*range(5000), 5300, 5301)])
    assert 4990 * SECOND < batch_decoder.event_times["e", 0] < 5000 * SECOND


def test_only_events_over_an_hour_late_are_stale():
    batch_decoder, _ = decode_partitions(
        [encode_json_edge(5), encode_json_edge(7000), encode_json_edge(8000)],
        closed_until=7200 * SECOND,
    )
    assert (batch_decoder.event_counts["e", 0], batch_decoder.stale_counts["e", 0]) == (3, 1)


def test_event_counts_do_not_depend_on_origin_text(monkeypatch):
    monkeypatch.setattr(decoding, "_format_origin", lambda records, index: "origin")
    batch_decoder, _ = decode_partitions([b"{", encode_json_edge(1)], [encode_json_edge(2), None])
    assert batch_decoder.event_counts == {("e", 0): 1, ("e", 1): 1}
    assert batch_decoder.event_times == {("e", 0): SECOND, ("e", 1): 2 * SECOND}


def test_rejects_are_reported_with_topic_and_cause():
    batch_decoder, _ = decode_partitions([encode_arrow_edges(time.time() + 3600)], [b"{"])
    causes = [
        (topic, rejects["fixable_cause"].to_pylist())
        for topic, rejects in batch_decoder.topic_rejects
    ]
    assert causes == [("e", [FixableCause.FUTURE_TIME]), ("e", [None])]
