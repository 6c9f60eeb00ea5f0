"""A made-up class in a course folder of its own, to try grading on and to time it."""

import ast
import itertools
import random
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import nbformat
from nbformat import NotebookNode
from nbgrader.utils import is_solution

from ddpgrade.classroom.course import CONFIG_FILE, Course, CourseError
from ddpgrade.classroom.own_records import OWN_RECORDS
from ddpgrade.classroom.release.generate import release
from ddpgrade.classroom.sample.notebook_accidents import ACCIDENTS

Kind = Literal["right", "half right", "untouched", "accident"]

_MARKER = re.compile(r"(?m)^ *### (BEGIN|END) SOLUTION *\n?")

# Dealt in turn, so that a class of 200 has the same mix as a class of 20.
_MIX: tuple[Kind, ...] = (
    *("right", "half right", "accident", "untouched", "half right"),
    *("accident", "right", "half right", "accident", "right"),
)


@dataclass(frozen=True)
class Sampled:
    """One made-up student, and what their notebook holds."""

    student: str
    kind: Kind
    solved: tuple[str, ...]  # The answer cells that hold the master's solution.
    accident: str | None = None


def sample_class(
    course: Course,
    lesson: str,
    folder: Path,
    *,
    students: int = 20,
    seed: int = 0,
    accidents: Sequence[str] = tuple(ACCIDENTS),
) -> list[Sampled]:
    """Make `folder` a course with this one lesson and its submissions. `course` is only read."""
    folder = folder.resolve()
    _require_unused(course, folder)
    existed = folder.exists()
    try:
        shutil.copytree(course.folder("source", lesson), folder / "source" / lesson)
        for module in course.root.glob("*.py"):  # the settings may name a plugin in one
            shutil.copy(module, folder)
        settings = (course.root / CONFIG_FILE).read_text(encoding="utf-8")
        (folder / CONFIG_FILE).write_text(settings + "\n" + OWN_RECORDS, encoding="utf-8")
        (folder / ".gitignore").write_text("*\n")
        sample = Course.open(folder)
        release(sample, lesson)
        return _hand_in_all(sample, lesson, students, seed, accidents)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        if existed:
            folder.mkdir(exist_ok=True)
        raise


def _require_unused(course: Course, folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CourseError(f"{folder} is in use. A sample class needs a new or empty folder.")
    for step in ("source", "release", "submitted", "autograded", "feedback"):
        if folder.is_relative_to(course.folder(step).resolve()):
            raise CourseError(f"{folder} is among the real course's files. Name another folder.")


def _hand_in_all(
    sample: Course, lesson: str, students: int, seed: int, accidents: Sequence[str]
) -> list[Sampled]:
    master = nbformat.read(sample.master(lesson), 4)
    solutions = {name: _MARKER.sub("", cell.source) for name, cell in _answer_cells(master).items()}
    if not solutions:
        raise CourseError(f"{lesson} has no answer cells, so there is nothing to hand in.")
    next_accident, made = itertools.cycle(accidents), []
    for number, kind in zip(range(1, students + 1), itertools.cycle(_MIX)):
        student, rng = f"student{number:02}", random.Random(f"{seed} {number}")
        kind = "right" if kind == "accident" and not accidents else kind
        answers = _answers(kind, solutions, rng)

        folder = sample.folder("submitted", lesson, student)
        shutil.copytree(sample.folder("release", lesson), folder)
        file = folder / f"{lesson}.ipynb"
        notebook = nbformat.read(file, 4)
        for name, cell in _answer_cells(notebook).items():
            # Signed, as real submissions are never alike and a grader may notice twins.
            cell.source = f"{answers.get(name, cell.source)}\n# {student}"
        nbformat.write(notebook, file)

        accident = next(next_accident) if kind == "accident" else None
        if accident:
            ACCIDENTS[accident](file, rng)
        solved = tuple(name for name in solutions if answers.get(name) == solutions[name])
        made.append(Sampled(student, kind, solved, accident))
    return made


def _answer_cells(notebook: NotebookNode) -> dict[str, NotebookNode]:
    return {cell.metadata.nbgrader.grade_id: cell for cell in notebook.cells if is_solution(cell)}


def _answers(kind: Kind, solutions: dict[str, str], rng: random.Random) -> dict[str, str]:
    if kind == "untouched":
        return {}
    if kind != "half right":
        return solutions
    solved = rng.sample(list(solutions), len(solutions) // 2)
    attempts = {
        name: source if name in solved else _forget_a_call(source, rng)
        for name, source in solutions.items()
    }
    return {name: source for name, source in attempts.items() if source}


def _forget_a_call(solution: str, rng: random.Random) -> str | None:
    """The solution without one line like `dist.all_reduce(total)`, if it has any."""
    try:
        nodes = list(ast.walk(ast.parse(solution)))
    except SyntaxError:  # Prose, or IPython's magics.
        return None
    calls = [n for n in nodes if isinstance(n, ast.Expr) and isinstance(n.value, ast.Call)]
    if not calls:
        return None
    call, lines = rng.choice(calls), solution.split("\n")
    lines[call.lineno - 1 : call.end_lineno] = [lines[call.lineno - 1][: call.col_offset] + "pass"]
    return "\n".join(lines)
