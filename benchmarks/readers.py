"""Each reader, from bytes to validated events, against pandas loading without validation."""

import gzip
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.measurement import Measurement, measure_cpu_seconds
from benchmarks.synthetic_datasets import write_dgraph, write_elliptic
from egowatch.config.reading import ReadSettings
from egowatch.snapshots.events import Events
from egowatch.stream.ingest.decoding.message_decoder import MessageDecoder
from egowatch.stream.ingest.decoding.message_encoder import encode_messages
from egowatch.stream.ingest.sources import open_source
from egowatch.stream.synthetic import write_payments

ACCOUNT_COUNT = 82_000  # generates about a million payments, of eight fields

_JSON_MESSAGES_PER_POLL = 5_000
_RATE_UNIT = "edges per CPU-second"
_PEER_READER_BY_SUFFIX: dict[str, Callable[[Path], object]] = {
    "parquet": pd.read_parquet,
    "csv": partial(pd.read_csv, parse_dates=["ts"]),
    "csv.gz": partial(pd.read_csv, parse_dates=["ts"]),
    "jsonl": partial(pd.read_json, lines=True),
}


def run_benchmark() -> list[Measurement]:
    with TemporaryDirectory() as directory:
        return [*_measure_formats(Path(directory)), *_measure_datasets(Path(directory))]


def _measure_formats(directory: Path) -> Iterator[Measurement]:
    write_payments(directory, accounts=ACCOUNT_COUNT)
    parquet_path, csv_path = directory / "edges.parquet", directory / "edges.csv"
    edges = Events.concat(open_source(parquet_path, ReadSettings()).read_batches()).edges
    json_messages = encode_messages("edges", edges, "json")
    arrow_messages = encode_messages("edges", edges, "arrow")
    csv.write_csv(pq.read_table(parquet_path), csv_path)
    (directory / "edges.csv.gz").write_bytes(gzip.compress(csv_path.read_bytes(), 1))
    (directory / "edges.jsonl").write_bytes(b"\n".join(json_messages))
    for suffix, read_with_pandas in _PEER_READER_BY_SUFFIX.items():
        path = directory / f"edges.{suffix}"
        rate = len(edges) / measure_cpu_seconds(partial(_read_source, path))
        peer_rate = len(edges) / measure_cpu_seconds(partial(read_with_pandas, path))
        yield Measurement(f"read {suffix}", _RATE_UNIT, rate, peer_rate, "pandas, not validated")
    for format_name, messages, batch_size in (
        ("json", json_messages, _JSON_MESSAGES_PER_POLL),
        ("arrow", arrow_messages, 1),
    ):
        cpu_seconds = measure_cpu_seconds(partial(_decode_messages, messages, batch_size))
        yield Measurement(f"decode {format_name} messages", _RATE_UNIT, len(edges) / cpu_seconds)


def _measure_datasets(directory: Path) -> Iterator[Measurement]:
    for description, path in (
        ("Elliptic's CSV files", write_elliptic(directory / "elliptic")),
        ("DGraph's npz", write_dgraph(directory / "dgraphfin.npz")),
    ):
        workload = f"read a full-size stand-in for {description}"
        yield Measurement(workload, "CPU-seconds", measure_cpu_seconds(partial(_read_source, path)))


def _read_source(path: Path) -> None:
    for events in open_source(path, ReadSettings()).read_batches():
        assert not len(events.rejects)


def _decode_messages(messages: list[bytes], batch_size: int) -> None:
    decoder = MessageDecoder(ReadSettings())
    for start in range(0, len(messages), batch_size):
        events = decoder.decode_messages("edges", messages[start : start + batch_size], str)
        assert not len(events.rejects)
