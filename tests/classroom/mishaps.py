"""Edits to a submitted notebook, and what grading made of them."""

import copy
import json

import nbformat
from nbformat.v4 import new_code_cell
from nbgrader.api import Gradebook

from ddpgrade.classroom.course import Course
from ddpgrade.classroom.gradebook.read_grades import lesson_results
from tests.classroom.tiny_course import LESSON


def edit(path, *changes):
    notebook = json.loads(path.read_text(encoding="utf-8"))
    for change in changes:
        change(notebook["cells"])
    path.write_text(json.dumps(notebook), encoding="utf-8")
    return path


def at(cells, id):
    return next(index for index, cell in enumerate(cells) if cell["id"] == id)


def add(source, before=None):
    """A cell of the student's own: at the end, or above the cell `before`."""
    return lambda cells: cells.insert(
        at(cells, before) if before else len(cells), new_code_cell(source)
    )


def delete(id):
    return lambda cells: cells.pop(at(cells, id))


def move(id, before):
    def change(cells):
        cell = cells.pop(at(cells, id))
        cells.insert(at(cells, before), cell)

    return change


def paste(id, source=None):
    """As JupyterLab copies or splits a cell: the same metadata under a new id."""

    def change(cells):
        twin = copy.deepcopy(cells[at(cells, id)]) | {"id": f"pasted{len(cells)}"}
        cells.insert(at(cells, id) + 1, twin if source is None else twin | {"source": source})

    return change


def update(id, **fields):
    return lambda cells: cells[at(cells, id)].update(fields)


def tag(id, name):
    return lambda cells: cells[at(cells, id)]["metadata"].update(tags=[name])


def strip(cells):
    for number, cell in enumerate(cells):
        cell.update(metadata={}, id=f"new{number}")


def results(course, lesson=LESSON):
    return {result.student: result for result in lesson_results(Course.open(course), lesson)}


def feedback(course, student, lesson=LESSON):
    return (course / "feedback" / student / lesson / f"{lesson}.html").read_text(encoding="utf-8")


def autograded(course, student, lesson=LESSON):
    return nbformat.read(course / "autograded" / student / lesson / f"{lesson}.ipynb", 4)


def printed(course, student, lesson=LESSON):
    cells = autograded(course, student, lesson).cells
    outputs = [output for cell in cells for output in cell.get("outputs", [])]
    return "".join(out.get("text") or out.get("data", {}).get("text/plain", "") for out in outputs)


def gradebook(course):
    return Gradebook(f"sqlite:///{course / 'gradebook.db'}", "ddplab")
