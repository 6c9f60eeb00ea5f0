"""The notebook that submissions are compared with: the master's cells, the gradebook's tests."""

import hashlib
import json
import re
from dataclasses import dataclass

import nbformat
from nbformat import NotebookNode
from nbgrader.api import Gradebook, MissingEntry, Notebook
from nbgrader.preprocessors import ClearHiddenTests
from nbgrader.utils import is_grade, is_solution

from ddpgrade.classroom.course import Course, CourseError


@dataclass(frozen=True)
class ReferenceNotebook:
    """A lesson's notebook with the solutions removed and the hidden tests kept."""

    name: str
    notebook: NotebookNode
    hidden: re.Pattern[str]  # matches a region of hidden tests
    digest: str  # see `tests_digest`

    def public(self, source: str) -> str:
        """A cell as students get it."""
        return self.hidden.sub("", source)

    def secret(self, source: str) -> str:
        """A cell's hidden tests."""
        return "".join(self.hidden.findall(source))


def grade_id(cell: NotebookNode) -> str | None:
    return cell.metadata.get("nbgrader", {}).get("grade_id")


def is_test(cell: NotebookNode) -> bool:
    return cell.cell_type == "code" and is_grade(cell) and not is_solution(cell)


def exercise_of(name: str) -> str:
    """The exercise or question that a grade id belongs to."""
    return re.sub(r"_(visible|hidden|test)$", "", name)


def hidden_region(course: Course) -> re.Pattern[str]:
    """The pattern of a region of hidden tests, with the lines that mark it."""
    marks = ClearHiddenTests(config=course.config)
    begin, end = map(re.escape, (marks.begin_test_delimeter, marks.end_test_delimeter))
    return re.compile(rf"(?m)^.*{begin}(?s:.*?){end}.*\n?")


def load_references(course: Course, book: Gradebook, lesson: str) -> list[ReferenceNotebook]:
    try:
        notebooks = book.find_assignment(lesson).notebooks
        return [_reference(course, lesson, notebook) for notebook in notebooks]
    except (MissingEntry, KeyError) as error:
        raise CourseError(
            f"The gradebook doesn't match the master of {lesson}. Run `ddpgrade release {lesson}`."
        ) from error


def tests_digest(notebook: Notebook, points: dict[str, float] | None = None) -> str:
    """A digest of the gradebook's test cells and their points, or of the cells with `points`."""
    sources = {cell.name: cell.source for cell in notebook.source_cells if cell.locked}
    tests = sorted(
        (cell.name, (points or {}).get(cell.name, cell.max_score), sources.get(cell.name, ""))
        for cell in notebook.grade_cells
    )
    return hashlib.sha256(json.dumps(tests).encode()).hexdigest()


def _reference(course: Course, lesson: str, stored: Notebook) -> ReferenceNotebook:
    notebook = nbformat.read(course.folder("source", lesson) / f"{stored.name}.ipynb", 4)
    sources = {cell.name: cell for cell in stored.source_cells}
    points = {cell.name: cell.max_score for cell in [*stored.grade_cells, *stored.task_cells]}
    if missing := set(sources) - set(map(grade_id, notebook.cells)):
        raise KeyError(missing)
    for cell in notebook.cells:
        settings = cell.metadata.get("nbgrader", {})
        if any(settings.get(kind) for kind in ("grade", "solution", "locked", "task")):
            source = sources[settings.grade_id]
            cell.source = source.source
            settings.update(checksum=source.checksum, cell_type=cell.cell_type)
            if source.name in points:
                settings.points = points[source.name]
            cell.metadata = nbformat.from_dict({"nbgrader": settings})
        else:
            cell.metadata = NotebookNode()
        if cell.cell_type == "code":
            cell.outputs, cell.execution_count = [], None

    return ReferenceNotebook(stored.name, notebook, hidden_region(course), tests_digest(stored))
