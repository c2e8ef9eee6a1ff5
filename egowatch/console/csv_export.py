"""Export of alerts as CSV, with text cells escaped for spreadsheets."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

from egowatch.config.units import Duration
from egowatch.console.alert_entries import AlertEntry
from egowatch.console.formatting import format_iso_time
from egowatch.console.queue import AlertQueue
from egowatch.snapshots.store import Store
from egowatch.snapshots.store.repositories.cases import VerdictRecord, list_verdicts
from egowatch.stream.alerting.sentences import describe_reasons

CSV_COLUMNS = (
    *("alert_id", "case_id", "detector", "entity", "slice_start", "score", "threshold"),
    *("probability", "priority", "model_version", "explore", "reasons"),
    *("status", "analyst", "decided_at", "note", "amount", "assignee"),
)

# Depending on its delimiter setting, a spreadsheet also starts a cell after ;, a tab or a newline.
_FORMULA_START_PATTERN = re.compile(
    r"""(?:^|(?<=[;\t\r\n]))(?=[ "]*[=+\-@\uff1d\uff0b\uff0d\uff20])|^(?=['\t\r\n])"""
)
# Text that a spreadsheet would convert with loss, such as 007, 1e5, 3-4 or a 16-digit card number.
# An integer of up to 11 digits keeps its form, so it does not match.
_LOSSY_NUMBER_PATTERN = re.compile(r"(?!(?:0|[1-9]\d{0,10})\Z)(?=\D*\d)[\d .,:/%eE+-]+\Z")


def generate_csv_chunks(store: Store, queue: AlertQueue) -> Iterator[bytes]:
    slice_width = store.get_settings().pipeline.slice
    # Without the byte order mark, Excel decodes the file with the system's code page.
    yield codecs.BOM_UTF8 + _encode_rows([CSV_COLUMNS])
    for entries in queue.iterate_alert_batches():
        decided_ids = [entry.alert.alert_id for entry in entries if entry.status != "open"]
        last_verdicts = {verdict.alert_id: verdict for verdict in list_verdicts(store, decided_ids)}
        yield _encode_rows(
            _build_row(entry, last_verdicts.get(entry.alert.alert_id), slice_width)
            for entry in entries
        )


def escape_cell(text: str) -> str:
    """Insert an apostrophe wherever a spreadsheet would parse `text` as a formula or a number."""
    escaped = _FORMULA_START_PATTERN.sub("'", text)
    return f"'{escaped}" if _LOSSY_NUMBER_PATTERN.match(escaped) else escaped


def _build_row(
    entry: AlertEntry, verdict: VerdictRecord | None, slice_width: Duration
) -> list[object]:
    alert, verdict_cells = entry.alert, ["", "", ""]
    if verdict:
        decided_at = format_iso_time(datetime.fromtimestamp(int(verdict.decided_at), UTC))
        verdict_cells = [escape_cell(verdict.analyst), decided_at, escape_cell(verdict.note)]
    return [
        *map(escape_cell, (alert.alert_id, alert.case_id, alert.detector, alert.entity)),
        format_iso_time(alert.slice_start),
        alert.score,
        alert.threshold,
        alert.probability,
        entry.sort_key.threshold_margin,
        alert.model_version,
        alert.explore,
        escape_cell(" | ".join(map(str, describe_reasons(alert, slice_width)))),
        entry.status,
        *verdict_cells,
        entry.amount,
        escape_cell(entry.case.assignee),
    ]


def _encode_rows(rows: Iterable[Iterable[object]]) -> bytes:
    buffer = io.StringIO()
    csv.writer(buffer).writerows(rows)
    return buffer.getvalue().encode()
