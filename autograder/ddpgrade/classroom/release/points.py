"""A lesson's points: the master's, those that term.toml sets, and the headings that show them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from nbformat import NotebookNode
from nbgrader.utils import is_grade, is_solution, is_task

from ddpgrade.classroom.autograde.reference import exercise_of, grade_id
from ddpgrade.classroom.course import TERM_FILE, Course, CourseError
from ddplab.course.outline import cells

_HEADING = re.compile(
    r"(?m)^(?:> *)?(?:\*\*|#+ +)(?:Exercise|Question)\b[^*\n]*?(?P<points>[\d.]*\d points?)\b"
)
# A table whose second column is headed Points, and the number in each of its rows.
_TABLE = re.compile(r"(?m)^[> ]*\|[^|\n]*\| *Points *\|.*(?:\n[> ]*\|.*)+")
_ROW = re.compile(r"(?m)^([> ]*\|[^|\n]*\| *)[\d.]+(?= *\|)")


def points_in_force(course: Course, lesson: str, notebook: str) -> dict[str, float]:
    """The points of a notebook's graded cells, by grade id. term.toml's replace the master's."""
    master = course.folder("source", lesson) / f"{notebook}.ipynb"
    points, chosen = _points_in(master) if master.is_file() else {}, course.term.points(lesson)
    for exercise, tests in _by_exercise(points).items():
        if exercise in chosen and exercise not in points:
            points |= _shared(chosen[exercise], {test: points[test] for test in tests})
    return {test: chosen.get(test, most) for test, most in points.items()}


def refuse_unknown_tests(course: Course) -> None:
    """Raise `CourseError` if term.toml can't be read, or sets points that no master has."""
    from ddpgrade.classroom.term.settings_file import advice

    for lesson, settings in course.term.lessons.items():
        masters = course.folder("source", lesson).glob("*.ipynb") if settings.points else ()
        tests = [test for master in sorted(masters) for test in _points_in(master)]
        exercises, where = _by_exercise(tests), f"{TERM_FILE}: lessons.{lesson}.points"
        for name in (name for name in settings.points if name not in tests):
            if name not in exercises:
                known = advice(name, [*exercises, *tests], "exercises and tests")
                raise CourseError(f"{where} names {name!r}, which no master grades. {known}")
            if both := [test for test in exercises[name] if test in settings.points]:
                raise CourseError(f"{where} sets both {name} and its test {both[0]}. Keep one.")


def show_points(notebook: NotebookNode) -> None:
    """Make each heading, such as `**Exercise 1 · 4 points.**`, give what its tests are worth."""
    for index, cell in enumerate(notebook.cells):
        if (heading := _heading(cell)) and (points := _tests_under(notebook.cells[index:])):
            total = round(sum(points.values()), 6)
            start, end = heading.span("points")
            rest = _with_parts(cell.source[end:], points)
            cell.source = f"{cell.source[:start]}{total:g} point{'s' * (total != 1)}{rest}"


def _points_in(master: Path) -> dict[str, float]:
    graded = (cell.marks for cell in cells(master.read_bytes()) or () if _is_graded(cell.marks))
    return {marks["grade_id"]: marks["points"] for marks in graded}


def _is_graded(marks: dict[str, object]) -> bool:
    """False for a cell whose metadata is incomplete too: nbgrader refuses that one itself."""
    complete = "grade_id" in marks and isinstance(marks.get("points"), int | float)
    return complete and bool(marks.get("grade") or marks.get("task"))


def _by_exercise(tests: Iterable[str]) -> dict[str, list[str]]:
    exercises: dict[str, list[str]] = {}
    for test in tests:
        exercises.setdefault(exercise_of(test), []).append(test)
    return exercises


def _shared(total: float, before: dict[str, float]) -> dict[str, float]:
    """An exercise's points, divided among its tests as the master divides them, in hundredths."""
    weights = before if any(before.values()) else dict.fromkeys(before, 1.0)
    shares = {test: 100 * total * w // sum(weights.values()) / 100 for test, w in weights.items()}
    largest = max(weights, key=weights.__getitem__)
    shares[largest] = round(shares[largest] + total - sum(shares.values()), 9)
    return shares


def _heading(cell: NotebookNode) -> re.Match[str] | None:
    """The heading that the cell's text ends under."""
    found = list(_HEADING.finditer(cell.source)) if cell.cell_type == "markdown" else []
    return found[-1] if found else None


def _tests_under(section: Sequence[NotebookNode]) -> dict[str, float]:
    """The points from the first cell on, up to the next heading or the next exercise's answer."""
    points: dict[str, float] = {}
    for cell in section:
        next_answer = points and is_solution(cell) and not is_grade(cell)
        if cell is not section[0] and (_heading(cell) or next_answer):
            break
        if (is_grade(cell) or is_task(cell)) and (name := grade_id(cell)):
            points[name] = float(cell.metadata.nbgrader.get("points", 0))
    return points


def _with_parts(text: str, points: dict[str, float]) -> str:
    """The text with its table of points renewed, if the table has a row for each exercise."""
    table, exercises = _TABLE.search(text), _by_exercise(points)
    if not table or len(_ROW.findall(table[0])) != len(exercises):
        return text
    totals = (sum(map(points.__getitem__, tests)) for tests in exercises.values())
    return text.replace(table[0], _ROW.sub(lambda row: f"{row[1]}{next(totals):g}", table[0]))
