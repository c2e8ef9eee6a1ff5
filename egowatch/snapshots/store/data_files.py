"""The kinds of data file in a store: their directories, schemas and encodings."""

import uuid
from dataclasses import dataclass
from typing import Literal, get_args

import pyarrow as pa
import pyarrow.parquet as pq

from egowatch.config.detector_names import GRAPH_DETECTOR, TABULAR_DETECTOR
from egowatch.snapshots.effective_time import EFFECTIVE_TIME
from egowatch.snapshots.events import EDGE_SCHEMA, LABEL_SCHEMA, NODE_SCHEMA, TIME_TYPE, TableName
from egowatch.snapshots.slices import SLICE_FIELD

ScoreKind = Literal["node_scores", "event_scores"]
SlicedKind = Literal["edges", "nodes", "labels", ScoreKind, "alert_inputs"]
BufferKind = Literal["inbox_edges", "inbox_nodes", "inbox_labels", "inbox_edge_labels"]
FileKind = Literal[SlicedKind, BufferKind, "models", "checkpoints", "behaviour"]
SCORE_KIND_BY_SUBJECT: dict[str, ScoreKind] = {"node": "node_scores", "event": "event_scores"}
SCORE_KINDS = tuple(SCORE_KIND_BY_SUBJECT.values())
SLICED_KINDS: tuple[SlicedKind, ...] = get_args(SlicedKind)
BUFFER_KINDS: tuple[BufferKind, ...] = get_args(BufferKind)
BUFFER_KIND_BY_TABLE: dict[TableName, BufferKind] = {
    "edges": "inbox_edges",
    "nodes": "inbox_nodes",
    "labels": "inbox_labels",
}

DIRECTORY_BY_KIND: dict[FileKind, str] = {
    "edges": "snapshots/edges",
    "nodes": "snapshots/nodes",
    "labels": "snapshots/labels",
    **dict.fromkeys(SCORE_KINDS, "detector_scores"),
    "alert_inputs": "alert_inputs",
    "models": "models",
    "checkpoints": "checkpoints",
    "behaviour": "behaviour",
    **dict.fromkeys(BUFFER_KINDS, "inbox"),
}
# Users read each of these directories as one table, so no other detector writes there.
_DIRECTORY_BY_DETECTOR = {
    GRAPH_DETECTOR: "scores.parquet",
    TABULAR_DETECTOR: "event_scores.parquet",
}
DIRECTORIES = (
    *dict.fromkeys([*DIRECTORY_BY_KIND.values(), *_DIRECTORY_BY_DETECTOR.values()]),
    "event_scores",  # before format version 3. A crash after migration leaves orphans there
)

NODE_SCORE_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("slice_start", TIME_TYPE),
        ("segment", pa.int64()),
        ("score", pa.float32()),
        ("model_version", pa.int64()),
        ("trees_score", pa.float32()),
        SLICE_FIELD,
    ]
)
# An edge has `src` and `dst`, and a node event `id`. The event's `entity_` columns follow these.
EVENT_SCORE_SCHEMA = pa.schema(
    [
        ("event_id", pa.string()),
        ("ts", TIME_TYPE),
        ("score", pa.float32()),
        ("is_probability", pa.bool_()),
        ("model_version", pa.int64()),
        ("src", pa.string()),
        ("dst", pa.string()),
        ("id", pa.string()),
        ("event_key", pa.uint64()),
        (EFFECTIVE_TIME, pa.int64()),
        SLICE_FIELD,
    ]
)

SCHEMAS: dict[FileKind, pa.Schema] = {
    "edges": EDGE_SCHEMA.append(SLICE_FIELD),
    "nodes": NODE_SCHEMA.append(SLICE_FIELD),
    "labels": LABEL_SCHEMA.append(SLICE_FIELD),
    "node_scores": NODE_SCORE_SCHEMA,
    "event_scores": EVENT_SCORE_SCHEMA,
    "alert_inputs": pa.schema([SLICE_FIELD]),
    "inbox_edges": EDGE_SCHEMA.append(SLICE_FIELD),
    "inbox_nodes": NODE_SCHEMA.append(SLICE_FIELD),
    "inbox_labels": LABEL_SCHEMA.append(SLICE_FIELD),
    "inbox_edge_labels": LABEL_SCHEMA.append(SLICE_FIELD),
}


@dataclass(frozen=True)
class DataFile:
    """The catalogue's record of one file. A table's rows are sorted by their `slice` column."""

    path: str
    kind: FileKind
    first_slice: int
    last_slice: int
    row_count: int
    size_bytes: int
    merge_level: int = 0
    """The number of times that compaction has rewritten its rows."""
    consumed_row_count: int = 0
    """The number of leading rows of a buffer file that have moved into snapshots."""
    detector: str = ""
    """The detector that wrote a file of scores, or the layout of a behaviour checkpoint."""
    last_time: int | None = None
    """The highest effective time. None for buffered rows that are not yet in an event batch."""


def generate_path(kind: FileKind, slice_number: int, suffix: str, detector: str = "") -> str:
    # The slice is zero-padded, so that a directory listing is in time order.
    name = f"{max(slice_number, 0):015d}-{uuid.uuid4().hex[:16]}.{suffix}"
    if detector in _DIRECTORY_BY_DETECTOR:
        return f"{_DIRECTORY_BY_DETECTOR[detector]}/{name}"
    return f"{DIRECTORY_BY_KIND[kind]}/{detector and f'{detector}-'}{name}"


def write_table(kind: FileKind, table: pa.Table, file: pa.NativeFile) -> None:
    if kind in BUFFER_KINDS:
        # Buffer files are short-lived, and are memory-mapped a few slices at a time.
        with pa.ipc.new_file(file, table.schema) as writer:
            writer.write_table(table)
    else:
        pq.write_table(
            table,
            file,
            compression="lz4",
            use_dictionary=["kind"],
            write_statistics=["slice"],
            write_page_checksum=True,
        )


def read_table(kind: FileKind, content: pa.Buffer, columns: list[str] | None) -> pa.Table:
    if kind in BUFFER_KINDS:
        table = pa.ipc.open_file(content).read_all()
        return table.select(columns) if columns else table
    return pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(columns)
