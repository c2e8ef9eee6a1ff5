"""Parses the fields that have a role: ids, labels and times."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from egowatch.config.reading import ReadSettings
from egowatch.snapshots.events import TIME_TYPE
from egowatch.stream.ingest.decoding import times
from egowatch.stream.ingest.decoding.records import Records
from egowatch.stream.ingest.decoding.reject_tracker import RejectTracker
from egowatch.stream.ingest.decoding.rejects import FixableCause
from egowatch.stream.ingest.decoding.values import LocaleFormat, parse_ids, parse_labels


class RoleParser:
    """Returns one column per role, and reports the rows with invalid values to `rejects`."""

    def __init__(
        self,
        records: Records,
        fields_by_role: Mapping[str, list[str]],
        settings: ReadSettings,
        locale_format: LocaleFormat,
        rejects: RejectTracker,
    ) -> None:
        self._records = records
        self._fields_by_role = fields_by_role
        self._settings = settings
        self._locale_format = locale_format
        self._rejects = rejects

    def parse_ids(self, role: str, fields: list[str] | None = None) -> pa.Array:
        reject_rows = partial(self._rejects.reject_values, role)
        id_columns = [
            parse_ids(self._locale_format.normalise_ids(field, cells), reject_rows)
            for field in fields or self._get_role_fields(role)
            for cells in self._records.get_columns([field])
        ]
        return self._coalesce_columns(id_columns, pa.string())

    def parse_labels(self) -> pa.Array:
        reject_rows = partial(
            self._rejects.reject_values, "label", cause=FixableCause.UNKNOWN_LABEL
        )
        label_columns = [
            parse_labels(cells, reject_rows) for cells in self._get_role_columns("label")
        ]
        return self._coalesce_columns(label_columns, pa.int8())

    def parse_times(self, role: str) -> pa.Array:
        role_times = np.full(self._records.row_count, times.MISSING)
        for field in self._get_role_fields(role):
            get_date_order = partial(self._locale_format.infer_date_order, field)
            for cells in self._records.get_columns([field]):
                field_times = times.parse_times(cells, self._settings, get_date_order)
                role_times = np.where(role_times == times.MISSING, field_times, role_times)
        has_error_code = role_times < times.MIN_TIME
        if not has_error_code.any():
            return pa.array(role_times, TIME_TYPE)
        for code, message in times.ERROR_MESSAGES.items():
            cause = times.FIXABLE_CAUSES.get(code)
            self._rejects.reject_values(role, pa.array(role_times == code), message, cause)
        return pa.array(role_times, TIME_TYPE, mask=has_error_code)

    def read_texts(self, role: str) -> pa.Array:
        """Return the unparsed values of `role`."""
        text_columns = [cells.cast(pa.string()) for cells in self._get_role_columns(role)]
        return self._coalesce_columns(text_columns, pa.string())

    def _get_role_fields(self, role: str) -> list[str]:
        """Only sparse records fall back, row by row, to the later candidate fields of `role`."""
        fields = self._fields_by_role.get(role, [])
        return fields if self._records.is_sparse else fields[:1]

    def _get_role_columns(self, role: str) -> list[pa.Array]:
        return self._records.get_columns(self._get_role_fields(role))

    def _coalesce_columns(self, columns: list[pa.Array], null_type: pa.DataType) -> pa.Array:
        """Return each row's first non-null value, or nulls of `null_type` for no `columns`."""
        if not columns:
            return pa.nulls(self._records.row_count, null_type)
        return pc.coalesce(*columns) if len(columns) > 1 else columns[0]
