"""Damage that students do to a notebook by accident, such as deleting a test cell."""

import copy
import random
from collections.abc import Callable
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell
from nbgrader.utils import is_grade, is_solution

Accident = Callable[[Path, random.Random], None]
Edit = Callable[[NotebookNode, random.Random], None]


def _in_notebook(edit: Edit) -> Accident:
    def accident(file: Path, rng: random.Random) -> None:
        notebook = nbformat.read(file, 4)
        edit(notebook, rng)
        nbformat.write(notebook, file)

    return accident


def _pick(notebook: NotebookNode, kind: Callable[[NotebookNode], bool], rng: random.Random) -> int:
    return rng.choice([index for index, cell in enumerate(notebook.cells) if kind(cell)])


def _copy_answer(notebook: NotebookNode, rng: random.Random) -> None:
    index = _pick(notebook, is_solution, rng)
    twin = copy.deepcopy(notebook.cells[index])
    twin.id = "pasted"
    notebook.cells.insert(index + 1, twin)


def _split_answer(notebook: NotebookNode, rng: random.Random) -> None:
    # JupyterLab gives both halves the metadata of the whole.
    index = _pick(notebook, is_solution, rng)
    top = copy.deepcopy(notebook.cells[index])
    top.id, top.source = "split", "# My answer is below."
    notebook.cells.insert(index, top)


def _move_test(notebook: NotebookNode, rng: random.Random) -> None:
    index = _pick(notebook, is_grade, rng)
    answers = [above for above in range(index) if is_solution(notebook.cells[above])]
    notebook.cells.insert(max(answers, default=0), notebook.cells.pop(index))


def _delete_test(notebook: NotebookNode, rng: random.Random) -> None:
    del notebook.cells[_pick(notebook, is_grade, rng)]


def _change_kernel(notebook: NotebookNode, rng: random.Random) -> None:
    notebook.metadata.kernelspec = {"name": "my-env", "display_name": "mine", "language": "python"}


def _strip_metadata(notebook: NotebookNode, rng: random.Random) -> None:
    for cell in notebook.cells:
        cell.metadata = {}


def _add_cell(source: str) -> Accident:
    def edit(notebook: NotebookNode, rng: random.Random) -> None:
        notebook.cells.insert(0, new_code_cell(source, id="added"))

    return _in_notebook(edit)


def _rename(file: Path, rng: random.Random) -> None:
    file.rename(file.with_stem(f"{file.stem} (1)"))


def _cut_short(file: Path, rng: random.Random) -> None:
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2])


_WARN_IN_EVERY_CELL = """\
import sys

get_ipython().events.register("pre_run_cell", lambda _: print("UserWarning", file=sys.stderr))"""

# There is no endless loop among them, since it would add minutes to a first try.
ACCIDENTS: dict[str, Accident] = {
    "renamed file": _rename,
    "copied cell": _in_notebook(_copy_answer),
    "corrupt file": _cut_short,
    "deleted test": _in_notebook(_delete_test),
    "warnings": _add_cell(_WARN_IN_EVERY_CELL),
    "moved test": _in_notebook(_move_test),
    "changed kernel": _in_notebook(_change_kernel),
    "split cell": _in_notebook(_split_answer),
    "huge output": _add_cell('print("x" * 20_000_000)'),
    "stripped metadata": _in_notebook(_strip_metadata),
}
