"""Validates records and converts them to events. Files and messages share this code."""

from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.reading import ReadSettings
from egowatch.snapshots.event_ids import compute_content_hashes, get_event_ids
from egowatch.snapshots.events import (
    EDGE_SCHEMA,
    ENTITY_PREFIX,
    LABEL_SCHEMA,
    NODE_SCHEMA,
    TIME_TYPE,
    Events,
    TableName,
    concat_tables,
    list_entity_columns,
)
from egowatch.stream.ingest.decoding.entities import (
    add_kind_prefix,
    format_ambiguous_kind_message,
    resolve_node_ids,
)
from egowatch.stream.ingest.decoding.feature_columns import FeatureParser
from egowatch.stream.ingest.decoding.fields import describe_fields, parse_map, resolve_layout
from egowatch.stream.ingest.decoding.inventory import FieldInventory
from egowatch.stream.ingest.decoding.records import Records
from egowatch.stream.ingest.decoding.reject_tracker import RejectTracker
from egowatch.stream.ingest.decoding.rejects import FixableCause, FixableReason
from egowatch.stream.ingest.decoding.role_parser import RoleParser
from egowatch.stream.ingest.decoding.values import (
    LocaleFormat,
)

# Shared, because building an empty table takes as long as decoding a hundred messages.
EMPTY_EVENTS = Events()


def format_label_leak_message(field: str) -> str:
    argument = repr(field) if " " in field else field
    return (
        f"the field {field!r} is named like a label, and a label must not be a feature: pass"
        f" --map label={argument} to train on it, or --ignore {argument} to drop it"
    )


def validate_records(
    table: TableName,
    records: Records,
    settings: ReadSettings,
    locale_format: LocaleFormat | None = None,
    max_event_time: int | None = None,
    inventory: FieldInventory | None = None,
) -> Events:
    """Convert each record to an event of `table` or to a reject.

    Edges and nodes later than `max_event_time`, in microseconds, are rejected. `inventory` has
    the types that the stream's earlier batches gave its fields, and is updated.
    """
    inventory, rejects = inventory or FieldInventory(), RejectTracker(records)
    validator = _BatchValidator(
        table, records, settings, locale_format or LocaleFormat(), inventory, rejects
    )
    if table == "labels":
        tables = {"labels": validator.build_label_table()}
    else:
        tables = validator.build_event_tables(max_event_time)
    validator.record_fields()
    return replace(
        EMPTY_EVENTS,
        **tables,
        rejects=rejects.build_table(),
        filtered_count=records.filtered_count,
    )


