"""Parses periods such as `7d`, `2027-01-05` and `START..END`."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from whyserve_server.errors import InvalidInput

_DURATION = re.compile(r"([0-9]+(?:\.[0-9]+)?)([smhdw])")
_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


class Period(NamedTuple):
    """[start, end), in UTC. None is unbounded."""

    start: datetime | None = None
    end: datetime | None = None

    def describe(self) -> str:
        bounds = zip(("from", "until"), self, strict=True)
        return " ".join(f"{word} {format_time(time)}" for word, time in bounds if time) or "at any time"


def parse_period(text: str, now: datetime | None = None) -> Period:
    """A bound is an ISO 8601 time, in UTC by default, or a duration before `now`. A lone date is a day."""
    now, text = now or datetime.now(UTC), text.strip()
    start, separator, end = text.partition("..")
    try:
        period = Period(_parse_bound(start.strip(), now), _parse_bound(end.strip(), now))
        if period.start and not separator and not _DURATION.fullmatch(text):
            date.fromisoformat(text)  # A time of day is not a period.
            period = Period(period.start, period.start + timedelta(days=1))
    except ValueError, OverflowError:
        raise InvalidInput(
            "BAD_OPTION",
            "A period must be a duration (7d; the units are s, m, h, d and w), a date (2027-01-05), or "
            f"START..END in ISO 8601 (2027-01-05T09:00..2027-01-05T10:00); got {text[:100]!r}.",
        ) from None
    if period.start and period.end and period.start >= period.end:
        raise InvalidInput(
            "BAD_OPTION", f"A period must start before its end, which it excludes; got {period.describe()}."
        )
    return period


def format_time(time: datetime, timespec: str = "seconds") -> str:
    return time.astimezone(UTC).isoformat(timespec=timespec).replace("+00:00", "Z")


def _parse_bound(text: str, now: datetime) -> datetime | None:
    if not text:
        return None
    if duration := _DURATION.fullmatch(text):
        return now - timedelta(**{_UNITS[duration[2]]: float(duration[1])})
    time = datetime.fromisoformat(text)
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
