"""Erases an entity from a store's events, scores, checkpoints and rejects."""

import json
import re
from collections import Counter
from dataclasses import replace
from functools import reduce

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.entities import KIND_SEPARATOR
from egowatch.errors import EgowatchError
from egowatch.snapshots.effective_time import EFFECTIVE_TIME
from egowatch.snapshots.event_ids import get_event_ids
from egowatch.snapshots.events import (
    CONTEXT_PREFIX,
    ENTITY_PREFIX,
    ID_COLUMNS,
    TABLES,
    TEXT_PREFIX,
)
from egowatch.snapshots.graph import TemporalGraph
from egowatch.snapshots.graph_loader import EXPIRED_THROUGH
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.commit import Commit
from egowatch.snapshots.store.data_files import BUFFER_KIND_BY_TABLE, DataFile, FileKind
from egowatch.snapshots.store.repositories.audit_log import (
    append_entry,
    get_local_actor,
    remove_erased_ids,
)
from egowatch.snapshots.store.repositories.cursors import (
    ALERT_STAGE,
    get_completed_slice,
    rewind_cursors,
)
from egowatch.snapshots.store.repositories.event_batches import clear_scored_shards, list_batches
from egowatch.snapshots.store.repositories.rejects import delete_reject, iterate_rejects
from egowatch.stream.maintenance.alert_erasure import erase_from_alerts

_EVENT_KINDS = ("edges", "nodes", "inbox_edges", "inbox_nodes")


def erase_entity(store: Store, entity: str) -> Counter[str]:
    """Remove the events, labels, scores, alerts and rejects of `entity`, and return their counts.

    The caller holds the exclusive lease. Each file is replaced atomically, and checkpoints are
    processed first, so running it again completes an interrupted erasure.
    """
    if not entity.strip():
        raise EgowatchError("the id to forget is empty")
    kinds = store.get_settings().reading.entity_kinds
    value = kinds.remove_kind(entity)
    if value == entity and {"src", "dst"} <= kinds.by_role.keys():
        ids = " or ".join(kind + KIND_SEPARATOR + entity for kind in kinds.names)
        raise EgowatchError(f"every id in this store starts with its kind: forget {ids}")
    # An erasure has many commits, so an interrupted one is an entry with no `erasure_finished`.
    with store.commit() as commit:
        append_entry(commit, get_local_actor(), "erasure_started")
    counts: Counter[str] = Counter()
    _erase_from_checkpoints(store, entity, value)
    _discard_unalerted_scores(store)
    counts.update(erase_from_alerts(store, entity, value))
    for name in TABLES:
        counts[name] += _erase_rows(store, name, ID_COLUMNS[name], entity, value)
        buffer_kind = BUFFER_KIND_BY_TABLE[name]
        counts["waiting events"] += _erase_rows(store, buffer_kind, ID_COLUMNS[name], entity, value)
    counts["scores"] = _erase_rows(store, "node_scores", ["id"], entity, value)
    counts["scores"] += _erase_rows(store, "event_scores", ["src", "dst", "id"], entity, value)
    with store.commit() as commit:
        counts["rejects"] = _erase_rejects(commit, value)
        remove_erased_ids(commit)
        append_entry(commit, get_local_actor(), "erasure_finished", counts=dict(+counts))
    store.delete_orphan_files(is_only_writer=True)
    store.database.vacuum_tables()
    return counts


def _discard_unalerted_scores(store: Store) -> None:
    """Make the detectors score again what the alert stage has not completed.

    Clearing a cell changes an event's key and shard, and deleting edges can remove a scored node.
    The alert stage could then not find the subjects of those scores.
    """
    first_slice = get_completed_slice(store, ALERT_STAGE) + 1
    old_files, new_files = store.files.list_files("node_scores", first_slice), []
    if batches := list_batches(store, limit=1):
        start_time = batches[0].start_time
        for file in store.files.list_files("event_scores", since=start_time):
            # Compaction may have merged them with the scores of completed batches.
            alerted = store.files.read_file(file).filter(pc.field(EFFECTIVE_TIME) < start_time)
            old_files.append(file)
            new_files.append(store.files.stage_replacement(file, alerted))
    with store.commit() as commit:
        commit.remove_files(old_files)
        commit.add_files(new_files)
        rewind_cursors(commit, first_slice)
        clear_scored_shards(commit)


