"""How each feature is worded for an analyst, and which events it is computed from.

A phrase is a predicate in the past tense, so that it can follow any singular subject. In it,
`{value:SPEC}` is the feature's value, where SPEC is a noun to count, or one of the formats of
`Quantity`. `{period}` and `{period_name}` name the alert's slice.
"""

from typing import Literal, NamedTuple

from egowatch.snapshots.events import TableName

Direction = Literal["out", "in"]


class Wording(NamedTuple):
    phrase: str
    table_name: TableName | None = "edges"
    direction: Direction | None = None
    if_missing: str = ""
    if_zero: str = ""
    definition: str = ""  # only of a feature that a model declares itself


def _word_directions(key: str, phrase: str, if_missing: str = "") -> dict[str, Wording]:
    """`key` has DIRECTION, and the texts VERB and PREPOSITION."""
    words: dict[Direction, tuple[str, str]] = {"out": ("sent", "to"), "in": ("received", "from")}
    wordings = {}
    for direction, (verb, preposition) in words.items():
        texts = (
            text.replace("VERB", verb).replace("PREPOSITION", preposition)
            for text in (phrase, if_missing)
        )
        wording = Wording(next(texts), "edges", direction, next(texts))
        wordings[key.replace("DIRECTION", direction)] = wording
    return wordings


def _word_labels(label: str) -> dict[str, Wording]:
    return {
        f"last label {label}": Wording(
            f"was last labelled {label}", "labels", if_zero=f"was not last labelled {label}"
        ),
        f"{label} labels": Wording(f"had been labelled {label} {{value:time}}", "labels"),
        f"recent {label} labels": Wording(f"had {{value:recent {label} label}}", "labels"),
        f"days since {label} label": Wording(
            f"was last labelled {label} {{value:days}} earlier",
            "labels",
            if_missing=f"had never been labelled {label}",
        ),
    }


_NONE_YET = "had VERB no transaction"

NODE_WORDINGS = {
    **_word_directions("edges DIRECTION", "had VERB {value:transaction} in all"),
    **_word_directions("edges DIRECTION this slice", "VERB {value:transaction} {period}"),
    **_word_directions("recent edges DIRECTION", "VERB {value:transaction} recently"),
    **_word_directions(
        "counterparties DIRECTION", "had VERB transactions PREPOSITION {value:counterparty}"
    ),
    **_word_directions(
        "days since last edge DIRECTION",
        "last VERB a transaction {value:days} before the end of {period_name}",
        "had never VERB a transaction",
    ),
    "net edges in this slice": Wording(
        "received {value:difference} transactions than it sent {period}",
        if_zero="received as many transactions as it sent {period}",
    ),
    "net recent edges in": Wording(
        "recently received {value:difference} transactions than it sent",
        if_zero="recently received as many transactions as it sent",
    ),
    "counterparties both ways": Wording("had both sent to and received from {value:counterparty}"),
    "share of counterparties both ways": Wording(
        "had both sent to and received from {value:share} of its counterparties",
        if_missing="had no counterparty",
    ),
    "new counterparties this slice": Wording("dealt with {value:new counterparty} {period}"),
    "self-loops": Wording("had sent {value:transaction} to itself", direction="out"),
    "slices with edges": Wording("had been active in {value:slice}"),
    "days since first seen": Wording("was first seen {value:days} before the end of {period_name}"),
    "days since activity before this slice": Wording(
        "was previously active {value:days} before the end of {period_name}",
        if_missing="was active for the first time {period}",
    ),
    "edges passed on this slice": Wording(
        "both received and sent {value:transaction} {period}",
        definition="The smaller of the numbers of edges received and sent in this slice.",
    ),
    "edges passed round a ring this slice": Wording(
        "was on rings whose other members passed on {value:transaction} {period}",
        definition="Counted over the ego-graph's nodes that both reach it and are reached from it.",
    ),
    **_word_labels("anomalous"),
    **_word_labels("normal"),
    "share of labels anomalous": Wording(
        "was anomalous in {value:share} of its labels", "labels", if_missing="had no label"
    ),
    "the latest sender in the ego-graph": Wording("had a sender", if_zero="had no sender"),
    "the latest receiver in the ego-graph": Wording("had a receiver", if_zero="had no receiver"),
    "links out this slice": Wording("used linked entities {value:time} {period}", direction="out"),
    "links in this slice": Wording("was used in {value:event} {period}"),
    "recent links in": Wording("was used in {value:event} recently"),
    "linked entities": Wording("had used {value:linked entity}", direction="out"),
    "linking entities": Wording("had been used by {value:entity}"),
    "new links this slice": Wording("was linked to {value:new entity} {period}"),
    "days since first link": Wording(
        "was first linked {value:days} before the end of {period_name}",
        if_missing="had never been linked",
    ),
}
"""By feature key."""

FIELD_WORDINGS = {
    **_word_directions(
        "edges DIRECTION this slice with {field}={category}",
        "VERB {value:transaction} with {field} {category} {period}",
    ),
    **_word_directions(
        "edges DIRECTION with {field}={category}",
        "had VERB {value:transaction} with {field} {category}",
    ),
    **_word_directions(
        "total {field} DIRECTION this slice",
        "VERB a total {field} of {value} {period}",
        "VERB nothing {period}",
    ),
    **_word_directions("total {field} DIRECTION", "had VERB a total {field} of {value}", _NONE_YET),
    **_word_directions(
        "mean {field} DIRECTION", "had VERB a mean {field} of {value} per transaction", _NONE_YET
    ),
    **_word_directions(
        "largest {field} DIRECTION", "had VERB a largest {field} of {value}", _NONE_YET
    ),
}
"""By the template of a feature key."""

BEHAVIOUR_WORDINGS = {
    "hour": Wording("happened at {value:hours} UTC"),
    "weekday": Wording("happened on {value:weekday}"),
    "count": Wording("had {value:earlier transaction}"),
    "counterparties": Wording("had dealt with {value:counterparty}"),
    "lag_1": Wording("had a previous {field} of {value}", if_missing="had no earlier transaction"),
    "gap": Wording(
        "had its previous transaction {value:seconds} earlier",
        if_missing="had no earlier transaction",
    ),
    "count_today": Wording("had {value:transaction} so far that day"),
    "new_today": Wording("had {value:new counterparty} so far that day"),
    "total_today": Wording("had a total {field} of {value} so far that day"),
    "frauds": Wording("had {value:known fraud label}", "labels"),
    "graph_probability": Wording("had a probability of {value:share} from the graph model", None),
    "graph_score": Wording("had a score of {value} from the graph model", None),
}
"""By `BehaviourFeature.statistic`."""

EVENT_FIELD_WORDING = Wording("the {field} was {value}", if_missing="the {field} was missing")
NODE_FIELD_WORDING = Wording("had {field} {value}", "nodes", if_missing="had no {field}")
EGO_COUNT_WORDING = Wording("the number of {field} was {value}")
PLAIN_WORDING = Wording("had “{field}” of {value}")
