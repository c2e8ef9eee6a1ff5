"""Formats a reason's value with its unit, showing no digit that the value does not have."""

import calendar
from dataclasses import dataclass

_TIME_UNITS = (("day", 86_400), ("hour", 3_600), ("minute", 60), ("second", 1))
_SECONDS_BY_SPEC = {"days": 86_400, "seconds": 1}
_FORMAT_SPECS = ("", "share", "difference", "hours", "weekday", *_SECONDS_BY_SPEC)
# Models read features as float32, which has every hundredth below 2**17, and integer below 2**24.
_MAX_EXACT_AMOUNT = 2**17
_MAX_EXACT_COUNT = 2**24


@dataclass(frozen=True)
class Quantity:
    """Its format specification is a noun to count, or one of `_FORMAT_SPECS`."""

    value: float | str | None
    is_exact: bool = False

    def __format__(self, spec: str) -> str:
        text = self.format_bare(spec)
        return text if spec in _FORMAT_SPECS else _append_noun(text, spec)

    def format_bare(self, spec: str) -> str:
        """Format the value without the noun that it counts."""
        value = self.value
        if value is None or isinstance(value, str):
            return "missing" if value is None else value
        if self.is_exact:
            return format_exact(value)
        if spec == "share":
            return f"{100 * value:.3g}%"
        if spec == "difference":
            magnitude = Quantity(abs(value)).format_bare("transaction")
            return f"{magnitude} {'fewer' if value < 0 else 'more'}" if value else "as many"
        if spec == "weekday":
            return f"a {calendar.day_name[int(value) % 7]}"
        if spec == "hours":
            hours, minutes = divmod(round(value * 3600) // 60, 60)
            return f"{hours:02}:{minutes:02}"
        if spec in _SECONDS_BY_SPEC:
            return _format_duration(value * _SECONDS_BY_SPEC[spec])
        if abs(value) >= (_MAX_EXACT_COUNT if spec else _MAX_EXACT_AMOUNT):
            return "about " + format_exact(float(f"{value:.6g}"))
        if abs(value) < 1:
            return f"{value:z.3g}"
        return format_exact(round(value, 1 if spec else 2))


def format_exact(value: float) -> str:
    """Format `value` with the 15 significant digits that a float64 preserves."""
    return f"{value:,.15g}"


def _format_duration(seconds: float) -> str:
    """Use the largest unit in which the value is at least 1."""
    unit, length = next((item for item in _TIME_UNITS if seconds >= item[1]), _TIME_UNITS[-1])
    return _append_noun(format_exact(round(seconds / length, 1)), unit)


def _append_noun(number: str, noun: str) -> str:
    plural = noun[:-1] + "ies" if noun.endswith("y") and noun != "day" else noun + "s"
    return f"{number} {noun if number == '1' else plural}"
