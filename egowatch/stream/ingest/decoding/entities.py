"""Writes ids as KIND:VALUE, for --entity. Later stages treat them as ordinary node ids."""

from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.entities import KIND_SEPARATOR, EntityKinds
from egowatch.snapshots.events import TableName

_NULL_STRING = pa.scalar(None, pa.string())


def add_kind_prefix(ids: pa.Array, kind: str | None) -> pa.Array:
    """Prefix `ids` with `kind`, except those that have the prefix, such as published ones."""
    if kind is None or ids.null_count == len(ids):
        return ids
    prefix = kind + KIND_SEPARATOR
    has_prefix = pc.starts_with(ids, prefix)
    prefixed_ids = pc.binary_replace_slice(ids, 0, 0, prefix)
    return pc.if_else(has_prefix, ids, prefixed_ids) if has_prefix.true_count else prefixed_ids


def resolve_node_ids(
    table: TableName, ids: pa.Array, record_kinds: pa.Array, kinds: EntityKinds
) -> pa.Array:
    """Prefix the `ids` of node events or labels. An id whose kind is ambiguous becomes null.

    The kind is the first of: the id's own prefix, the record's `kind` field, the option for
    TABLE.id, and the kind of both ends of an edge. If an end has no kind, a plain id names it.
    """
    if not kinds.names:
        return ids
    has_prefix = reduce(
        pc.or_, (pc.starts_with(ids, kind + KIND_SEPARATOR) for kind in kinds.names)
    )
    is_declared = pc.is_in(record_kinds, pa.array(kinds.names))
    declared_kinds = pc.if_else(is_declared, record_kinds, _NULL_STRING)
    src_kind, dst_kind = kinds.by_role.get("src"), kinds.by_role.get("dst")
    default_kind = kinds.by_role.get(f"{table}.id", src_kind if src_kind == dst_kind else None)
    is_ambiguous = default_kind is None and src_kind and dst_kind
    return pc.coalesce(
        pc.if_else(has_prefix, ids, _NULL_STRING),
        pc.binary_join_element_wise(declared_kinds, ids, KIND_SEPARATOR),
        _NULL_STRING if is_ambiguous else add_kind_prefix(ids, default_kind),
    )


def format_ambiguous_kind_message(table: TableName, kinds: EntityKinds) -> str:
    kind = kinds.by_role["src"]
    return (
        f"could be a {kind} or a {kinds.by_role['dst']}: pass --entity KIND={table}.id, give the"
        f" record a field `kind`, or write the id as KIND:VALUE, as in {kind}:7"
    )