def _erase_rows(
    store: Store, kind: FileKind, id_columns: list[str], entity: str, value: str
) -> int:
    """Delete the rows with `entity` in `id_columns`, and null it in the other rows' cells.

    `value` is `entity` without its kind, as a text field would contain it. An event that only links
    `entity` belongs to its `src` or `id`, so it remains.
    """
    erased_count = 0
    for file in store.files.list_files(kind):
        # A buffer file still contains its consumed rows.
        table = store.files.read_file(replace(file, consumed_row_count=0))
        text_columns = [
            name for name in table.column_names if name.startswith((TEXT_PREFIX, CONTEXT_PREFIX))
        ]
        linked_columns = [name for name in table.column_names if name.startswith(ENTITY_PREFIX)]
        matches = {
            name: pc.equal(table[name], entity).fill_null(False)
            for name in (*id_columns, *linked_columns)
        } | {name: pc.is_in(table[name], pa.array([entity, value])) for name in text_columns}
        if not any(pc.any(mask).as_py() for mask in matches.values()):
            continue
        if kind in _EVENT_KINDS:
            table = _store_generated_ids(table, reduce(pc.or_, matches.values()))
        for name in (*linked_columns, *text_columns):
            cleared = pc.if_else(matches[name], None, table[name])
            table = table.set_column(table.column_names.index(name), name, cleared)
        is_erased = np.asarray(reduce(pc.or_, (matches[name] for name in id_columns)))
        table, is_erased = (
            table.slice(file.consumed_row_count),
            is_erased[file.consumed_row_count :],
        )
        _replace_file(store, file, store.files.stage_replacement(file, table.filter(~is_erased)))
        erased_count += int(is_erased.sum())
    return erased_count


def _store_generated_ids(events: pa.Table, row_mask: pa.ChunkedArray) -> pa.Table:
    """Labels and scores refer to a generated id, which would change with the event's content."""
    event_ids = pc.if_else(row_mask, get_event_ids(events), events["event_id"])
    return events.set_column(events.column_names.index("event_id"), "event_id", event_ids)


def _erase_from_checkpoints(store: Store, entity: str, value: str) -> None:
    """Delete the checkpoints that snapshots can rebuild, and rewrite the one of expired history."""
    expired_through = store.get_metadata(EXPIRED_THROUGH)
    for file in store.files.list_files("checkpoints"):
        rewritten = None
        if file.last_slice == expired_through:
            graph = TemporalGraph.load_checkpoint(store.files.read_bytes(file))
            graph.erase_entity(entity, value)
            rewritten = store.files.stage_binary(
                "checkpoints", file.last_slice, graph.save_checkpoint
            )
        _replace_file(store, file, rewritten)
    for file in store.files.list_files("behaviour"):
        _replace_file(store, file, None)


def _erase_rejects(commit: Commit, entity: str) -> int:
    """A reject has no parsed fields, so each one that contains `entity` as a word is deleted."""
    escaped = (json.dumps(entity, ensure_ascii=is_ascii)[1:-1] for is_ascii in (True, False))
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, {entity, *escaped}))})(?!\w)")
    erased_count = 0
    for seq, payload in iterate_rejects(commit):
        reject = msgspec.json.decode(payload)
        if pattern.search(f"{reject['record']} {reject['reason']}"):
            delete_reject(commit, seq)
            erased_count += 1
    return erased_count


def _replace_file(store: Store, file: DataFile, replacement: DataFile | None) -> None:
    with store.commit() as commit:
        commit.remove_files([file])
        commit.add_files([replacement])
