"""Reading submission times from a table or Moodle's worksheet, since an LMS's zip has none."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime, tzinfo
from pathlib import Path

from ddpgrade.classroom.course import CourseError
from ddpgrade.classroom.lms.csv_table import Row, Table, read_table, refusal
from ddpgrade.classroom.lms.doubts import Participant
from ddpgrade.classroom.lms.lms_grades import GradeColumn, number
from ddpgrade.classroom.lms.roster import EMAIL, LOGIN, NUMBER, is_canvas
from ddpgrade.classroom.lms.students import Student, StudentIndex
from ddpgrade.classroom.term.times import BadTime, NoZone, parse_time

_WHEN = ("submitted_at", "Last modified (submission)", "timestamp", "submitted")
# Moodle joins the parts of a status with " - ".
_EXTENSION = re.compile(r"(?i)extension granted until:? *(.*?)(?: - |$)")


@dataclass
class Timestamps:
    """When each student submitted, in UTC, and what else Moodle's worksheet says of them."""

    by_student: dict[str, datetime] = field(default_factory=dict)
    participants: dict[str, Participant] = field(default_factory=dict)  # By their number.
    extensions: dict[str, datetime] = field(default_factory=dict)
    drafts: set[str] = field(default_factory=set)
    grades: GradeColumn | None = None
    notes: list[str] = field(default_factory=list)


def read_timestamps(
    file: Path, students: StudentIndex, zone: tzinfo | None, encoding: str | None
) -> Timestamps:
    table = read_table(file, _WHEN, (*LOGIN, *NUMBER, *EMAIL), encoding)
    when, status = table.column(*_WHEN), table.column("Status")
    participant, name = table.column("Identifier"), table.column("Full name")
    lookups: list[tuple[int | None, Callable[[str], list[Student]]]]
    lookups = [(table.column(title), students.by_id) for title in (*LOGIN, *NUMBER, *EMAIL)]
    lookups.append((table.column(*EMAIL), students.by_email))
    if is_canvas(table):
        lookups.insert(0, (table.column("ID"), students.by_canvas_id))
    if all(column is None for column, _ in lookups):
        raise CourseError(f"{file} needs a column of students, such as student_id or Email.")

    times, problems, rows = Timestamps(notes=list(table.notes)), [], {}
    for row in table.rows:
        found = next(filter(None, (find(row.get(column)) for column, find in lookups)), [])
        submitted = row.get(when) not in ("", "-")
        if len(found) != 1:
            who = next(filter(None, (row.get(column) for column, _ in lookups)), "")
            cause = "fits several students" if found else "is not on the roster"
            if submitted:
                problems.append(f"row {row.number}: {who!r} {cause}")
            continue
        student = found[0].id
        rows[student] = row
        if digits := re.search(r"\d+$", row.get(participant)):
            times.participants[digits[0]] = Participant(student=student, name=row.get(name))
        if row.get(status).casefold().startswith("draft"):
            times.drafts.add(student)

        stated = [(row.get(when), times.by_student)] if submitted else []
        stated += [(text, times.extensions) for text in _EXTENSION.findall(row.get(status))]
        for text, by_student in stated:
            try:
                # In the hour that a clock change repeats, the earlier time favours the student.
                moment = parse_time(text, zone, earlier_if_repeated=True)
                if by_student.setdefault(student, moment) != moment:
                    raise BadTime(f"is a second time for {student}")
            except BadTime as error:
                advice = ". Name the LMS's, as in --timezone Europe/Berlin"
                problems.append(
                    f"row {row.number}: {text!r} {error}{advice * isinstance(error, NoZone)}"
                )
    if problems:
        raise refusal(file, problems)
    times.grades = _grades(table, rows) if times.participants else None
    return times


def _grades(worksheet: Table, rows: dict[str, Row]) -> GradeColumn:
    grade, most = worksheet.column("Grade"), worksheet.column("Maximum grade")
    maximum = next(filter(None, (number(row.get(most)) for row in worksheet.rows)), None)
    grades = {student: row.get(grade) for student, row in rows.items()}
    return GradeColumn("moodle", "", "", maximum, grades)
