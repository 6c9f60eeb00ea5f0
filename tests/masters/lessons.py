"""The real lessons, found in source/, and what their masters say."""

import re
from pathlib import Path
from types import ModuleType

import nbformat
from nbformat import NotebookNode
from nbgrader.utils import is_grade, is_solution

REPOSITORY = Path(__file__).resolve().parents[2]
LESSONS = sorted({path.parent.name for path in REPOSITORY.glob("source/[!.]*/*.ipynb")})
REGION = re.compile(r"### BEGIN (SOLUTION|HIDDEN TESTS)\n(.*?)### END \1", re.DOTALL)


def master(lesson: str) -> NotebookNode:
    return nbformat.read(REPOSITORY / "source" / lesson / f"{lesson}.ipynb", 4)


def listed_answers(lesson: str) -> list:
    from ddpgrade.kit.answers import listed_in  # it imports torch

    return listed_in(REPOSITORY / "answers" / f"{lesson}.py")


def answers_module(lesson: str) -> ModuleType:
    """The lesson's file of right and wrong answers."""
    from ddpgrade.kit.files import import_file

    return import_file(REPOSITORY / "answers" / f"{lesson}.py")


def code_cells(notebook: NotebookNode) -> list[NotebookNode]:
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def grade_id(cell: NotebookNode) -> str | None:
    return cell.metadata.get("nbgrader", {}).get("grade_id")


def answers(notebook: NotebookNode) -> dict[str, str]:
    return {grade_id(cell): cell.source for cell in notebook.cells if is_solution(cell)}


def points(notebook: NotebookNode) -> dict[str, float]:
    return {grade_id(c): c.metadata.nbgrader.points for c in notebook.cells if is_grade(c)}


def tasks(notebook: NotebookNode) -> dict[str, str]:
    """Each exercise's or question's id, with its answer cell's.

    They are the same, unless the answer is graded by requirement: then each is `ANSWER_something`.
    """
    found: dict[str, str] = {}
    answer = None
    for cell in notebook.cells:
        name = grade_id(cell) or ""
        if is_solution(cell):
            answer = found[name] = name
        elif answer and (requirement := re.fullmatch(rf"({answer}_\w+)_visible", name)):
            found.pop(answer, None)
            found[requirement[1]] = answer
    return found


def graded_by(task: str) -> list[str]:
    """The test cells of an exercise or a question."""
    suffixes = ["test"] if task.startswith("q_") else ["visible", "hidden"]
    return [f"{task}_{suffix}" for suffix in suffixes]


def readable(name: str, content: bytes) -> str:
    """A file as its reader sees it: a notebook's JSON would escape quotes and newlines."""
    text = content.decode(errors="replace")
    if name.endswith(".ipynb"):
        return "\n".join(cell.source for cell in nbformat.reads(text, 4).cells)
    return text


def leaked(notebook: NotebookNode, text: str, kinds=("SOLUTION", "HIDDEN TESTS")) -> list[str]:
    """The cells whose solution, or any of whose hidden checks, `text` gives away."""
    text = _squeezed(text)
    found = []
    for cell in notebook.cells:
        regions = [body for kind, body in REGION.findall(cell.source) if kind in kinds]
        if is_solution(cell):
            # One line of a solution, such as `loss.backward()`, is no secret. All of it is.
            shown = regions and all(_squeezed(body) in text for body in regions)
        else:
            lines = [line for body in regions for line in body.splitlines()]
            secrets = [line for line in lines if re.search(r"\b(seed|world_sizes|key)=", line)]
            shown = any(_squeezed(secret) in text for secret in secrets + regions)
        if shown:
            found.append(grade_id(cell))
    return found


def _squeezed(code: str) -> str:
    """Without comments or spacing, which highlighting and indentation change."""
    return re.sub(r"\s+", "", re.sub(r"(?m)(^|\s)# .*$", "", code))
