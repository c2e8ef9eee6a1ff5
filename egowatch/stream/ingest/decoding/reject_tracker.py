"""Records why the rows of one batch are rejected."""

import numpy as np
import pyarrow as pa

from egowatch.snapshots.events import ENTITY_PREFIX, EXTRA_PREFIXES, Events
from egowatch.stream.ingest.decoding.records import Records, build_reject_table
from egowatch.stream.ingest.decoding.rejects import FixableCause, FixableReason, Reason
from egowatch.stream.ingest.decoding.values import to_numpy_mask

_NOT_REJECTED = 0
_NO_REJECTS = Events().rejects


class RejectTracker:
    """Keeps the first failure of each row of `records`."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self._reasons: list[Reason] = [""]  # the first is a placeholder for _NOT_REJECTED
        self._reason_indices = np.full(records.row_count, _NOT_REJECTED, np.int32)

    @property
    def has_rejected_rows(self) -> bool:
        return len(self._reasons) > 1

    def reject_nulls(self, role: str, cells: pa.Array) -> None:
        if cells.null_count:
            message = f"is missing or empty; if the field has another name, pass --map {role}=NAME"
            self.reject_values(role, cells.is_null(), message, FixableCause.MISSING_FIELD)

    def reject_values(
        self, role: str, mask: pa.BooleanArray, message: str, cause: FixableCause | None = None
    ) -> None:
        """Reject the rows in `mask` for their value of `role`. The reason is "ROLE MESSAGE"."""
        text = f"{role} {message}"
        self.reject_rows(mask, text if cause is None else FixableReason(cause, role, text))

    def reject_rows(self, mask: pa.BooleanArray, reason: Reason) -> None:
        if mask.true_count:
            is_first_failure = to_numpy_mask(mask) & (self._reason_indices == _NOT_REJECTED)
            self._reason_indices[is_first_failure] = len(self._reasons)
            self._reasons.append(reason)

    def drop_rejected_rows(self, rows: pa.Table) -> pa.Table:
        if not self.has_rejected_rows:
            return rows
        rows = rows.filter(self.get_valid_mask())
        # Also drop the extra columns for which only rejected records had values.
        extra_names = [
            name for name in rows.column_names if name.startswith((*EXTRA_PREFIXES, ENTITY_PREFIX))
        ]
        return rows.drop_columns(
            [name for name in extra_names if rows[name].null_count == len(rows)]
        )

    def get_valid_mask(self) -> pa.BooleanArray:
        return pa.array(self._reason_indices == _NOT_REJECTED)

    def build_table(self) -> pa.Table:
        """Return all rejects of the batch. Call this after building the event or label table."""
        row_indices = np.flatnonzero(self._reason_indices).tolist()
        if not row_indices and not self._records.rejects:
            return _NO_REJECTS
        raw_records = self._records.get_raw_records(row_indices) if row_indices else []
        origins = map(self._records.get_origin, row_indices)
        reasons = [self._reasons[index] for index in self._reason_indices[row_indices].tolist()]
        validation_rejects = zip(origins, reasons, raw_records, strict=True)
        return build_reject_table([*self._records.rejects, *validation_rejects])
