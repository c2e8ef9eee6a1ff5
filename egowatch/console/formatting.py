"""Formatting of numbers and times, shared by the pages and the terminal summary."""

from datetime import UTC, datetime

from egowatch.stream.alerting.quantities import format_exact

MISSING_VALUE = "\N{EN DASH}"

_DURATION_UNITS = (("d", 86_400), ("h", 3_600), ("min", 60))


def format_iso_time(time: datetime) -> str:
    return time.isoformat().replace("+00:00", "Z")


def format_time(time: datetime | str | float | None) -> str:
    """Format a UTC datetime, ISO 8601 string or Unix time, omitting trailing zero fields."""
    if time is None:
        return MISSING_VALUE
    if isinstance(time, str):
        time = datetime.fromisoformat(time)
    elif not isinstance(time, datetime):
        time = datetime.fromtimestamp(int(time), UTC)
    timespec = "milliseconds" if time.microsecond else "seconds" if time.second else "minutes"
    return time.replace(tzinfo=None).isoformat(" ", timespec).removesuffix(" 00:00")


def format_metric(value: float | None) -> str:
    """Format a metric between 0 and 1 with three decimals."""
    return MISSING_VALUE if value is None else f"{value:.3f}"


def format_number(value: float | None) -> str:
    """Format an integer with all its digits, and any other value with about three."""
    if value is None or value != value:
        return MISSING_VALUE
    if 1e-4 > abs(value) > 0 or abs(value) >= 1e15:
        return f"{value:.2e}"
    if value == int(value) or abs(value) >= 1e4:
        return f"{value:,.0f}"
    return f"{value:,.2f}" if abs(value) >= 1 else f"{value:.3g}"


def format_field_value(value: float | str | None) -> str:
    """Format an event's field, with up to 15 significant digits if it is a number."""
    if value is None:
        return MISSING_VALUE
    return value if isinstance(value, str) else format_exact(value)


def format_percent(fraction: float | None) -> str:
    """Format `fraction` with one decimal, without rounding it to 0% or 100%."""
    if fraction is None:
        return MISSING_VALUE
    if 0.9995 <= fraction < 1:
        return ">99.9%"
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def format_duration(seconds: float | None) -> str:
    """Format `seconds` in the largest unit in which the value is at least 2."""
    if seconds is None:
        return MISSING_VALUE
    unit, unit_seconds = next(
        ((unit, length) for unit, length in _DURATION_UNITS if seconds >= 2 * length), ("s", 1)
    )
    return f"{seconds / unit_seconds:,.{1 if seconds >= 1 else 2}f} {unit}"
