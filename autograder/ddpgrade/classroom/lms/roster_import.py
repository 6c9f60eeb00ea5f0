"""Entering a class list in the gradebook: all of it, or none."""

from dataclasses import asdict, dataclass, replace

from nbgrader import api

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.lms.csv_table import refusal
from ddpgrade.classroom.lms.lms_grades import column_of, remember
from ddpgrade.classroom.lms.roster import Roster
from ddpgrade.classroom.lms.students import StudentIndex, enrolled


@dataclass(frozen=True)
class RosterChanges:
    """The ids of the students, by what importing a roster did to them."""

    added: list[str]
    updated: list[str]
    unchanged: list[str]
    unlisted: list[str]  # In the course and not in the file. They stay.
    lessons: list[str]  # Those whose grades in the LMS the file showed.


def import_roster(course: Course, roster: Roster) -> RosterChanges:
    known = StudentIndex(enrolled(course))
    if problems := _clashes(roster, known):
        raise refusal(roster.file, problems)

    added, updated, unchanged = [], [], []
    spelling = {}
    with course.gradebook() as book:
        rows = {row.id: row for row in book.students}
        for student in roster.students.values():
            # The course's spelling wins, since folders already have it.
            before = next(iter(known.by_id(student.id)), None)
            after = replace(before.updated_by(student), id=before.id) if before else student
            spelling[student.id] = after.id
            row = rows.get(after.id)
            if row is None:
                added.append(after.id)
            elif after != before:
                updated.append(after.id)
            else:
                unchanged.append(after.id)
            row = row or api.Student()
            for field, value in asdict(after).items():
                setattr(row, field, value or None)
            book.db.add(row)
        # One transaction, where nbgrader's own methods would commit each student.
        book.db.commit()
    listed = {*added, *updated, *unchanged}
    unlisted = [student.id for student in known.all if student.id not in listed]
    columns = {name: c for name in course.lessons() if (c := column_of(name, roster.columns))}
    for lesson, column in columns.items():
        grades = {spelling[student]: grade for student, grade in column.grades.items()}
        remember(course, lesson, replace(column, grades=grades))
    return RosterChanges(added, updated, unchanged, unlisted, list(columns))


def _clashes(roster: Roster, known: StudentIndex) -> list[str]:
    """Rows that would enter a student a second time, under another id."""
    listed = StudentIndex(roster.students.values())
    absent = StudentIndex(student for student in known.all if not listed.by_id(student.id))
    without_zeros = {student.id.lstrip("0"): student for student in absent.all}
    problems = []
    for number, student in roster.students.items():
        if len(twins := known.by_id(student.id)) > 1:
            both = " or ".join(twin.id for twin in twins)
            problems.append(f"row {number}: {student.id!r} could be {both}")
        elif twins:
            continue
        elif twin := without_zeros.get(student.id.lstrip("0")):
            problems.append(
                f"row {number}: {student.id!r} is {twin.id!r} in the course. "
                "A spreadsheet has probably dropped leading zeros"
            )
        elif same := absent.by_email(student.email) or absent.by_canvas_id(student.lms_user_id):
            problems.append(
                f"row {number}: {student.id!r} is in the course as {same[0].id!r}. "
                "Name the column that has those ids with --id-column"
            )
    return problems
