"""Entering a class list in the gradebook: all of it, or none."""

from dataclasses import asdict, dataclass, replace

from nbgrader.api import Student

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.lms.people import Directory, enrolled
from ddpgrade.classroom.lms.roster import Roster
from ddpgrade.classroom.lms.table import refusal


@dataclass(frozen=True)
class Imported:
    added: list[str]
    updated: list[str]
    unchanged: list[str]
    unlisted: list[str]  # In the course and not in the file. They stay.


def import_roster(course: Course, roster: Roster) -> Imported:
    known = Directory(enrolled(course))
    if problems := _clashes(roster, known):
        raise refusal(roster.file, problems)

    added, updated, unchanged = [], [], []
    with course.gradebook() as book:
        students = {student.id: student for student in book.students}
        for person in roster.people.values():
            # The course's spelling wins, since folders already have it.
            before = next(iter(known.by_id(person.id)), None)
            after = replace(before.updated_by(person), id=before.id) if before else person
            student = students.get(after.id)
            if student is None:
                added.append(after.id)
            elif after != before:
                updated.append(after.id)
            else:
                unchanged.append(after.id)
            student = student or Student()
            for field, value in asdict(after).items():
                setattr(student, field, value or None)
            book.db.add(student)
        # One transaction, where nbgrader's own methods would commit each student.
        book.db.commit()
    listed = {*added, *updated, *unchanged}
    return Imported(added, updated, unchanged, [p.id for p in known.people if p.id not in listed])


def _clashes(roster: Roster, known: Directory) -> list[str]:
    """Rows that would enter a student a second time, under another id."""
    listed = Directory(roster.people.values())
    absent = Directory(person for person in known.people if not listed.by_id(person.id))
    without_zeros = {person.id.lstrip("0"): person for person in absent.people}
    problems = []
    for number, person in roster.people.items():
        if len(twins := known.by_id(person.id)) > 1:
            both = " or ".join(twin.id for twin in twins)
            problems.append(f"row {number}: {person.id!r} could be {both}")
        elif twins:
            continue
        elif twin := without_zeros.get(person.id.lstrip("0")):
            problems.append(
                f"row {number}: {person.id!r} is {twin.id!r} in the course. "
                "A spreadsheet has probably dropped leading zeros"
            )
        elif same := absent.by_email(person.email) or absent.by_canvas_id(person.lms_user_id):
            problems.append(
                f"row {number}: {person.id!r} is in the course as {same[0].id!r}. "
                "Name the column that has those ids with --id-column"
            )
    return problems
