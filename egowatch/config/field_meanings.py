"""Recognises labels, ids, clocks and envelope metadata by their field names."""

import re
from collections.abc import Iterable

from egowatch.config.field_names import normalise_name

_SUBJECT = r"(tx|txn|trx|trans|transaction|payment|order|card|account|acct|customer|user)?"
_QUALIFIER = r"(is|was|has)?(flagged|confirmed|reported|known)?"
_OFFENCE = (
    r"(fraud(ulent|ster)?|(money)?laundering|anomal(y|ous)|outlier|illicit|charged?back|phishing"
    r"|sar)"
)
_LABEL_PATTERN = re.compile(
    r"(is|true)?labell?(s|ed)?|class|target|groundtruth"
    rf"|(.*\.)?{_SUBJECT}{_QUALIFIER}{_OFFENCE}(flag(ged)?|label|bool|ind(icator)?)?"
)
# Scores, counts and rates, such as fraud_score or prior_chargebacks, are known before the outcome.
_OUTCOME_PATTERN = re.compile(
    r"(.*\.)?((is|true)?labels?|groundtruth)"
    rf"|(.*\.)?{_SUBJECT}{_QUALIFIER}({_OFFENCE}|attack)\.?"
    r"(flag(ged)?|label|bool|ind(icator)?|scenario|type|typology|pattern|reason|class|cat(egory)?"
    r"|status|outcome|confirmed|reported|filed|case|amount)?(id|code|date|at)?"
)
_ID_PATTERN = re.compile(
    r"(.*[._])?(u?u?id|guid|key|no|nr|number|ref(erence)?|index|idx|seq(uence)?|hash)"
    r"|.*(tx|txn|trans|transaction|event|order|payment|record|row|message)_?(id|no|num(ber)?)"
)
_CLOCK_PATTERN = re.compile(
    r"(.*[._])?(ts|(unix_?|date_?)?time(_?(stamp|step|days?|hours?|seconds?|ms))?|date|epoch|day"
    r"|week|month|year|step|period|batch(_?id)?|lsn|block_?(no|num(ber)?|height)?|(created|updated)_?at)"
)

# Pipelines prefix their own columns so.
_METADATA_PATTERN = re.compile(
    r"(.*\.)?(__|_(airbyte|fivetran|sdc|dlt|hoodie|metadata|kafka|commit|change|peerdb|ab_cdc)).*"
    r"|kafka[._].*"
)
# An envelope's names are ordinary words, so they count only beside the names that identify it.
_DEBEZIUM_PATTERN = r"op|ts_[mun]s|(source|before|transaction)\..*"
_ENVELOPE_PATTERNS = {
    ("op", "ts_ms"): _DEBEZIUM_PATTERN,
    ("source.connector",): _DEBEZIUM_PATTERN,
    ("database", "table", "xid"): r"database|table|type|xid|xoffset|commit|old\..*",  # Maxwell
    ("op_type", "pos"): r"table|op_type|op_ts|current_ts|pos|(before|tokens)\..*",  # GoldenGate
    ("metadata.record_type", "metadata.operation"): r"metadata\..*",  # AWS DMS
    ("specversion",): r"specversion|id|source|time|datacontenttype|dataschema",  # CloudEvents
    ("partition", "offset"): r"topic|partition|offset|key|timestamp(_?type)?|headers\..*",  # Kafka
}


def is_label_like(name: str) -> bool:
    """Whether the field is named as if it were the label itself."""
    return bool(_LABEL_PATTERN.fullmatch(normalise_name(name).removeprefix("features.")))


def is_outcome_like(name: str) -> bool:
    """Whether the field is named like a label, or like a detail of one, such as fraud_type."""
    return is_label_like(name) or bool(_OUTCOME_PATTERN.fullmatch(normalise_name(name)))


def is_id_like(stored_name: str) -> bool:
    return bool(_ID_PATTERN.fullmatch(stored_name))


def is_clock_like(stored_name: str) -> bool:
    return bool(_CLOCK_PATTERN.fullmatch(stored_name))


def find_envelope_fields(stored_names: Iterable[str]) -> set[str]:
    """Return the names that describe a record's transport. An envelope may be nested."""
    names = set(stored_names)
    matches = set(filter(_METADATA_PATTERN.fullmatch, names))
    for (first_marker, *other_markers), pattern in _ENVELOPE_PATTERNS.items():
        for marker in (name for name in names if f".{name}".endswith(f".{first_marker}")):
            parent = marker.removesuffix(first_marker)
            if all(parent + other in names for other in other_markers):
                matches |= set(
                    filter(re.compile(f"{re.escape(parent)}({pattern})").fullmatch, names)
                )
    return matches
