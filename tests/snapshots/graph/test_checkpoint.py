"""`checkpoint-N.bin` is `build_sample_graph()` as format version N saved it. It never changes."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest

from egowatch.errors import CorruptFileError, EgowatchError
from egowatch.snapshots.graph import TemporalGraph
from egowatch.snapshots.graph.checkpoint.file_format import FORMAT_VERSION
from egowatch.snapshots.graph.checkpoint.layout import copy_block, describe_layout
from egowatch.snapshots.kernels.arrays import GrowableArray
from tests.snapshots.graph.builders import (
    build_edge,
    build_events,
    build_graph,
    generate_random_stream,
    query_slices,
    serialise_graph,
)

MAGIC_SIZE = 16
ALL_VERSIONS = range(1, FORMAT_VERSION + 1)


def build_sample_stream(first_slice, last_slice):
    """Return rows that fill every array of a graph. They use no random numbers."""
    edges, nodes, labels = [], [], []
    for index in range(6 * first_slice, 6 * (last_slice + 1)):
        slice_index, entity_id = index // 6, f"n{index % 5}"
        columns = {"num_amount": index * 7 % 11 + 0.5, "kind": "abc"[index % 3]}
        edges.append(build_edge(entity_id, f"n{index * index % 7}", slice_index, **columns))
        row = {"id": entity_id, "slice": slice_index}
        if index % 4 == 0:
            nodes.append(row | {"num_age": float(index), "text_tier": "xyz"[index % 3]})
        if index % 2 == 0:
            labels.append(row | {"ts": index % 4, "label": (0, 1, None)[index % 3]})
    return {"edges": edges, "nodes": nodes, "labels": labels}


def build_sample_graph():
    return build_graph(3, **build_sample_stream(0, 4))


def read_sample(version):
    return Path(__file__).with_name(f"checkpoint-{version}.bin").read_bytes()


def assert_equals_sample_graph(graph):
    """Also append later slices, which expire and compact the restored state."""
    expected_graph = build_sample_graph()
    keys = expected_graph.get_feature_keys(4)
    assert query_slices(graph, 0, 4, keys) == query_slices(expected_graph, 0, 4, keys)
    for target_graph in (graph, expected_graph):
        target_graph.release_slices(4)
        target_graph.append_events(build_events(**build_sample_stream(5, 9)))
    assert query_slices(graph, 4, 9, keys) == query_slices(expected_graph, 4, 9, keys)


def split_checkpoint(data):
    """Return the decoded header and the array blocks."""
    blocks, offset = [], MAGIC_SIZE
    while offset < len(data) - 4:
        end = offset + 8 + int.from_bytes(data[offset : offset + 8], "little")
        blocks.append(data[offset + 8 : end])
        offset = end
    return json.loads(blocks[0]), blocks[1:]


def join_checkpoint(header, array_blocks):
    blocks = [json.dumps(header).encode(), *array_blocks]
    body = b"".join(len(block).to_bytes(8, "little") + block for block in blocks)
    return b"egowatch graph 2" + body + zlib.crc32(b"".join(blocks)).to_bytes(4, "little")


def reverse_fields(layout, block):
    """Return `block` with its fields packed in reverse order, and update `layout` to match."""
    rows = np.frombuffer(block, np.uint8).reshape(-1, np.dtype(layout["type"]).itemsize)
    layout["fields"].reverse()
    columns, offset = [], 0
    for field in layout["fields"]:
        size = np.dtype((field["type"], tuple(field["shape"]))).itemsize
        columns.append(rows[:, field["offset"] : field["offset"] + size])
        field["offset"], offset = offset, offset + size
    layout["type"] = f"|V{offset}"
    return np.hstack(columns).tobytes()


def find_arrays(owner):
    """Yield every `GrowableArray` that is reachable through the attributes of `owner`."""
    for value in getattr(owner, "__dict__", {}).values():
        yield from [value] if isinstance(value, GrowableArray) else find_arrays(value)


@pytest.mark.parametrize("version", ALL_VERSIONS)
def test_every_format_version_loads(version):
    data = read_sample(version)
    assert data.startswith(b"egowatch graph %d" % version)
    assert all(split_checkpoint(data)[1])
    graph = TemporalGraph.load_checkpoint(data)
    assert_equals_sample_graph(TemporalGraph.load_checkpoint(serialise_graph(graph)))
    assert_equals_sample_graph(graph)


def test_every_array_is_saved():
    graph = build_sample_graph()
    _, blocks = split_checkpoint(serialise_graph(graph))
    assert sorted(map(len, blocks)) == sorted(array.used.nbytes for array in find_arrays(graph))


def test_arrays_and_fields_are_restored_by_stored_name_in_any_order():
    header, blocks = split_checkpoint(serialise_graph(build_sample_graph()))
    blocks = [
        reverse_fields(layout, block) if layout["fields"] else block
        for layout, block in zip(header["arrays"], blocks, strict=True)
    ]
    header["arrays"].reverse()
    assert_equals_sample_graph(TemporalGraph.load_checkpoint(join_checkpoint(header, blocks[::-1])))


def test_renamed_and_reordered_fields_are_matched_by_stored_name():
    stored = np.array([(1, 2.5)], [("count", "i4"), ("total", "f8")])
    dtype = np.dtype([("amount", "f8"), ("row_count", "i8")])
    layout = describe_layout("key", dtype, {"amount": "total", "row_count": "count"})
    block = memoryview(stored.tobytes())
    array = copy_block(block, describe_layout("key", stored.dtype), dtype, layout)
    assert array.tolist() == [(2.5, 1)]


def test_newer_format_version_is_rejected_with_both_versions():
    newer_version = FORMAT_VERSION + 1
    message = f"format version {newer_version}, .* up to {FORMAT_VERSION}"
    with pytest.raises(EgowatchError, match=message) as error:
        TemporalGraph.load_checkpoint(b"egowatch graph %d any later content" % newer_version)
    assert not isinstance(error.value, CorruptFileError)


@pytest.mark.parametrize("version", [*ALL_VERSIONS, None])
def test_corrupt_checkpoint_is_rejected(version):
    data = (
        read_sample(version)
        if version
        else serialise_graph(build_graph(**generate_random_stream(0)))
    )
    truncated = [data[:size] for size in (0, MAGIC_SIZE, MAGIC_SIZE + 4, len(data) // 2, -1)]
    flipped = [
        data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]
        for index in (0, MAGIC_SIZE, 2000, len(data) - 100)
    ]
    wrong_version = data[: MAGIC_SIZE - 1] + (b"2" if version == 1 else b"1") + data[MAGIC_SIZE:]
    for corrupt_data in (*truncated, *flipped, wrong_version):
        with pytest.raises(CorruptFileError, match="damaged"):
            TemporalGraph.load_checkpoint(corrupt_data)


@pytest.mark.parametrize(
    ("key", "update", "message"),
    [
        ("ids.text", {"key": "unknown"}, "missing or unknown"),
        ("ids.slots", {"type": "<f4"}, "'ids.slots' is invalid"),
        ("ids.offsets", {"type": "|O"}, "'ids.offsets' is invalid"),
        ("timeline.versions", {"fields": []}, "'timeline.versions' is invalid"),
        ("timeline.versions", {"type": "|V8"}, "'timeline.versions' is invalid"),
    ],
)
def test_inconsistent_header_is_rejected(key, update, message):
    header, blocks = split_checkpoint(serialise_graph(build_sample_graph()))
    next(layout for layout in header["arrays"] if layout["key"] == key).update(update)
    with pytest.raises(CorruptFileError, match=message):
        TemporalGraph.load_checkpoint(join_checkpoint(header, blocks))
