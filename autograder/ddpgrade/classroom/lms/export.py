"""`ddpgrade export`: scores as a plain CSV file, or as one that Canvas or Moodle imports."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.gradebook.read_grades import Result, select_results
from ddpgrade.classroom.lms.lms_columns import Column, lms_column, points
from ddpgrade.classroom.lms.lms_grades import (
    Exported,
    LmsGrades,
    exported_file,
    grades_file,
    number,
)
from ddpgrade.classroom.lms.roster import read_roster
from ddpgrade.classroom.lms.students import Student, enrolled, fold
from ddpgrade.classroom.term.due import deadline, due_line
from ddpgrade.classroom.term.times import now
from ddplab.course.atomic import replace_file

_PLAIN = ("student_id", "assignment", "score", "max_score", "status")
_CANVAS = ("Student", "ID", "SIS User ID", "SIS Login ID", "Section")
_MOODLE = ("First name", "Last name", "Student ID", "Email address")


def export(
    course: Course, file: Path, format: str, lessons: list[str], *, overwrite: bool = False
) -> tuple[list[Result], list[str]]:
    """Write the CSV file. Returns the results in it, and what to know before importing it."""
    _require_replaceable(file)
    # An LMS would show the whole class a 0 for each lesson that is still to come.
    results = select_results(course, lessons, skip_unsubmitted=format != "plain")
    names = sorted({result.lesson for result in results})
    with course.gradebook() as book:
        dates = {name: date for name in names if (date := deadline(course, book, name))}
        notes = [due_line(course, book, name) for name in dates]
    if undated := [name for name in names if name not in dates]:
        notes.append(f"With no due date: {_some(undated)}.")
    students = enrolled(course)
    notes += _cautions(results, format, students)
    if format == "plain":
        replace_file(file, plain_csv(results).encode(errors="replace"))
        return results, notes

    early = [name for name, date in dates.items() if not lessons and date > now()]
    if early:
        advice = "To export the scores so far, name a lesson with --lesson."
        notes.append(f"Left out, as not yet due: {', '.join(early)}. {advice}")
    results = [result for result in results if result.lesson not in early]
    columns = [
        _column(course, format, [result for result in results if result.lesson == name], overwrite)
        for name in names
        if name not in early
    ]
    replace_file(file, lms_csv(columns, format, students).encode(errors="replace"))
    for column in columns if overwrite else ():
        known = LmsGrades.read(stored := grades_file(course, column.lesson, format))
        known.grades = {s: grade for s, grade in known.grades.items() if s not in column.scores}
        known.write(stored)
    return results, notes + [note for column in columns for note in column.notes]


def _column(course: Course, lms: str, results: list[Result], overwrite: bool) -> Column:
    """One lesson's column. Its scores are remembered, to tell them from typed grades later."""
    lesson = results[0].lesson
    known = LmsGrades.read(grades_file(course, lesson, lms))
    exported = Exported.read(file := exported_file(course, lesson, lms))
    column = lms_column(results, known, exported, overwrite=overwrite, zone=course.term.zone)
    for student, score in column.scores.items():
        exported.scores.setdefault(student, set()).add(score)
    exported.write(file)
    return column


def plain_csv(results: Sequence[Result]) -> str:
    rows = [
        [as_text(r.student), as_text(r.lesson), points(r.score), points(r.max_score), r.status]
        for r in results
    ]
    return _quoted([_PLAIN, *rows])


def lms_csv(columns: Sequence[Column], lms: str, students: Iterable[Student] = ()) -> str:
    """The file for Canvas or Moodle. Whoever has no grade has no row, which would clear theirs."""
    titles = [as_text(column.title) for column in columns]
    if lms == "canvas":
        possible = [points(column.maximum) for column in columns]
        rows = [[*_CANVAS, *titles], ["Points Possible", "", "", "", "", *possible]]
    else:
        rows = [[*_MOODLE, *titles]]
    known = {student.id: student for student in students}
    for name in sorted({name for column in columns for name in (*column.scores, *column.kept)}):
        student = known.get(name, Student(name))
        grades = [_grade(column, name) for column in columns]
        if lms == "canvas":
            full = ", ".join(filter(None, [student.last_name, student.first_name])) or name
            # Canvas goes by ID, and by the login where that is empty.
            who = [full, student.lms_user_id, "", name, ""]
        else:
            who = [student.first_name, student.last_name, name, student.email]
            grades = [grade or "-" for grade in grades]  # A dash is Moodle's "no grade".
        rows.append([*map(as_text, who), *grades])
    return _quoted(rows)


def _grade(column: Column, student: str) -> str:
    if (kept := column.kept.get(student)) is None:
        return points(column.scores.get(student))
    return as_text(kept) if number(kept) is None else points(number(kept))


def _cautions(results: Sequence[Result], format: str, students: Sequence[Student]) -> list[str]:
    """What to know before importing the file. Raises where an LMS would get a wrong grade."""
    ids = sorted({result.student for result in results})
    first: dict[str, str] = {}
    found = [
        f"{twin} and {student} differ only in case. Keep one folder in submitted/, remove the "
        "other with `nbgrader db student remove ID`, and import the roster again."
        for student in ids
        if (twin := first.setdefault(fold(student), student)) != student
    ]
    if found and format != "plain":
        raise CourseError(found[0])
    if format == "canvas" and (few := [s.id for s in students if not s.lms_user_id]):
        found.append(f"With no Canvas ID, these must match by login: {_some(few)}.")
    if format == "moodle" and (few := [s.id for s in students if not s.email]):
        found.append(f"These have no email address, so map from Student ID: {_some(few)}.")
    return found


def _require_replaceable(file: Path) -> None:
    """Refuse to overwrite a class list, or any file that is not a CSV, such as gradebook.db."""
    if not file.exists():
        return
    if file.is_dir() or file.suffix.lower() != ".csv":
        raise CourseError(f"{file} exists and is no .csv file. Name another, like grades.csv.")
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        header = stream.readline()
    ours = [",".join(_PLAIN), *(_quoted([titles]).strip() for titles in (_PLAIN, _CANVAS, _MOODLE))]
    if header.startswith(tuple(ours)):
        return
    try:
        read_roster(file)
    except CourseError:
        return
    raise CourseError(f"{file} is a class list that no export wrote. Name another file.")


def _quoted(rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    # Every cell, since a spreadsheet set for semicolons would also split `a;=1+1`.
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()


def as_text(cell: str) -> str:
    """A text cell, behind an apostrophe if a spreadsheet would run it as a formula."""
    risky = cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
