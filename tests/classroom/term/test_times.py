"""The one parser of times gives the true time or a refusal."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpgrade.classroom.term.times import BadTime, NoZone, parse_time, parse_zone, shown

BERLIN = ZoneInfo("Europe/Berlin")
ZONES = ["UTC", "Europe/Berlin", "America/Chicago", "Asia/Kathmandu", "Australia/Lord_Howe", "EST"]


@pytest.mark.parametrize(
    ("text", "zone", "utc"),
    [
        ("2027-03-14 23:59:00 +01:00", None, "2027-03-14 22:59"),
        ("2027-03-14 23:59:00 +0200", None, "2027-03-14 21:59"),
        ("2027-03-14 23:59:00 -0500", BERLIN, "2027-03-15 04:59"),
        ("2027-03-14 23:59 \N{MINUS SIGN}05:00", None, "2027-03-15 04:59"),
        ("2027-03-14T23:59 +0545", None, "2027-03-14 18:14"),
        ("2027-03-14 23:59:00.250000 -03", None, "2027-03-15 02:59:00.25"),
        ("2027-03-14 23:59 UTC+2", None, "2027-03-14 21:59"),
        ("2027-03-14T23:59:00Z", BERLIN, "2027-03-14 23:59"),
        ("\ufeff2027-03-14 23:59:00.000001 UTC\r\n", BERLIN, "2027-03-14 23:59:00.000001"),
        ("2027-03-14 23:59:00 Europe/Berlin", None, "2027-03-14 22:59"),
        ("2027-07-14 23:59 america/argentina/buenos_aires", None, "2027-07-15 02:59"),
        ("2027-07-14T23:59+02:00[Europe/Berlin]", None, "2027-07-14 21:59"),
        ("2027-07-14 23:59", BERLIN, "2027-07-14 21:59"),
        ("2027-07-14 23:59:00 CEST", BERLIN, "2027-07-14 21:59"),
        ("2027-10-31 02:30:00 CEST", BERLIN, "2027-10-31 00:30"),
        ("2027-10-31 02:30:00 CET", BERLIN, "2027-10-31 01:30"),
        ("04.03.2027 23:59", BERLIN, "2027-03-04 22:59"),
        ("Sunday, 14 March 2027, 11:59\u202fPM", BERLIN, "2027-03-14 22:59"),
        ("Mar 14, 2027 at 11pm", BERLIN, "2027-03-14 22:00"),
        ("3/14/2027 11:59 p.m. GMT", BERLIN, "2027-03-14 23:59"),
    ],
)
def test_a_time_is_read_truly(text, zone, utc):
    read = parse_time(text, zone)
    assert read == datetime.fromisoformat(utc).replace(tzinfo=UTC) and read.tzinfo is UTC


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2027-03-14 23:59:00 Europe/Berln", "Did you mean Europe/Berlin"),
        ("2027-03-14 23:59:00 CEST", "doesn't use on that day"),
        ("2027-03-14 23:59:00 CST", "doesn't use on that day"),
        ("2027-03-14 23:59 Etc/GMT+2", "no time zone's name"),
        ("2027-03-14 23:59 CET+1", "is no time"),
        ("2027-03-14 23:59 +02:00 Europe/Berlin", "doesn't have on that day"),
        ("2027-03-14 23:59 +25:00", "more than 14 hours"),
        ("2027-03-28 02:30", "skip that hour"),
        ("2027-10-31 02:30", "comes twice"),
        ("2027-03-14", "incomplete"),
        ("March 14 23:59", "incomplete"),
        ("04/03/2027 23:59", "two ways"),
        ("14/03/27 23:59", "two ways"),
        ("2027-14-03 23:59", "is no time"),
        ("2027-02-30 23:59", "is no time"),
        ("0001-01-01 00:00 +01:00", "is no time"),
        ("tomorrow", "is no time"),
        ("", "is no time"),
        ("9" * 101, "too long"),
    ],
)
def test_a_doubtful_time_is_refused_with_its_cause(text, cause):
    with pytest.raises(BadTime, match=cause):
        parse_time(text, BERLIN)


def test_no_zone_is_guessed():
    with pytest.raises(NoZone):
        parse_time("2027-03-14 23:59")
    with pytest.raises(BadTime, match="isn't unique"):
        parse_time("2027-07-14 23:59 CEST")
    first = parse_time("2027-10-31 02:30", BERLIN, earlier_if_repeated=True)
    assert first == datetime(2027, 10, 31, 0, 30, tzinfo=UTC)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from([datetime(2027, *day, tzinfo=UTC) for day in [(3, 28), (10, 31), (11, 7)]]),
    st.integers(-3 * 3600, 9 * 3600),
    st.sampled_from(ZONES),
)
def test_what_we_show_and_what_an_exchange_writes_read_back(day, seconds, name):
    moment, zone = day + timedelta(seconds=seconds), parse_zone(name)
    assert parse_time(shown(moment, zone)) == moment
    assert parse_time(f"{moment.astimezone(zone):%Y-%m-%d %H:%M:%S.%f %Z}", zone) == moment


@settings(max_examples=200, derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*"0123456789:-+/. TZ", "2027-03-14 ", "23:59", "pm", "UTC", "e9"]))
)
def test_any_text_gives_a_time_or_a_refusal(pieces):
    try:
        assert parse_time("".join(pieces), BERLIN).tzinfo is UTC
    except BadTime as error:
        assert str(error)
