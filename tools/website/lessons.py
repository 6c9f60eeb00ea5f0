"""A lesson's public notebook: the student's cells, with the master's outputs where they are safe.

No source text is taken from the master, and no output of a cell that depends on a solution.
"""

import re
from collections.abc import Callable
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from nbgrader.utils import is_grade, is_solution

from . import SiteError
from .dependence import dependent_cells

_INTRODUCTION = """\
:::{note}
The outputs on this page come from real runs, and the practice questions work here. To do the
exercises, [open the course in JupyterLab](../../README.md).
:::"""
_NO_OUTPUT = "This cell runs your own code, so its output appears only in JupyterLab."
_NO_ANSWER = "The answer is in the lesson's notebook, for when you have tried it."
_PRACTICE = re.compile(r"""(?m)^practice\(["']([\w-]+)["']\)""")
_FOLD = r"(?s)<details[^>]*>\s*<summary[^>]*>(?:<b>)?{}.*?</details>"
_PREDICTIONS_ANSWER = re.compile(_FOLD.format("Show the answer"))
_SOLUTION = re.compile(_FOLD.format("Show the solution"))


def read_notebook(path: Path) -> NotebookNode:
    try:
        return nbformat.read(path, as_version=4)
    except (OSError, ValueError) as error:
        raise SiteError(f"Can't read {path}: {error}") from error


def public_notebook(root: Path, lesson: str, question_html: Callable[[str], str]) -> NotebookNode:
    """`question_html` gives what stands in the place of a practice question, from its id."""
    student = read_notebook(root / "notebooks" / lesson / f"{lesson}.ipynb")
    master = read_notebook(root / "source" / lesson / f"{lesson}.ipynb")
    if _demonstrations(student) != _demonstrations(master):
        raise SiteError(
            f"The student version of {lesson} doesn't match its master. "
            f"Run: make refresh LESSON={lesson}"
        )
    dependent = dependent_cells(master.cells)
    outputs = {cell.id: cell.get("outputs", []) for cell in master.cells}

    cells, after_dependent, after_prediction = [], False, False
    for cell in student.cells:
        if cell.cell_type == "markdown":
            cells.append(new_markdown_cell(_without_answers(cell.source, after_dependent)))
        elif cell.cell_type != "code" or _is_hidden_test(cell):
            continue
        elif cell.id in dependent:
            withheld = outputs[cell.id] and not (is_solution(cell) or is_grade(cell))
            notes = [_html(_note(_NO_OUTPUT))] if withheld else []
            cells.append(new_code_cell(cell.source, outputs=notes))
        elif question := _PRACTICE.search(cell.source):
            widget = _html(question_html(question[1]))
            hidden = {"tags": ["remove-input"]}
            cells.append(new_code_cell(cell.source, outputs=[widget], metadata=hidden))
        else:
            folded = {"tags": ["hide-output"] if after_prediction else []}
            cells.append(new_code_cell(cell.source, outputs=outputs[cell.id], metadata=folded))
        after_dependent, after_prediction = cell.id in dependent, "**Predict.**" in cell.source

    cells.insert(1, new_markdown_cell(_INTRODUCTION))
    language = {"name": "python", "pygments_lexer": "ipython3"}
    return new_notebook(cells=cells, metadata=student.metadata | {"language_info": language})


def _demonstrations(notebook: NotebookNode) -> list[tuple[str, str]]:
    """Each code cell's id, with its source unless nbgrader rewrites that."""
    return [
        (cell.id, "" if is_solution(cell) or is_grade(cell) else cell.source.strip())
        for cell in notebook.cells
        if cell.cell_type == "code"
    ]


def _is_hidden_test(cell: NotebookNode) -> bool:
    """Whether it is a test of which students see only a comment."""
    return is_grade(cell) and not re.search(r"(?m)^\s*[^#\s]", cell.source)


def _without_answers(text: str, after_dependent: bool) -> str:
    """Prose without its folded solutions, or its folded answer about a cell that needs one."""
    if after_dependent:
        text = _PREDICTIONS_ANSWER.sub(_note(_NO_ANSWER), text)
    return _SOLUTION.sub(_note(_NO_ANSWER), text)


def _note(words: str) -> str:
    return f'<p class="ddp-withheld">{words}</p>'


def _html(html: str) -> NotebookNode:
    return new_output("display_data", {"text/html": html})
