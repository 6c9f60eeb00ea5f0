"""Keys and worked solutions for a student who has the masters, as in their own clone.

They are read only for a person in their copy of a lesson: never in grading, nor from a wheel.
"""

import ast
import itertools
import re
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ddplab.course import PACKAGE
from ddplab.course.folders import students_folder
from ddplab.course.outline import Cell, read_cells

MASTERS = PACKAGE.parent.parent / "source"

_MARKER = re.compile(r"(?m)^[ \t]*### (BEGIN|END) SOLUTION[ \t]*(\n|\Z)")
_EXPLANATION = re.compile(r"### BEGIN SOLUTION[ \t]*\n((?:[ \t]*#(?!##).*\n)*)")


@dataclass(frozen=True)
class WorkedSolution:
    """A master's answer cell. `is_shared` if it answers several exercises, as the capstone's."""

    explanation: str
    code: str
    is_shared: bool


def worked_solution(task: str) -> WorkedSolution | None:
    """The solution of an exercise or a graded question, if the master is at hand."""
    answer, answers = None, {}
    for cell in _master():
        name = str(cell.marks.get("grade_id"))
        if cell.marks.get("solution"):
            answer = cell
        elif answer and name.endswith(("_visible", "_test")):
            answers[name.rpartition("_")[0]] = answer.text
    if task not in answers or not (found := _EXPLANATION.search(source := answers[task])):
        return None
    explanation = " ".join(line.strip().lstrip("# ") for line in found[1].splitlines())
    code = _MARKER.sub("", source[: found.start(1)] + source[found.end(1) :])
    is_shared = list(answers.values()).count(source) > 1
    return WorkedSolution(explanation, textwrap.dedent(code).strip(), is_shared)


def key_of(question: str) -> Any:
    """The key in a graded question's hidden test, or None if it isn't at hand as a literal."""
    master, folder = _master(), students_folder()
    own = folder and read_cells(folder / f"{folder.name}.ipynb")
    # An instructor may have handed out another question under the same name.
    if not own or _statement(own, question) != _statement(master, question):
        return None
    tests = (cell.text for cell in master if cell.marks.get("grade_id") == f"{question}_test")
    try:
        nodes = ast.walk(ast.parse(next(tests, "")))
        keys = (node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "key")
        return next(map(ast.literal_eval, keys), None)
    except (SyntaxError, ValueError):
        return None


def _statement(cells: list[Cell], question: str) -> list[str]:
    """The words above a question's answer, after its heading and however they are wrapped."""
    above = itertools.takewhile(lambda cell: cell.marks.get("grade_id") != question, cells)
    text = "".join([cell.text for cell in above if cell.kind == "markdown"][-1:])
    return re.findall(r"\w+", re.split(r"Question \d+ · [\d.]+ points?", text)[-1])


def _master() -> list[Cell]:
    folder = students_folder()
    if folder is None or not _is_students_own(folder):
        return []
    return read_cells(MASTERS / folder.name / f"{folder.name}.ipynb") or []


def _is_students_own(folder: Path) -> bool:
    """An instructor may install one clone for a whole class, whose masters are then not theirs."""
    try:
        is_clone = MASTERS.with_name("nbgrader_config.py").is_file()
        return is_clone and MASTERS.stat().st_uid == folder.stat().st_uid
    except OSError:
        return False
