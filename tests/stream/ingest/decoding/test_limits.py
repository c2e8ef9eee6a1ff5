"""Input that exceeds a limit is rejected within bounded memory and CPU time."""

import gzip
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from egowatch.stream.ingest.decoding import limits

EDGE = {"src": "a", "dst": "b", "ts": 1}
READER_SCRIPT = Path(__file__).with_name("read_with_rlimits.py")


def encode_arrow_message(**columns):
    table = pa.table(columns)
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def build_oversized_messages(repeated_strings):
    def encode_edge(**fields):
        return json.dumps(EDGE | fields).encode()

    zeros = pa.array(np.zeros(1_000_000))
    ragged_lists = pa.ListArray.from_arrays([0] + [4_000] * 500_000, np.zeros(4_000))
    return {
        "size": encode_edge(memo="x" * limits.MAX_RECORD_BYTES),
        "deep lists": b'{"x":' + b"[" * 400_000 + b"]" * 400_000 + b"}",
        "deep objects": b'{"x":' * 17 + b"1" + b"}" * 17,
        "deep with NaN": b'{"x":' + b"[" * 400_000 + b"NaN",
        "id": encode_edge(src="x" * (limits.MAX_ID_BYTES + 1)),
        "name": encode_edge(**{"x" * (limits.MAX_NAME_LENGTH + 1): 1}),
        "features": encode_edge(features=[0] * limits.MAX_FIELD_COUNT),
        "fields": encode_edge(**{f"f{index}": 0 for index in range(limits.MAX_FIELD_COUNT)}),
        "arrow size": b"\xff" * (limits.MAX_ARROW_MESSAGE_BYTES + 1),
        "arrow rows": encode_arrow_message(src=pa.Array.from_buffers(pa.null(), 1 << 30, [None])),
        "arrow zeros": encode_arrow_message(**{f"f{index}": zeros for index in range(40)}),
        "arrow dictionary": encode_arrow_message(src=repeated_strings),
        "arrow ragged": encode_arrow_message(features=ragged_lists),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces RLIMIT_DATA")
def test_oversized_input_is_rejected_within_resource_limits(tmp_path):
    repeated_strings = pa.DictionaryArray.from_arrays(np.zeros(100_000, np.int32), ["x" * 500_000])
    for name, message in build_oversized_messages(repeated_strings).items():
        (tmp_path / f"{name}.message").write_bytes(message)
    pq.write_table(
        pa.table({"src": repeated_strings}), tmp_path / "repeated.parquet", store_schema=False
    )
    header, megabyte = b"src,dst,ts\na,b,1\n", b"x" * limits.MIB
    (tmp_path / "line.csv").write_bytes(header + megabyte * 20)
    (tmp_path / "quotes.csv").write_bytes(header + b'x","y\n' * 30_000)
    (tmp_path / "line.jsonl").write_bytes(megabyte * 20)
    (tmp_path / "wide.csv").write_text("src,dst,ts" + ",x" * limits.MAX_FIELD_COUNT)
    (tmp_path / "bomb.csv.gz").write_bytes(gzip.compress(header) + gzip.compress(megabyte) * 10_000)
    with zipfile.ZipFile(tmp_path / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("edges.csv", header)
        archive.getinfo("edges.csv").file_size = 1 << 40

    # Arrow's default allocator and OpenBLAS reserve unused memory, which counts toward RLIMIT_DATA.
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, READER_SCRIPT, tmp_path]
    process = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert process.returncode == 0, process.stderr
    error_messages = json.loads(process.stdout)
    assert "a quote is not closed" in error_messages.pop("quotes.csv")
    assert len(error_messages) == 19
    assert {name: error for name, error in error_messages.items() if "the limit" not in error} == {}


def test_input_at_the_limits_is_accepted(decode_values):
    nested_object = json.loads(
        '{"x":' * (limits.MAX_NESTING_DEPTH - 1) + "1" + "}" * (limits.MAX_NESTING_DEPTH - 1)
    )
    features = [None] * (limits.MAX_FIELD_COUNT - 4)
    events = decode_values(
        EDGE | {"src": "x" * limits.MAX_ID_BYTES, "o": nested_object, "features": features}
    )
    assert (len(events.edges), len(events.rejects)) == (1, 0)


def test_message_over_batch_field_limit_is_the_only_reject(decode_values):
    wide_record = {"features": [None] * limits.MAX_FIELD_COUNT}
    events = decode_values(wide_record, *[EDGE] * 20)
    assert len(events.edges) == 20
    assert events.rejects["reason"].to_pylist() == [limits.FIELD_COUNT_MESSAGE]


def test_field_limit_applies_to_distinct_names_across_batch(decode_values, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FIELD_COUNT", 50)
    events = decode_values(*(EDGE | {f"f{index}": 1} for index in range(500)))
    assert (len(events.edges), len(events.rejects)) == (47, 453)


def test_reject_record_is_truncated(decode_values):
    record = decode_values(b"x" * 100_000).rejects["record"][0].as_py()
    assert record == "x" * limits.MAX_REJECT_RECORD_BYTES + "…"
