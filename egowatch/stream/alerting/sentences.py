"""Turns a reason into a sentence, a baseline and a definition. It needs no model."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from egowatch.config.units import Duration
from egowatch.models.trees.features import COUNT_FEATURES, ROLES, STATISTICS, declare_aggregate
from egowatch.snapshots.events import NUMBER_PREFIX
from egowatch.snapshots.features.behaviour.declarations import parse_feature_key
from egowatch.snapshots.features.built_in import BUILT_IN_FEATURES
from egowatch.snapshots.features.declarations import get_feature
from egowatch.snapshots.features.feature import Feature
from egowatch.stream.alerting import wordings
from egowatch.stream.alerting.alert import Alert, Event, Reason
from egowatch.stream.alerting.quantities import Quantity
from egowatch.stream.alerting.wordings import Wording

NEIGHBOURS_ROLE = "neighbours"
"""The role of all of an ego-graph's other nodes."""

_PERIODS = {"1h": "that hour", "1d": "that day", "7d": "that week"}
_COUNT_FEATURES = {feature.key: feature for feature in COUNT_FEATURES}
_STATISTICS = {statistic.key: statistic for statistic in STATISTICS}
_FIELD_PATTERNS = {
    re.compile(key.format(field="(?P<field>[^=]*)", category="(?P<category>.*)"), re.DOTALL): value
    for key, value in wordings.FIELD_WORDINGS.items()
}
_NEIGHBOUR_MEAN_PATTERN = re.compile("mean (.*) within two hops", re.DOTALL)
_VALUE_SPEC_PATTERN = re.compile(r"\{value:?(.*?)\}")
_ROLE_SUBJECTS = {
    "mean": "of its {role}, the typical one",
    "lowest": "of its {role}, the lowest",
    "highest": "of its {role}, the highest",
}


@dataclass(frozen=True)
class Basis:
    """What a feature measures, and of whom."""

    wording: Wording
    feature: Feature
    subject: str = ""  # empty for the alert's own entity or event
    role: str | None = None  # the key of the ego-graph role that is aggregated
    field: str | None = None
    category: str | None = None


@dataclass(frozen=True)
class ReasonText:
    sentence: str
    baseline: str
    basis: Basis

    @property
    def definition(self) -> str:
        return self.basis.feature.description

    def __str__(self) -> str:
        return f"{self.sentence}; {self.baseline}" if self.baseline else self.sentence


def describe_reasons(alert: Alert, slice_width: Duration | None = None) -> list[ReasonText]:
    period = _PERIODS.get(str(slice_width))
    return [_describe_reason(reason, alert.evidence.event, period) for reason in alert.reasons]


def _describe_reason(reason: Reason, event: Event | None, period: str | None) -> ReasonText:
    # In an alert of store format 2, the display name is the key.
    key, value = reason.key or reason.feature, Quantity(reason.value)
    basis = _parse_event_key(key, reason.feature) if event else _parse_node_key(key)
    wording = basis.wording
    if reason.value is None and (basis.role or not wording.if_missing):
        # An aggregate is also missing if the ego-graph has nobody in its role.
        usual_text = "usually it has one" if reason.usual is not None else ""
        return ReasonText(f"Had no value for “{basis.feature.display_name}”", usual_text, basis)
    if event and wording is wordings.EVENT_FIELD_WORDING:
        # The event has the number as it was read, whereas the model may have read a float32.
        number = event.fields.get(reason.feature)
        value = Quantity(number, is_exact=True) if isinstance(number, float) else value

    def format_predicate(quantity: Quantity) -> str:
        return _select_phrase(wording, quantity.value).format(
            value=quantity,
            period=period or "in that slice",
            period_name=period or "that slice",
            field=basis.field,
            category=basis.category,
        )

    sentence, usual = f"{basis.subject} {format_predicate(value)}".lstrip(), Quantity(reason.usual)
    spec = _VALUE_SPEC_PATTERN.search(_select_phrase(wording, value.value))
    if reason.usual is None:
        baseline = ""
    elif spec or wording is wordings.EVENT_FIELD_WORDING:
        baseline = f"usually {usual.format_bare(spec[1] if spec else '')}"
    else:
        # The sentence has no figure for the baseline to refer to.
        baseline = f"usually it {format_predicate(usual)}"
    baseline += f" for {reason.usual_for}" if baseline and reason.usual_for else ""
    return ReasonText(sentence[0].upper() + sentence[1:], baseline, basis)


