"""Converts slice numbers to datetimes."""

from datetime import UTC, datetime, timedelta

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def get_slice_start(slice_number: int, slice_width: int) -> datetime:
    return EPOCH + timedelta(microseconds=int(slice_number) * int(slice_width))
