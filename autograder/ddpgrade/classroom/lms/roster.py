"""Reading a class list from Canvas, Moodle or a table of your own."""

import re
import unicodedata
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ddpgrade.classroom.course import CourseError, unusable_id
from ddpgrade.classroom.lms.csv_table import Row, Table, read_table, refusal, title_key
from ddpgrade.classroom.lms.lms_grades import GradeColumn, number
from ddpgrade.classroom.lms.students import Student, fold

EMAIL = ("Email address", "Email", "Mail")
# Best first. The exchange and JupyterHub know students by their login.
LOGIN = ("student_id", "SIS Login ID", "Login ID", "Username", "Login", "NetID")
NUMBER = ("SIS User ID", "id", "ID number", "Student number", "User ID")
IDS = (*LOGIN, *NUMBER, *EMAIL)
_FIRST = ("First name", "Given name", "Forename", "First")
_LAST = ("Last name", "Surname", "Family name", "Last")
_FULL = ("Student", "Full name", "Name", "Student name")
_BLANKS = {"", "-", "--", "?", "n/a", "#n/a", "null", "none", "nan"}


@dataclass(frozen=True)
class Roster:
    """A class list as it was read, with notes for the instructor on what was skipped."""

    file: Path
    id_column: str
    students: dict[int, Student]  # By row.
    notes: list[str]
    columns: list[GradeColumn]  # The assignments, if it is a gradebook's export.


def read_roster(file: Path, id_column: str | None = None, encoding: str | None = None) -> Roster:
    """Read the file, or raise a `CourseError` that lists the rows that are unclear."""
    keys = (id_column,) if id_column else IDS
    table = read_table(file, keys, (*IDS, *_FIRST, *_LAST, *_FULL), encoding)
    canvas = is_canvas(table)
    notes = list(table.notes)
    possible = next(filter(_is_points_possible, table.rows), Row(0, ()))
    if canvas:
        about = [table.column(name) for name in (*IDS, *_LAST, *_FULL)]
        table = replace(table, rows=[r for r in table.rows if _canvas_student(r, about, notes)])
    if not table.rows:
        raise CourseError(f"{file} has a header and no students.")
    key = table.column(*keys)
    if key is None:
        raise CourseError(f"The ids in {file} are empty. Name their column with --id-column.")

    title = table.header.get(key)
    first, last, full, email = (table.column(*names) for names in (_FIRST, _LAST, _FULL, EMAIL))
    lms = table.column("ID" if canvas else "lms_user_id")
    students: dict[int, Student] = {}
    rows_by_id: dict[str, int] = {}
    problems = []
    for row in table.rows:
        given, family = row.get(first), row.get(last)
        if not (given or family):
            given, family = _split(row.get(full))
        address = "" if fold(row.get(email)) in _BLANKS else row.get(email)
        student = Student(row.get(key), given, family, address, row.get(lms))
        if problem := _fault(student, title):
            problems.append(f"row {row.number}: {problem}")
            continue
        earlier = rows_by_id.setdefault(fold(student.id), row.number)
        if earlier == row.number:
            students[earlier] = student
        elif difference := _difference(students[earlier], student):
            problems.append(
                f"rows {earlier} and {row.number}: both are {student.id!r}, but {difference}"
            )
        else:
            students[earlier] = student.updated_by(students[earlier])
            notes.append(f"Row {row.number} repeats {students[earlier].id} of row {earlier}.")
    if problems:
        raise refusal(file, problems)
    return Roster(file, title, students, notes, _grade_columns(table, students, possible))


def _grade_columns(table: Table, students: dict[int, Student], possible: Row) -> list[GradeColumn]:
    columns = []
    for index, title in enumerate(table.header.cells):
        grades = {students[r.number].id: r.get(index) for r in table.rows if r.number in students}
        plain = unicodedata.normalize("NFKC", title)
        if is_canvas(table) and (match := re.fullmatch(r"(.+?) ?\(\d+\)", plain)):
            maximum = number(possible.get(index))
            columns.append(GradeColumn("canvas", match[1], plain, maximum, grades))
        elif match := re.fullmatch(r"(?i)(?:\w+: )?(.+?) ?\(Real\)", plain):
            columns.append(GradeColumn("moodle", match[1], "", None, grades))
    return columns


def _is_points_possible(row: Row) -> bool:
    return "points possible" in map(fold, row.cells)


def is_canvas(table: Table) -> bool:
    titles = set(map(title_key, table.header.cells))
    return "id" in titles and bool(
        {"sisloginid", "sisuserid"} & titles or {"student", "section"} <= titles
    )


def _canvas_student(row: Row, about_student: list[int | None], notes: list[str]) -> bool:
    """Whether a row of Canvas's gradebook export is a real student's."""
    filled = [fold(cell) for cell in row.cells if cell]
    # Rows about the assignments, such as "Manual Posting", leave the students' columns empty.
    if _is_points_possible(row) or not any(row.get(column) for column in about_student):
        return False
    # Student View makes this account, with a long hexadecimal login.
    if {"student, test", "test student"} & set(filled) or filled[:2] == ["student", "test"]:
        notes.append(f"Row {row.number} is Canvas's test student, and was left out.")
        return False
    return True


def _split(name: str) -> tuple[str, str]:
    """The given and family name of "Family, Given". Without a comma, all is the given name."""
    family, comma, given = name.rpartition(",")
    if not comma or re.fullmatch(r"(?i)\s*(jr|sr|ii|iii|iv)\.?", given):
        return name, ""
    return given.strip(), family.strip()


def _fault(student: Student, title: str) -> str | None:
    """What is wrong with a row, such as a missing id or shifted cells, or None."""
    if fold(student.id) in _BLANKS:
        who = repr(student.name) if student.name else "it"
        return f"{who} has no {title}. Fill that in, delete the row, or use --id-column"
    for text in (student.id, student.lms_user_id):
        if re.fullmatch(r"\d[.,]\d+[eE]\+?\d+|\d[eE]\+\d+|\d+[.,]0+|\d{1,3}(,\d{3})+", text):
            return f"a spreadsheet has rewritten the id {text!r} as a number. Export it anew"
    if re.search(r"\s|^#|^\W+$|^totals?$", fold(student.id)):
        return f"{student.id!r} is no {title}. Delete the row if it is no student's"
    if student.id.startswith("."):
        return f"{student.id!r} starts with a dot, which would hide the student's folder"
    if reason := unusable_id(student.id):
        return f"{student.id!r} {reason}"
    if student.email and not re.fullmatch(r"[^@\s]+@[^@\s]+", student.email):
        return f"{student.email!r} is no email address. Have the cells shifted?"
    return None


def _difference(one: Student, other: Student) -> str | None:
    for a, b in zip(asdict(one).values(), asdict(other).values(), strict=True):
        if a and b and fold(a) != fold(b):
            return f"one has {a!r} and the other {b!r}"
    return None