def _select_phrase(wording: Wording, value: float | str | None) -> str:
    special_phrase = wording.if_missing if value is None else wording.if_zero * (value == 0)
    return special_phrase or wording.phrase


@lru_cache(maxsize=4096)
def _parse_event_key(key: str, display_name: str) -> Basis:
    if (feature := parse_feature_key(key)) is None:
        field = Feature(key, display_name, f"The {display_name} of the event that was scored.")
        return Basis(wordings.EVENT_FIELD_WORDING, field, field=display_name)
    if (wording := wordings.BEHAVIOUR_WORDINGS.get(feature.statistic)) is None:
        return Basis(wordings.PLAIN_WORDING, feature, field=display_name)
    # Only the model knew the entities' kinds. It wrote them at the start of the display name.
    name, default_name = (text.partition(": ")[0] for text in (display_name, feature.display_name))
    subject = f"this {name}" if feature.scope else ""
    definition = feature.description.replace(f"the {default_name}", f"the {name}")
    feature = replace(feature, description=definition)
    field_name = feature.number and feature.number.removeprefix(NUMBER_PREFIX)
    return Basis(wording, feature, subject, field=field_name)


@lru_cache(maxsize=4096)
def _parse_node_key(key: str) -> Basis:
    if feature := _COUNT_FEATURES.get(key):
        wording = wordings.NODE_WORDINGS.get(key, wordings.EGO_COUNT_WORDING)
        return Basis(wording, feature, role=NEIGHBOURS_ROLE, field=feature.display_name)
    if match := _NEIGHBOUR_MEAN_PATTERN.fullmatch(key):
        basis = _parse_own_key(match[1], is_mean=True)
        definition = f"A mean over the ego-graph's other nodes. {basis.feature.description}"
        feature = Feature(key, key, definition)
        subject = "the average entity within two hops"
        return replace(basis, feature=feature, subject=subject, role=NEIGHBOURS_ROLE)
    for role in ROLES:
        own_key = key.removesuffix(f" of {role.key}")
        statistic_key, _, aggregated_key = own_key.partition(" ")
        if own_key == key or not (role.is_single_node or statistic_key in _STATISTICS):
            continue
        if role.is_single_node:
            basis, statistic = _parse_own_key(own_key), STATISTICS[0]
            subject = role.display_name.replace("the", "its", 1)
        else:
            basis = _parse_own_key(aggregated_key, is_mean=statistic_key == "mean")
            statistic = _STATISTICS[statistic_key]
            subject = _ROLE_SUBJECTS[statistic_key].format(role=role.display_name)
        feature = declare_aggregate(basis.feature, role, statistic)
        feature = replace(feature, description=f"{feature.description} {basis.feature.description}")
        return replace(basis, feature=feature, subject=subject, role=role.key)
    return _parse_own_key(key)


def _parse_own_key(key: str, *, is_mean: bool = False) -> Basis:
    """Parse the key of a feature of one node. With `is_mean`, an indicator is a fraction."""
    feature = get_feature(key)
    if wording := wordings.NODE_WORDINGS.get(key):
        if is_mean and not _VALUE_SPEC_PATTERN.search(wording.phrase):
            wording = Wording(f"{wording.phrase} in {{value:share}} of cases", wording.table_name)
        return Basis(
            wording, replace(feature, description=wording.definition or feature.description)
        )
    for pattern, wording in _FIELD_PATTERNS.items():
        if match := pattern.fullmatch(key):
            return Basis(wording, feature, **match.groupdict())
    is_plain = feature in BUILT_IN_FEATURES or feature.category
    wording = wordings.PLAIN_WORDING if is_plain else wordings.NODE_FIELD_WORDING
    return Basis(wording, feature, field=feature.display_name)
