"""Reading submission times from a CSV file, since an LMS's zip doesn't hold them."""

import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from pathlib import Path

from dateutil import parser, tz

from ddpgrade.classroom.course import CourseError
from ddpgrade.classroom.lms.csv_table import read_table, refusal
from ddpgrade.classroom.lms.roster import EMAIL, LOGIN, NUMBER, is_canvas
from ddpgrade.classroom.lms.students import Student, StudentIndex

_WHEN = ("submitted_at", "Last modified (submission)", "timestamp", "submitted")


@dataclass(frozen=True)
class Timestamps:
    """When each student submitted, in UTC without a zone, as nbgrader stores times."""

    by_student: dict[str, datetime] = field(default_factory=dict)
    # Moodle's worksheet also says whose the numbers in its zip are.
    participants: dict[str, Student] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def read_timestamps(
    file: Path, students: StudentIndex, timezone: str | None, encoding: str | None
) -> Timestamps:
    zone = tz.gettz(timezone) if timezone else None
    # dateutil would take UTC+2 too, which people and POSIX read in opposite directions.
    if timezone and (zone is None or re.search(r"[-+]\d", timezone)):
        raise CourseError(f"{timezone!r} is no time zone's name. Name one like Europe/Berlin.")
    table = read_table(file, _WHEN, (*LOGIN, *NUMBER, *EMAIL), encoding)
    when, participant = table.column(*_WHEN), table.column("Identifier")
    lookups: list[tuple[int | None, Callable[[str], list[Student]]]]
    lookups = [(table.column(name), students.by_id) for name in (*LOGIN, *NUMBER, *EMAIL)]
    lookups.append((table.column(*EMAIL), students.by_email))
    if is_canvas(table):
        lookups.insert(0, (table.column("ID"), students.by_canvas_id))
    if all(column is None for column, _ in lookups):
        raise CourseError(f"{file} needs a column of students, such as student_id or Email.")

    times, problems = Timestamps(notes=list(table.notes)), []
    for row in table.rows:
        found = next(filter(None, (find(row.get(column)) for column, find in lookups)), [])
        submitted = row.get(when) not in ("", "-")
        if len(found) != 1:
            who = next(filter(None, (row.get(column) for column, _ in lookups)), "")
            cause = "fits several students" if found else "is not on the roster"
            if submitted:
                problems.append(f"row {row.number}: {who!r} {cause}")
            continue
        if number := re.search(r"\d+$", row.get(participant)):
            times.participants[number[0]] = found[0]
        if submitted:
            try:
                moment = parse_time(row.get(when), zone)
                if times.by_student.setdefault(found[0].id, moment) != moment:
                    raise ValueError(f"is a second time for {found[0].id}")
            except ValueError as error:
                problems.append(f"row {row.number}: {row.get(when)!r} {error}")
    if problems:
        raise refusal(file, problems)
    return times


def parse_time(text: str, zone: tzinfo | None) -> datetime:
    """The time in UTC. If it is ambiguous, raises ValueError with the rest of a sentence."""
    text = re.sub(r"(?:UTC|GMT)(?=[-+]\d)", "", text)  # dateutil would flip the offset's sign.
    text = re.sub(r"^(\d\d?)\.(\d\d?)\.(\d{4})", r"\3-\2-\1", text)  # Dots mean the day is first.
    # What is missing or ambiguous in the text shows as a difference between two readings.
    day_first = not re.match(r"\d{4}", text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", parser.UnknownTimezoneWarning)
            one = parser.parse(text, default=datetime(2000, 1, 1, 0), tzinfos=_offset)
            other = parser.parse(
                text, default=datetime(2004, 3, 3, 1), dayfirst=day_first, tzinfos=_offset
            )
    except (parser.ParserError, OverflowError) as error:
        raise ValueError("is no time. Write it like 2026-03-14 23:59") from error
    if one != other or re.match(r"\d\d?[-/.]\d\d?[-/.]\d\d\b", text):
        raise ValueError("is incomplete or can be read two ways. Write it like 2026-03-14 23:59")
    if one.tzinfo is None:
        if zone is None:
            raise ValueError("has no time zone. Name the LMS's, as in --timezone Europe/Berlin")
        # In the hour that a clock change repeats, this takes the earlier, in the student's favour.
        one = one.replace(tzinfo=zone)
    return one.astimezone(UTC).replace(tzinfo=None)


def _offset(abbreviation: str | None, seconds: int | None) -> int | None:
    if abbreviation and seconds is None:
        raise ValueError(f"has the zone {abbreviation}, which isn't unique. Write it like -05:00")
    return seconds
