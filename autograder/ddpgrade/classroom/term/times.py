"""Reading and showing times. Every time that a person or a file gives us is read here."""

import re
import time as system_time
import unicodedata
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from difflib import get_close_matches
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from dateutil import parser

_LONGEST = 100
_YEARS = range(1970, 3000)
_EXAMPLE = "Write it like 2027-03-14 23:59"
_UTC_NAMES = ("utc", "gmt", "z")
# What follows the time of day: an offset, a zone's name or abbreviation, or both.
_ZONED = re.compile(
    r"(?P<clock>.*?(?:\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\b\.?)?|\d ?[ap]\.?m\b\.?))"
    r"(?: ?(?:UTC|GMT)?(?P<sign>[-+])(?P<hours>\d\d?)(?::?(?P<minutes>[0-5]\d))?)?"
    r"(?: ?[(\[]?(?P<name>[a-z][a-z_/-]*(?:/[\w+-]+)?)[)\]]?)?",
    re.IGNORECASE,
)


class BadTime(ValueError):
    """A text that names no one moment. The message is the rest of a sentence about that text."""


class NoZone(BadTime):
    """A time that would be fine if its zone were known."""


def parse_zone(name: str) -> tzinfo:
    """The zone with this name in the tz database, such as Europe/Berlin, or `BadTime`."""
    key = name.strip().lower()
    if key in _UTC_NAMES:
        return UTC
    if key not in _zone_names():
        close = get_close_matches(key, _zone_names(), n=1, cutoff=0.8)
        advice = (
            f"Did you mean {_zone_names()[close[0]]}?" if close else "Name one like Europe/Berlin"
        )
        raise BadTime(f"is no time zone's name. {advice}")
    return ZoneInfo(_zone_names()[key])


def parse_time(
    text: str, zone: tzinfo | None = None, *, earlier_if_repeated: bool = False
) -> datetime:
    """The moment that `text` names, in UTC. Raises `BadTime` where it would have to guess.

    `zone` is for a text that names none, and says what an abbreviation such as CEST stands for.
    `earlier_if_repeated` accepts the hour that a change of the clocks repeats, as the first one.
    """
    if len(text) > _LONGEST:
        raise BadTime(f"is too long for a time. {_EXAMPLE}")
    text = unicodedata.normalize("NFKC", text).replace("\ufeff", "")
    text = " ".join(text.replace("\N{MINUS SIGN}", "-").split())
    parts = _ZONED.fullmatch(text)
    clock = _clock_time(parts["clock"] if parts else text)
    offset, name = (_offset(parts), parts["name"]) if parts else (None, None)

    abbreviation = None
    if name and name.lower() not in _UTC_NAMES and name.isalpha() and len(name) <= 5:
        abbreviation = name.upper()
    elif name:
        try:
            zone = parse_zone(name)
        except BadTime as error:
            raise BadTime(f"ends in {name}, which {error}") from None
    if offset is not None:
        stated = clock.replace(tzinfo=timezone(offset))
        if name and not abbreviation and stated.astimezone(zone).utcoffset() != offset:
            raise BadTime(f"has an offset that {name} doesn't have on that day")
        return stated.astimezone(UTC)

    moments = _moments(clock, zone) if zone else []
    if abbreviation:
        moments = [each for each in moments if each.astimezone(zone).tzname() == abbreviation]
        if not moments:
            cause = f"which {zone} doesn't use on that day" if zone else "which isn't unique"
            raise BadTime(f"has the zone {name}, {cause}. Write it like -05:00 or Europe/Berlin")
    if zone is None:
        raise NoZone("has no time zone")
    if not moments:
        raise BadTime(f"doesn't exist in {zone}, where the clocks skip that hour")
    if len(moments) > 1 and not earlier_if_repeated:
        raise BadTime(f"comes twice in {zone}, where the clocks go back. Add an offset like +01:00")
    return moments[0]


def shown(time: datetime, zone: tzinfo | None) -> str:
    """The time on the clocks of `zone`, or in UTC, in a form that `parse_time` reads back.

    A time without a zone is in UTC, as the gradebook's are. Fractions of a second are left out.
    """
    local = in_utc(time).astimezone(zone or UTC)
    clock = local.strftime("%Y-%m-%d %H:%M:%S" if local.second else "%Y-%m-%d %H:%M")
    offset = local.isoformat()[-6:]
    if local.tzinfo is UTC:
        return f"{clock} UTC"
    if not isinstance(zone, ZoneInfo) or "/" not in zone.key:
        return f"{clock} {offset}"
    repeated = len(_moments(local.replace(tzinfo=None), zone)) > 1
    return f"{clock} {offset} {zone.key}" if repeated else f"{clock} {zone.key}"


def now() -> datetime:
    """The present moment, which decides whether a lesson is due."""
    return datetime.fromtimestamp(system_time.time(), UTC)


def in_utc(time: datetime) -> datetime:
    """The time with its zone set to UTC. One without a zone is in UTC, as the gradebook's are."""
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def for_gradebook(time: datetime) -> datetime:
    """The time in UTC without a zone, as nbgrader stores it."""
    return in_utc(time).replace(tzinfo=None)


def _clock_time(text: str) -> datetime:
    """A date and a time of day, with no zone."""
    text = re.sub(r"^(\d\d?)\.(\d\d?)\.(\d{4})", r"\3-\2-\1", text)  # Dots mean the day is first.
    year_first = re.match(r"\d{4}(?:[-/.](\d\d?)\b)?", text)
    # What is missing or ambiguous in the text shows as a difference between two readings.
    try:
        one = parser.parse(text, default=datetime(2000, 1, 1, 0), tzinfos=_no_zone)
        other = parser.parse(
            text, default=datetime(2004, 3, 3, 1), dayfirst=not year_first, tzinfos=_no_zone
        )
    except (ValueError, ArithmeticError) as error:
        raise BadTime(f"is no time. {_EXAMPLE}") from error
    if one.year not in _YEARS or (year_first and int(year_first[1] or one.month) != one.month):
        raise BadTime(f"is no time. {_EXAMPLE}")
    if one != other or str(one.year) not in text:
        raise BadTime(f"is incomplete or can be read two ways. {_EXAMPLE}")
    return one


def _no_zone(abbreviation: str | None, seconds: int | None) -> None:
    """Refuses a zone that `_ZONED` didn't find, since dateutil reads some with the wrong sign."""
    if abbreviation or seconds is not None:
        raise ValueError(abbreviation)


def _offset(parts: re.Match[str]) -> timedelta | None:
    if not parts["sign"]:
        return None
    size = timedelta(hours=int(parts["hours"]), minutes=int(parts["minutes"] or 0))
    if size > timedelta(hours=14):
        raise BadTime("has an offset of more than 14 hours, which no place has")
    return size if parts["sign"] == "+" else -size


def _moments(clock: datetime, zone: tzinfo) -> list[datetime]:
    """Each moment at which the zone's clocks show this time: two or none when they change."""
    both = {clock.replace(tzinfo=zone, fold=fold).astimezone(UTC) for fold in (0, 1)}
    return sorted(each for each in both if each.astimezone(zone).replace(tzinfo=None) == clock)


@cache
def _zone_names() -> dict[str, str]:
    # People and the tz database read the sign in Etc/GMT+2 in opposite directions.
    names = (name for name in available_timezones() if not re.search(r"[-+]\d", name))
    return {name.lower(): name for name in names if name != "localtime"}