class _BatchValidator:
    """Validates one batch column by column, and reports the invalid rows to `rejects`."""

    def __init__(
        self,
        table: TableName,
        records: Records,
        settings: ReadSettings,
        locale_format: LocaleFormat,
        inventory: FieldInventory,
        rejects: RejectTracker,
    ) -> None:
        self._inventory = inventory
        self._table = table
        self._records = records
        self._settings = settings
        self._locale_format = locale_format
        self._layout = resolve_layout(table, records.field_names, settings)
        self._kinds = settings.entity_kinds
        self._rejects = rejects
        self._parser = RoleParser(records, self._layout.roles, settings, locale_format, rejects)

    def build_event_tables(self, max_event_time: int | None) -> dict[str, pa.Table]:
        """Return the valid edges or nodes, and their labels if a field has the label role."""
        schema, id_roles = (
            (EDGE_SCHEMA, ["src", "dst"]) if self._table == "edges" else (NODE_SCHEMA, ["id"])
        )
        columns = {role: self._parser.parse_ids(role) for role in (*id_roles, "kind", "event_id")}
        columns["ts"] = self._parser.parse_times("ts")
        for role in (*id_roles, "ts"):
            self._rejects.reject_nulls(role, columns[role])
        if "known_at" in self._layout.roles and not self._has_label_field():
            columns["ts"] = self._apply_known_at(columns["ts"])
        if max_event_time is not None:
            is_future = pc.greater(columns["ts"], pa.scalar(max_event_time, TIME_TYPE)).fill_null(
                False
            )
            message = "is further in the future than --max-future allows"
            self._rejects.reject_values("ts", is_future, message, FixableCause.FUTURE_TIME)
        for field in self._layout.label_like_fields:
            reason = FixableReason(
                FixableCause.LABEL_LIKE_FIELD, field, format_label_leak_message(field)
            )
            for cells in self._records.get_columns([field]):
                self._rejects.reject_rows(cells.is_valid(), reason)
        if self._table == "edges":
            for role in id_roles:
                columns[role] = add_kind_prefix(columns[role], self._kinds.by_role.get(role))
        else:
            columns["id"] = self._resolve_node_ids(columns["id"], columns["kind"])
        rows = pa.table(
            {name: columns[name] for name in schema.names}
            | self._parse_linked_entities(self._layout.linked_fields)
            | self._parse_features()
        )
        if "label" not in self._layout.roles:
            return {self._table: self._rejects.drop_rejected_rows(rows)}
        labels = pa.table(
            {"label": self._parser.parse_labels(), "known_at": self._parser.parse_times("known_at")}
        )
        rows, labels = (
            self._rejects.drop_rejected_rows(rows),
            self._rejects.drop_rejected_rows(labels),
        )
        return {self._table: rows, "labels": self._build_inline_labels(rows, labels)}

    def build_label_table(self) -> pa.Table:
        ids, event_ids = self._parser.parse_ids("id"), self._parser.parse_ids("event_id")
        ts, known_at = self._parser.parse_times("ts"), self._parser.parse_times("known_at")
        # A label that refers to an edge gets the edge's `ts` later, so either time is sufficient.
        ts = pc.if_else(ids.is_null(), pc.coalesce(ts, known_at), ts)
        self._rejects.reject_nulls("id", pc.coalesce(ids, event_ids))
        self._rejects.reject_nulls("ts", ts)
        if self._records.is_sparse or "label" not in self._layout.roles:
            # Only an explicit null withdraws a label. A record without the field is rejected.
            self._rejects.reject_nulls("label", self._parser.read_texts("label"))
        edge_ids = self._parse_labelled_edge_ids()
        if edge_ids and self._kinds.names:
            # The label may have been published without --entity. Its id is one of the ends.
            ends = ("dst", "src") if self._settings.label_side == "dst" else ("src", "dst")
            for end in ends:
                end_ids = add_kind_prefix(ids, self._kinds.by_role.get(end))
                is_end = pc.equal(end_ids, edge_ids[ENTITY_PREFIX + end]).fill_null(False)
                ids = pc.if_else(is_end, end_ids, ids)
        ids = self._resolve_node_ids(ids, self._parser.parse_ids("kind"))
        columns = [ids, ts, self._parser.parse_labels(), known_at, event_ids]
        return self._rejects.drop_rejected_rows(
            pa.table(dict(zip(LABEL_SCHEMA.names, columns, strict=True)) | edge_ids)
        )

    def record_fields(self) -> None:
        """Add the batch's fields to the inventory, except those that only invalid messages had."""
        records = self._records
        uses = describe_fields(self._table, records.field_names, self._settings, records.is_sparse)
        if self._inventory.is_live and self._rejects.has_rejected_rows:
            valid_mask = self._rejects.get_valid_mask()
            uses = {
                name: uses[name]
                for name, cells in records.columns
                if pc.and_(cells.is_valid(), valid_mask).true_count
            }
        self._inventory.add_fields(self._table, uses)

    def _build_inline_labels(self, rows: pa.Table, labels: pa.Table) -> pa.Table:
        """Return the `labels` of `rows`, once per labelled id column. An edge's identify it."""
        columns = {"ts": rows["ts"], "label": labels["label"], "known_at": labels["known_at"]}
        if self._table == "edges":
            side = self._settings.label_side
            id_columns = ["src", "dst"] if side == "both" else [side]
            # Identical rows share a generated id, since a count of them would depend on the batch.
            keys = compute_content_hashes(rows) if rows["event_id"].null_count else None
            columns["event_id"] = get_event_ids(rows, keys)
            for name in list_entity_columns("edges", rows.column_names):
                columns[ENTITY_PREFIX + name.removeprefix(ENTITY_PREFIX)] = rows[name]
        else:
            id_columns = ["id"]
            columns["event_id"] = pa.nulls(len(rows), pa.string())
        return concat_tables(
            pa.table({"id": rows[name]} | columns).filter(labels["label"].is_valid())
            for name in id_columns
        )

    def _has_label_field(self) -> bool:
        if not self._records.is_sparse:
            return "label" in self._layout.roles
        # The fields of other records in the batch must not change the result.
        return not {("", "label"), (self._table, "label")}.isdisjoint(parse_map(self._settings.map))

    def _apply_known_at(self, ts: pa.Array) -> pa.Array:
        """Without a label, `known_at` describes the record itself, which is not usable earlier."""
        known_at = self._parser.parse_times("known_at")
        is_later = pc.greater(known_at, ts).fill_null(False)
        if self._table == "nodes":
            return pc.if_else(is_later, known_at, ts)
        # The field may belong to a label that is not mapped, so do not move the edge.
        message = (
            "is later than ts, and no field is the label: pass --map label=NAME if it dates a"
            " label, --map edges.ts=known_at if it dates the edge, or --ignore known_at"
        )
        self._rejects.reject_values("known_at", is_later, message, FixableCause.LATE_KNOWLEDGE)
        return ts

    def _resolve_node_ids(self, ids: pa.Array, record_kinds: pa.Array) -> pa.Array:
        resolved_ids = resolve_node_ids(self._table, ids, record_kinds, self._kinds)
        if resolved_ids.null_count > ids.null_count:
            is_ambiguous = pc.and_(ids.is_valid(), resolved_ids.is_null())
            message = format_ambiguous_kind_message(self._table, self._kinds)
            self._rejects.reject_values("id", is_ambiguous, message, FixableCause.MISSING_FIELD)
        return resolved_ids

    def _parse_linked_entities(self, fields_by_column: dict[str, list[str]]) -> dict[str, pa.Array]:
        kinds = self._kinds.by_role | self._kinds.by_linked_field
        columns = {}
        for column, fields in fields_by_column.items():
            name = column.removeprefix(ENTITY_PREFIX)
            columns[column] = add_kind_prefix(self._parser.parse_ids(name, fields), kinds.get(name))
        return {name: ids for name, ids in columns.items() if ids.null_count < len(ids)}

    def _parse_labelled_edge_ids(self) -> dict[str, pa.Array]:
        """Return the copies of its edge's id columns that a published label has."""
        names = [ENTITY_PREFIX + name for name in ("src", "dst", *self._kinds.by_linked_field)]
        columns = self._parse_linked_entities(
            {name: [name] for name in names if name in self._records.field_names}
        )
        return columns if set(names[:2]) <= set(columns) else {}

    def _parse_features(self) -> dict[str, pa.Array]:
        parser = FeatureParser(
            self._table, self._inventory, self._locale_format, self._rejects.reject_rows
        )
        return parser.parse_columns(self._records, self._layout, self._rejects.get_valid_mask())
