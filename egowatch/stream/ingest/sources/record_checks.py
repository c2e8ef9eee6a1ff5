"""Stops reading where rejecting single records would leave a wrong result, and names the option."""

from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from egowatch.errors import EgowatchError
from egowatch.expressions import format_derive_option, quote_field, quote_text
from egowatch.snapshots.events import Events
from egowatch.stream.ingest.decoding.fields import resolve_layout
from egowatch.stream.ingest.decoding.rejects import FixableCause
from egowatch.stream.ingest.decoding.values import parse_labels, trim_strings
from egowatch.stream.ingest.sources.formats import TableReader

_FATAL_CAUSES = pa.array(
    [
        FixableCause.CHANGE_EVENT,
        FixableCause.ENCODED_DECIMAL,
        FixableCause.LATE_KNOWLEDGE,
        FixableCause.MARKED_NUMBERS,
    ],
    pa.string(),
)
_EARLY_CHECK_REJECTS = 10_000
_MAX_COUNTED_WORDS = 1000
_MAX_LISTED_WORDS = 5


def require_readable_records(
    readers: list[TableReader], batches: Iterable[Events]
) -> Iterator[Events]:
    """Yield `batches`, unless a reject is fatal or unknown labels outnumber anomalous ones."""
    anomalous_count = unknown_label_count = 0

    def check_labels(min_count: int) -> None:
        if unknown_label_count >= max(min_count, anomalous_count + 1):
            raise _build_label_error(readers)

    for events in batches:
        if len(events.rejects):
            causes = events.rejects["fixable_cause"]
            for reject in events.rejects.filter(pc.is_in(causes, _FATAL_CAUSES))[:1].to_pylist():
                raise EgowatchError(f"{reject['origin']}: {reject['reason']}")
            unknown_label_count += (
                pc.sum(pc.equal(causes, FixableCause.UNKNOWN_LABEL.value)).as_py() or 0
            )
        anomalous_count += pc.sum(events.labels["label"]).as_py() or 0
        check_labels(_EARLY_CHECK_REJECTS)
        yield events
    # One such record may be a typing error or a row of totals.
    check_labels(2)


def _build_label_error(readers: list[TableReader]) -> EgowatchError:
    """Suggest the expression that makes the most frequent word normal, and the others anomalous."""
    field, word_counts = _count_label_words(readers)
    words = [word for word, _ in word_counts.most_common()]
    is_invalid: list[bool] = []
    labels = parse_labels(pa.array(words), lambda mask, _: is_invalid.extend(mask.to_pylist()))
    meanings = list(zip(words, labels.to_pylist(), is_invalid, strict=True))
    normal_words = [word for word, label, _ in meanings if label == 0] or [
        word for word, _, invalid in meanings if invalid
    ][:1]
    value = f"lower({quote_field(field)})"
    for word in (word for word, label, invalid in meanings if label is None and not invalid):
        value = f"nullif({value}, {quote_text(word)})"
    expression = f"{value} NOT IN ({', '.join(map(quote_text, normal_words))})"
    listed_words = ", ".join(
        f"{word[:40]!r} ({count:,})" for word, count in word_counts.most_common(_MAX_LISTED_WORDS)
    )
    return EgowatchError(
        f"{readers[0].file}: the labels in {field!r} are not 1 and 0, but {listed_words}. If"
        f" {normal_words[0][:40]!r} is normal and the others are anomalous, pass"
        f" {format_derive_option(f'{readers[0].table}.{field}', expression)}"
    )


def _count_label_words(readers: list[TableReader]) -> tuple[str, Counter[str]]:
    label_field, word_counts = "", Counter[str]()
    for reader in readers:
        for records in reader.read_records():
            layout = resolve_layout(reader.table, records.field_names, reader.read_settings)
            fields = layout.roles.get("label", [])
            label_field = label_field or "".join(fields[:1])
            for cells in records.get_columns(fields[:1]):
                words = pc.utf8_lower(trim_strings(cells.cast(pa.string()))).drop_null()
                for row in words.value_counts().to_pylist():
                    word_counts[row["values"]] += row["counts"]
            word_counts = Counter(dict(word_counts.most_common(_MAX_COUNTED_WORDS)))
    return label_field, word_counts
