"""`ddpgrade export`: scores as a plain CSV file, or as one that Canvas or Moodle imports."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ddpgrade.classroom.course import Course, CourseError
from ddpgrade.classroom.gradebook.read_grades import Result, select_results
from ddpgrade.classroom.lms.roster import read_roster
from ddpgrade.classroom.lms.students import Student, enrolled, fold
from ddplab.course.atomic import replace_file

_PLAIN = ("student_id", "assignment", "score", "max_score", "status")
_CANVAS = ("Student", "ID", "SIS User ID", "SIS Login ID", "Section")
_MOODLE = ("First name", "Last name", "Student ID", "Email address")

Rows = list[list[str]]


def export(
    course: Course, file: Path, format: str, lessons: list[str]
) -> tuple[list[Result], list[str]]:
    """Write the CSV file. Returns the results in it, and what to know before importing it."""
    _require_replaceable(file)
    # An LMS would show the whole class a 0 for each lesson that is still to come.
    results = select_results(course, lessons, skip_unsubmitted=format != "plain")
    students = enrolled(course)
    cautions = _cautions(results, format, students)
    replace_file(file, to_csv(results, format, students).encode(errors="replace"))
    return results, cautions


def _plain(results: Sequence[Result], students: dict[str, Student]) -> Rows:
    return [list(_PLAIN)] + [
        [_text(r.student), _text(r.lesson), _points(r.score), _points(r.max_score), r.status]
        for r in results
    ]


def _canvas(results: Sequence[Result], students: dict[str, Student]) -> Rows:
    possible, scores = _grid(results)
    rows = [
        [*_CANVAS, *map(_text, possible)],
        ["Points Possible", "", "", "", "", *map(_points, possible.values())],
    ]
    for student_id, row in scores.items():
        student = students[student_id]
        name = ", ".join(filter(None, [student.last_name, student.first_name])) or student_id
        # Canvas goes by ID, and by the login where that is empty.
        who = [name, student.lms_user_id, "", student_id, ""]
        rows.append([*map(_text, who), *(_points(row[lesson]) for lesson in possible)])
    return rows


def _moodle(results: Sequence[Result], students: dict[str, Student]) -> Rows:
    possible, scores = _grid(results)
    rows = [[*_MOODLE, *map(_text, possible)]]
    for student_id, row in scores.items():
        student = students[student_id]
        who = [student.first_name, student.last_name, student_id, student.email]
        # A dash is Moodle's "no grade".
        rows.append([*map(_text, who), *(_points(row[lesson]) or "-" for lesson in possible)])
    return rows


_FORMATS: dict[str, Callable[[Sequence[Result], dict[str, Student]], Rows]] = {
    "plain": _plain,
    "canvas": _canvas,
    "moodle": _moodle,
}


def to_csv(
    results: Sequence[Result], format: str = "plain", students: Iterable[Student] = ()
) -> str:
    known = {r.student: Student(r.student) for r in results} | {s.id: s for s in students}
    return _quoted(_FORMATS[format](results, known))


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


def _grid(results: Sequence[Result]) -> tuple[dict[str, float], dict[str, dict[str, float | None]]]:
    """Each lesson's maximum, and each student's score by lesson."""
    scores: dict[str, dict[str, float | None]] = {}
    for result in results:
        scores.setdefault(result.student, {})[result.lesson] = result.score
    return dict(sorted({result.lesson: result.max_score for result in results}.items())), scores


def _quoted(rows: Iterable[Sequence[str]]) -> str:
    text = io.StringIO()
    # Every cell, since a spreadsheet set for semicolons would also split `a;=1+1`.
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()


def _text(cell: str) -> str:
    """A text cell, behind an apostrophe if a spreadsheet would run it as a formula."""
    risky = cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if risky else cell


def _points(points: float | None) -> str:
    return "" if points is None else f"{points:.4f}".rstrip("0").removesuffix(".")


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
