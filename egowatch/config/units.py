"""Parses and formats durations (14d) and alert budgets (200/1d)."""

import re
from decimal import Decimal
from typing import Self

_MICROSECONDS_PER_UNIT = {
    "d": 86_400_000_000,
    "h": 3_600_000_000,
    "m": 60_000_000,
    "s": 1_000_000,
    "ms": 1_000,
}
_MAX_DURATION = 365_000 * _MICROSECONDS_PER_UNIT["d"]


class Duration(int):
    """A length of time in microseconds, the unit of every event time."""

    @classmethod
    def parse(cls, text: str) -> Self:
        normalised_text = text.strip().lower()
        if normalised_text == "0":
            return cls(0)
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d)", normalised_text)
        if not match:
            raise ValueError(
                f"{text!r} is not a duration: write a number and ms, s, m, h or d, as in 14d"
            )
        microseconds = int(Decimal(match[1]) * _MICROSECONDS_PER_UNIT[match[2]])
        if microseconds > _MAX_DURATION:
            raise ValueError(f"{text!r} exceeds the maximum duration of {cls(_MAX_DURATION)}")
        return cls(microseconds)

    @property
    def seconds(self) -> float:
        return self / _MICROSECONDS_PER_UNIT["s"]

    def __str__(self) -> str:
        if not self:
            return "0"
        for unit, unit_length in _MICROSECONDS_PER_UNIT.items():
            if self % unit_length == 0:
                return f"{self // unit_length}{unit}"
        return f"{self / 1000}ms"


class Budget:
    """The maximum number of alerts per `period` of event time."""

    # Not a dataclass: msgspec would then expect a mapping instead of "200/1d".
    def __init__(self, alert_count: int, period: Duration) -> None:
        self.alert_count = alert_count
        self.period = period

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"\s*(\d{1,12})\s*/\s*([\d.]*)([^\d.].*)", text)
        if match and (period := Duration.parse((match[2] or "1") + match[3])):
            return cls(int(match[1]), period)
        raise ValueError(f"{text!r} is not a budget: write alerts/period, as in 200/1d")

    def __str__(self) -> str:
        return f"{self.alert_count}/{self.period}"
