"""The statistics of each type of scope, in the order in which `kernel` writes them."""

from typing import NamedTuple

from egowatch.snapshots.features.behaviour.scopes import ScopeType


class Statistic(NamedTuple):
    """In the texts, `{of}` is the scope's name, and `{field}` the numeric field's."""

    key: str
    display_name: str
    description: str
    unit: str = ""


_HALF_LIVES = {"5m": "5 minutes", "1h": "1 hour", "1d": "1 day", "7d": "7 days", "30d": "30 days"}


def _declare_decayed(statistic: Statistic, *half_lives: str) -> list[Statistic]:
    return [
        Statistic(
            f"{statistic.key}_{key}",
            f"{statistic.display_name} (half-life {_HALF_LIVES[key]})",
            f"{statistic.description} An event's weight halves every {_HALF_LIVES[key]}.",
            statistic.unit,
        )
        for key in half_lives
    ]


TIME = [
    Statistic("hour", "hour of day", "The event's time of day, in UTC.", "hours"),
    Statistic("weekday", "day of week", "The event's day in UTC: 0 is Monday and 6 is Sunday."),
]
_RECENT_COUNT = Statistic(
    "count", "{of}: recent events", "The weighted number of earlier events of the {of}.", "events"
)
_ACTIVITY = [
    Statistic(
        "count", "{of}: earlier events", "The number of events of the {of} so far.", "events"
    ),
    Statistic(
        "gap",
        "{of}: seconds since the previous event",
        "The time since the previous event of the {of}.",
        "seconds",
    ),
    *_declare_decayed(_RECENT_COUNT, "1h", "30d"),
]
_BURST = Statistic(
    "burst",
    "{of}: burst of events",
    "How far the weighted number of earlier events of the {of} exceeds what its rate over "
    "the last months predicts.",
    "standard deviations",
)
_GROUP_ACTIVITY = [*_ACTIVITY, *_declare_decayed(_BURST, "1h")]
_ENTITY_ACTIVITY = [
    *_declare_decayed(_RECENT_COUNT, "5m", "1d", "7d"),
    Statistic("age", "{of}: days since first seen", "The time since its first event.", "days"),
    Statistic(
        "count_today",
        "{of}: events today",
        "The number of events of the {of} since midnight UTC, including this one.",
        "events",
    ),
    Statistic(
        "daily_count",
        "{of}: events per day",
        "The events of the {of} before today, divided by the days from its first until today.",
        "events",
    ),
    *_declare_decayed(_BURST, "5m", "1d"),
    Statistic(
        "previous_hour",
        "{of}: hour of the previous event",
        "The time of day, in UTC, of the previous event of the {of}.",
        "hours",
    ),
    *(
        _declare_decayed(
            Statistic(
                f"clock_{function}",
                f"{{of}}: {function} of the recent time of day",
                f"The weighted mean {function} of its events' angles on a 24-hour clock.",
            ),
            "1d",
        )[0]
        for function in ("cosine", "sine")
    ),
    Statistic(
        "hour_similarity",
        "{of}: similarity to the usual time of day",
        "From -1 to 1: how near the time of day is to those of the recent events of the {of}.",
    ),
]
COUNTERPARTIES = [
    Statistic(
        "counterparties",
        "{of}: distinct counterparties",
        "The number of entities that the {of} has had an event with, including this event's.",
        "entities",
    ),
    Statistic(
        "new_today",
        "{of}: new counterparties today",
        "The number of entities whose first event with the {of} was since midnight UTC.",
        "entities",
    ),
    Statistic(
        "daily_new",
        "{of}: new counterparties per day",
        "Its counterparties before today, divided by the days from its first event until today.",
        "entities",
    ),
    *_declare_decayed(
        Statistic(
            "new",
            "{of}: recent new counterparties",
            "The weighted number of first events between the {of} and another entity.",
            "entities",
        ),
        "1d",
        "7d",
    ),
    *_declare_decayed(
        Statistic(
            "new_burst",
            "{of}: burst of new counterparties",
            "How far the weighted number of new counterparties of the {of} exceeds what its rate "
            "so far predicts.",
            "standard deviations",
        ),
        "1d",
    ),
]
_DEVIATION = [
    Statistic(
        "z_score",
        "{of}: deviation of {field}",
        "How far the logarithm of {field} is above its moving mean for the {of}.",
        "standard deviations",
    ),
    Statistic(
        "log_ratio",
        "{of}: log ratio of {field} to the usual",
        "The logarithm of {field}, minus its moving mean for the {of}.",
    ),
]
_ENTITY_NUMBER = [
    Statistic("mean", "{of}: mean {field}", "The mean {field} of the earlier events of the {of}."),
    Statistic("ratio", "{of}: {field} over the mean", "{field} divided by that earlier mean."),
    Statistic(
        "max_ratio",
        "{of}: {field} over the largest",
        "The magnitude of {field}, divided by the largest in an earlier event of the {of}.",
    ),
    Statistic("lag_1", "{of}: previous {field}", "The previous {field} of the {of}."),
    Statistic("lag_2", "{of}: second-last {field}", "The {field} of the {of} two events ago."),
    Statistic("lag_3", "{of}: third-last {field}", "The {field} of the {of} three events ago."),
    Statistic(
        "total_today",
        "{of}: total {field} today",
        "The sum of {field} for the {of} since midnight UTC, including this event.",
    ),
    *_declare_decayed(
        Statistic(
            "level",
            "{of}: recent level of {field}",
            "The weighted mean of the logarithm of {field} for the {of}, including this event.",
        ),
        "1h",
        "1d",
        "7d",
    ),
    *_declare_decayed(
        Statistic(
            "excess",
            "{of}: recent high values of {field}",
            "The weighted sum, over earlier events of the {of}, of the deviation of {field} in "
            "excess of 1.",
            "standard deviations",
        ),
        "1d",
        "7d",
    ),
]
_REVERSE_NUMBER = [
    Statistic(
        "lag_ratio",
        "{of}: {field} over the previous",
        "{field} divided by the previous {field} of the {of}.",
    )
]
_FRAUD_COUNT = Statistic(
    "frauds",
    "{of}: recent fraud labels",
    "The weighted number of fraud labels on the {of} or its events, by when they became known.",
    "labels",
)
_LABELS = [
    Statistic(
        "frauds",
        "{of}: fraud labels",
        "The number of known fraud labels on the {of} or its events.",
        "labels",
    ),
    Statistic(
        "frauds_sent",
        "{of}: fraud labels as a sender",
        "The number of known fraud labels on edges that the {of} sent.",
        "labels",
    ),
    Statistic(
        "fraud_run",
        "{of}: consecutive fraud labels",
        "The number of its fraud labels since its last normal label.",
        "labels",
    ),
    Statistic(
        "fraud_run_age",
        "{of}: days since its consecutive frauds began",
        "The time since the earliest event of those consecutive fraud labels.",
        "days",
    ),
    Statistic(
        "first_fraud_age",
        "{of}: days since its first known fraud",
        "The time since the earliest event of the {of} that is labelled fraud.",
        "days",
    ),
    Statistic(
        "fraud_age",
        "{of}: days since its last known fraud",
        "The time since the latest event of the {of} that is labelled fraud.",
        "days",
    ),
    Statistic(
        "normal_age",
        "{of}: days since its last known normal event",
        "The time since the latest event of the {of} that is labelled normal.",
        "days",
    ),
    *_declare_decayed(_FRAUD_COUNT, "1d", "7d", "30d"),
    *_declare_decayed(
        Statistic(
            "fraud_rate",
            "{of}: recent fraud rate",
            "The weighted fraction of fraud among the labels on the {of} or its events.",
        ),
        "1d",
        "7d",
        "30d",
    ),
]
_GRAPH_SCORE = [
    Statistic(
        "graph_probability",
        "{of}: graph probability",
        "The graph detector's latest score of the {of}, if a model trained on labels gave it.",
    ),
    Statistic(
        "graph_score",
        "{of}: graph score",
        "The graph detector's latest score of the {of}, if a model without labels gave it.",
    ),
]

STATISTICS = {
    ScopeType.REVERSE: (_ACTIVITY, _REVERSE_NUMBER),
    ScopeType.GROUP: (_GROUP_ACTIVITY, _DEVIATION),
    ScopeType.ENTITY: (_GROUP_ACTIVITY + _ENTITY_ACTIVITY, _DEVIATION + _ENTITY_NUMBER),
    ScopeType.LABELS: (_LABELS, []),
    ScopeType.GRAPH_SCORE: (_GRAPH_SCORE, []),
}
"""The statistics of a scope, and those of each of its numeric columns."""
