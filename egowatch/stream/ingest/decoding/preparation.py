"""Prepares parsed records for validation. Files and messages share this code."""

from collections.abc import Iterable
from functools import lru_cache

from egowatch.config.reading import ReadSettings
from egowatch.expressions import format_derive_option, quote_field
from egowatch.snapshots.events import TableName
from egowatch.stream.ingest.decoding import debezium
from egowatch.stream.ingest.decoding.derivation import Step, apply_steps
from egowatch.stream.ingest.decoding.fields import resolve_layout
from egowatch.stream.ingest.decoding.records import Records
from egowatch.stream.ingest.decoding.rejects import FixableCause, FixableReason
from egowatch.stream.ingest.decoding.values import LocaleFormat, to_numpy_mask

# Jackson writes a Java LocalDateTime as [year, month, day, hour, minute, second, nanosecond], and
# omits trailing zeros.
_LIST_TIME_EXPRESSION = (
    "make_timestamp({0}[1], {0}[2], {0}[3], ifnull({0}[4], 0), ifnull({0}[5], 0),"
    " ifnull({0}[6], 0) + ifnull({0}[7], 0) / 1e9)"
)


def prepare_records(
    table: TableName,
    records: Records,
    steps: Iterable[Step],
    settings: ReadSettings,
    locale_format: LocaleFormat | None,
) -> Records:
    """Apply `steps`, then reject the records that need another expression, and name it."""
    records = debezium.decode_decimals(records)
    records = apply_steps(table, records, steps, settings, locale_format)
    records = debezium.reject_unreadable_changes(table, records, settings)
    for name in _find_time_lists(table, records.field_names, settings):
        field = name.removesuffix(".0")
        option = format_derive_option(
            f"{table}.{field}", _LIST_TIME_EXPRESSION.format(quote_field(field))
        )
        text = f"{field} is a list; if it is [year, month, day, hour, ...], pass {option}"
        is_list = to_numpy_mask(records.get_columns([name])[0].is_valid())
        records = records.drop_rows(
            is_list, FixableReason(FixableCause.UNPARSABLE_TIME, field, text)
        )
    return records


@lru_cache(maxsize=64)
def _find_time_lists(
    table: TableName, field_names: tuple[str, ...], settings: ReadSettings
) -> list[str]:
    """Return the first item of each list that has the name of a time field."""
    list_names = tuple(name.removesuffix(".0") for name in field_names if name.endswith(".0"))
    roles = resolve_layout(table, list_names, settings).roles
    return [f"{name}.0" for role in ("ts", "known_at") for name in roles.get(role, [])]
