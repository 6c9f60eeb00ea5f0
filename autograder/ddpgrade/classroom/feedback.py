"""A student's feedback page. It is built from scores, verdicts and their own answers.

No test's text and no cell's output goes into it, so it can't give a hidden test away.
"""

from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import jinja2
from nbconvert.exporters import Exporter
from nbformat import NotebookNode
from nbgrader.api import Gradebook, SubmittedNotebook
from nbgrader.utils import is_solution
from traitlets import default

from ddpgrade.classroom.autograde.recover import PART_OF
from ddpgrade.classroom.autograde.reference import exercise_of, grade_id
from ddpgrade.classroom.course import CourseError
from ddpgrade.classroom.gradebook.grading_record import record_in

_KINDS = {"_visible": "Visible test", "_hidden": "Hidden test", "_test": "Question"}
_ENVIRONMENT = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
_ENVIRONMENT.filters["points"] = lambda value: f"{round(value, 2):g}"
_PAGE = _ENVIRONMENT.from_string((files(__package__) / "feedback.html.j2").read_text("utf-8"))


@dataclass
class _Section:
    """One exercise's or question's part of the page."""

    score: float = 0
    max_score: float = 0
    answers: list[str] = field(default_factory=list)
    tests: list[dict[str, Any]] = field(default_factory=list)
    comments: list[str] = field(default_factory=list)


def feedback_page(stored: SubmittedNotebook, notebook: NotebookNode) -> str:
    record = record_in(notebook)
    if record is None:
        raise CourseError(f"{stored.name} of {stored.student.id} has to be graded again.")
    grades = {grade.name: grade for grade in stored.grades}
    comments = {comment.name: comment.comment for comment in stored.comments}
    sections: dict[str, _Section] = {}
    for cell in notebook.cells:
        name = grade_id(cell) or cell.metadata.get(PART_OF)
        if name is None or (name not in grades and name not in comments):
            continue
        section = sections.setdefault(exercise_of(name), _Section())
        if is_solution(cell) or PART_OF in cell.metadata:
            section.answers.append(cell.source)
        if PART_OF in cell.metadata:
            continue
        if comments.get(name):
            section.comments.append(comments[name])
        if grade := grades.get(name):
            section.score += grade.score
            section.max_score += grade.max_score
            kind = _KINDS.get(name.removeprefix(exercise_of(name)), "Grade")
            section.tests.append(
                {"kind": kind, "grade": grade, "verdict": record.verdicts.get(name)}
            )
    penalty = stored.late_submission_penalty or 0
    return _PAGE.render(
        notebook=stored,
        score=max(0, stored.score - penalty),
        penalty=penalty,
        notes=record.notes,
        sections=sections,
    )


class FeedbackExporter(Exporter):
    """Gives `nbgrader generate_feedback` and Formgrader the same page."""

    @default("file_extension")
    def _file_extension_default(self) -> str:
        return ".html"

    def from_notebook_node(self, nb: NotebookNode, resources: Any = None, **kw: Any) -> Any:
        resources = self._init_resources(resources)
        ids = resources["nbgrader"]
        with Gradebook(ids["db_url"]) as book:
            names = (ids["notebook"], ids["assignment"], ids["student"])
            return feedback_page(book.find_submission_notebook(*names), nb), resources
